"""Lasting level shifts of single cells, which are too small to raise an alert.

The cells are summed over *bins* of a seventh of the profile table: days, if that is a week. A bin
votes for a shift in each cell whose share of the total lies well outside its range on the same
weekday of earlier weeks. This rank test assumes no noise model.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.stream.kernels.profiles import BIN_COUNT, MIN_VOTE_COUNT, VOTE_COUNT, vote_on_shifts
from polyadic.stream.schema import Saved


@dataclass(eq=False, slots=True)
class ShiftDetector:
    """A ring of ``bins``, the ``votes`` of each cell, and the first slice of each voting bin."""

    bin_length: Annotated[int, Saved("bin_length")]
    bins: Annotated[HostArray, Saved("bins")]
    votes: Annotated[HostArray, Saved("votes")]
    starts: Annotated[list[list[Any]], Saved("starts")] = field(default_factory=list)

    @classmethod
    def create(cls, bin_length: int, cell_count: int) -> ShiftDetector:
        """Return a detector that has seen no slice."""
        bins = np.zeros((BIN_COUNT, cell_count + 1), np.float32)
        return cls(bin_length, bins, np.zeros((2, cell_count), np.int16))

    def get_sums(self, position: int) -> HostArray:
        """Return the bin of the slice at ``position``."""
        return self.bins[position // self.bin_length % BIN_COUNT]  # type: ignore[no-any-return]

    def open_bin(self, start: list[Any]) -> None:
        """Record the first slice of a bin."""
        self.starts = [*self.starts[1 - VOTE_COUNT :], start]

    def close_bin(
        self, position: int, shape: tuple[int, ...]
    ) -> list[tuple[int, list[Any], HostArray, list[float]]]:
        """Vote, and return the sign, first slice, cells and sums of each new level shift."""
        if not vote_on_shifts(self.bins, position // self.bin_length, self.votes):
            return []
        shifts = []
        for sign, votes in zip((1, -1), self.votes, strict=True):
            shifted = np.flatnonzero(np.bitwise_count(votes) >= MIN_VOTE_COUNT)
            for cells in _group_cells(shifted, shape):
                age = int(np.median(np.frexp(votes[cells])[1]))
                start = self.starts[-min(age, len(self.starts))]
                shifts.append((sign, start, cells, self._sum_cells(cells, position, age)))
            votes[shifted] = 0
        return shifts

    def select_cells(self, sources: HostArray) -> None:
        """Make cell ``c`` the cell ``sources[c]``, or a new one for -1."""
        self.bins = self.bins.take(np.r_[sources, -1], axis=1) * np.r_[sources >= 0, True]
        self.votes = self.votes.take(sources, axis=1) * (sources >= 0)

    def _sum_cells(self, cells: HostArray, position: int, bin_count: int) -> list[float]:
        """Return the sum of ``cells`` in the last bins, and that at their share before those."""
        indices = (position // self.bin_length - np.arange(bin_count + VOTE_COUNT)) % BIN_COUNT
        sums = self.bins[np.ix_(indices, cells)].sum(axis=1, dtype=float)
        totals = self.bins[indices, -1].astype(float)
        share = sums[bin_count:].sum() / (totals[bin_count:].sum() or 1)
        return [float(sums[:bin_count].sum()), float(share * totals[:bin_count].sum())]


def _group_cells(cells: HostArray, shape: tuple[int, ...]) -> list[HostArray]:
    """Split flat indices by the row that holds the most of them, into up to three groups."""
    groups: list[HostArray] = []
    while len(cells) and len(groups) < 2 and len(shape) > 1:
        masks = (rows == np.bincount(rows).argmax() for rows in np.unravel_index(cells, shape))
        mask = max(masks, key=np.count_nonzero)
        if len(cells) > 4 * mask.sum():  # The shift is not confined to a few rows.
            break
        groups.append(cells[mask])
        cells = cells[~mask]
    return [*groups, cells] if len(cells) else groups
