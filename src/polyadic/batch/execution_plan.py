"""The decisions that affect the cost of a fit: compression, starts, threads and compiled code."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from polyadic.batch.compression import MAX_COPY_CELLS
from polyadic.batch.options import FitOptions
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.solver import Solver
from polyadic.batch.sweeps.als import AlsSweeper
from polyadic.constraints.composition import describe_compiled_update
from polyadic.tensors.tucker import split_core

# The thresholds were tuned on the benchmarks' planted and real tensors, on two AVX2 cores.
#: Below this many cells, a sweep on a core is no faster than one on the data.
MIN_COMPRESSED_CELLS = 10_000
#: The compiled sweep is the faster one up to this many cells times components.
MAX_COMPILED_WORK = 2_500_000
#: Above this many cells times components, a core saves more sweeps on the data than it costs.
MAX_SUBSAMPLED_WORK = 3_000_000
#: On this many cells, even a few sweeps repay the time that Numba takes to load.
MIN_NUMBA_CELLS = 1 << 26
#: Up to this rank, one search in NumPy usually ends sooner than Numba loads.
MAX_UNCOMPILED_RANK = 5
#: Outside these ranks, BLAS makes the faster pass over the data.
COMPILED_PASS_RANKS = range(2, 100)
#: With a lower ``max_sweeps``, no start gets far enough to be compared with others.
MIN_SEARCH_SWEEPS = 10
MIN_START_COUNT, MAX_START_COUNT = 3, 64
#: The default starts together take about this many multiplications per sweep, or one real sweep's.
SEARCH_WORK = 30_000_000
#: The call overhead of `AlsSweeper`, and of each mode that ADMM or an SVD updates, in that unit.
SWEEP_OVERHEAD, CONSTRAINT_OVERHEAD = 2_000_000, 2_000_000
#: With a lower fraction of observed cells, data of one sign needs a start of one sign.
MIN_OBSERVED_FRACTION = 0.05
_IS_ONLY_FIT = ContextVar("is_only_fit", default=False)


@contextmanager
def plan_for_single_fit() -> Iterator[None]:
    """State that the process makes only the fit in this block, which may not repay Numba."""
    token = _IS_ONLY_FIT.set(True)
    try:
        yield
    finally:
        _IS_ONLY_FIT.reset(token)


@dataclass(frozen=True)
class ExecutionPlan:
    """How a fit runs. Passes keep the precision of the data; all else is in float64.

    Attributes
    ----------
    core_width
        The length to which modes are compressed for the search, or None to search on the data.
    start_count
        The most starts to try.
    reseeds
        Whether the search also replaces single components of its best model.
    uses_numba
        Whether compiled kernels may run. Loading them takes about half a second.
    subsamples
        Whether `polyadic.batch.dominant` is tried before the search.
    """

    core_width: int | None
    start_count: int
    reseeds: bool
    uses_numba: bool
    subsamples: bool = False


def plan_execution(
    problem: FitProblem, rank: int, options: FitOptions, *, max_rank: int
) -> ExecutionPlan:
    """Return the plan for a fit at ``rank``, on a core that serves all ranks to ``max_rank``."""
    tensor, is_auto = problem.tensor, options.method == "auto"
    # A rank-1 fit takes only a few sweeps.
    is_trivial = problem.is_svd or (max_rank == 1 and tensor.is_resident and tensor.is_complete)
    compresses = is_auto and tensor.is_compressible and not is_trivial
    width = _choose_core_width(tensor.shape, max_rank) if compresses else None
    shape = [min(size, width or size) for size in tensor.shape]
    work = _estimate_sweep_work(problem, shape, rank, is_complete=bool(width) or tensor.is_complete)
    budget = max(SEARCH_WORK, rank * tensor.cell_count if width else 0)
    searches = is_auto and not problem.is_svd and options.max_sweeps >= MIN_SEARCH_SWEEPS
    reseeds = searches and rank > 1 and problem.is_columnwise and (bool(width) or work <= budget)
    has_floor = any(constraint.hals_floor == 0 for constraint in problem.constraints)
    # Even one non-negative component has many local minima in data of both signs.
    has_many_minima = searches and (rank > 1 or has_floor)
    start_count = min(budget // work, MAX_START_COUNT) if has_many_minima else 1
    is_cheap = searches and work * (4 if rank == 1 else 1) <= budget
    if is_cheap or (is_auto and tensor.observed_fraction < MIN_OBSERVED_FRACTION):
        start_count = max(start_count, MIN_START_COUNT)
    is_searchable = searches and rank > 1 and (bool(width) or tensor.is_complete)
    is_searchable &= not _IS_ONLY_FIT.get() or rank > MAX_UNCOMPILED_RANK
    uses_numba = not is_auto or has_floor or is_searchable or tensor.cell_count >= MIN_NUMBA_CELLS
    uses_numba = uses_numba and not tensor.is_complex
    is_default = searches and options.tol > 0 and not options.n_starts
    subsamples = is_default and problem.is_plain and tensor.get_host_array() is not None
    subsamples &= not width or rank * tensor.cell_count <= MAX_SUBSAMPLED_WORK
    start_count = options.n_starts or start_count or 1
    return ExecutionPlan(width, start_count, reseeds, uses_numba, subsamples and rank == max_rank)


def create_solver(problem: FitProblem, rank: int, *, uses_numba: bool = True) -> Solver[Iterate]:
    """Return a solver with the fastest sweeper for ``problem`` at ``rank``."""
    if problem.temperature:
        from polyadic.batch.sweeps.variational import VariationalSweeper

        return Solver(VariationalSweeper(problem))
    core, bases = split_core(problem.tensor)
    cell_count = core.cell_count + sum(basis.size for basis in bases)
    is_small = cell_count * max(rank, 4) <= MAX_COMPILED_WORK and core.get_host_array() is not None
    if uses_numba and is_small and _has_compiled_updates(problem):
        from polyadic.batch.sweeps.compiled import CompiledSolver, CompiledSweeper

        return CompiledSolver(CompiledSweeper(problem))
    use_compiled_passes = uses_numba and rank in COMPILED_PASS_RANKS
    return Solver(AlsSweeper(problem, use_compiled_passes=use_compiled_passes))


def _has_compiled_updates(problem: FitProblem) -> bool:
    updates = [describe_compiled_update(c) for c in problem.constraints if not c.is_fixed]
    return bool(updates) and None not in updates and not problem.tensor.is_complex


def _choose_core_width(shape: Sequence[int], rank: int) -> int | None:
    """Return the largest width up to ``2 * rank + 10`` that leaves a much smaller core, if any."""
    cell_count = math.prod(shape)
    for width in range(2 * rank + 10, rank + 1, -1) if cell_count >= MIN_COMPRESSED_CELLS else ():
        # Up to ``rank + 8``, a core may have a quarter of the cells; a wider one must save more.
        limit = max(cell_count / 20, min(cell_count / 4, 1 << 19) * (width <= rank + 8))
        if math.prod(min(size, width) for size in shape) <= min(limit, MAX_COPY_CELLS):
            return width
    return None


def _estimate_sweep_work(
    problem: FitProblem, shape: Sequence[int], rank: int, *, is_complete: bool
) -> int:
    """Return the multiplications in a sweep over ``problem``'s data, compressed to ``shape``."""
    tensor = problem.tensor
    pairs = zip(shape, tensor.shape, problem.constraints, strict=True)
    row_count = sum(size if c.is_unconstrained else full_size for size, full_size, c in pairs)
    cell_count = math.prod(shape) if tensor.is_compressible else tensor.stored_cell_count
    work = rank * (cell_count * (2 if is_complete else 2 + rank) + 8 * rank * row_count)
    slow_count = sum(c.hals_floor is None and not c.is_fixed for c in problem.constraints)
    if is_complete and tensor.is_compressible and _has_compiled_updates(problem) and not slow_count:
        return work
    return work + SWEEP_OVERHEAD + CONSTRAINT_OVERHEAD * slow_count
