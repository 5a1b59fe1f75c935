"""The decisions that affect the cost of a fit under a loss: starts, sample size and tolerance."""

from dataclasses import replace
from typing import NamedTuple

from polyadic.batch.execution_plan import MIN_SEARCH_SWEEPS
from polyadic.batch.fitting import POLISH_TOLERANCE_FACTOR, SLOW_STOP_SWEEPS
from polyadic.batch.loss_problem import LossProblem
from polyadic.batch.options import FitOptions

# The constants were tuned at rank 10 on the NYC, Oslo and flight counts of the benchmarks.
#: The default starts together take about this many multiplications per sweep.
SEARCH_WORK, MAX_START_COUNT = 100_000_000, 8
#: In that unit, a Newton pass has this overhead, and a cell's loss costs this much.
PASS_OVERHEAD, CELL_WORK = 2_000_000, 60
#: An EM sweep costs this much per entry, and this much per factor row.
EM_ENTRY_WORK, EM_ROW_WORK = 40, 3000
#: EM searches on a sample of this many entries per parameter, and at least this many.
ENTRIES_PER_PARAMETER, MIN_SAMPLE_ENTRIES = 12, 1 << 16
#: On more cells than this, the polish has a looser tolerance, and may stop as "slow". EM crosses
#: longer plateaus, so it gets more sweeps before that.
MAX_SMALL_CELLS, EM_SLOW_STOP_SWEEPS = 50_000, 120


class LossPlan(NamedTuple):
    """How a fit under a loss runs, as `ExecutionPlan` is for least squares.

    Attributes
    ----------
    searches
        Whether starts compete before one is polished, rather than only the given ones being run.
    sample_size
        The entries that an overfactored EM search runs on; None if there is no such search.
    options
        Those of the caller, with the stopping rule of the polish.
    """

    searches: bool
    start_count: int
    sample_size: int | None
    options: FitOptions


def plan_loss_execution(problem: LossProblem, rank: int, options: FitOptions) -> LossPlan:
    """Return the plan for a fit of ``problem`` at ``rank``."""
    tensor, is_auto, uses_em = problem.tensor, options.method == "auto", problem.supports_em
    cell_count, row_count, sample_size = tensor.stored_cell_count, sum(tensor.shape), None
    if is_auto and cell_count > MAX_SMALL_CELLS:
        limit = EM_SLOW_STOP_SWEEPS if uses_em else SLOW_STOP_SWEEPS
        tol = options.tol * POLISH_TOLERANCE_FACTOR
        options = replace(options, tol=tol, slow_stop_sweeps=limit)
    if uses_em and rank > 1 and not any(c.is_fixed or c.sets_order for c in problem.constraints):
        sample_size = max(MIN_SAMPLE_ENTRIES, ENTRIES_PER_PARAMETER * rank * row_count)
        work = EM_ENTRY_WORK * min(cell_count, sample_size) + EM_ROW_WORK * row_count
    else:
        if problem.loss.zero_degree is None and tensor.is_complete:
            cell_count = tensor.cell_count
        work = cell_count * (CELL_WORK + rank * (rank + 9) // 2) + PASS_OVERHEAD
        work *= len(tensor.shape)
    is_costly = problem.samples_zeros or not (tensor.is_resident or sample_size)
    # An even count divides among threads.
    count = max(min(2 * round(SEARCH_WORK / work / 2), MAX_START_COUNT), 1 if is_costly else 2)
    count = 1 if uses_em and rank == 1 else count
    searches = is_auto and options.max_sweeps >= MIN_SEARCH_SWEEPS
    return LossPlan(searches, options.n_starts or count, sample_size, options)
