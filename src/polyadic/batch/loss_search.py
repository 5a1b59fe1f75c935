"""The search for the best local minimum under any loss."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.random import Generator

from polyadic.batch import initialization
from polyadic.batch.fitting import Fitter
from polyadic.batch.loss_plan import LossPlan
from polyadic.batch.loss_problem import LossProblem, has_absent_zeros
from polyadic.batch.merging import smooth_components
from polyadic.batch.multistart import run_successive_halving
from polyadic.batch.options import FitOptions
from polyadic.batch.problem import Iterate
from polyadic.batch.search import FitResult, summarize_states
from polyadic.batch.solver import Solver, SolverState
from polyadic.batch.sweeps.newton import create_newton_solver
from polyadic.kernels.arrays import Array, HostArray, cast_array
from polyadic.kernels.compiled.sparse import evaluate_model
from polyadic.kernels.contract import reconstruct_array
from polyadic.tensors.base import Tensor
from polyadic.tensors.dense import DenseTensor
from polyadic.tensors.masked import DenseMaskedTensor, MaskedTensor
from polyadic.tensors.sparse import CooTensor

#: A larger array is never copied.
MAX_COPIED_CELLS = 1 << 25
#: The starts of a least-squares fit that only serves as a start.
LEAST_SQUARES_STARTS = 4
#: Maps the stored cells, and a function that evaluates factors at them, to new values.
type _Converter = Callable[[Array, Callable[[list[HostArray]], Array]], Array]


class LossSearch:
    """Successive halving over a least-squares start and random ones, with `NewtonSweeper`.

    Subclasses specialise it for one loss. ``problem`` may change during `fit`.
    """

    def __init__(self, problem: LossProblem, rank: int, plan: LossPlan) -> None:
        self.problem, self.rank, self.plan, self.options = problem, rank, plan, plan.options

    def fit(self, init: str | Iterate) -> FitResult:
        """Return the best model from the starts that ``init`` and ``n_starts`` call for."""
        options = self.options
        if self.plan.searches and isinstance(init, str) and init == "auto":
            found = self.search()
        else:
            starts = [self._create_start(init, k) for k in range(options.n_starts or 1)]
            found = self.compare_starts(self.prepare_starts(starts))
        solver = self.create_solver()
        # A new state has an empty history, but keeps the momentum of the search.
        state, last = solver.create_state(found.iterate), found.state
        if last.history:
            state = SolverState(last.current, last.previous, step_count=last.step_count)
        solver.advance([state], options)
        return found._replace(iterate=solver.get_model(state), state=state)

    def create_solver(self) -> Solver[Iterate]:
        """Return a solver for ``problem``."""
        return create_newton_solver(self.problem)

    def search(self) -> FitResult:
        """Return the best of the default starts, not yet converged."""
        problem, starts = self.problem, list(map(self.draw_start, range(self.plan.start_count)))
        if problem.loss == "bernoulli" and not has_absent_zeros(problem.tensor):
            # The first step of Newton's method from even odds.
            starts[0] = self.fit_least_squares(lambda values, _: 4 * values - 2) or starts[0]
        elif not problem.loss.has_link and not problem.supports_em:
            starts[0] = self.fit_least_squares() or starts[0]
        return self.compare_starts(self.prepare_starts(starts))

    def prepare_starts(self, starts: list[Iterate]) -> list[Iterate]:
        """Return ``starts``, moved into the interior of the domain of the loss."""
        if not self.problem.loss.is_nonnegative:
            return starts
        constraints = self.problem.constraints
        if not all(c.scale_free or c.is_fixed for c in constraints):
            return starts
        return [initialization.create_iterate(constraints, *smooth_components(s)) for s in starts]

    def compare_starts(self, starts: Sequence[Iterate], max_sweeps: int | None = None) -> FitResult:
        """Run successive halving over ``starts``, and return the best."""
        if len(starts) == 1:
            return FitResult(starts[0], SolverState([], []))
        solver = self.create_solver()
        states = [solver.create_state(start, index) for index, start in enumerate(starts)]
        run_successive_halving(solver, states, self.options.limit_for_search(max_sweeps))
        return summarize_states(solver, states)

    def draw_start(self, index: int) -> Iterate:
        """Return a random model on the scale of the data."""
        problem, loss, rng = self.problem, self.problem.loss, self.create_rng(index)
        rank = self.rank
        shape, is_positive = problem.tensor.shape, loss.is_nonnegative or index % 2
        factors = [
            rng.standard_normal((size, rank))
            if constraint.sign_free and not is_positive
            else rng.random((size, rank))
            for size, constraint in zip(shape, problem.constraints, strict=True)
        ]
        if loss.has_link and problem.null_model:
            for factor in factors:
                factor[:, 0] = 1
        factors = initialization.create_iterate(problem.constraints, np.ones(rank), factors).factors
        root_count = float(problem.tensor.cell_count) ** 0.5
        if loss.is_nonnegative:
            weights = np.full(rank, problem.null_model * root_count / rank)
        else:
            weights = np.full(rank, 0.1 * (root_count if loss.has_link else problem.tensor.norm))
            weights[0] = problem.null_model * root_count * loss.has_link or weights[0]
        return Iterate(weights, factors)

    def fit_least_squares(self, convert: _Converter | None = None) -> Iterate | None:
        """Return a quick unweighted fit of the data, or of its conversion if it is in memory."""
        constraints, rank = self.problem.constraints, self.rank
        tensor = _convert_cells(self.problem.tensor, convert) if convert else self.problem.tensor
        if tensor is None:
            return None
        fitter = Fitter(tensor, tuple((constraint,) for constraint in constraints), rank)
        options = FitOptions("auto", LEAST_SQUARES_STARTS, 100, 1e-4, self.options.seed)
        weights, factors = fitter.fit_draft(rank, options).to_host()
        return initialization.create_iterate(constraints, weights, factors)

    def create_rng(self, stream: int) -> Generator:
        """Return the generator of one start."""
        return np.random.default_rng([self.options.seed, stream])

    def _create_start(self, init: str | Iterate, index: int) -> Iterate:
        if isinstance(init, Iterate) and not index:
            return init
        start, problem = self.draw_start(index), self.problem
        if index or init != "svd":
            return start
        vectors = initialization.compute_mode_vectors(problem, self.rank, exact=False)
        _, factors = initialization.create_svd_start(
            problem, vectors, self.rank, self.create_rng(0)
        )
        return Iterate(abs(start.weights), factors)


def _convert_cells(tensor: Tensor, convert: _Converter) -> Tensor | None:
    """Return a copy with converted stored cells, unless the data is on disk or too large."""
    values = tensor.values if isinstance(tensor, MaskedTensor) else tensor
    converted: Tensor
    if isinstance(values, CooTensor):
        entries = convert(values.entries, partial(evaluate_model, values.coords))
        converted = CooTensor(values.coords, entries.astype(values.dtype), tensor.shape)
    elif isinstance(values, DenseTensor) and tensor.cell_count <= MAX_COPIED_CELLS:
        array = convert(values.array, lambda f: reconstruct_array(list(map(tensor.to_device, f))))
        if isinstance(tensor, DenseMaskedTensor):
            array = array * tensor.pattern.array
        converted = DenseTensor(cast_array(array, values.array.dtype))
    else:
        return None
    is_masked = isinstance(tensor, MaskedTensor)
    return tensor.create_like(converted, tensor.pattern) if is_masked else converted  # type: ignore[attr-defined]
