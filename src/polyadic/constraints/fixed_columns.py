"""Known profiles for some of the components."""

from copy import copy
from typing import Any, Self

import numpy as np

from polyadic.constraints.base import Constraint, Fixed, Unconstrained
from polyadic.constraints.sparsity import NonNegative
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.solve import multiply_gram, normalize_columns
from polyadic.model.labels import Labels


class FixedColumns(Constraint):
    """Hold the first columns of a factor at known shapes, such as pure spectra, and fit the rest.

    Those columns are returned with unit norm. `NonNegative`, `L1`, `Smooth` and `Unimodal` on the
    same mode apply to the other columns.

    Parameters
    ----------
    matrix
        I x K for the first K components, or a vector for the first. The rows of a DataArray or
        DataFrame are matched to the mode's rows by label.
    """

    sets_order = True
    applies_to_new_rows = False

    def __init__(self, matrix: Any) -> None:
        if np.ndim(matrix) == 1:
            matrix = matrix.to_pandas() if hasattr(matrix, "to_pandas") else matrix
            matrix = matrix.to_frame() if hasattr(matrix, "to_frame") else np.array(matrix)[:, None]
        self._known = Fixed(matrix)
        self._free: Constraint = Unconstrained()
        self.matrix = self._known.matrix
        if self.matrix.dtype.kind == "c":
            raise ValueError("FixedColumns needs a real matrix; Fixed accepts a complex one")

    def update(self, gram: HostArray, rhs: HostArray, previous: HostArray) -> HostArray:
        # Block coordinate descent: the scales of the known columns, and then the other columns.
        matrix = self.matrix.astype(np.float64)
        shapes, count = normalize_columns(matrix / (abs(matrix).max() or 1))[0], matrix.shape[1]
        known, free = slice(count), slice(count, None)
        factor = np.hstack([np.zeros_like(shapes), previous[:, free]])
        products = ((rhs - multiply_gram(factor, gram))[:, known] * shapes).sum(axis=0)
        scale_gram = (shapes[:, :, None] * gram[..., known, known] * shapes[:, None]).sum(axis=0)
        scales = (previous[:, known] * shapes).sum(axis=0, keepdims=True)
        factor[:, known] = shapes * NonNegative().update(scale_gram, products[None], scales)
        if count < rhs.shape[1]:
            factor[:, free] = 0
            remainder = (rhs - multiply_gram(factor, gram))[:, free]
            factor[:, free] = self._free.update(gram[..., free, free], remainder, previous[:, free])
        return factor

    def penalty(self, factor: HostArray) -> float:
        return self._free.penalty(factor[:, self.matrix.shape[1] :])

    @property
    def has_penalty(self) -> bool:
        return self._free.has_penalty

    def check(self, size: int, rank: int) -> None:
        if len(self.matrix) != size or not 0 < self.matrix.shape[1] <= rank:
            raise ValueError(
                f"FixedColumns needs {size} rows and at most {rank} columns here, not the shape "
                f"{self.matrix.shape}"
            )
        if not self.matrix.any(axis=0).all():
            raise ValueError("FixedColumns has a column of zeros; remove it")

    def bind_labels(self, labels: Labels, mode: int) -> Self:
        return type(self)(self._known.bind_labels(labels, mode).matrix)

    def bind_constraint(self, constraint: Constraint) -> Self:
        """Return a copy whose other columns satisfy ``constraint``."""
        bound = copy(self)
        bound._free = constraint
        return bound

    def __repr__(self) -> str:
        return "FixedColumns({} x {})".format(*self.matrix.shape)
