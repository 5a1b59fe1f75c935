"""Least squares on the probability simplex, by a primal active-set method for each row."""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.kernels.compiled.solvers import MIN_PIVOT

#: A row stops after this many steps per component. Each step lowers its cost.
MAX_STEPS_PER_COMPONENT = 10
#: A Lagrange multiplier below this fraction of the gradient's terms is rounding error.
MULTIPLIER_TOLERANCE = 1e-13


@compile_kernel
def solve_simplex_rows(grams: HostArray, rhs: HostArray, factor: HostArray) -> None:
    """Minimise ``a' G a / 2 - rhs_i' a`` over ``a >= 0``, ``sum(a) = 1`` for each row, in place.

    ``grams`` is 1 x R x R or I x R x R. The rows of ``factor`` are feasible starting points.
    """
    size, rank = factor.shape
    support, system = np.empty(rank, np.int64), np.empty((rank, rank + 1))
    gradient, step = np.empty(rank), np.empty(rank)
    for i in range(size):
        g, is_stationary = min(i, len(grams) - 1), False
        for _ in range(2 * MAX_STEPS_PER_COMPONENT * rank):
            count, entering = 0, _update_gradient(grams, g, rhs, factor, i, gradient)
            if is_stationary and entering < 0:
                break
            for r in range(rank):
                if factor[i, r] > 0 or (is_stationary and r == entering):
                    support[count], count = r, count + 1
            _compute_step(grams, g, gradient, support, count, system, step)
            length, blocking = 1.0, -1
            for k in range(count):
                if factor[i, support[k]] < -length * step[k]:
                    length, blocking = factor[i, support[k]] / -step[k], k
            if length == 0:
                break
            for k in range(count):
                value = max(factor[i, support[k]] + length * step[k], 0.0)
                factor[i, support[k]] = 0.0 if k == blocking else value
            is_stationary = blocking < 0


@compile_kernel
def _update_gradient(
    grams: HostArray, g: int, rhs: HostArray, factor: HostArray, i: int, gradient: HostArray
) -> int:
    """Set the gradient of row ``i``; return its zero entry of most negative multiplier, or -1."""
    level, magnitude = 0.0, 0.0
    for r in range(len(gradient)):
        product = 0.0
        for s in range(len(gradient)):
            product += grams[g, r, s] * factor[i, s]
        gradient[r] = product - rhs[i, r]
        level += factor[i, r] * gradient[r]  # At a stationary point, the gradient on the support.
        magnitude += factor[i, r] * (abs(product) + abs(rhs[i, r]))
    entering, lowest = -1, level - MULTIPLIER_TOLERANCE * magnitude
    for r in range(len(gradient)):
        if factor[i, r] == 0 and gradient[r] < lowest:
            entering, lowest = r, gradient[r]
    return entering


@compile_kernel
def _compute_step(
    grams: HostArray,
    g: int,
    gradient: HostArray,
    support: HostArray,
    count: int,
    system: HostArray,
    step: HostArray,
) -> None:
    """Set ``step[:count]`` to the Newton step on ``support[:count]`` that sums to zero.

    The entry of least curvature is moved to the end of the support, and eliminated as minus the
    sum of the others. A dependent entry gets a step of zero.
    """
    last = count - 1
    for k in range(last):
        if grams[g, support[k], support[k]] < grams[g, support[last], support[last]]:
            support[k], support[last] = support[last], support[k]
    p = support[last]
    for k in range(last):
        r = support[k]
        for j in range(k, last):
            s = support[j]
            system[k, j] = grams[g, r, s] - grams[g, r, p] - grams[g, p, s] + grams[g, p, p]
        system[k, last] = gradient[p] - gradient[r]
    for k in range(last):  # Symmetric Gaussian elimination; the diagonal gets the inverse pivots.
        is_independent = system[k, k] > MIN_PIVOT * grams[g, support[k], support[k]]
        system[k, k] = 1 / system[k, k] if is_independent else 0.0
        for j in range(k + 1, last):
            ratio = system[k, j] * system[k, k]
            for m in range(j, count):
                system[j, m] -= ratio * system[k, m]
    step[last] = 0.0
    for k in range(last - 1, -1, -1):
        value = system[k, last]
        for j in range(k + 1, last):
            value -= system[k, j] * step[j]
        step[k] = value * system[k, k]
        step[last] -= step[k]
