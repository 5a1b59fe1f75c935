"""A bounded sample of the slices of a stream of counts, on which its model is refitted."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.solve import solve_normal_equations
from polyadic.stream.arrays import GrowableArray
from polyadic.stream.coefficients import TemporalCoefficients
from polyadic.stream.kernels import counts as kernels
from polyadic.stream.kernels.slices import STATISTIC_COUNT
from polyadic.stream.layout import SliceLayout
from polyadic.stream.schema import Saved
from polyadic.stream.scoring import SliceFactors
from polyadic.tensors.coo import SparseTensor

#: A slice adds as much work to an EM sweep as this many of its entries.
SLICE_OVERHEAD = 64
#: The columns of `CountArchive.records`. The slice's shape on arrival follows them.
INDEX, ENTRY_COUNT, DEVIANCE, PROBABILITY, SHAPE = range(5)
#: The most rounds of coordinate Newton for scores that are not revised again.
EXACT_ROUND_COUNT = 50
#: Each component keeps this fraction of an evicted slice's mean score, so that no rate is zero.
_MIN_SCORE_RATIO = 1e-4
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(eq=False)
class CountArchive:
    """The non-zero and the missing (NaN) cells of some slices, oldest first.

    Attributes
    ----------
    coords, values
        Entries x modes, and entries.
    records
        Of each slice: its index among the non-blank slices, its number of entries, its deviance
        on arrival, the probability with which it was retained, and its shape.
    """

    coords: Annotated[GrowableArray, Saved("coords")]
    values: Annotated[GrowableArray, Saved("values")]
    records: Annotated[GrowableArray, Saved("records")]

    @classmethod
    def create_empty(cls, mode_count: int) -> CountArchive:
        """Return an archive for slices that have ``mode_count`` modes."""
        coords, records = np.zeros((0, mode_count), np.uint32), np.zeros((0, SHAPE + mode_count))
        return cls(GrowableArray(coords), GrowableArray(np.zeros(0)), GrowableArray(records))

    def __len__(self) -> int:
        return self.records.length

    @property
    def indices(self) -> HostArray:
        """The index of each slice among the non-blank slices of the stream."""
        return self.records.array[:, INDEX].astype(np.int64)

    @property
    def starts(self) -> HostArray:
        """The offset of each slice's first entry, followed by the number of entries."""
        return np.cumulative_sum(
            self.records.array[:, ENTRY_COUNT].astype(np.int64), include_initial=True
        )

    def append(
        self, coords: HostArray, values: HostArray, index: int, deviance: float, layout: SliceLayout
    ) -> None:
        """Copy one slice to the end."""
        self.coords.append(coords)
        self.values.append(values)
        self.records.append(np.array([[index, len(values), deviance, 1, *layout.shape]]))

    def select_slices(self, probabilities: HostArray) -> CountArchive:
        """Return the slices whose new ``probabilities`` are not 0."""
        if (probabilities == 1).all():
            return self
        is_kept, records = probabilities > 0, self.records.array.copy()
        records[:, PROBABILITY] = np.minimum(records[:, PROBABILITY], probabilities)
        entries = np.repeat(is_kept, np.diff(self.starts))
        arrays = self.coords.array.compress(entries, 0), self.values.array[entries]
        return CountArchive(*map(GrowableArray, (*arrays, records[is_kept])))

    def compute_sizes(self, layout: SliceLayout) -> HostArray:
        """Return each slice's number of entries in `to_tensor`, plus `SLICE_OVERHEAD`."""
        entry_counts = self.records.array[:, ENTRY_COUNT] + self._count_new_cells(layout)
        return np.asarray(entry_counts + SLICE_OVERHEAD)

    def draw_sample(
        self, weights: HostArray, max_size: float, min_count: int, layout: SliceLayout
    ) -> HostArray:
        """Return the probability of each slice in a priority sample; 0 if it is not drawn.

        The sample has up to ``max_size`` entries, or else ``min_count`` slices. A slice's priority
        is proportional to its weight, and grows with its deviance (Duffield, Lund and Thorup,
        2007). Its variate is a term of a low-discrepancy sequence, so that samples are nested and
        cover every phase of a period.
        """
        records = self.records.array
        deviances = records[:, DEVIANCE]
        sizes = weights * (deviances + np.median(deviances) + 1e-100)
        priorities = sizes / ((records[:, INDEX] + 1) * _GOLDEN_RATIO % 1)
        order = np.argsort(-priorities, kind="stable")
        totals = self.compute_sizes(layout)[order].cumsum()
        count = max(int(totals.searchsorted(max_size, "right")), min_count)
        if count >= np.count_nonzero(weights):
            return 1.0 * (weights > 0)
        probabilities = np.minimum(sizes / priorities[order[count]], 1)
        probabilities[order[count:]] = 0
        return np.asarray(probabilities)

    def compute_scores(self, factors: SliceFactors, round_count: int) -> HostArray:
        """Return the slices' scores after up to ``round_count`` rounds of coordinate Newton."""
        scores, statistics = (np.empty((len(self), n)) for n in (factors.rank, STATISTIC_COUNT))
        layout, entries, starts = (
            factors.layout,
            (self.coords.array, self.values.array),
            self.starts,
        )
        firsts = np.unique(self._count_new_cells(layout), return_index=True)[1]
        for first, last in pairwise([*np.sort(firsts), len(self)]):
            packed = factors.packed.copy()
            if not layout.sparse:  # The rows that these slices lack have no exposure.
                shape = self.records.array[first, SHAPE:]
                for factor, length in zip(layout.unpack(packed), shape, strict=True):
                    factor[int(length) :] = 0
            model = packed, layout.shape_array, factors.grams[-1]
            outputs = scores[first:last], statistics[first:last]
            kernels.fit_slices(*entries, starts[first : last + 1], *model, round_count, *outputs)
        return np.nan_to_num(scores, copy=False)

    def to_tensor(self, layout: SliceLayout, weights: HostArray) -> SparseTensor:
        """Return the slices times their ``weights``. The past of a dense row is missing."""
        lengths, shape = np.diff(self.starts), (len(self), *layout.shape)
        coords = np.empty((len(shape), self.values.length), np.int32)
        coords[0], coords[1:] = np.repeat(np.arange(len(self)), lengths), self.coords.array.T
        values = self.values.array * np.repeat(weights, lengths)
        if not len(earlier := np.flatnonzero(self._count_new_cells(layout))):
            return SparseTensor.from_coalesced(coords, values, shape)
        is_new = np.ones((len(earlier), *layout.shape), bool)
        for mask, old_shape in zip(is_new, self.records.array[earlier, SHAPE:], strict=True):
            mask[tuple(slice(int(length)) for length in old_shape)] = False
        offsets, *cells = is_new.nonzero()
        coords = np.hstack([coords, [earlier[offsets], *cells]])
        return SparseTensor(coords, np.r_[values, np.full(len(offsets), math.nan)], shape)

    def _count_new_cells(self, layout: SliceLayout) -> HostArray:
        """Return how many cells of a dense ``layout`` each slice lacks."""
        if layout.sparse:
            return np.zeros(len(self))
        return np.asarray(layout.cell_count - self.records.array[:, SHAPE:].prod(axis=1))


@dataclass(eq=False)
class EvictedSlices:
    """The slices that have left the archive, each represented by its model at that time.

    That model is projected onto later factors in the chi-square metric of the marginals, which
    approximates the deviance. The projections are linear, and only the last is non-negative.

    Attributes
    ----------
    indices
        Those among the non-blank slices, in the order of eviction.
    packed
        The factors at the last eviction, which ``scores`` refer to.
    """

    indices: Annotated[GrowableArray, Saved("indices")]
    scores: Annotated[TemporalCoefficients, Saved("scores")]
    packed: Annotated[HostArray, Saved("packed")]

    @classmethod
    def create_empty(cls, factors: SliceFactors) -> EvictedSlices:
        """Return a record of no slices."""
        scores = TemporalCoefficients.create_empty(factors.rank, factors.packed.dtype)
        return cls(GrowableArray(np.zeros(0, np.int64)), scores, factors.packed)

    def append(self, slices: CountArchive, factors: SliceFactors) -> None:
        """Add ``slices``, scored on ``factors``."""
        projection = solve_normal_equations(*self._compute_normal_equations(factors))
        self.scores.append(projection, slices.compute_scores(factors, EXACT_ROUND_COUNT))
        self.indices.append(slices.indices)
        self.packed = factors.packed

    def clear(self) -> None:
        """Remove every slice."""
        self.scores.clear()
        self.indices.length = 0

    def compute_scores(self, factors: SliceFactors) -> HostArray:
        """Return the non-negative scores of every slice on ``factors``."""
        if not self.indices.length:
            return np.zeros((0, factors.rank))
        gram, rhs = self._compute_normal_equations(factors)
        scores = factors.solve_scores(gram, self.scores.multiply(rhs))
        return np.asarray(scores + _MIN_SCORE_RATIO * scores.mean(axis=1, keepdims=True))

    def _compute_normal_equations(self, factors: SliceFactors) -> tuple[HostArray, HostArray]:
        """Return the equations that express each component of ``packed`` in ``factors``."""
        layout, (gram, rhs) = factors.layout, np.ones((2, factors.rank, factors.rank))
        for old, new in zip(layout.unpack(self.packed), factors.matrices, strict=True):
            marginal = (old / old.sum(axis=0) + new / new.sum(axis=0)).mean(axis=1, keepdims=True)
            is_observed = old.any(axis=1, keepdims=True) | layout.sparse
            weighted = new * is_observed / (marginal + 1e-100)
            gram, rhs = gram * (new.T @ weighted), rhs * (old.T @ weighted)
        return gram, rhs
