"""The seasonal model: what each slice is expected to be, and how far it is from that.

The model follows *totals*: the square roots of the sums of ``|x|`` over the slice, which is its
*volume*, and over each of its rows. `polyadic.stream.kernels.volume` and
`polyadic.stream.kernels.season` give their equations.

A forecast is the expected sum times the shape that `polyadic.stream.profiles` predicts, so it
includes what a low rank leaves out. Slices that are too large have profiles for one cycle, or none;
the median scores then supply the rest.
"""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import reconstruct_array
from polyadic.stream.clock import Clock
from polyadic.stream.kernels import seasonal_state as indices
from polyadic.stream.kernels import volume
from polyadic.stream.kernels.monitor import observe_slice
from polyadic.stream.kernels.profiles import (
    BINS_PER_WEEK,
    FOOTER_LENGTH,
    SAMPLE_COUNT,
    WEIGHT,
    create_profile,
)
from polyadic.stream.kernels.season import MAX_SILENCE_WEIGHT
from polyadic.stream.kernels.seasonal_state import FIRST_SCORE, PERIOD_COUNT, ROW_STATE, VOLUME
from polyadic.stream.kernels.slices import ANOMALY, STATISTIC_COUNT
from polyadic.stream.kernels.totals import (
    compute_sparse_totals,
    compute_totals,
    discard_uncovered_totals,
)
from polyadic.stream.layout import SliceLayout
from polyadic.stream.period import find_period
from polyadic.stream.phases import PhaseModel
from polyadic.stream.profiles import (
    SAMPLE_INTERVALS,
    add_sample,
    create_moments,
    join_profiles,
    predict_shape,
    revise_first_sample,
    split_profiles,
)
from polyadic.stream.schema import RowList, Saved
from polyadic.stream.scoring import SliceFactors, SliceFit
from polyadic.tensors.coo import SparseTensor

MAX_PERIOD = 100_000
#: The lag of a stream without a period. A lasting change in it alerts for twice as many slices.
_DEFAULT_LAG = 8
#: The least number of slices whose totals are kept (five weeks of hours), and whose scores are.
_TOTALS_LENGTH, _SERIES_LENGTH = PERIOD_COUNT * 168, 4096
#: The most rows whose totals are followed, and the most float32 totals and profile cells.
_MAX_ROW_COUNT, _MAX_TOTALS_SIZE, _MAX_PROFILE_SIZE = 4096, 1 << 23, 1 << 23
#: Sparse slices of up to this many cells have profiles.
_MAX_SPARSE_CELLS = 1 << 16
NO_PROFILE = np.zeros(0, np.float32)


@dataclass(eq=False, slots=True)
class Expectation:
    """What the model expected of one slice. Later updates do not modify its arrays.

    ``report`` is that of `observe_slice`. ``siblings`` and ``moments`` are the arguments of
    `predict_shape`. ``is_partial`` says that the table of profiles is shorter than the period.
    The scores of complex slices are the expected magnitudes times ``phasors``.
    """

    report: HostArray
    siblings: list[HostArray]
    moments: HostArray
    is_partial: bool
    phasors: HostArray | None = None

    def compute_cells(self, factors: SliceFactors) -> HostArray:
        """Return the expected slice, flattened."""
        return self.expand_shape(factors, self.predict_shape())

    def predict_shape(self) -> HostArray | None:
        """Return the expected ``x / sum|x|``, or None if only the scores predict the slice."""
        is_known = self.siblings and self.report[indices.EXPECTED_VOLUME] < np.inf
        return predict_shape(self.siblings, self.moments) if is_known else None

    def expand_shape(self, factors: SliceFactors, shape: HostArray | None) -> HostArray:
        """Return the expected slice, given the result of `predict_shape`."""
        scores = self.report[None, -factors.rank :]
        if shape is None:
            scores = scores if self.phasors is None else scores * self.phasors
            return np.asarray(reconstruct_array([scores, *factors.matrices])).reshape(-1)
        cells = shape * self.report[indices.EXPECTED_VOLUME] ** 2
        if self.is_partial:
            correction = scores - factors.project(cells[None]).scores
            cells += reconstruct_array([correction, *factors.matrices]).reshape(-1)
            cells = cells.clip(0) if shape.min() >= 0 else cells
        return np.asarray(cells)


@dataclass(eq=False, slots=True)
class SeasonalModel:
    """The state of `polyadic.stream.kernels.season`, and the profiles.

    Attributes
    ----------
    period
        In slices; 0 if there is none.
    position, search_position
        The time of the next slice, in intervals, and of the next search for a period; -1 for none.
    """

    parameters: Annotated[HostArray, Saved("parameters")]
    totals: Annotated[HostArray, Saved("totals")]
    ratios: Annotated[HostArray, Saved("ratios")]
    series: Annotated[HostArray, Saved("series")]
    profiles: Annotated[RowList, Saved("profiles")] = field(default_factory=RowList)
    moments: Annotated[HostArray, Saved("moments")] = field(default_factory=create_moments)
    clock: Annotated[Clock, Saved("clock")] = field(default_factory=Clock)
    period: Annotated[int, Saved("period")] = 0
    position: Annotated[int, Saved("position")] = 0
    search_position: Annotated[int, Saved("search_position")] = -1
    phases: Annotated[PhaseModel | None, Saved("phases")] = None

    @classmethod
    def create(cls, layout: SliceLayout, rank: int, period: int | str | None) -> SeasonalModel:
        """Return a model that has seen no slice, for the option ``period`` of a tracker."""
        width = 1 + layout.row_count * (layout.row_count <= _MAX_ROW_COUNT)
        season = cls(
            np.zeros(0), np.zeros((0, width)), np.zeros(0), np.zeros((0, FIRST_SCORE + rank))
        )
        season.set_period(layout, *[period if isinstance(period, int) else 0] * 2)
        season.phases = PhaseModel.create(rank) if layout.is_complex else None
        season.search_position = 20 if period == "auto" else -1
        return season

    @property
    def cycle(self) -> int:
        """The lag at which a lasting change is recognised."""
        return len(self.ratios) // 2

    def set_period(self, layout: SliceLayout, period: int, cycle: int) -> None:
        """Resize the arrays for ``period``, and learn the stored totals again."""
        cycle = period // 7 if period % 7 == 0 and period > 21 else cycle
        lag, cycle = (n * -(-6 // n) if n else _DEFAULT_LAG for n in (period, cycle))
        series = self._unroll(self.series)
        totals = self._unroll(self.totals)
        width = totals.shape[1] if lag * totals.shape[1] <= _MAX_TOTALS_SIZE else 1
        length = max(min(PERIOD_COUNT * lag, _MAX_TOTALS_SIZE // width), _TOTALS_LENGTH)
        self.parameters, self.period = np.zeros(ROW_STATE + 2 * width), period
        self.parameters[: indices.IS_PERIODIC + 1] = lag, cycle, period > 0
        self.parameters[indices.VOLUME_VARIANCE_RATIO] = 1
        self.parameters[indices.SILENCE_WEIGHT] = MAX_SILENCE_WEIGHT
        self.parameters[indices.VOLUME_LIMIT] = volume.MIN_VOLUME_LIMIT
        regressions = self.parameters[indices.SEASONAL_REGRESSION : ROW_STATE].reshape(2, 4, 3)
        regressions[:, 0], regressions[:, 1:] = (
            volume.PRIOR_WEIGHTS,
            volume.PRIOR_VARIANCE * np.eye(3),
        )
        self.totals = np.full((length, width), np.inf, np.float32)
        self.ratios = np.ones((2 * cycle, width), np.float32)
        self.series = np.full((max(_SERIES_LENGTH, length), series.shape[1]), np.inf, np.float32)
        count = min(len(totals), len(series), self.position)
        positions = np.arange(self.position - len(series), self.position - count)
        self.series[positions % len(self.series)] = series[: len(positions)]
        self.series[:, indices.DEVIATION : FIRST_SCORE] = 0
        series = series[len(positions) :].astype(float)
        totals = totals[len(totals) - count :, :width].astype(float)
        totals[series[:, VOLUME] == np.inf] = np.inf
        for age, total, row in zip(range(count, 0, -1), totals, series, strict=True):
            self._observe_totals(age, total, row[FIRST_SCORE:], row[indices.RESIDUAL_SCORE])
        if len(self.profiles) != (count := self._count_profiles(layout)):
            self.profiles = RowList(create_profile(layout.cell_count) for _ in range(count))

    def search_period(self, layout: SliceLayout) -> None:
        """Adopt the period of the stored volumes and scores, and schedule the next search."""
        count = min(self.position, _SERIES_LENGTH)
        self.clock.estimate_interval(self.clock.labels)
        rows = np.arange(self.position - count, self.position) % len(self.series)
        columns = [VOLUME, *range(FIRST_SCORE, min(FIRST_SCORE + 3, self.series.shape[1]))]
        series = self.series.take(rows, axis=0)[:, columns]
        period, cycle = find_period(series, self.clock.get_calendar_periods()) or (0, 0)
        # One unusual week must not discard a period, and a multiple of a period is one too.
        is_kept = self.period and (
            self.period % period == 0 if period else count < 10 * self.period
        )
        if period != self.period and not is_kept:
            self.set_period(layout, period, cycle)
        if not self.period:
            interval = count // 2 if count < 700 else count
        else:  # A weekly period becomes visible in the second week.
            interval = count // 5 if self.period % 7 and count < 28 * self.period else count
        self.search_position = self.position + max(interval, 7)

    def compute_totals(
        self, layout: SliceLayout, fit: SliceFit, index: int
    ) -> tuple[HostArray, HostArray]:
        """Return the totals of slice ``index``, and its cells if they have profiles."""
        data, width, mask = fit.data, self.totals.shape[1], fit.missing_mask
        if isinstance(data, SparseTensor):
            totals, cells = np.zeros(width), np.zeros(layout.cell_count if self.profiles else 0)
            compute_sparse_totals(
                data.coords, data.values, index, layout.shape_array, totals, cells
            )
            return totals, cells
        cells = abs(data[index]) if layout.is_complex else data[index]
        totals = compute_totals(cells, layout.shape_array, width)
        if mask is not None:
            discard_uncovered_totals(totals, mask[index], layout.shape_array)
        return totals, cells

    def get_profile(self) -> HostArray:
        """Return the profile of the next slice."""
        return self.profiles[self.position % len(self.profiles)] if self.profiles else NO_PROFILE

    def advance(self, report: HostArray, profile: HostArray) -> Expectation:
        """Store the new ``profile`` of the slice of ``report``, and return what was expected."""
        profiles, position = self.profiles, self.position
        self.position = position + 1
        if not (count := len(profiles)):
            return Expectation(report, profiles, self.moments, False)
        stride = count if count % BINS_PER_WEEK else count // BINS_PER_WEEK
        index, moments = position % count, self.moments
        siblings = profiles[index::stride] + profiles[index % stride : index : stride]
        is_young = position < 3 * count
        if is_young and stride < count and siblings[0][SAMPLE_COUNT] == 1:
            profile = revise_first_sample(siblings, profile)
        interval = SAMPLE_INTERVALS[not is_young] + len(profile) // 1024 * 12
        if position % interval == 0 and profile is not siblings[0] and siblings[0][WEIGHT]:
            mean = self.parameters[indices.MEAN_VOLUME] or np.inf
            weight = min(1.2, report[indices.EXPECTED_VOLUME] / mean) ** 4
            self.moments = add_sample(moments, siblings, profile, weight)
        profiles[index] = profile
        return Expectation(report, siblings, moments, count < self.period)

    def skip_slice(self) -> Expectation:
        """Pass over a missing slice, and return what was expected of it."""
        totals = np.full(self.totals.shape[1], np.inf)
        report = self._observe_totals(0, totals, np.zeros(self.series.shape[1] - FIRST_SCORE), 0.0)
        expectation = self.advance(report, self.get_profile())
        if self.phases:
            expectation.phasors = self.phases.advance(None, self.period)
        return expectation

    def forecast(self, factors: SliceFactors, count: int) -> HostArray:
        """Return the next ``count`` slices, flattened. It changes no state."""
        future = deepcopy(replace(self, profiles=RowList()))
        future.profiles, slices = RowList(self.profiles), []
        for _ in range(count):
            expectation = future.skip_slice()
            slices.append(expectation.expand_shape(factors, shape := expectation.predict_shape()))
            if shape is not None and (profile := expectation.siblings[0].copy())[WEIGHT]:
                # The expected innovation is a predictor for the following days.
                profile[len(shape) : -FOOTER_LENGTH] = shape - profile[: len(shape)]
                future.profiles[(future.position - 1) % len(future.profiles)] = profile
        return np.array(slices)

    def revise_totals(
        self, age: int, totals: HostArray, scores: HostArray, residual_score: float
    ) -> Expectation | None:
        """Replace the slice ``age`` positions before the next one, if the rings still hold it."""
        if not 0 < age <= min(len(self.totals), self.position):
            return None
        past = replace(self, parameters=self.parameters.copy(), ratios=np.ones_like(self.ratios))
        report = past._observe_totals(age, totals, scores, residual_score)
        if age <= len(self.ratios):  # The old ratio would still count toward a lasting change.
            index = (self.position - age) % len(self.ratios)
            self.ratios[index] = past.ratios[index]
        return Expectation(report, [], self.moments, False)

    def replace_scores(self, scores: HostArray) -> None:
        """Store ``scores``, of any rank, for the latest observed slices."""
        if self.phases:
            self.phases, scores = PhaseModel.from_scores(scores, self.period), abs(scores)
        series = np.full((len(self.series), FIRST_SCORE + scores.shape[1]), np.inf, np.float32)
        series[:, :FIRST_SCORE] = self.series[:, :FIRST_SCORE]
        rows = self._unroll(np.arange(len(series)))
        rows = rows[series[rows, VOLUME] < np.inf][-len(scores) :]
        series[rows, FIRST_SCORE:] = scores[len(scores) - len(rows) :].clip(-1e38, 1e38)
        self.series = series

    def pad_rows(self, layout: SliceLayout, old: SliceLayout) -> None:
        """Extend the arrays to ``layout``. The past of a new row is missing, or zero if sparse."""
        sources = layout.pad_rows(np.arange(1, 1 + old.row_count), old, -1)
        self._select_totals(np.r_[0, sources if layout.row_count <= _MAX_ROW_COUNT else []])
        if layout.sparse and self.totals.shape[1] > 1:
            self.totals[:, 1:][:, sources < 0] = np.where(self.totals[:, :1] < np.inf, 0, np.inf)
        if len(self.profiles) != self._count_profiles(layout):
            self.profiles = RowList()
        elif self.profiles:
            cells, footers = split_profiles(self.profiles)
            self.profiles = RowList(join_profiles(layout.pad_cells(cells, old), footers))

    def select_rows(self, old: SliceLayout, row_mask: HostArray) -> None:
        """Keep the rows of ``row_mask``, and remove the others from the stored totals."""
        if self.totals.shape[1] > 1:
            is_changed = np.concatenate([[not m.all()] * len(m) for m in old.unpack(row_mask)])
            rows = self.totals[:, 1:].astype(float) ** 2
            rows[rows == np.inf] = 0
            kept, total = rows[:, is_changed & row_mask].sum(1), rows[:, is_changed].sum(1)
            self.scale_totals(np.sqrt((kept + 1e-300) / (total + 1e-300))[:, None], ~is_changed)
        self._select_totals(np.flatnonzero(np.r_[True, row_mask]))
        if self.profiles:
            cells, footers = split_profiles(self.profiles)
            kept = cells[..., ~old.get_cell_mask(~row_mask)]
            gains = abs(cells[:, 0]).sum(1) / (abs(kept[:, 0]).sum(1) + 1e-30)
            self.profiles = RowList(join_profiles(kept * gains[:, None, None], footers))

    def scale_totals(self, gain: HostArray | float, row_mask: HostArray) -> None:
        """Scale the stored volumes and the rows of ``row_mask``, and estimate the noise again."""
        columns = np.r_[True, row_mask][: self.totals.shape[1]]
        self.totals[:, columns] *= np.clip(gain, 1e-6, 1e6).astype(np.float32)
        self.parameters[indices.SCORED_COUNT] = 0

    def _observe_totals(
        self, age: int, totals: HostArray, scores: HostArray, residual_score: float
    ) -> HostArray:
        """Run `observe_slice` ``age`` positions before the next slice, and return its report."""
        arrays, statistics = (
            (self.parameters, self.totals, self.ratios, self.series),
            np.zeros(STATISTIC_COUNT),
        )
        statistics[ANOMALY], position = residual_score, self.position - age
        return observe_slice(
            *arrays, position, NO_PROFILE, NO_PROFILE, totals, totals[:0], scores, statistics
        )[0]

    def _select_totals(self, sources: HostArray) -> None:
        """Make column ``j`` of the totals their column ``sources[j]``, or a new one for -1."""
        sources = sources.astype(int)[: None if self.totals.shape[1] > 1 else 1]
        rows = self.parameters[ROW_STATE:].reshape(2, -1)[:, sources]
        self.parameters = np.concatenate([self.parameters[:ROW_STATE], rows.ravel()])
        self.totals = np.where(sources < 0, np.inf, self.totals.take(sources, axis=1))
        self.ratios = np.where(sources < 0, 1, self.ratios.take(sources, axis=1))

    def _count_profiles(self, layout: SliceLayout) -> int:
        """Return the length of the table: a week if it fits, even before that is the period."""
        week = self.period * (BINS_PER_WEEK if self.period % BINS_PER_WEEK else 1)
        limit = 0 if layout.sparse and layout.cell_count > _MAX_SPARSE_CELLS else _MAX_PROFILE_SIZE
        counts = (week, self.period, self.cycle) if self.period and not layout.is_complex else ()
        return next((count for count in counts if count * layout.cell_count <= limit), 0)

    def _unroll(self, ring: HostArray) -> HostArray:
        """Return the rows of ``ring``, oldest first."""
        return np.roll(ring, -self.position, axis=0)
