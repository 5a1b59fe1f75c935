"""Rows that are proportions."""

from dataclasses import dataclass

import numpy as np

from polyadic.constraints.base import Constraint
from polyadic.kernels.arrays import HostArray


@dataclass(frozen=True)
class Simplex(Constraint):
    """Make each row of the factor non-negative with a sum of one, as abundances or fractions are.

    Each row is the exact solution of a fully constrained least-squares (FCLS) problem,
    ``min |x_i - B a_i|^2`` over ``a_i >= 0`` and ``sum(a_i) = 1``, by an active-set method. The
    factor's columns are not normalised, so the weights and the other modes carry the scale.

    References
    ----------
    Heinz and Chang (2001), "Fully constrained least squares linear spectral mixture analysis
    method for material quantification in hyperspectral imagery".

    Examples
    --------
    >>> Simplex().solve(np.eye(3), np.array([[0.9, 0.5, -1.0]]))
    array([[0.7, 0.3, 0. ]])
    """

    scale_free = False
    is_rowwise = True

    def update(self, gram: HostArray, rhs: HostArray, previous: HostArray) -> HostArray:
        from polyadic.constraints.kernels.simplex import solve_simplex_rows

        factor = _normalize_rows(previous.clip(0))
        grams, rhs = (np.require(a, np.float64, ["C", "W"]) for a in (gram, rhs))
        solve_simplex_rows(grams.reshape(-1, *gram.shape[-2:]), rhs, factor)
        return _normalize_rows(factor)

    def solve(self, gram: HostArray, rhs: HostArray) -> HostArray:
        return self.update(gram, rhs, np.ones(rhs.shape))


def _normalize_rows(factor: HostArray) -> HostArray:
    """Return the non-negative ``factor`` with rows that sum to one; a zero row becomes uniform."""
    sums = factor @ np.ones((factor.shape[1], 1))
    result = np.full(factor.shape, 1 / factor.shape[1])
    np.divide(factor, sums, out=result, where=sums > 0)
    return result
