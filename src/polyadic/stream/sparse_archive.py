"""The latest raw slices of a stream that is kept sparse, on which corrections are refitted.

A `SparseSummary` represents the past by the model, which lacks whatever a wrong slice or too low a
rank displaced. Sparse slices are small, so the refit after a correction reads them again instead.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.stream.arrays import (
    GrowableArray,
    Slices,
    concatenate_slices,
    get_values,
    select_cells,
)
from polyadic.stream.dense_summary import MergeWeights, Refit
from polyadic.stream.kernels.slices import OUTLIER_WEIGHT
from polyadic.stream.schema import Saved
from polyadic.stream.scoring import SliceFactors, SliceFit
from polyadic.stream.sparse_summary import SparseSummary
from polyadic.tensors.coo import SparseTensor

#: The most entries of an archive (32 MB for three modes), and the most blocks that hold them.
_MAX_ENTRY_COUNT, _MAX_BLOCK_COUNT = 1 << 20, 64


@dataclass(eq=False)
class ArchivingSummary(SparseSummary):
    """A summary that keeps the latest merged slices in ``blocks``, and every slice's weight."""

    blocks: Annotated[list[Slices], Saved("blocks")] = field(default_factory=list)
    outlier_weights: Annotated[GrowableArray, Saved("outlier_weights")] = field(
        default_factory=lambda: GrowableArray(np.zeros(0))
    )

    def __deepcopy__(self, memo: dict[int, Any]) -> ArchivingSummary:
        """Share the slices, which are never modified."""
        weights = GrowableArray(self.outlier_weights.array.copy())
        return replace(self, buffer=[*self.buffer], blocks=[*self.blocks], outlier_weights=weights)

    def append(self, fit: SliceFit, index: int) -> None:
        super().append(fit, index)
        self.outlier_weights.append(fit.statistics[index : index + 1, OUTLIER_WEIGHT])

    def merge(
        self, weights: MergeWeights, factors: SliceFactors, refit: Refit | None
    ) -> tuple[HostArray, SliceFactors]:
        shape, blocks = factors.layout.shape, self.blocks
        if self.buffer:
            self.buffer = [concatenate_slices(self.buffer, shape)]
            blocks += self.buffer
        sizes = [get_values(block).size for block in blocks]
        if len(blocks) > _MAX_BLOCK_COUNT:  # Join the adjacent blocks with the fewest entries.
            k = int(np.add(sizes[:-1], sizes[1:]).argmin())
            blocks[k : k + 2] = [concatenate_slices(blocks[k : k + 2], shape)]
            sizes[k : k + 2] = [sizes[k] + sizes[k + 1]]
        if (excess := sum(sizes) - _MAX_ENTRY_COUNT) > 0:
            k = int(np.searchsorted(np.cumsum(sizes), excess))
            first = blocks[k]
            assert isinstance(first, SparseTensor)
            start = int(first.coords[0, excess - sum(sizes[:k]) - 1]) + 1
            blocks[: k + 1] = [first[start:]] if start < first.shape[0] else []
        return super().merge(weights, factors, refit)

    def select_rows(self, shape: tuple[int, ...], mode: int, rows: HostArray) -> None:
        super().select_rows(shape, mode, rows)
        self.blocks = [select_cells(block, shape, mode, rows) for block in self.blocks]

    def select_slices(self, order: HostArray, shape: tuple[int, ...]) -> None:
        """Keep the merged slices ``order``. The archive keeps those at its end that it holds."""
        count = sum(block.shape[0] for block in self.blocks)
        indices = order - (len(self.outlier_weights.array) - count)
        indices = indices[np.flatnonzero(indices < 0).max(initial=-1) + 1 :]
        self.outlier_weights = GrowableArray(self.outlier_weights.array[order])
        if not len(indices):
            self.blocks = []
            return
        data, targets = concatenate_slices(self.blocks, shape), np.full(count, -1)
        assert isinstance(data, SparseTensor)
        targets[indices] = np.arange(len(indices))
        times = targets[data.coords[0]]
        entries = np.argsort(times, kind="stable")[np.count_nonzero(times < 0) :]
        coords = np.vstack([times[entries], data.coords[1:, entries]])
        self.blocks = [SparseTensor(coords, data.values[entries], (len(indices), *shape))]

    def reopen_blocks(self) -> int:
        """Move the archived slices back into the buffer, and return their number."""
        count = sum(block.shape[0] for block in self.blocks)
        self.buffer, self.blocks = self.blocks + self.buffer, []
        self.buffered_count += count
        return count
