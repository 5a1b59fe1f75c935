"""The options of a batch fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class FitOptions:
    """The options of `polyadic.cp`, which documents them.

    Attributes
    ----------
    slow_stop_sweeps
        Beyond this many sweeps, the tolerance grows with their number.
    """

    method: str = "auto"
    n_starts: int | None = None
    max_sweeps: int = 1000
    tol: float = 1e-6
    seed: int = 0
    callback: Callable[[int, float], object] | None = None
    slow_stop_sweeps: float = math.inf

    def limit_for_search(self, max_sweeps: int | None = None, min_tol: float = 0.0) -> FitOptions:
        """Return the options for up to ``max_sweeps`` sweeps that only prepare a start."""
        limit = min(self.max_sweeps, max_sweeps or self.max_sweeps)
        tol = max(self.tol or FitOptions.tol, min_tol)
        return replace(self, max_sweeps=limit, tol=tol, callback=None)
