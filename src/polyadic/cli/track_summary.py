"""What ``polyadic track`` prints about each alert and about the whole run."""

import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from polyadic.plot.alerts import describe_incident, sort_incidents
from polyadic.plot.text import sanitize_label
from polyadic.service.api import TrackingService
from polyadic.stream.step import Step

_LISTED_INCIDENT_COUNT = 100


class RunSummary:
    """Accumulates the statistics of a run in constant memory."""

    def __init__(self, service: TrackingService) -> None:
        self.advance_bar: Callable[[str], None] = lambda note: None
        self._service, self._start_time = service, time.perf_counter()
        self._first_index, self._error_count, self._error_sum = sys.maxsize, 0, 0.0
        self._alert_count, self._early_insertion_count = 0, 0
        self._correction_counts = Counter[str]()

    def add_slice(self, record: dict[str, Any], step: Step) -> None:
        """Count a slice, and print its alert if the input is live."""
        kinds = [kind for kind in ("inserted", "revised") if record.get(kind)]
        self._correction_counts.update(kinds)
        if not kinds:
            self._first_index = min(self._first_index, step.index)
        elif "inserted" in kinds and self._first_index == sys.maxsize:
            self._early_insertion_count += 1
        error = record["relative_error"]
        if error is not None:
            self._error_count, self._error_sum = self._error_count + 1, self._error_sum + error
        self.advance_bar("warming up" if error is None else f"error {error:.3g}")
        if not record["alert"]:
            return
        self._alert_count += 1
        if self._service.is_live and not self._service.json_output:
            offset = record["index"] - step.index
            label = record.get("file") if step.times is None else step.times[offset]
            rows = " and ".join(_format_row(r.mode, r.row) for r in step.top_rows(2, offset))
            text = f"slice {record['index']}" + f" ({sanitize_label(label)})" * (label is not None)
            print_message(f"alert: {text}: anomaly {step.anomaly[offset]:.1f}, most in {rows}")

    def format_lines(self) -> list[str]:
        """Return the summary."""
        service, tracker = self._service, self._service.tracker
        layout, earlier_count = tracker.layout, min(self._first_index, tracker.slices)
        shape = " x ".join(
            f"{size} ({sanitize_label(dim)})" if dim else str(size)
            for size, dim in zip(layout.shape, layout.labels.dims, strict=True)
        )
        count, saved_count = (
            tracker.slices - earlier_count,
            earlier_count - self._early_insertion_count,
        )
        axis = f"axis {layout.time_mode}"
        lines = [
            f"{type(tracker).__name__} of rank "
            f"{tracker.model.rank if tracker.rank == 'auto' else tracker.rank} followed "
            f"{count:,} slice{'s' * (count != 1)} of {shape} in "
            f"{time.perf_counter() - self._start_time:.2f} s"
            + f", after {saved_count:,} in its checkpoint" * (saved_count > 0)
            + "".join(f", {kind} {n:,}" for kind, n in self._correction_counts.items())
            + f", and skipped {service.skipped_count:,}" * bool(service.skipped_count),
            "time axis: "
            + (f"{sanitize_label(layout.time_name)} ({axis})" if layout.time_name else axis),
        ]
        if not tracker.ready:
            return [*lines, "still warming up, so the model is a batch fit (see --warmup)"]
        if period := tracker.detected_period:
            lines.append(f"period: {period:,} slices")
        if self._error_count:
            mean_error, alert_count = self._error_sum / self._error_count, self._alert_count
            if tracker.keep_history:  # The HTML report counts the same values.
                anomalies = tracker.history.anomaly[earlier_count:]
                alert_count = int((anomalies > service.threshold).sum())
            lines.append(f"mean relative error of a slice: {mean_error:.4g}")
            lines.append(f"alerts (anomaly above {service.threshold:g}): {alert_count:,}")
        incidents = [i for i in tracker.incidents if i.end_index >= earlier_count]
        listed = sort_incidents(incidents[::-1])[:_LISTED_INCIDENT_COUNT][::-1]
        suffix = f"; the latest {len(listed)}, alerts first, and a report lists all"
        suffix *= len(listed) < len(incidents)
        lines += [f"incidents: {len(incidents):,}{suffix}"] * bool(incidents)
        return lines + [
            "  {}: {}; {}".format(*describe_incident(i)) for i in sort_incidents(listed)
        ]


def print_message(text: str) -> None:
    """Print one line on standard error, without control characters."""
    print(sanitize_label(text), file=sys.stderr, flush=True)


def _format_row(mode: int | str, row: Any) -> str:
    name = sanitize_label(row)
    return (
        f"row {name} of axis {mode}" if isinstance(mode, int) else f"{sanitize_label(mode)} {name}"
    )
