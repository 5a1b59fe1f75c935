"""The report on a fitted model, and its notes to the user."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from polyadic.batch.loss_problem import LossProblem, absorb_weights
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.pruning import MIN_VISIBILITY, compute_observed_gram, compute_visibility
from polyadic.batch.search import FitResult
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.solve import compute_gram
from polyadic.model.cp_model import CPModel
from polyadic.model.degeneracy import find_degenerate_pairs, format_degeneracy_note
from polyadic.model.labels import Labels, format_items
from polyadic.model.report import FitReport
from polyadic.tensors.base import Tensor, compute_noise_edge

#: A fit that explains a smaller fraction of the sum of squares gets a note.
MIN_EXPLAINED_VARIANCE = 0.05
#: The priors have removed a component whose squared weight is this fraction of a fit to noise.
MAX_SPARE_GAIN = 0.05


def create_report(
    problem: FitProblem, result: FitResult, error: float, labels: Labels
) -> FitReport:
    """Return the report on ``result``, whose relative error is ``error``."""
    tensor, iterate = problem.tensor, result.iterate
    grams = np.array(list(map(compute_gram, iterate.factors)))
    norms = np.sqrt(grams.diagonal(0, 1, 2).real)
    cosines = grams / np.maximum(norms[:, :, None] * norms[:, None, :], 1e-300)
    is_spare = _find_spare_components(problem, iterate.weights * norms.prod(axis=0), cosines, error)
    weights, hidden = np.where(is_spare, 0, iterate.weights), np.zeros_like(is_spare)
    gram = grams.prod(axis=0).real
    if not tensor.is_complete:
        gram = compute_observed_gram(tensor, iterate.factors)
        hidden = ~is_spare & (compute_visibility(tensor, iterate, gram) < MIN_VISIBILITY)
    report = FitReport(
        error,
        result.state.stop_reason,
        np.array(result.state.history),
        spare=tuple(is_spare.nonzero()[0].tolist()),
        degenerate=find_degenerate_pairs(weights, cosines.prod(axis=0)),
        hidden=tuple(hidden.nonzero()[0].tolist()),
        unobserved=() if tensor.is_complete else _find_unobserved_rows(tensor),
        start_count=result.start_count,
        matching_start_count=result.matching_start_count,
        explained_variance=_compute_explained_variance(gram, iterate.weights, error),
    )
    if isinstance(problem, LossProblem):
        deviance = problem.compute_deviance(absorb_weights(iterate))
        explained = 1 - problem.evaluate_deviance(deviance).error ** 2
        report = replace(
            report, explained_variance=(), deviance=deviance, explained_deviance=explained
        )
    return replace(
        report, notes=tuple(_generate_notes(report, Iterate(weights, iterate.factors), labels))
    )


def _compute_explained_variance(
    gram: HostArray, weights: HostArray, error: float
) -> tuple[float, ...]:
    products = gram @ weights * weights
    return tuple((products * (1 - error**2) / (products.sum() or 1)).tolist())


def _find_spare_components(
    problem: FitProblem, weights: HostArray, cosines: HostArray, error: float
) -> HostArray:
    """Mark components of negligible weight, and those parallel to another in all modes but one."""
    is_parallel = (abs(cosines) > 1 - 1e-10).sum(axis=0) >= len(cosines) - 1
    is_duplicate = is_parallel.argmax(axis=0) < np.arange(len(weights)) * is_parallel.any(axis=0)
    negligible = 1e-2 * math.sqrt(problem.epsilon) * problem.tensor.norm
    if not (tensor := problem.tensor).is_complete and not isinstance(problem, LossProblem):
        noise = (error * tensor.norm) ** 2 / (tensor.cell_count * tensor.observed_fraction)
        negligible = max(
            negligible, math.sqrt(MAX_SPARE_GAIN * noise * compute_noise_edge(tensor.shape))
        )
    return np.asarray(is_duplicate | (abs(weights) <= negligible))


def _find_unobserved_rows(tensor: Tensor) -> tuple[tuple[int, int], ...]:
    counts = map(tensor.count_observed, range(len(tensor.shape)))
    return tuple((k, int(row)) for k, c in enumerate(counts) for row in np.flatnonzero(c == 0))


def _generate_notes(report: FitReport, iterate: Iterate, labels: Labels) -> Iterator[str]:
    if report.stop_reason == "max_sweeps":
        yield (
            f"The fit stopped at its limit of {report.sweeps} sweeps and may not have "
            "converged; raise max_sweeps, or lower the rank."
        )
    if report.stop_reason == "slow":
        yield "The error was still falling, but very slowly; a lower tol goes further."
    if report.matching_start_count == 1 < report.start_count and report.stop_reason != "exact":
        yield (
            f"No second start of the {report.start_count} confirms this model, so a better one "
            "may exist; raise n_starts, or lower the rank."
        )
    if report.deviance is None and 1 - report.relative_error**2 < MIN_EXPLAINED_VARIANCE:
        yield (
            f"The model explains only {max(1 - report.relative_error**2, 0):.2%} of the data's sum "
            "of squares. Check the constraints, and whether absent cells or a fill value mean "
            "missing; or raise the rank."
        )
    if report.spare:
        spare = format_items(report.spare)
        yield f"The data does not need the spare components {spare}; lower the rank."
    if report.degenerate:
        yield format_degeneracy_note(CPModel(*iterate))
    if report.hidden:
        yield (
            f"The components {format_items(report.hidden)} lie almost wholly in missing cells, so "
            "their values there are undetermined. Try a lower rank, or constraints."
        )
    yield from format_unobserved_notes(report.unobserved, labels)


def format_unobserved_notes(unobserved: Sequence[tuple[int, int]], labels: Labels) -> Iterator[str]:
    """Yield a sentence for each mode among the ``(mode, row)`` that have no observed cell."""
    for mode in sorted({mode for mode, _ in unobserved}):
        rows = [labels.get_row_label(mode, row) for k, row in unobserved if k == mode]
        template = "row {} has" if len(rows) == 1 else "rows {} have"
        yield (
            f"In {labels.get_mode_name(mode)}, {template.format(format_items(rows))} no observed "
            "cell, so the factor is undetermined there."
        )
