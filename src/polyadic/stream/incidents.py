"""Incidents: consecutive alerts and lasting level shifts, merged into one record each."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels
from polyadic.stream.anomaly import ALERT_THRESHOLD
from polyadic.stream.explanation import Contribution, label_rows, rank_rows
from polyadic.stream.history import HistoryBuffer
from polyadic.stream.kernels.slices import ANOMALY
from polyadic.stream.layout import SliceLayout
from polyadic.stream.schema import Saved

#: The number of incidents that a tracker keeps, and of rows per mode that it keeps and shows.
MAX_INCIDENT_COUNT, _KEPT_ROW_COUNT, _SHOWN_ROW_COUNT = 1000, 16, 8
#: Alerts with up to this many ordinary slices between them are consecutive.
_MAX_GAP = 2
#: Only this many of the latest incidents may grow.
_MAX_OPEN_COUNT = 32
#: A slice's index and, if it has a time label, that label's dtype and its bytes in hexadecimal.
type Moment = list[Any]


@dataclass(frozen=True)
class Incident:
    """Consecutive alerts, a lasting level shift, or both.

    Attributes
    ----------
    id
        A number that stays the same while the incident grows.
    start, end
        The time labels of its first and last slice, or else their indices. A level shift ends
        where it was confirmed; the new level may go on.
    start_index, end_index
        The indices of those slices.
    direction
        ``"up"`` or ``"down"``: whether the magnitudes were above or below their expectation.
    alert_count, peak_anomaly
        The number of its alerts, and their highest anomaly score; 0 without an alert.
    is_lasting
        Whether it is a level shift: the volume stayed changed for over two cycles (two days, in
        hourly data), or some cells' shares changed for two weeks.
    top_rows
        For each mode but time, by name or index, the rows involved, largest share first.
    observed, expected
        The sum of ``|x|`` over its changed slices or, if single cells shifted, over those cells;
        and its usual value. Both are 0 if no earlier period was known.
    """

    id: int
    start: Any
    end: Any
    start_index: int
    end_index: int
    direction: str
    alert_count: int
    peak_anomaly: float
    is_lasting: bool
    top_rows: dict[int | str, list[Contribution]]
    observed: float
    expected: float


@dataclass(frozen=True, slots=True)
class IncidentRecord:
    """An `Incident` in JSON values. ``rows`` has the (index, weight) pairs of each mode.

    Each alert, and each cell that shifts, adds 1 to ``weight`` and its sign to ``balance``.
    ``sums`` holds the observed and the expected sum.
    """

    id: Annotated[int, Saved("id")]
    start: Annotated[list[Any], Saved("start")]
    end: Annotated[list[Any], Saved("end")]
    balance: Annotated[float, Saved("balance")]
    weight: Annotated[float, Saved("weight")]
    rows: Annotated[list[list[list[Any]]], Saved("rows")]
    alert_count: Annotated[int, Saved("alert_count")] = 0
    peak_anomaly: Annotated[float, Saved("peak_anomaly")] = 0.0
    is_lasting: Annotated[bool, Saved("is_lasting")] = False
    sums: Annotated[list[float], Saved("sums")] = field(default_factory=lambda: [0.0, 0.0])

    @property
    def has_shifted_cells(self) -> bool:
        """Whether the record includes a level shift of single cells."""
        return self.weight > self.alert_count

    def merge(self, other: IncidentRecord) -> IncidentRecord:
        """Return the union of two records, with the id of this one."""
        sums = [
            Counter(dict(a)) + Counter(dict(b)) for a, b in zip(self.rows, other.rows, strict=True)
        ]
        parts = [r for r in (self, other) if r.has_shifted_cells] or [self, other]
        return IncidentRecord(
            self.id,
            min(self.start, other.start, key=lambda moment: moment[0]),
            max(self.end, other.end, key=lambda moment: moment[0]),
            self.balance + other.balance,
            self.weight + other.weight,
            [[list(pair) for pair in rows.most_common(_KEPT_ROW_COUNT)] for rows in sums],
            self.alert_count + other.alert_count,
            max(self.peak_anomaly, other.peak_anomaly),
            self.is_lasting or other.is_lasting,
            np.sum([part.sums for part in parts], axis=0).tolist(),
        )

    def select_alerts(
        self, indices: list[int], scores: HostArray, times: HostArray | None
    ) -> IncidentRecord:
        """Return the record with only the alerts at ``indices`` into ``scores`` and ``times``."""
        count = min(len(indices), self.alert_count)
        weight = self.weight - self.alert_count + count
        gain = weight / self.weight
        record = replace(
            self,
            balance=self.balance * gain,
            weight=weight,
            rows=[[[index, w * gain] for index, w in rows] for rows in self.rows],
            alert_count=count,
            peak_anomaly=min(float(scores[indices].max(initial=0)), self.peak_anomaly),
        )
        if self.has_shifted_cells:  # They determine the span and the sums.
            return record
        start, end = (
            encode_moment(i, None if times is None else times[i]) for i in (indices[0], indices[-1])
        )
        sums = [total * gain for total in self.sums]
        return replace(record, start=start, end=self.end if self.is_lasting else end, sums=sums)

    def to_incident(self, layout: SliceLayout) -> Incident:
        """Return the record with the labels of ``layout``."""
        shares = [[(i, w / self.weight) for i, w in rows[:_SHOWN_ROW_COUNT]] for rows in self.rows]
        labelled = [label_rows(layout, mode, rows) for mode, rows in enumerate(shares)]
        return Incident(
            self.id,
            _decode_moment(self.start, layout.time_zone),
            _decode_moment(self.end, layout.time_zone),
            self.start[0],
            self.end[0],
            "up" if self.balance > 0 else "down",
            self.alert_count,
            self.peak_anomaly,
            self.is_lasting,
            {rows[0].mode: rows for rows in labelled if rows},
            *(total * layout.scale for total in self.sums),
        )


@dataclass(eq=False, slots=True)
class IncidentLog:
    """The latest ``records``, in the order of their ids."""

    records: Annotated[list[IncidentRecord], Saved("records")] = field(default_factory=list)
    threshold: Annotated[float, Saved("threshold")] = ALERT_THRESHOLD
    next_id: Annotated[int, Saved("next_id")] = 0

    def add_alert(
        self,
        layout: SliceLayout,
        moment: Moment,
        anomaly: float,
        deviations: tuple[HostArray, float],
        sums: list[float],
        cycle: int,
    ) -> IncidentRecord:
        """Record an alert with the given `compute_row_deviations`, and return its incident."""
        sign = 1 if deviations[1] > 0 else -1
        rows = _to_lists(rank_rows(layout, deviations[0], _KEPT_ROW_COUNT))
        new = IncidentRecord(
            self.next_id, moment, moment, sign, 1, rows, 1, min(anomaly, 1e300), sums=sums
        )
        return self._store(self._find_open(moment[0], sign, cycle), new)

    def extend(self, moment: Moment, sums: list[float], cycle: int) -> IncidentRecord | None:
        """Extend an open incident to a slice whose volume is still shifted, and return it."""
        old = self._find_open(moment[0], 1 if sums[0] > sums[1] else -1, cycle, is_alert=False)
        if old is None:
            return None
        is_lasting = moment[0] - old.start[0] >= 2 * cycle
        new = IncidentRecord(
            0, moment, moment, 0, 0, [[] for _ in old.rows], is_lasting=is_lasting, sums=sums
        )
        return self._store(old, new)

    def add_shift(
        self,
        layout: SliceLayout,
        span: tuple[Moment, Moment],
        sign: int,
        cells: HostArray,
        sums: list[float],
        tolerance: int,
    ) -> IncidentRecord:
        """Record a shift of ``cells``, in an incident of its top row if one is near."""
        counts = np.concatenate(
            [
                np.bincount(rows, minlength=size)
                for rows, size in zip(
                    np.unravel_index(cells, layout.shape), layout.shape, strict=True
                )
            ]
        )
        rows = _to_lists(rank_rows(layout, counts.astype(float), _KEPT_ROW_COUNT), len(cells))
        new = IncidentRecord(
            self.next_id, *span, sign * len(cells), len(cells), rows, is_lasting=True, sums=sums
        )
        for old in reversed(self.records[-_MAX_OPEN_COUNT:]):
            distance = abs(old.start[0] - new.start[0]) * (1 if old.is_lasting else 4)
            has_same_row = len(rows) == 1 or any(
                dict(a).get(b[0][0], 0) * 4 > old.weight
                for a, b in zip(old.rows, rows, strict=True)
            )
            is_related = has_same_row or len(cells) > _KEPT_ROW_COUNT
            if old.balance * sign > 0 and distance <= tolerance and is_related:
                return self._store(old, new)
        return self._store(None, new)

    def remove_alerts(self, is_removed: HostArray, history: HistoryBuffer) -> None:
        """Shrink the incidents to their alerts in ``history`` that are not marked as removed."""
        scores = np.where(is_removed, 0, history.statistics.array[:, ANOMALY])
        times, records = history.times.array[:, None] if history.times else None, []
        for record in self.records:
            start, stop = record.start[0], record.end[0] + 1
            alerts = (start + np.flatnonzero(scores[start:stop] > self.threshold)).tolist()
            if not is_removed[start:stop].any():
                records.append(record)
            elif alerts or (record.has_shifted_cells and not is_removed[start:stop].all()):
                records.append(record.select_alerts(alerts, scores, times))
        self.records = records

    def move_slices(self, indices: HostArray) -> None:
        """Move old slice ``i`` to the index ``indices[i]``."""
        self.records = [
            replace(
                r,
                start=[int(indices[r.start[0]]), *r.start[1:]],
                end=[int(indices[r.end[0]]), *r.end[1:]],
            )
            for r in self.records
        ]

    def select_rows(self, old: SliceLayout, row_mask: HostArray) -> None:
        """Keep the rows of ``row_mask``, and renumber them."""
        masks = [mask[:, 0] for mask in old.unpack(row_mask)]
        self.records = [
            replace(
                r,
                rows=[
                    [[int(m[:i].sum()), w] for i, w in rows if m[i]]
                    for rows, m in zip(r.rows, masks, strict=True)
                ],
            )
            for r in self.records
        ]

    def _find_open(
        self, index: int, sign: int, cycle: int, *, is_alert: bool = True
    ) -> IncidentRecord | None:
        """Return the latest incident that a change with ``sign`` at slice ``index`` continues."""
        for record in reversed(self.records[-_MAX_OPEN_COUNT:]):
            has_sign = record.balance * sign > 0
            # A sustained incident spans a night, in which a change may not be visible.
            is_sustained = has_sign and record.alert_count > _MAX_GAP and cycle > 8
            end = record.end[0] + 1 + (cycle // 2 if is_sustained else _MAX_GAP)
            is_compatible = has_sign or (is_alert and not record.is_lasting)
            if record.alert_count and is_compatible and record.start[0] - 1 <= index <= end:
                return record
        return None

    def _store(self, old: IncidentRecord | None, new: IncidentRecord) -> IncidentRecord:
        if old is None:
            self.records, self.next_id = (
                [*self.records[1 - MAX_INCIDENT_COUNT :], new],
                self.next_id + 1,
            )
            return new
        index = next(i for i in reversed(range(len(self.records))) if self.records[i] is old)
        self.records[index] = old.merge(new)
        return self.records[index]


def encode_moment(index: int, label: HostArray | None) -> Moment:
    """Return the `Moment` of a slice with the one-element time ``label``."""
    return [index] if label is None else [index, label.dtype.str, label.tobytes().hex()]


def _decode_moment(moment: Moment, zone: str | None) -> Any:
    if len(moment) == 1:
        return moment[0]
    label = np.frombuffer(bytes.fromhex(moment[2]), moment[1])
    return Labels((None,), (label,), (zone,)).get_row_label(0, 0)


def _to_lists(ranked: list[list[tuple[int, float]]], weight: float = 1) -> list[list[list[Any]]]:
    return [[[index, share * weight] for index, share in rows] for rows in ranked]
