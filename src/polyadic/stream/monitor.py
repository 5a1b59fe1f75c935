"""What a tracker does beside learning: it compares each slice with its expectation."""

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.stream.anomaly import MAX_CELLWISE_CELLS
from polyadic.stream.arrays import get_slice
from polyadic.stream.explanation import compute_row_deviations
from polyadic.stream.history import HistoryBuffer
from polyadic.stream.incidents import IncidentLog, IncidentRecord, encode_moment
from polyadic.stream.kernels.monitor import observe_slice
from polyadic.stream.kernels.profiles import BINS_PER_WEEK
from polyadic.stream.kernels.seasonal_state import (
    DEVIATIONS,
    EXPECTED_VOLUME,
    MEDIAN_VOLUME,
    PERIOD,
    RESIDUAL_ANOMALY,
    TOTAL_ANOMALY,
    VOLUME_SHIFT,
)
from polyadic.stream.kernels.slices import ANOMALY
from polyadic.stream.layout import SliceLayout
from polyadic.stream.schema import Saved
from polyadic.stream.scoring import SliceFactors, SliceFit
from polyadic.stream.season import NO_PROFILE, Expectation, SeasonalModel
from polyadic.stream.shifts import ShiftDetector

#: The expectation of a slice, and the incidents that it began or extended.
type Observation = tuple[Expectation, list[IncidentRecord]]
#: A volume this many standard deviations from its median extends an incident.
_SHIFT_SCORE = 4.0


@dataclass(eq=False, slots=True)
class Monitor:
    """The seasonal model, the detector of level shifts if the stream has one, and the incidents."""

    season: Annotated[SeasonalModel, Saved("season")]
    shifts: Annotated[ShiftDetector | None, Saved("shifts")] = None
    incidents: Annotated[IncidentLog, Saved("incidents")] = field(default_factory=IncidentLog)

    def observe(
        self,
        factors: SliceFactors,
        fit: SliceFit,
        offset: int,
        index: int,
        label: HostArray | None,
        raw: tuple[SliceFit, float] | None = None,
    ) -> Observation:
        """Complete the anomaly score of slice ``offset`` of ``fit``, the stream's slice ``index``.

        ``raw`` is the fit before any sentinels were masked, and a lower bound on the score.
        """
        season, layout = self.season, factors.layout.unmerged
        records = self._seek(layout, index, label)
        totals, cells = season.compute_totals(layout, fit, offset)
        statistics, scores = fit.statistics[offset], fit.get_real_scores(offset)
        outputs = observe_slice(*self.get_arguments(), totals, cells, scores, statistics)
        if raw:
            statistics[ANOMALY] = outputs[0][RESIDUAL_ANOMALY] = max(statistics[ANOMALY], raw[1])
        expectation, new = self.finish(
            factors,
            raw[0] if raw else fit,
            offset,
            index,
            label,
            *outputs,
            float(statistics[ANOMALY]),
        )
        if season.phases:
            observed = fit.scores[offset] if totals[0] < np.inf else None
            expectation.phasors = season.phases.advance(observed, season.period)
        return expectation, records + new

    def get_arguments(
        self,
    ) -> tuple[HostArray, HostArray, HostArray, HostArray, int, HostArray, HostArray]:
        """Return the first arguments of `observe_slice` for the next slice."""
        season, shifts = self.season, self.shifts
        sums = shifts.get_sums(season.position) if shifts else NO_PROFILE
        return (
            season.parameters,
            season.totals,
            season.ratios,
            season.series,
            season.position,
            season.get_profile(),
            sums,
        )

    def finish(
        self,
        factors: SliceFactors,
        fit: SliceFit,
        offset: int,
        index: int,
        label: HostArray | None,
        report: HostArray,
        profile: HostArray,
        anomaly: float,
    ) -> Observation:
        """Complete `observe`, given the results of `observe_slice`."""
        season, log, records = self.season, self.incidents, []
        expectation, shift = season.advance(report, profile), report.item(VOLUME_SHIFT)
        if anomaly > log.threshold:
            deviations = compute_row_deviations(factors, get_slice(fit.data, offset), expectation)
            if abs(shift) > _SHIFT_SCORE:  # The alert is part of a learned change.
                deviations = deviations[0], shift
            moment, sums = encode_moment(index, label), _get_sums(expectation)
            layout = factors.layout.unmerged
            records.append(log.add_alert(layout, moment, anomaly, deviations, sums, season.cycle))
        elif abs(shift) > _SHIFT_SCORE:
            moment, sums = encode_moment(index, label), _get_sums(expectation)
            records += filter(None, [log.extend(moment, sums, season.cycle)])
        if self.shifts and season.position % self.shifts.bin_length < 2:
            records += self._update_shifts(self.shifts, factors.layout.unmerged, index, label)
        if season.position >= season.search_position >= 0:
            season.search_period(factors.layout.unmerged)
            self.configure_shifts(factors.layout.unmerged)
        return expectation, records

    def configure_shifts(self, layout: SliceLayout) -> None:
        """Create or delete the detector of level shifts, to match the table of profiles."""
        length, remainder = divmod(len(self.season.profiles), BINS_PER_WEEK)
        if remainder or not length or layout.cell_count > MAX_CELLWISE_CELLS:
            self.shifts = None
        elif not self.shifts or self.shifts.bin_length != length:
            self.shifts = ShiftDetector.create(length, layout.cell_count)

    def pad_rows(self, layout: SliceLayout, old: SliceLayout) -> None:
        """Extend the state from the layout ``old``."""
        self.season.pad_rows(layout, old)
        self.configure_shifts(layout)
        if self.shifts:
            self.shifts.select_cells(layout.pad_cells(np.arange(old.cell_count), old, -1))

    def select_rows(self, old: SliceLayout, row_mask: HostArray) -> None:
        """Keep the rows of ``row_mask``, which is ordered like ``old.sum_by_row``."""
        self.season.select_rows(old, row_mask)
        self.incidents.select_rows(old, row_mask)
        if self.shifts:
            self.shifts.select_cells(np.flatnonzero(~old.get_cell_mask(~row_mask)))

    def select_slices(self, sources: HostArray, history: HistoryBuffer) -> None:
        """Make slice ``i`` the slice ``sources[i]`` of ``history``, or a new one past its end."""
        old_count = history.slice_count
        kept = np.flatnonzero(sources < old_count)
        is_kept, indices = np.zeros(old_count, bool), np.full(old_count, -1)
        is_kept[sources[kept]], indices[sources[kept]] = True, kept
        # A removed slice maps to the successor of the last kept one.
        indices = np.minimum(np.maximum.accumulate(indices) + ~is_kept, len(sources) - 1)
        self.incidents.remove_alerts(~is_kept, history)
        self.incidents.move_slices(indices)
        if self.shifts:
            self.shifts.starts = [[int(indices[i]), *time] for i, *time in self.shifts.starts]

    def revise_slices(
        self, factors: SliceFactors, fit: SliceFit, history: HistoryBuffer, indices: HostArray
    ) -> None:
        """Score and store the totals of ``fit``, which is at ``indices`` of the ``history``."""
        season, layout, times = self.season, factors.layout.unmerged, history.times
        for offset, index in enumerate(indices.tolist()):
            label = times.array[index : index + 1] if times else None
            age = season.clock.get_age(label, layout.time_zone) or history.slice_count - index
            totals, statistics = (
                season.compute_totals(layout, fit, offset)[0],
                fit.statistics[offset],
            )
            if expected := season.revise_totals(
                age, totals, fit.get_real_scores(offset), statistics[ANOMALY]
            ):
                statistics[ANOMALY] = expected.report[[RESIDUAL_ANOMALY, TOTAL_ANOMALY]].max()
            history.statistics.array[index, ANOMALY] = anomaly = float(statistics[ANOMALY])
            if anomaly > self.incidents.threshold:
                deviations = compute_row_deviations(factors, get_slice(fit.data, offset), expected)
                moment, sums = encode_moment(index, label), _get_sums(expected)
                self.incidents.add_alert(layout, moment, anomaly, deviations, sums, season.cycle)

    def _seek(
        self, layout: SliceLayout, index: int, label: HostArray | None
    ) -> list[IncidentRecord]:
        """Move to the time of ``label``, passing over the slices that are missing before it."""
        season, records = self.season, []
        gap = season.clock.advance(label, layout.time_zone) - 1
        # Once the rings hold only missing slices, whole weeks of them change nothing.
        week = BINS_PER_WEEK * int(season.parameters[PERIOD])
        jump = (
            max(gap - len(season.totals), 0) // week * week
            if gap > 0
            else max(gap, -season.position)
        )
        season.position += jump
        for _ in range(gap - jump):
            season.skip_slice()
            if self.shifts:
                records += self._update_shifts(self.shifts, layout, index, label)
        return records

    def _update_shifts(
        self, shifts: ShiftDetector, layout: SliceLayout, index: int, label: HostArray | None
    ) -> list[IncidentRecord]:
        position, length = self.season.position - 1, shifts.bin_length
        if position % length == 0 or not shifts.starts:
            shifts.open_bin(encode_moment(index, label))
        if (position + 1) % length:
            return []
        end, tolerance = encode_moment(index, label), BINS_PER_WEEK * length
        return [
            self.incidents.add_shift(layout, (start, end), sign, cells, sums, tolerance)
            for sign, start, cells, sums in shifts.close_bin(position, layout.shape)
        ]


def _get_sums(expectation: Expectation | None) -> list[float]:
    """Return the observed and the usual sum of a slice, or zeros if nothing was expected."""
    if expectation is None or (report := expectation.report)[EXPECTED_VOLUME] == np.inf:
        return [0.0, 0.0]
    usual = report[MEDIAN_VOLUME if abs(report[VOLUME_SHIFT]) > _SHIFT_SCORE else EXPECTED_VOLUME]
    return [float(report[EXPECTED_VOLUME] + report[DEVIATIONS]) ** 2, float(usual) ** 2]
