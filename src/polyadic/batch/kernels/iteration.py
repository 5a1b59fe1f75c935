"""The scalar rules of `Solver`, as plain Python that the compiled sweep also compiles."""

import math
from collections.abc import Sequence

#: The results of `classify_progress`, as indices.
STOP_REASONS = ("max_sweeps", "exact", "converged", "slow")


def compute_momentum(step_count: int) -> float:
    """Return Nesterov's coefficient after ``step_count`` accepted sweeps."""
    return max(step_count - 1, 0) / (step_count + 2)


def estimate_resolution(squared_error: float, epsilon: float) -> float:
    """Return the rounding error of a relative error that was computed from normal equations.

    It is 0 if cancellation has left too few digits, so that the error must be recomputed.
    """
    return 0.0 if squared_error < 100 * epsilon**0.75 else epsilon / math.sqrt(squared_error)


def classify_progress(
    objectives: Sequence[float], count: int, resolution: float, tol: float, slow_stop_sweeps: float
) -> int:
    """Return the index in `STOP_REASONS` for the first ``count`` objectives; 0 means to continue.

    It tests the mean change over the last quarter of the run, which outlasts a short plateau.
    """
    if not count or not tol:
        return 0
    objective = objectives[count - 1]
    if objective <= 20 * resolution:
        return 1
    window = min(max(2, count // 4), count - 1)
    change = abs(objectives[count - 1 - window] - objective)
    threshold = window * (tol * objective + resolution)
    if window and change <= threshold:
        return 2
    overrun = count / slow_stop_sweeps
    return 3 if window > 1 and overrun >= 1 and change <= 5 * overrun * threshold else 0
