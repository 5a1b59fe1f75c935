"""The criteria that turn the fits of a rank scan into one recommendation.

A rank is *significant* if it lowers the error more than the best fit to noise could, and the
held-out error confirms it. It *adds structure* if it also has more components that are neither
spare nor artifacts. A non-degenerate model is *sound* if its CORCONDIA is high. The first
criterion that applies decides:

1. Exact: the smallest rank that leaves no error.
2. No structure: no rank adds structure, or only rank 1 does and a constant fits as well.
3. Noise floor: the last rank to add structure.
4. Elbow: a non-degenerate rank after which the error decreases far more slowly.
5. Unclear: the sharpest elbow, or the highest sound rank if that is higher.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from polyadic.model.report import FitReport
from polyadic.selection.artifacts import Artifact
from polyadic.selection.held_out import HeldOutResiduals
from polyadic.selection.table import Row
from polyadic.tensors.base import Tensor, compute_noise_edge

# `python -m benchmarks rank accuracy uneven` evaluates these thresholds on planted tensors.
#: A component must lower the squared error by this multiple of what fitting noise would.
NOISE_MARGIN = 1.25
#: The held-out z-score that the first rank, and each later one, must reach to add structure.
FIRST_Z_SCORE, LATER_Z_SCORE = 2.0, 1.0
#: Under homoscedastic noise the training error is the more powerful test, so this one suffices.
HOMOSCEDASTIC_Z_SCORE = -1.5
#: The fraction of the highest attainable CORCONDIA that makes a model sound.
MIN_CORCONDIA_FRACTION = 0.5
#: How many times faster the log error decreases at an elbow than after it: at a clear one,
#: and at the weakest that is more than the variation of the slopes on real data.
ELBOW_RATIO, WEAK_ELBOW_RATIO = 4.0, 1.8
#: How many higher ranks must confirm a recommendation before a scan stops.
CONFIRMATION_RANKS = 2


class DataSummary(NamedTuple):
    """The properties of the data that the criteria use.

    ``exact_error`` is the relative error due to rounding, and ``constant_error`` that of the mean.
    """

    shape: tuple[int, ...]
    observed_count: float
    exact_error: float
    constant_error: float

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> DataSummary:
        """Return the summary of ``tensor``."""
        count = tensor.cell_count * tensor.observed_fraction
        ones = [tensor.to_device(np.ones((size, 1))) for size in tensor.shape]
        mean = tensor.mttkrp(0, ones).sum().item() / max(count, 1)
        constant_error = tensor.compute_residual([mean * ones[0], *ones[1:]]) / (tensor.norm or 1)
        exact_error = 1e-5 if np.finfo(tensor.dtype).bits == 32 else 1e-7
        return cls(tensor.shape, count, exact_error, constant_error)

    def count_degrees_of_freedom(self, rank: int) -> float:
        """Return the number of observed cells minus the free parameters of a model of ``rank``."""
        shape = [size for size in self.shape if size > 1]
        redundant_count = rank if len(shape) == 2 else len(shape) - 1
        return self.observed_count - rank * (sum(shape) - redundant_count)

    def compute_noise_gain(self, rank: int, error: float) -> float:
        """Return the largest decrease in squared error that one component gets by fitting noise.

        For independent noise of variance ``s^2`` it is ``s^2 (sqrt I + sqrt J + ...)^2``.
        """
        degrees = self.count_degrees_of_freedom(rank)
        return error**2 * compute_noise_edge(self.shape) / degrees if degrees > 0 else math.inf

    def is_constant(self, error: float) -> bool:
        """Return whether a rank-one model with ``error`` improves on a constant only by chance.

        Near a constant that model is linear, so its gain from noise is chi-squared.
        """
        degrees = self.count_degrees_of_freedom(1)
        parameter_count = self.observed_count - degrees - 1
        threshold = error**2 * (parameter_count + 5 * math.sqrt(2 * parameter_count))
        return (self.constant_error**2 - error**2) * degrees < threshold


class RankEvaluation(NamedTuple):
    """A row of the table and its criteria.

    Attributes
    ----------
    counted
        The components that are neither spare nor among the ``artifacts``.
    is_reproducible
        Whether the model is sound, or else is not degenerate and a second start reached it.
    slope
        The decrease in log error per rank.
    """

    row: Row
    residuals: HeldOutResiduals
    artifacts: Sequence[Artifact]
    counted: Sequence[int]
    is_exact: bool
    is_constant: bool
    exceeds_noise: bool
    is_significant: bool
    adds_structure: bool
    is_reproducible: bool
    is_sound: bool
    slope: float


class Recommendation(NamedTuple):
    """The trial whose counted components are recommended, if any.

    ``is_final`` means that higher ranks need not be tried.
    """

    trial: RankEvaluation | None
    reason: str
    is_clear: bool
    is_final: bool


def evaluate_rank(
    row: Row,
    report: FitReport,
    artifacts: Sequence[Artifact],
    corcondia_ceiling: float,
    residuals: HeldOutResiduals,
    baseline: HeldOutResiduals,
    previous: Sequence[RankEvaluation],
    data: DataSummary,
) -> RankEvaluation:
    """Compare ``row`` with the ``previous`` ranks; ``baseline`` is from a model of zeros."""
    rank, error = (previous[-1].row.rank, previous[-1].row.error) if previous else (0, 1.0)
    gain = (error**2 - row.error**2) / (row.rank - rank)
    known_count = max((len(t.counted) for t in previous if t.adds_structure), default=0)
    if known_count:
        # Artifacts worsen the predictions of every higher rank, so they are part of its baseline.
        reference = next(t for t in reversed(previous) if t.is_significant or t.artifacts)
        is_homoscedastic = residuals.is_homoscedastic(previous[-1].residuals, gain)
        threshold = HOMOSCEDASTIC_Z_SCORE if is_homoscedastic else LATER_Z_SCORE
        z_score = residuals.compute_z_score(reference.residuals)
        is_rejected = residuals.is_reliable and z_score < threshold
    else:
        is_rejected = residuals.compute_z_score(baseline) < FIRST_Z_SCORE
    exceeds_noise = gain > NOISE_MARGIN * data.compute_noise_gain(row.rank, row.error)
    is_determined = data.count_degrees_of_freedom(row.rank) > 0 or row.rank == 1
    is_exact = row.error <= data.exact_error and is_determined
    counted = sorted(set(range(row.rank)) - {a.component for a in artifacts} - set(report.spare))
    if is_exact and not counted:  # In a diagonal tensor, the single cells are the structure.
        artifacts, counted = [], list(range(row.rank))
    is_sound = not row.degenerate and row.corcondia >= MIN_CORCONDIA_FRACTION * corcondia_ceiling
    is_confirmed = report.matching_start_count >= min(2, report.start_count)
    return RankEvaluation(
        row,
        residuals,
        artifacts,
        counted,
        is_exact=is_exact,
        is_constant=row.rank == 1 and data.is_constant(row.error),
        exceeds_noise=exceeds_noise,
        is_significant=exceeds_noise and not is_rejected,
        adds_structure=exceeds_noise and not is_rejected and len(counted) > known_count,
        is_reproducible=is_sound or (is_confirmed and not row.degenerate),
        is_sound=is_sound,
        slope=math.log(max(error, 1e-300) / max(row.error, 1e-300)) / (row.rank - rank),
    )


def recommend_rank(trials: Sequence[RankEvaluation]) -> Recommendation:
    """Return the recommendation that the ranks tried so far support."""
    trial, reason, is_clear, is_final = _select_trial(trials)
    if trial and (excluded_count := trial.row.rank - len(trial.counted)):
        reason += (
            f" Of its components, {excluded_count} "
            f"{'is' if excluded_count == 1 else 'are'} not counted, "
            f"which leaves rank {len(trial.counted)}."
        )
    return Recommendation(trial, reason, is_clear, is_final)


def _select_trial(trials: Sequence[RankEvaluation]) -> Recommendation:
    if exact := next((trial for trial in trials if trial.is_exact), None):
        reason = f"Rank {exact.row.rank} is the smallest of those tried that fits the data exactly."
        return Recommendation(exact, reason, True, True)
    last = max((k for k, trial in enumerate(trials) if trial.adds_structure), default=-1)
    later = trials[last + 1 :]
    # A rank that goes to an artifact does not show that no weaker component follows.
    confirmation_count = sum(
        len(trial.artifacts) <= len(trials[index - 1].artifacts if index else ())
        for index, trial in enumerate(later, last + 1)
    )
    if last < 0 or trials[last].is_constant:
        cause = (
            "no rank tried explains more than it would of noise and outliers"
            if last < 0
            else "the data is no different from noise around a constant"
        )
        is_final = confirmation_count > CONFIRMATION_RANKS
        return Recommendation(None, f"No structure found: {cause}.", False, is_final)
    is_final = confirmation_count >= CONFIRMATION_RANKS
    if outcome := _describe_noise_floor(trials[last], later):
        row = trials[last].row
        reason = (
            f"Rank {row.rank} is the last to add structure: beyond its error of {row.error:.3g}, "
            f"more components {outcome}."
        )
        return Recommendation(trials[last], reason, True, is_final)
    trials = trials[: last + 1 + CONFIRMATION_RANKS]
    slope_ratios = dict(_generate_slope_ratios(trials))
    if elbows := [index for index, ratio in slope_ratios.items() if ratio > ELBOW_RATIO]:
        return _recommend_elbow(trials, elbows[-1])
    return _recommend_fallback(trials[: last + 1], slope_ratios, is_final)


def _generate_slope_ratios(trials: Sequence[RankEvaluation]) -> Iterator[tuple[int, float]]:
    """Yield the index of each possible elbow, and its slope over the steepest later one.

    Rank 1 is excluded: it fits the mean, and so is an elbow in nearly all positive data. A poor
    local minimum lowers one slope and raises the next, so no single slope decides.
    """
    for index, trial in enumerate(trials[1:-1], 1):
        later_slopes = [higher.slope for higher in trials[index + 1 :]]
        is_candidate = trial.is_significant and trial.counted and not trial.row.degenerate
        if is_candidate and (trial.is_sound or len(later_slopes) >= CONFIRMATION_RANKS):
            slope = min(trial.slope, (trial.slope + trials[index - 1].slope) / 2)
            yield index, slope / max(1e-9, *later_slopes)


def _describe_noise_floor(last: RankEvaluation, later: Sequence[RankEvaluation]) -> str | None:
    """Return what the ``later`` ranks do instead of adding structure, if that is conclusive."""
    if not later or not last.is_reproducible:
        return None
    gaining = [trial for trial in later if trial.exceeds_noise]
    if not gaining:
        return "gain no more than they would by fitting noise"
    # Real data has defects and noisy held-out errors at any rank, so the error curve or
    # CORCONDIA must single out this one.
    if not last.is_sound and last.slope <= WEAK_ELBOW_RATIO * max(t.slope for t in later):
        return None
    if all(len(trial.counted) <= len(last.counted) for trial in gaining):
        return "describe only defects of the data"
    if len(later) >= CONFIRMATION_RANKS:
        return "do not predict held-out cells clearly better"
    return None


def _recommend_elbow(trials: Sequence[RankEvaluation], index: int) -> Recommendation:
    row, later = trials[index].row, trials[index + 1 :]
    are_unsound = not any(trial.is_sound and trial.adds_structure for trial in later)
    reason = (
        f"Rank {row.rank} cuts the error from {trials[index - 1].row.error:.3g} to "
        f"{row.error:.3g}, and higher ranks gain far less"
        f"{' while their models are unsound' if are_unsound else ''}."
    )
    is_final = are_unsound and len(later) >= CONFIRMATION_RANKS
    return Recommendation(trials[index], reason, True, is_final)


def _recommend_fallback(
    trials: Sequence[RankEvaluation], slope_ratios: Mapping[int, float], is_final: bool
) -> Recommendation:
    structured = [index for index, trial in enumerate(trials) if trial.adds_structure]
    candidates = {structured[0]: "the lowest that finds structure"}
    if max(slope_ratios.values(), default=0) > WEAK_ELBOW_RATIO:
        sharpest = max(slope_ratios, key=slope_ratios.__getitem__)
        candidates[sharpest] = "the non-degenerate rank after which it slows most"
    if sound := [index for index in structured if trials[index].is_sound]:
        candidates[sound[-1]] = "the highest with a sound model"
    index, description = max(candidates.items())
    reason = (
        f"No clear rank: the error is still falling at rank {trials[-1].row.rank}, "
        f"so rank {trials[index].row.rank} is offered as {description}."
    )
    return Recommendation(trials[index], reason, False, is_final)
