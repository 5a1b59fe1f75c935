"""The ADMM adapter, which turns any proximal operator into a constraint."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial

import numpy as np

from polyadic.constraints.base import Constraint, compute_column_scales
from polyadic.constraints.smooth import Smooth
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.solve import multiply_gram

#: The ADMM steps at each step length, and the ratio between successive lengths.
STEP_COUNT, LENGTH_RATIO = 10, 8


@dataclass(frozen=True)
class Proximal(Constraint):
    """A constraint defined by a projection or another proximal operator, solved by ADMM.

    Parameters
    ----------
    project
        Maps an I x R matrix to the nearest one that satisfies the constraint.
    scale_free, sign_free
        See `Constraint`. By default the factor is returned exactly as ``project`` returned it.

    References
    ----------
    Huang, Sidiropoulos and Liavas (2016), "A flexible and efficient algorithmic framework for
    constrained matrix and tensor factorization".

    Examples
    --------
    >>> between_0_and_1 = Proximal(lambda factor: factor.clip(0, 1))
    """

    project: Callable[[HostArray], HostArray]
    _: KW_ONLY
    scale_free: bool = False
    sign_free: bool = False

    def update(self, gram: HostArray, rhs: HostArray, previous: HostArray) -> HostArray:
        return run_admm(gram, rhs, previous, lambda target, _: self.project(target))


def run_admm(
    gram: HostArray,
    rhs: HostArray,
    previous: HostArray,
    project: Callable[[HostArray, float], HostArray],
    smooth: Smooth | None = None,
    *,
    is_columnwise: bool = False,
) -> HostArray:
    """Alternate ``project(target, step_length)`` with a least-squares step penalised by ``smooth``.

    This is ADMM in Douglas-Rachford form, whose one variable is the sum of primal and scaled dual.
    ``is_columnwise`` states that ``project`` treats each column alone and uses the step length.
    """
    scales = compute_column_scales(gram)
    rho = scales if is_columnwise else np.full_like(scales, scales.mean())

    def create_step(length: float) -> Callable[[HostArray], HostArray]:
        damped = gram + np.diag(rho / length)
        if smooth:
            solve = smooth.create_solver(damped, len(rhs), scales)
        else:
            solve = partial(multiply_gram, gram=np.linalg.inv(damped))

        def take_step(point: HostArray) -> HostArray:
            factor = project(point, length)
            return np.asarray(point - factor + solve(rhs + rho / length * (2 * factor - point)))

        return take_step

    gradient = multiply_gram(previous, gram) - rhs
    if smooth:
        gradient += smooth.compute_gradient(previous) * scales
    # With the gradient as the dual, an optimal `previous` is a fixed point, so no state is kept.
    point, length, min_length, step = previous - gradient / rho, 1.0, 1.0, create_step(1.0)
    # A strong penalty makes that dual huge wherever projection has left a corner. The dual then
    # starts from zero instead, and the step length decreases to suit the penalty's curvature.
    if smooth and np.linalg.norm(step(point) - point) > np.linalg.norm(step(previous) - previous):
        point, min_length = previous, 1 / (1 + smooth.curvature_bound) if is_columnwise else length
    while True:
        for _ in range(STEP_COUNT):
            point = step(point)
        factor = project(point, length)
        if length / LENGTH_RATIO < min_length:
            return factor
        point, length = factor + (point - factor) / LENGTH_RATIO, length / LENGTH_RATIO
        step = create_step(length)
