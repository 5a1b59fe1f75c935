"""The ALS sweep in one compiled call, for a small dense tensor or a compressed one."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import nan

import numpy as np

from polyadic.batch.kernels.sweep import iterate_start, prepare_sweep_data, sweep_starts
from polyadic.batch.options import FitOptions
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.solver import Evaluation, Parameters, Solver, SolverState
from polyadic.constraints.composition import describe_compiled_update
from polyadic.kernels.compiled.packed import pack_factors, unpack_factors
from polyadic.kernels.threads import get_thread_count
from polyadic.tensors.tucker import split_core

#: One compiled call makes at most this many sweeps, since it cannot be interrupted.
MAX_SWEEPS_PER_CALL = 1000


class CompiledSweeper:
    """Computes what `AlsSweeper` does, for fixed factors and for lower bounds and `Smooth`.

    Its parameters are one vector: the packed factors, followed by the weights.
    """

    def __init__(self, problem: FitProblem) -> None:
        self._problem, self.thread_count = problem, get_thread_count()
        core, bases = split_core(problem.tensor)
        updates = [describe_compiled_update(c) or (nan, None) for c in problem.constraints]
        floors, bands = np.array([floor for floor, _ in updates]), None
        if any(smooth for _, smooth in updates):
            pairs = zip(updates, problem.tensor.shape, strict=True)
            bands = np.concatenate(
                [s.compute_bands(n) if s else np.zeros((3, n)) for (_, s), n in pairs], axis=None
            )
        array = core.get_host_array()
        assert array is not None
        data = prepare_sweep_data(array, bases, problem.tensor.shape, floors, bands)
        self._arguments = data, problem.tensor.norm**2

    def pack(self, model: Iterate) -> Parameters:
        return [pack_factors([*model.factors, model.weights])]

    def unpack(self, parameters: Parameters) -> Iterate:
        (packed,), shape = parameters, self._problem.tensor.shape
        rank = len(packed) // (sum(shape) + 1)
        return Iterate(packed[-rank:], unpack_factors(packed, shape, rank))

    def sweep(self, points: Sequence[Parameters]) -> list[tuple[Parameters, Evaluation]]:
        packed = np.array([point[0] for point in points])
        squares = sweep_starts(*self._arguments, packed).tolist()
        evaluate, unpack = self._problem.evaluate, self.unpack
        return [([row], evaluate(s, [row], unpack)) for row, s in zip(packed, squares, strict=True)]

    def iterate(self, state: SolverState, options: FitOptions) -> bool:
        """Advance ``state`` in one compiled call, and return whether that call ran to its limit."""
        limit, count = options.max_sweeps - len(state.history), len(state.objectives)
        if limit <= 0 or self._problem.penalized_modes or state.stop_reason == "callback":
            return False
        history = np.empty(min(limit, MAX_SWEEPS_PER_CALL))
        objectives = np.concatenate([state.objectives, history])
        points = np.array([*state.current, *state.previous])
        tolerances = float(options.tol), float(options.slow_stop_sweeps), self._problem.epsilon
        state.step_count, resolution, new_count, sweep_count = iterate_start(
            *self._arguments,
            points,
            state.step_count,
            state.evaluation.resolution,
            objectives,
            count,
            history,
            (*tolerances, options.method == "auto"),
        )
        if sweep_count:
            state.current, state.previous = [points[0]], [points[1]]
            state.history += history[:sweep_count].tolist()
            state.objectives += objectives[count:new_count].tolist()
            state.evaluation = Evaluation(state.history[-1], state.history[-1], resolution)
        return sweep_count == MAX_SWEEPS_PER_CALL


@dataclass(frozen=True)
class CompiledSolver(Solver[Iterate]):
    """A `Solver` that makes runs of sweeps without returning to Python, which holds the GIL.

    Callbacks and nearly exact fits are left to the general loop.
    """

    sweeper: CompiledSweeper

    def advance(self, states: Sequence[SolverState], options: FitOptions) -> None:
        for state in states:
            while not options.callback and self.sweeper.iterate(state, options):
                pass
        super().advance(states, options)
