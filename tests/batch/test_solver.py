"""The solver and successive halving, on a problem that is neither CP nor least squares."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from polyadic.batch.multistart import run_successive_halving
from polyadic.batch.options import FitOptions
from polyadic.batch.solver import Evaluation, Solver


def compute_double_well(x):
    return (x**2 - 1) ** 2 + 0.3 * x + 1


class GradientSweeper:
    """Gradient descent on a tilted double well, whose deeper minimum is near -1."""

    thread_count = 2

    def pack(self, model):
        return [np.array(model, float)]

    def unpack(self, parameters):
        return float(parameters[0])

    def sweep(self, points):
        steps = [x - 0.002 * (4 * x * (x**2 - 1) + 0.3) for (x,) in points]
        return [([x], Evaluation(*[float(compute_double_well(x))] * 2, 1e-16)) for x in steps]


SOLVER = Solver(GradientSweeper())


@pytest.mark.parametrize("method", ["auto", "als"])
def test_a_resumed_state_continues_bit_for_bit(method):
    resumed = SOLVER.solve(2.0, FitOptions(method, max_sweeps=7, tol=0))
    options = FitOptions(method, max_sweeps=60, tol=0)
    SOLVER.advance([resumed], options)
    assert resumed.history == SOLVER.solve(2.0, options).history


def test_extrapolation_needs_fewer_sweeps_and_never_raises_the_objective():
    fast, plain = (SOLVER.solve(2.0, FitOptions(m, tol=1e-10)) for m in ("auto", "als"))
    assert (np.diff(fast.history) <= 1e-16).all()
    assert fast.stop_reason == "converged"
    assert len(fast.history) < len(plain.history) / 3


def test_successive_halving_finds_the_deeper_minimum():
    states = [SOLVER.create_state(start) for start in [*np.linspace(0.5, 2, 11), -0.7]]
    best = run_successive_halving(SOLVER, states, FitOptions(tol=1e-12))
    expected = minimize_scalar(compute_double_well, bounds=(-2, 0)).x
    assert SOLVER.get_model(best) == pytest.approx(expected, abs=1e-3)
