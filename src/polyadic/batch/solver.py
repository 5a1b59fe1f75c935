"""The one iteration loop. It owns extrapolation and stopping, and knows neither loss nor model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from polyadic.batch.kernels.iteration import STOP_REASONS, classify_progress, compute_momentum
from polyadic.batch.options import FitOptions
from polyadic.kernels.arrays import Array

#: A model as a list of arrays, which the solver combines linearly. A tuple in it is left as is.
type Parameters = list[Array]


class Evaluation(NamedTuple):
    """The quality of a model.

    Attributes
    ----------
    error
        The figure that is reported to the user.
    objective
        The non-negative figure that is minimised: the error with any penalties.
    resolution
        The rounding error of ``objective``.
    """

    error: float
    objective: float
    resolution: float


class Sweeper[Model](Protocol):
    """One step of an iterative method. The solver does everything else."""

    #: How many threads may call `sweep` at once to advantage.
    thread_count: int

    def pack(self, model: Model) -> Parameters:
        """Return the parameters of ``model``."""

    def unpack(self, parameters: Parameters) -> Model:
        """Return the model that has these parameters."""

    def sweep(self, points: Sequence[Parameters]) -> list[tuple[Parameters, Evaluation]]:
        """Return the result of one step from each of ``points``, which are not modified."""


@dataclass(eq=False)
class SolverState:
    """All that is needed to resume the iteration from one start.

    Attributes
    ----------
    step_count
        The number of accepted sweeps since the momentum was last reset.
    history, objectives
        The error after every sweep, and the objective after every accepted one.
    start_index
        The start that this state descends from.
    """

    current: Parameters
    previous: Parameters
    start_index: int = 0
    evaluation: Evaluation = Evaluation(1.0, math.inf, 0.0)  # noqa: RUF009 - immutable
    step_count: int = 0
    history: list[float] = field(default_factory=list)
    objectives: list[float] = field(default_factory=list)
    stop_reason: str = "max_sweeps"

    @property
    def objective(self) -> float:
        """The objective of ``current``."""
        return self.evaluation.objective


@dataclass(frozen=True)
class Solver[Model]:
    """Nesterov-accelerated iteration with adaptive restart.

    After ``k`` accepted sweeps, the next starts from ``x + (k - 1) / (k + 2) (x - x_previous)``.
    If it raises the objective, it is discarded and ``k`` is reset (Mitchell, Ye and De Sterck,
    2020). With ``method="als"`` there is no extrapolation.
    """

    sweeper: Sweeper[Model]

    def create_state(self, start: Model, start_index: int = 0) -> SolverState:
        """Return the state before the first sweep from ``start``."""
        parameters = self.sweeper.pack(start)
        return SolverState(parameters, parameters, start_index)

    def get_model(self, state: SolverState) -> Model:
        """Return the current model of ``state``."""
        return self.sweeper.unpack(state.current)

    def solve(self, start: Model, options: FitOptions) -> SolverState:
        """Return the final state of an iteration from ``start``."""
        state = self.create_state(start)
        self.advance([state], options)
        return state

    def advance(self, states: Sequence[SolverState], options: FitOptions) -> None:
        """Sweep ``states`` together until each stops; ``max_sweeps`` includes earlier sweeps."""
        is_accelerated = options.method == "auto"
        while states := [state for state in states if not _update_stop_reason(state, options)]:
            points = [_extrapolate(s) if is_accelerated else s.current for s in states]
            for state, point, result in zip(
                states, points, self.sweeper.sweep(points), strict=True
            ):
                parameters, evaluation = result
                limit = state.evaluation.objective + evaluation.resolution
                if point is state.current or evaluation.objective <= limit:
                    state.previous, state.current = state.current, parameters
                    state.evaluation, state.step_count = evaluation, state.step_count + 1
                    state.objectives.append(evaluation.objective)
                else:
                    state.step_count = 0
                state.history.append(state.evaluation.error)
                if options.callback and options.callback(len(state.history), state.history[-1]):
                    state.stop_reason = "callback"


def _extrapolate(state: SolverState) -> Parameters:
    if not (momentum := compute_momentum(state.step_count)):
        return state.current
    pairs = zip(state.current, state.previous, strict=True)
    return [
        new if new is old or isinstance(new, tuple) else new + momentum * (new - old)
        for new, old in pairs
    ]


def _update_stop_reason(state: SolverState, options: FitOptions) -> bool:
    """Set ``state.stop_reason`` and return True if the iteration should stop."""
    if state.stop_reason == "callback":
        return True
    objectives, resolution = state.objectives, state.evaluation.resolution
    tol = options.tol if state.history else 0.0  # A state with a cleared history sweeps again.
    reason = classify_progress(
        objectives, len(objectives), resolution, tol, options.slow_stop_sweeps
    )
    state.stop_reason = STOP_REASONS[reason]
    return bool(reason) or len(state.history) >= options.max_sweeps
