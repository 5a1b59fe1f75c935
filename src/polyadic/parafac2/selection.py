"""``select_rank`` and ``split_half`` for PARAFAC2."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polyadic.constraints.composition import ModeConstraints
from polyadic.kernels.threads import single_blas_thread
from polyadic.model.cp_model import CPModel
from polyadic.model.matching import align_factors
from polyadic.parafac2.api import create_options, resolve_mode_constraints
from polyadic.parafac2.fitting import fit_samples, validate_rank
from polyadic.parafac2.samples import prepare_samples
from polyadic.parafac2.scoring import evaluate_model
from polyadic.progress import open_progress_bar
from polyadic.selection.scan import DEFAULT_MAX_RANK, RankScan
from polyadic.selection.split_half import SplitHalf, compare_halves, draw_halves
from polyadic.selection.table import Row

HELD_OUT_FRACTION = 0.1
#: A rank adds structure if it lowers the held-out error by this fraction, and by this amount.
MIN_RELATIVE_GAIN, MIN_ABSOLUTE_GAIN = 0.01, 1e-3
MIN_CORCONDIA = 80


def scan_ranks(
    X: Any,
    ranks: Sequence[int] | None,
    varying_mode: int | str,
    constraints: Any,
    n_starts: int | None,
    progress: bool,
) -> RankScan:
    """Fit each rank to all cells and to nine in ten, and recommend one."""
    samples, options = prepare_samples(X, varying_mode), create_options(n_starts, 0)
    resolved = resolve_mode_constraints(constraints, samples)
    if any(constraint.is_fixed for several in resolved for constraint in several):
        raise ValueError("a Fixed factor has a column per component, so there is no rank to choose")
    validate_rank(samples, max(ranks or [1]))
    max_rank = min(DEFAULT_MAX_RANK, int(samples.count_observed_rows().min()))
    max_rank = min(max_rank, max(samples.values.shape[1] - 1, 1))
    draws = np.random.default_rng(0).random(samples.values.shape)
    draws[np.isnan(samples.values)] = -1
    # Each row and each column keeps an observed cell.
    limits = np.minimum(draws.max(axis=0), draws.max(axis=1, keepdims=True))
    is_held_out = (draws >= 0) & (draws < np.minimum(limits, HELD_OUT_FRACTION))
    training = replace(samples, values=np.where(is_held_out, np.nan, samples.values))
    expected, table, models = samples.values[is_held_out], [], {}
    if not expected.any():
        raise ValueError("X has too few non-zero cells to hold some out; give the rank yourself")
    with open_progress_bar("Trying ranks", None, show=progress) as advance, single_blas_thread:
        for rank in ranks or range(1, max_rank + 1):
            models[rank] = model = fit_samples(samples, resolved, rank, options)
            draft = fit_samples(training, resolved, rank, options.limit_for_search(min_tol=1e-5))
            draft.input_modes, report = (0, 1, 2), model.report
            assert report is not None
            residuals = np.concatenate(draft.to_arrays())[is_held_out] - expected
            held_out_error = float(np.hypot.reduce(residuals) / np.hypot.reduce(abs(expected)))
            starts = report.start_count
            agreement = report.matching_start_count / starts if starts > 1 else math.nan
            corcondia, is_degenerate = (
                evaluate_model(model, samples)[1].value,
                bool(report.degenerate),
            )
            row = (rank, report.relative_error, held_out_error, corcondia, agreement, is_degenerate)
            table.append(Row(*row))
            advance(f"rank {rank}")
            if not ranks and rank >= _find_last_gain(table) + 2:
                break
    return RankScan(*_recommend_rank(table), table, models)  # type: ignore[arg-type]


def _find_last_gain(table: Sequence[Row]) -> int:
    """Return the last rank that lowers the held-out error, or 0 if none does."""
    best_rank, best_error = 0, 1.0
    for row in table:
        if row.held_out_error < best_error - max(MIN_RELATIVE_GAIN * best_error, MIN_ABSOLUTE_GAIN):
            best_rank, best_error = row.rank, row.held_out_error
    return best_rank


def _recommend_rank(table: Sequence[Row]) -> tuple[int | None, str, bool]:
    """Return the rank, the reason, and whether the evidence is clear."""
    if not (rank := _find_last_gain(table)):
        return None, "No structure found: no rank predicts held-out cells.", False
    (last,) = (row for row in table if row.rank == rank)
    if last is not table[-1] and not last.degenerate:
        reason = f"Rank {rank}: it is the last that lowers the error on held-out cells."
        return rank, reason, last.corcondia >= MIN_CORCONDIA
    sound = [row.rank for row in table if row.corcondia >= MIN_CORCONDIA and not row.degenerate]
    if not (sound := [candidate for candidate in sound if candidate <= rank]):
        return rank, f"Rank {rank} predicts best, but no rank has a high CORCONDIA.", False
    reason = f"Rank {sound[-1]} is the last with a high CORCONDIA; the held-out error falls up to"
    return sound[-1], f"{reason} rank {rank}.", False


def split_samples(
    X: Any, rank: int, varying_mode: int | str, constraints: Any, n_starts: int | None, seed: int
) -> SplitHalf:
    """Fit two halves of the samples, and compare their loadings."""
    samples, options = prepare_samples(X, varying_mode), create_options(n_starts, seed)
    resolved = resolve_mode_constraints(constraints, samples)
    validate_rank(samples, rank)
    rows = draw_halves(len(samples), resolved[0], samples.labels.get_mode_name(0), seed)
    with single_blas_thread:
        first, second = (
            fit_samples(samples.select_samples(half), resolved, rank, options) for half in rows
        )
    scores, notes = compare_halves(first.stacked, second.stacked, skipped_modes=(0, 1))
    second.stacked = _align_loadings(second.stacked, first.stacked, resolved)
    return SplitHalf(scores, (first, second), rows, notes)  # type: ignore[arg-type]


def _align_loadings(model: CPModel, reference: CPModel, constraints: ModeConstraints) -> CPModel:
    """Return stacked factors in the component order of the loadings of ``reference``."""
    order, factors = align_factors(
        [None, None, reference.factors[2]],
        model.factors,
        [mode for mode in (1, 2) if all(c.sign_free for c in constraints[mode])],
    )
    return model.replace_factors(model.weights[order], factors)
