"""Computations that yield between their stages, so that a caller can spread them over updates."""

from collections.abc import Generator

type Stages[Result] = Generator[None, None, Result]


def run_stages[Result](stages: Stages[Result]) -> Result:
    """Run all remaining ``stages``, and return their result."""
    try:
        while True:
            next(stages)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
