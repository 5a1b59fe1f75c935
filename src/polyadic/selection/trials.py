"""The fits of a rank scan, and the diagnostics of each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from polyadic.batch.fitting import Fitter
from polyadic.batch.options import FitOptions
from polyadic.batch.problem import Iterate
from polyadic.constraints.composition import ModeConstraints, combine_constraints
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels, format_items
from polyadic.model.matching import normalize_model
from polyadic.model.report import FitReport
from polyadic.selection.artifacts import ArtifactDetector, format_artifact_notes
from polyadic.selection.consistency import compute_core_consistency, format_ceiling_note
from polyadic.selection.held_out import HeldOutSplit, extend_iterate
from polyadic.selection.ordering import CanonicalOrder
from polyadic.selection.rank_criteria import DataSummary, RankEvaluation, evaluate_rank
from polyadic.selection.table import Row
from polyadic.tensors.base import Tensor, rescale_tensor

#: The seed of the starts and of the held-out cells, in the canonical order of the rows.
SCAN_SEED = 0
#: After an unsound model with less than this agreement, minima are many and nearly equal, so the
#: default search is cut to this many starts.
HIGH_AGREEMENT, REDUCED_START_COUNT = 0.75, 16
#: The tolerance of the sweeps on the uncompressed data. The criteria need no more precision.
POLISH_TOLERANCE = 3e-4


class RankTrials:
    """The fits of a scan so far: ``models`` by rank, and their ``evaluations`` in order."""

    def __init__(
        self,
        tensor: Tensor,
        constraints: ModeConstraints,
        labels: Labels,
        sample_mode: int,
        n_starts: int | None,
    ) -> None:
        self._order = CanonicalOrder(tensor, constraints, labels)
        self._constraints, self._n_starts = constraints, n_starts
        self._sorted_models: dict[int, CPModel] = {}
        self._ceiling_note: str | None = None
        self.evaluations: list[RankEvaluation] = []
        self.models: dict[int, CPModel] = {}
        rescaled, self._unit = rescale_tensor(self._order.tensor)
        combined = [
            combine_constraints([constraint.bind_labels(labels, mode) for constraint in several])
            for mode, several in enumerate(constraints)
        ]
        self._split = HeldOutSplit(rescaled, combined, SCAN_SEED)
        self._detector = ArtifactDetector(tensor, labels, sample_mode)
        self.data = DataSummary.from_tensor(rescaled)

    def fit_ranks(self, ranks: Sequence[int]) -> Iterator[Row]:
        """Run the search of `polyadic.cp` at the ascending ``ranks``, and yield the row of each."""
        tensor, labels = self._order.tensor, self._order.labels
        self._fitter = Fitter(tensor, self._constraints, ranks[-1], repeated=True, labels=labels)
        for rank in ranks:
            model = self._search_rank(rank)
            if tensor.is_complete:  # Otherwise the draft is a fit of the data already.
                model = self._continue_fit(model, model, FitOptions(tol=POLISH_TOLERANCE))
            self._store_model(model)
            self.evaluations.append(self._evaluate_model(model))
            yield self.evaluations[-1].row

    def refine_model(self, trial: RankEvaluation) -> None:
        """Make the model of the counted components of ``trial``, and update its row."""
        source, counted = self._sorted_models[trial.row.rank], list(trial.counted)
        weights, factors = source.weights[counted], [f[:, counted] for f in source.factors]
        model = source.replace_factors(weights, factors)
        if trial.artifacts:  # A further fit would turn a true component into a strong artifact.
            report = _get_report(source)
            model.report = FitReport(
                model.relative_error(self._order.tensor),
                report.stop_reason,
                report.history,
                degenerate=model.degenerate,
                unobserved=report.unobserved,
                start_count=report.start_count,
                matching_start_count=report.matching_start_count,
                explained_variance=tuple(report.explained_variance[index] for index in counted),
            )
        else:
            model = self._continue_fit(source, model, FitOptions())
        self._store_model(model)
        for index, evaluation in enumerate(self.evaluations):
            if evaluation.row.rank == model.rank:
                corcondia = compute_core_consistency(self._order.tensor, model).value
                row = _create_row(model, evaluation.row.held_out_error, corcondia)
                self.evaluations[index] = evaluation._replace(row=row)

    def format_notes(self, recommended: RankEvaluation | None) -> tuple[str, ...]:
        """Return the notes of the scan; each kind of artifact is reported at its lowest rank."""
        notes = [self._ceiling_note] if self._ceiling_note else []
        min_rank = recommended.row.rank if recommended else 0
        reported = set()
        for trial in self.evaluations:
            artifacts = [a for a in trial.artifacts if a.kind not in reported]
            if trial.row.rank >= min_rank and trial.exceeds_noise and not trial.row.degenerate:
                notes += format_artifact_notes(artifacts, trial.row.rank)
                reported |= {artifact.kind for artifact in artifacts}
        for rank, model in self.models.items():
            if spare := _get_report(model).spare:
                notes.append(f"At rank {rank}, the components {format_items(spare)} are spare.")
                break
        return tuple(notes)

    def _search_rank(self, rank: int) -> CPModel:
        """Return the best draft; if no second start confirms it, the previous model competes."""
        is_full = all(
            t.is_sound or t.row.agreement >= HIGH_AGREEMENT for t in self.evaluations[-1:]
        )
        n_starts = self._n_starts or (None if is_full else REDUCED_START_COUNT)
        model = self._fitter.fit_draft(rank, FitOptions(n_starts=n_starts, seed=SCAN_SEED))
        report = _get_report(model)
        if not self.evaluations or report.matching_start_count > 1 or report.stop_reason == "exact":
            return model
        previous = Iterate(*normalize_model(self._sorted_models[self.evaluations[-1].row.rank]))
        rng = np.random.default_rng(SCAN_SEED)
        start = CPModel(*extend_iterate(previous, rank, self._order.tensor.norm, rng))
        grown = self._fitter.fit_draft(rank, FitOptions(), start)
        grown.report = replace(_get_report(grown), start_count=report.start_count)
        return grown if grown.report.relative_error < report.relative_error else model

    def _continue_fit(self, source: CPModel, start: CPModel, options: FitOptions) -> CPModel:
        """Fit from ``start``, and keep the start counts of the search that found ``source``."""
        model, search = self._fitter.fit(start.rank, options, start), _get_report(source)
        model.report = replace(
            _get_report(model),
            start_count=search.start_count,
            matching_start_count=search.matching_start_count,
        )
        return model

    def _store_model(self, model: CPModel) -> None:
        self._sorted_models[model.rank] = model
        self.models[model.rank] = self._order.restore_model(model)

    def _evaluate_model(self, model: CPModel) -> RankEvaluation:
        report, (weights, factors) = _get_report(model), normalize_model(model)
        residuals = self._split.compute_residuals(
            Iterate(weights / self._unit, factors), report.relative_error
        )
        score = compute_core_consistency(self._order.tensor, model)
        self._ceiling_note = self._ceiling_note or format_ceiling_note(model, score)
        artifacts = self._detector.find_artifacts(self.models[model.rank])
        return evaluate_rank(
            _create_row(model, residuals.error, score.value),
            report,
            [artifact for artifact in artifacts if artifact.component not in report.spare],
            score.ceiling,
            residuals,
            self._split.baseline,
            self.evaluations,
            self.data,
        )


def _create_row(model: CPModel, held_out_error: float, corcondia: float) -> Row:
    report = _get_report(model)
    start_count, is_degenerate = report.start_count, bool(report.degenerate)
    agreement = report.matching_start_count / start_count if start_count > 1 else math.nan
    return Row(
        model.rank, report.relative_error, held_out_error, corcondia, agreement, is_degenerate
    )


def _get_report(model: CPModel) -> FitReport:
    assert model.report is not None
    return model.report
