"""Constraints that produce exact zeros."""

import math
from dataclasses import dataclass

import numpy as np

from polyadic.checks import validate_float
from polyadic.constraints.base import Constraint, compute_column_scales
from polyadic.constraints.device_shrinkage import shrink_on_device
from polyadic.kernels.arrays import Array, HostArray, get_namespace


@dataclass(frozen=True)
class Shrinkage(Constraint):
    """`L1`, `NonNegative` or both: soft thresholding with the lower bound ``floor``."""

    strength: float = 0.0
    floor: float = -math.inf

    def update(self, gram: Array, rhs: Array, previous: Array) -> Array:
        if not isinstance(rhs, np.ndarray):
            costs = self._compute_costs(gram, previous) if self.strength else None
            return shrink_on_device(gram, rhs, previous, costs, self.floor)
        from polyadic.kernels.compiled.solvers import run_hals

        costs = self._compute_costs(gram, previous)
        grams = np.ascontiguousarray(gram.T).reshape(len(costs) ** 2, -1)
        factor = np.array(previous.T, order="C")
        run_hals(grams, np.ascontiguousarray(rhs.T), factor, costs, self.floor)
        return factor.T

    def _compute_costs(self, gram: Array, factor: Array) -> Array:
        return self.compute_thresholds(factor) * compute_column_scales(gram)

    def compute_thresholds(self, factor: Array) -> Array:
        """Return each column's soft threshold, which is always below its largest entry."""
        xp = get_namespace(factor)
        if not self.strength:
            return xp.zeros_like(factor[0])
        rms = ((factor * factor).sum(0) / len(factor)) ** 0.5
        return xp.minimum(self.strength * rms, 0.9 * xp.max(abs(factor), axis=0))

    def apply_thresholds(self, target: HostArray, thresholds: HostArray) -> HostArray:
        """Return the proximal point of ``target``."""
        return np.asarray(np.maximum(target - target.clip(-thresholds, thresholds), self.floor))

    def penalty(self, factor: Array) -> Array:
        return self.compute_thresholds(factor) @ abs(factor).sum(0) if self.strength else 0.0


@dataclass(frozen=True)
class NonNegative(Constraint):
    """Keep every entry of the factor at or above zero, by hierarchical ALS (HALS).

    References
    ----------
    Cichocki and Phan (2009), "Fast local algorithms for large scale nonnegative matrix and tensor
    factorizations".
    """

    on_device = is_columnwise = is_rowwise = True
    hals_floor = 0.0

    def update(self, gram: Array, rhs: Array, previous: Array) -> Array:
        return Shrinkage(floor=0.0).update(gram, rhs, previous)


@dataclass(frozen=True)
class L1(Constraint):
    """Make a factor sparse, by the lasso penalty ``strength rms(a) |a|_1`` on each column ``a``.

    Parameters
    ----------
    strength
        Entries below about this fraction of their column's root mean square become zero, and the
        others shrink by as much. The useful range is 0.01 to 1.

    References
    ----------
    Friedman, Hastie, Höfling and Tibshirani (2007), "Pathwise coordinate optimization".
    """

    strength: float = 0.1
    sign_free = on_device = is_columnwise = is_rowwise = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "strength", validate_float("L1's strength", self.strength, 0))

    def update(self, gram: Array, rhs: Array, previous: Array) -> Array:
        return Shrinkage(self.strength).update(gram, rhs, previous)

    def penalty(self, factor: Array) -> Array:
        return Shrinkage(self.strength).penalty(factor)
