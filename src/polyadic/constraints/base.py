"""The Constraint protocol, and the constraints that need no solver."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from polyadic.kernels.arrays import Array, HostArray, get_namespace, to_host
from polyadic.kernels.solve import solve_normal_equations
from polyadic.model.labels import Labels

#: `Constraint.solve` stops after this many updates, or once this many have not reduced the step.
_MAX_UPDATES, _STALL_UPDATES = 2000, 20


class Constraint(ABC):
    """An update of one factor. Subclass it and implement `update` to define your own.

    Attributes
    ----------
    scale_free
        Whether a column may be multiplied by any positive number. If not, the factor is
        returned as `update` left it, and the other modes carry the scale.
    sign_free
        Whether a column may be negated.
    on_device
        Whether `update` and `penalty` also accept PyTorch and CuPy arrays. If not, they receive
        NumPy copies when the data is on a GPU.
    is_columnwise
        Whether it holds for each column alone, so that components may be dropped or replaced.
    is_rowwise
        Whether it is meaningful for a single row, as in `CPModel.transform` of one sample.
    applies_to_new_rows
        Whether `CPModel.transform` applies it.
    is_fixed
        Whether the factor is never updated, and equals the attribute ``matrix``.
    sets_order
        Whether it fixes the order of the components, which are otherwise sorted by weight.
    supports_complex
        Whether it has a meaning for a complex factor, and `update` accepts complex arrays.
    hals_floor
        If not None, `update` is least squares with this lower bound (0 or minus infinity) on each
        entry, so a compiled sweep may replace it.

    Examples
    --------
    >>> class ZeroMean(Constraint):
    ...     sign_free = True
    ...
    ...     def update(self, gram, rhs, previous):
    ...         return np.linalg.solve(gram, (rhs - rhs.mean(axis=0)).T).T
    """

    scale_free: bool = True
    sign_free: bool = False
    on_device: bool = False
    is_columnwise: bool = False
    is_rowwise: bool = False
    applies_to_new_rows: bool = True
    is_fixed: bool = False
    sets_order: bool = False
    supports_complex: bool = False
    hals_floor: float | None = None
    matrix: Any

    def __init_subclass__(cls) -> None:
        if "update" in vars(cls) and "hals_floor" not in vars(cls):
            cls.hals_floor = None

    @abstractmethod
    def update(self, gram: HostArray, rhs: HostArray, previous: HostArray) -> HostArray:
        """Return the I x R factor with the lowest cost that satisfies the constraint.

        Row ``a_i`` costs ``a_i' gram a_i - 2 rhs_i' a_i``. ``gram`` is R x R, or I x R x R with
        one per row when cells are missing. ``previous`` is an initial guess that may violate the
        constraint. No argument may be modified.
        """

    def penalty(self, factor: HostArray) -> float:
        """Return what ``factor`` adds to the squared error when other modes have unit columns."""
        return 0.0

    def check(self, size: int, rank: int) -> None:  # noqa: B027 - optional for subclasses
        """Raise ValueError if no ``size`` x ``rank`` factor can satisfy the constraint."""

    def solve(self, gram: HostArray, rhs: HostArray) -> HostArray:
        """Repeat `update` from the unconstrained solution until the factor converges."""
        factor: HostArray = solve_normal_equations(gram, rhs)
        steps: list[float] = []
        while len(steps) < _MAX_UPDATES:
            factor, previous = self.update(gram, rhs, factor), factor
            steps.append(float(np.linalg.norm(factor - previous)))
            is_stalled = len(steps) > _STALL_UPDATES and steps[-1] >= steps[-_STALL_UPDATES]
            if is_stalled or steps[-1] <= 1e-12 * np.linalg.norm(factor):
                break
        return factor

    def bind_labels(self, labels: Labels, mode: int) -> Self:
        """Return the constraint for ``mode`` of data with these labels."""
        return self

    @property
    def has_penalty(self) -> bool:
        """Whether `penalty` can be non-zero."""
        return type(self).penalty is not Constraint.penalty

    @property
    def is_unconstrained(self) -> bool:
        """Whether `update` is plain least squares."""
        return self.hals_floor == -math.inf


class Unconstrained(Constraint):
    """Plain least squares."""

    sign_free = on_device = is_columnwise = is_rowwise = supports_complex = True
    hals_floor = -math.inf

    def update(self, gram: Array, rhs: Array, previous: Array) -> Array:
        return solve_normal_equations(gram, rhs)

    def solve(self, gram: Array, rhs: Array) -> Array:
        return solve_normal_equations(gram, rhs)


class Fixed(Constraint):
    """Hold a factor at ``matrix``, such as known spectra. It sets the order of the components.

    Parameters
    ----------
    matrix
        I x R. The rows of a DataArray or DataFrame are matched to the mode's rows by label.
    """

    is_fixed = sets_order = supports_complex = True
    scale_free = applies_to_new_rows = False

    def __init__(self, matrix: Any) -> None:
        self.matrix = np.array(
            to_host(matrix.data if isinstance(getattr(matrix, "labels", None), Labels) else matrix)
        )
        is_finite = self.matrix.dtype.kind in "biufc" and np.isfinite(self.matrix).all()
        if self.matrix.ndim != 2 or not is_finite:
            raise ValueError("Fixed needs a matrix of finite numbers, with a column per component")
        self.labels = Labels.from_data(matrix, 2)

    def update(self, gram: HostArray, rhs: HostArray, previous: HostArray) -> HostArray:
        return np.asarray(self.matrix, np.result_type(self.matrix, np.float64))

    def check(self, size: int, rank: int) -> None:
        if self.matrix.shape != (size, rank):
            raise ValueError(f"Fixed needs shape {(size, rank)} here, not {self.matrix.shape}")

    def bind_labels(self, labels: Labels, mode: int) -> Self:
        name, dims = labels.dims[mode], self.labels.dims
        axis = int(name is not None and dims[0] != name == dims[1])
        if dims[axis] not in (None, name) and dims[axis] in labels.dims:
            raise ValueError(
                f"the rows of the Fixed matrix for {labels.get_mode_name(mode)} are labelled "
                f"as {dims[axis]!r}; give it for that mode, or remove its labels"
            )
        rows = labels.match_rows(mode, self.labels.coords[axis], "the Fixed matrix")
        matrix = self.matrix.T if axis else self.matrix
        return self if rows is None and not axis else type(self)(matrix[rows].reshape(matrix.shape))

    def __repr__(self) -> str:
        return "Fixed({} x {})".format(*self.matrix.shape)


@dataclass(frozen=True)
class Unsaved(Constraint):
    """The placeholder for a user-defined constraint in a loaded model."""

    name: str

    def update(self, gram: HostArray, rhs: HostArray, previous: HostArray) -> HostArray:
        raise ValueError(
            f"the constraint {self.name} is code, which a saved file does not hold; "
            "put it back in `constraints` first"
        )


def compute_column_scales(gram: Array) -> Array:
    """Return the diagonal of a Gram matrix, or its mean over a stack, with 0 replaced by 1.

    Penalties are multiplied by it, so that moving norm to another mode does not reduce them.
    """
    diagonal = gram.diagonal(0, -2, -1)
    scales = diagonal.mean(axis=0) if gram.ndim == 3 else diagonal
    return get_namespace(gram).where(scales > 0, scales, 1.0)
