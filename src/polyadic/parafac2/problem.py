"""The scaled data of a PARAFAC2 fit, its compression, and exact projections."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from polyadic.batch.problem import Iterate
from polyadic.batch.solver import Evaluation
from polyadic.kernels.arrays import Array, HostArray
from polyadic.parafac2.samples import Samples, create_offsets, repeat_rows, split_rows
from polyadic.tensors.dense import DenseTensor

#: A relative squared error below this has too few digits if it comes from the normal equations.
MIN_INDIRECT_SQUARED_ERROR = 1e-8
#: The rounding error of a relative squared error from the normal equations.
_INDIRECT_RESOLUTION = 2e-15
#: That of a relative error from the residual; the polar factors come from Gram matrices.
_DIRECT_RESOLUTION = 1e-11


@dataclass(frozen=True, eq=False)
class StackedData:
    """Stacked samples in which missing cells hold estimates.

    Attributes
    ----------
    squared_norm
        That of the observed cells, before any compression.
    missing
        The row indices and the column indices of the missing cells.
    unit
        The samples are ``unit * values``.
    column_basis
        If not None, ``values`` holds coordinates in this orthonormal basis of the columns.
    """

    values: HostArray
    offsets: HostArray
    squared_norm: float
    missing: tuple[HostArray, ...]
    unit: float = 1.0
    column_basis: HostArray | None = None
    is_compressed: bool = False

    def __post_init__(self) -> None:
        self.values.flags.writeable = False  # One compiled signature serves all data.

    @classmethod
    def from_samples(cls, samples: Samples) -> StackedData:
        """Scale the samples by a power of two, and fill missing cells with the column means."""
        is_missing = np.isnan(samples.values)
        values = np.where(is_missing, 0.0, samples.values)
        unit = math.ldexp(0.5, math.frexp(max(values.max(), -values.min()))[1])
        values /= unit
        squared_norm = float(np.vdot(values, values))
        missing = np.divmod(np.flatnonzero(is_missing), values.shape[1])  # Faster than `nonzero`.
        if len(missing[0]):
            means = values.sum(axis=0) / np.maximum((~is_missing).sum(axis=0), 1)
            values[missing] = means[missing[1]] * ~is_missing.all(axis=1)[missing[0]]
        return cls(values, samples.offsets, squared_norm, missing, unit)

    @property
    def is_complete(self) -> bool:
        """Whether every cell is observed."""
        return not len(self.missing[0])

    def fill_missing(self, estimates: HostArray) -> StackedData:
        """Return the data with ``estimates`` in the missing cells."""
        if self.is_complete:
            return self
        values = self.values.copy()
        values[self.missing] = estimates
        return replace(self, values=values)

    def estimate_missing(self, rows: HostArray, loadings: HostArray) -> HostArray:
        """Return the missing cells of ``rows @ loadings.T``."""
        return np.empty(0) if self.is_complete else np.asarray(rows @ loadings.T)[self.missing]

    def compute_column_basis(self, width: int) -> HostArray:
        """Return up to ``width`` leading right singular vectors, or a smaller identity."""
        if self.values.shape[1] <= width:
            return np.eye(self.values.shape[1])
        return DenseTensor(self.values).compute_singular_vectors(1, width)

    def reduce_loadings(self, loadings: HostArray) -> HostArray:
        """Return the coordinates of ``loadings`` in `column_basis`."""
        return loadings if self.column_basis is None else self.column_basis.T @ loadings

    def compress(self, column_basis: HostArray) -> StackedData:
        """Project the columns, and replace each tall sample by its triangular QR factor."""
        width = column_basis.shape[1]
        blocks = split_rows(self.values @ column_basis, self.offsets)
        blocks = [np.linalg.qr(block, "r") if len(block) > width else block for block in blocks]
        return replace(
            self,
            values=np.concatenate(blocks),
            offsets=create_offsets(map(len, blocks)),
            column_basis=column_basis,
            is_compressed=True,
        )

    def compute_squared_residuals(self, rows: HostArray, loadings: HostArray) -> HostArray:
        """Return each sample's squared residual from ``rows @ loadings.T``, on observed cells."""
        residual = rows @ loadings.T
        residual -= self.values
        residual[self.missing] = 0
        return np.add.reduceat(np.vecdot(residual, residual), self.offsets[:-1])

    def compute_bases(self, iterate: Iterate) -> HostArray:
        """Return the stacked ``P_k`` that fit best, orthonormal to rounding."""
        weights, (scores, coordinates, loadings) = iterate
        scaled = (self.values @ loadings) * repeat_rows(scores * weights, self.offsets)
        return orthonormalize_samples(scaled @ coordinates.T, self.offsets)

    def create_evaluation(self, squared: float, penalty: float, *, is_direct: bool) -> Evaluation:
        """Return the evaluation of a squared residual, which ``is_direct`` if summed by cell."""
        squared, penalty = (max(term, 0) / (self.squared_norm or 1) for term in (squared, penalty))
        objective = math.sqrt(squared + penalty)
        resolution = _INDIRECT_RESOLUTION / max(objective, 1e-8)
        resolution = _DIRECT_RESOLUTION if is_direct else resolution
        return Evaluation(math.sqrt(squared), objective, resolution)


class ProjectedTensor(DenseTensor):
    """The stack of ``P_k' X_k``. Its norm and residuals are those of the whole data."""

    def __init__(self, data: StackedData, bases: HostArray) -> None:
        pairs = zip(*(split_rows(a, data.offsets) for a in (bases, data.values)), strict=True)
        super().__init__(np.array([p.T @ x for p, x in pairs]), math.sqrt(data.squared_norm))
        self._data, self._bases = data, bases

    def compute_residual(self, factors: Sequence[Array], observed: object = None) -> float:
        scores, coordinates, loadings = factors
        rows = self._bases @ coordinates * repeat_rows(scores, self._data.offsets)
        return math.sqrt(self._data.compute_squared_residuals(rows, loadings).sum())


def orthonormalize_samples(stacked: HostArray, offsets: HostArray) -> HostArray:
    """Return the polar factor of each sample, by one batched SVD for each length."""
    result, row_counts = np.empty_like(stacked), np.diff(offsets)
    for row_count in np.unique(row_counts):
        rows = offsets[:-1][row_counts == row_count, None] + np.arange(row_count)
        left, _, right = np.linalg.svd(stacked[rows], full_matrices=False)
        result[rows] = left @ right
    return result
