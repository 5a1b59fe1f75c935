"""StreamingCP's past slices as coefficients of basis slices, which change at every merge."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.stream.arrays import GrowableArray
from polyadic.stream.schema import Saved

#: The number of past slices that represent all of them when the time mode is constrained.
RESERVOIR_SIZE = 512


@dataclass(eq=False)
class TemporalCoefficients:
    """The coefficients of the slices of `Tracker.model`.

    Rotating all rows at each merge would cost time in the length of the stream. So each merge
    stores its own rows, their count and its rotation, and rotations are applied on reading.
    """

    rows: Annotated[GrowableArray, Saved("rows")]
    rotations: Annotated[GrowableArray, Saved("rotations")]
    counts: Annotated[GrowableArray, Saved("counts")]

    @classmethod
    def create_empty(cls, basis_size: int, dtype: np.dtype) -> TemporalCoefficients:
        """Return the coefficients of no slices."""
        rotations = np.zeros((0, basis_size, basis_size), dtype)
        return cls(*map(GrowableArray, (rotations[:, 0], rotations, np.zeros(0, np.int64))))

    @classmethod
    def from_rows(cls, rows: HostArray) -> TemporalCoefficients:
        """Return the coefficients ``rows``, which are in the current basis."""
        rotations = np.eye(rows.shape[1], dtype=rows.dtype)[None]
        return cls(*map(GrowableArray, (rows, rotations, np.array([len(rows)]))))

    def append(self, rotation: HostArray, rows: HostArray) -> None:
        """Record a merge: the old basis and the merged slices, both in the new basis."""
        self.rows.append(rows)
        self.rotations.append(rotation[None])
        self.counts.append(np.array([len(rows)]))

    def clear(self) -> None:
        """Remove every slice."""
        self.rows.length = self.rotations.length = self.counts.length = 0

    def multiply(self, matrix: HostArray) -> HostArray:
        """Return every slice's coefficients in the current basis, times ``matrix``."""
        rows, stop = self.rows.array, self.rows.length
        product = np.empty((stop, matrix.shape[1]), rows.dtype)
        for rotation, count in zip(
            self.rotations.array[::-1], self.counts.array[::-1], strict=True
        ):
            product[stop - count : stop] = rows[stop - count : stop] @ matrix
            stop, matrix = stop - count, rotation @ matrix
        return product


@dataclass(eq=False)
class SliceReservoir:
    """The coefficients of a bounded number of individual slices, oldest first, with weights."""

    rows: Annotated[HostArray, Saved("rows")]
    weights: Annotated[HostArray, Saved("weights")]

    def get_weighted_rows(self, decay: float) -> HostArray:
        """Return each row times the square root of its decayed weight."""
        return np.asarray(self.rows * np.sqrt(decay * self.weights[:, None]))

    def select_latest(self, count: int) -> SliceReservoir:
        """Return the last ``count`` slices."""
        start = max(len(self.rows) - count, 0)
        return SliceReservoir(self.rows[start:], self.weights[start:])

    def draw_sample(self, seed: int) -> SliceReservoir:
        """Return a priority sample, whose weighted sums are unbiased (Duffield et al., 2007)."""
        if len(self.rows) <= RESERVOIR_SIZE:
            return self
        priorities = self.weights / (1 - np.random.default_rng(seed).random(len(self.rows)))
        order = np.argsort(-priorities)
        kept, threshold = np.sort(order[:RESERVOIR_SIZE]), priorities[order[RESERVOIR_SIZE]]
        return SliceReservoir(self.rows[kept], np.maximum(self.weights[kept], threshold))
