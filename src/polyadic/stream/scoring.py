"""The least-squares fit of slices to fixed factors: scores, residuals and imputed values."""

from dataclasses import dataclass

import numpy as np

from polyadic.constraints.base import Constraint
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import reconstruct_array
from polyadic.kernels.solve import solve_normal_equations
from polyadic.stream.arrays import Slices, get_values, replace_values, sum_by_slice
from polyadic.stream.kernels import missing
from polyadic.stream.kernels import slices as kernels
from polyadic.stream.kernels.slices import SQUARED_NORM, SQUARED_RESIDUAL, STATISTIC_COUNT
from polyadic.stream.layout import SliceLayout
from polyadic.tensors.conversion import to_tensor
from polyadic.tensors.coo import SparseTensor

NO_PARTIALS = np.zeros(0)
_MIN_PARALLEL_WORK = 2 * kernels.WORK_PER_THREAD
_OVERFLOW_MESSAGE = (
    "a slice holds infinity, or is too large relative to the others: its squared norm overflows"
)


@dataclass(eq=False, slots=True)
class SliceFit:
    """A batch of b slices and its fit. It shares no array with the caller or the history.

    Attributes
    ----------
    data
        The slices, with the model in their missing cells. An algorithm must not modify them.
    scores
        b x R, the rows of the time factor. An algorithm may overwrite them with its own.
    statistics
        b x 4: the squared norm and squared residual over the observed cells, the anomaly score,
        and the weight in a robust fit. A slice of norm 0 is *blank*, and is not learned.
    partials
        The MTTKRP partials of `polyadic.stream.kernels.slices`; empty unless requested.
    missing_mask
        True at each imputed cell or sparse entry; None if there is none.
    outlier_mask
        The cells that a robust algorithm has rejected; None if it does not test cells.
    """

    data: Slices
    scores: HostArray
    statistics: HostArray
    partials: HostArray
    missing_mask: HostArray | None = None
    outlier_mask: HostArray | None = None

    def get_real_scores(self, index: int) -> HostArray:
        """Return the scores of slice ``index``, or their magnitudes if they are complex."""
        scores: HostArray = self.scores[index]
        return abs(scores) if scores.dtype.kind == "c" else scores


class SliceFactors:
    """The packed factors of the non-time modes. Steps refer to them, so they are never modified.

    ``time_constraint`` is None or non-negativity.
    """

    __slots__ = ("gram_buffer", "is_plain", "layout", "packed", "rank", "time_constraint")

    def __init__(
        self, packed: HostArray, layout: SliceLayout, time_constraint: Constraint | None
    ) -> None:
        self.packed, self.layout, self.time_constraint = packed, layout, time_constraint
        self.rank = rank = len(packed) // layout.row_count
        self.gram_buffer = np.zeros((len(layout.shape) + 1, rank, rank), packed.dtype)
        #: Whether a dense slice is real, and scored without a constraint, on one thread.
        self.is_plain = not (
            time_constraint or layout.is_complex or layout.cell_count * rank >= _MIN_PARALLEL_WORK
        )

    @property
    def grams(self) -> HostArray:
        """``F^H F`` of each factor, followed by their Hadamard product; computed on first use."""
        if not self.gram_buffer[-1, 0, 0]:
            kernels.write_grams(self.packed, self.layout.shape_array, self.gram_buffer)
        return self.gram_buffer

    @property
    def squared_norms(self) -> HostArray:
        """The squared norm of each component."""
        return np.asarray(self.grams[-1].diagonal().real)

    @property
    def matrices(self) -> list[HostArray]:
        """Views of the factors as I x R matrices."""
        return self.layout.unpack(self.packed)

    def replace_packed(self, packed: HostArray) -> SliceFactors:
        """Return other factors for the same stream."""
        return SliceFactors(packed, self.layout, self.time_constraint)

    def project(
        self,
        data: Slices,
        scores: HostArray | None = None,
        copy: bool = False,
        with_partials: bool = False,
    ) -> SliceFit:
        """Fit complete slices with the given ``scores``, or with the optimal ones.

        The pass over dense slices can also ``copy`` them and compute their MTTKRP partials.
        Raises ValueError if a cell is NaN, infinite or too large.
        """
        layout, rank, grams, count = self.layout, self.rank, self.gram_buffer, data.shape[0]
        solve, statistics = scores is None, np.zeros((count, STATISTIC_COUNT))
        scores = np.empty((count, rank), grams.dtype) if scores is None else scores
        if isinstance(data, SparseTensor):
            self._project_sparse(data, scores, statistics, solve)
            return SliceFit(data, scores, statistics, NO_PARTIALS)
        partials = np.zeros(rank * layout.partial_length * with_partials, grams.dtype)
        is_large = layout.cell_count * rank >= _MIN_PARALLEL_WORK
        kernel = kernels.project_slices_in_parallel if is_large else kernels.project_slices
        is_finite, data = kernel(
            data, copy, self.packed, layout.shape_array, grams, scores, statistics, solve, partials
        )
        if not is_finite:
            raise ValueError(_OVERFLOW_MESSAGE)
        if solve and self.time_constraint and scores.min() < 0:
            constrained = self.solve_scores(grams[-1], scores @ grams[-1])
            return self.project(data, constrained, with_partials=with_partials)
        return SliceFit(data, scores, statistics, partials)

    def impute(self, data: Slices, scores: HostArray, with_partials: bool = False) -> SliceFit:
        """Fill the missing cells with the model at ``scores``, and fit the observed cells."""
        values = get_values(data)
        if not np.count_nonzero(mask := np.isnan(values)):
            return self.project(data, scores, with_partials=with_partials)
        if isinstance(data, SparseTensor):
            filled = replace_values(data, np.where(mask, self.reconstruct(data, scores), values))
            norms = sum_by_slice(data, np.where(mask, 0, values) ** 2)
        else:
            filled, norms = np.empty(data.shape, data.dtype), np.empty(len(data))
            missing.fill_missing(data, self.packed, self.layout.shape_array, scores, filled, norms)
        fit = self.project(filled, scores, with_partials=with_partials)
        fit.statistics[:, SQUARED_NORM], fit.missing_mask = norms, mask
        if np.count_nonzero(norms) < len(norms):
            fit.statistics[norms == 0, SQUARED_RESIDUAL] = 0
            fit.partials = NO_PARTIALS  # They include a blank slice, which is not learned.
        return fit

    def solve_observed(self, data: Slices, prior: HostArray, noise_level: float) -> HostArray:
        """Return the maximum a posteriori scores of slices, given their observed cells.

        The ridge toward ``prior`` grows with the relative ``noise_level`` and the missing
        fraction. It matters only for a slice that has too few observed cells.
        """
        layout, rank, count = self.layout, self.rank, data.shape[0]
        ridge = self.compute_ridge(noise_level)
        if isinstance(data, SparseTensor):
            fraction = sum_by_slice(data, np.isnan(data.values))[:, None] / layout.cell_count
            weights = (fraction * ridge + missing.MIN_RIDGE) * (self.squared_norms + 1e-290)
            grams, rhs = to_tensor(data).compute_normal_equations(0, [prior[None], *self.matrices])
            return self.solve_scores(grams + weights[:, None] * np.eye(rank), rhs + weights * prior)
        grams, rhs = np.empty((count, rank, rank), data.dtype), np.empty((count, rank), data.dtype)
        model, solve = (self.packed, layout.shape_array, self.grams[-1]), not self.time_constraint
        missing.solve_observed(data, *model, prior, ridge, grams, rhs, solve)
        if not solve and not np.isfinite(rhs).all():
            raise ValueError(_OVERFLOW_MESSAGE)
        return rhs if solve else self.solve_scores(grams, rhs)

    def compute_ridge(self, noise_level: float) -> float:
        """Return the relative weight of the prior scores in a slice with no observed cell."""
        return noise_level**2 * self.rank / self.layout.cell_count

    def solve_scores(self, gram: HostArray, rhs: HostArray) -> HostArray:
        """Solve the normal equations of the time mode under its constraint."""
        solve = self.time_constraint.solve if self.time_constraint else solve_normal_equations
        return np.ascontiguousarray(solve(gram, rhs))

    def reconstruct(self, data: Slices, scores: HostArray) -> HostArray:
        """Return the model at the cells, or the stored entries, of ``data``."""
        if not isinstance(data, SparseTensor):
            return np.asarray(reconstruct_array([scores, *self.matrices]).reshape(data.shape))
        from polyadic.kernels.compiled.sparse import evaluate_model

        return evaluate_model(data.coords, [scores, *self.matrices])

    def _project_sparse(
        self, data: SparseTensor, scores: HostArray, statistics: HostArray, solve: bool
    ) -> None:
        with np.errstate(over="ignore"):
            norms = sum_by_slice(data, data.values**2)
        if not norms.sum() < kernels.MAX_SQUARED_NORM:
            raise ValueError(_OVERFLOW_MESSAGE)
        terms = np.repeat(data.values[None], self.rank, axis=0)
        for factor, rows in zip(self.matrices, data.coords[1:], strict=True):
            terms *= factor.T.take(rows, axis=1)
        gram, rhs = self.grams[-1], np.array([sum_by_slice(data, term) for term in terms]).T
        if solve:
            scores[:] = self.solve_scores(gram, rhs)
        residuals = np.maximum(norms + ((scores @ gram - 2 * rhs) * scores).sum(axis=1), 0)
        statistics[:, SQUARED_NORM], statistics[:, SQUARED_RESIDUAL] = norms, residuals


def compute_relative_errors(statistics: HostArray) -> HostArray:
    """Return ``|residual| / |slice|`` for rows of `SliceFit.statistics`; 0 for a blank slice."""
    norms, residuals = statistics[..., SQUARED_NORM], statistics[..., SQUARED_RESIDUAL]
    return np.asarray(np.sqrt(np.maximum(residuals, 0) / np.where(norms == 0, np.inf, norms)))
