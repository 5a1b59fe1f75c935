"""The summary and the incidents of a tracker, as text and as a table."""

from typing import TYPE_CHECKING

import numpy as np

from polyadic.checks import validate_float
from polyadic.kernels.arrays import HostArray
from polyadic.plot.html import Html, render_table
from polyadic.plot.text import sanitize_label

if TYPE_CHECKING:
    from polyadic.stream.history import History
    from polyadic.stream.incidents import Incident
    from polyadic.stream.tracker import Tracker


def find_alerts(history: History, threshold: float) -> HostArray:
    """Return the indices of the slices with an anomaly score above ``threshold``, highest first."""
    indices = np.flatnonzero(history.anomaly > validate_float("threshold", threshold, 0))
    return indices[np.argsort(-history.anomaly[indices], kind="stable")]


def get_slice_names(history: History, indices: HostArray) -> list[str]:
    """Return the time label of each of these slices, or else its index."""
    names = history.index if history.times is None else history.times
    return [sanitize_label(name) for name in names[indices]]


def summarize_tracker(tracker: Tracker) -> list[tuple[str, str]]:
    """Return the options, slice count, recent error and alert count of a tracker."""
    history = tracker.history
    properties = [("tracker", repr(tracker).splitlines()[0]), ("slices", f"{tracker.slices:,}")]
    recent = history.relative_error[-100:]
    if len(recent := recent[np.isfinite(recent)]):
        properties.append(
            ("recent error", f"{np.median(recent):.4g} (median of {len(recent)} slices)")
        )
    if period := tracker.detected_period:
        properties.append(("period", f"{period:,} slices"))
    count = len(find_alerts(history, tracker.threshold))
    alerts = f"{count:,} with an anomaly score above {tracker.threshold:g}"
    return [*properties, ("alerts", alerts), ("incidents", f"{len(tracker.incidents):,}")]


def sort_incidents(incidents: list[Incident]) -> list[Incident]:
    """Return the incidents with alerts, and then the others, each in their given order."""
    return sorted(incidents, key=lambda incident: not incident.alert_count)


def describe_incident(incident: Incident) -> tuple[str, str, str]:
    """Return when an incident was, what it consists of, and its top rows in each mode."""
    # A shift of single cells ends only where it was confirmed, so its start alone is shown.
    times = (incident.start, incident.end) if incident.alert_count else (incident.start,)
    bounds = dict.fromkeys(map(sanitize_label, times))
    is_indexed = isinstance(incident.start, int) and incident.start == incident.start_index
    span = f"slice{'s' * (len(bounds) > 1)} " * is_indexed + " to ".join(bounds)
    span = span if incident.alert_count else f"from {span}"
    parts = [incident.direction, *["level shift"] * incident.is_lasting]
    if count := incident.alert_count:
        parts.append(f"{count:,} alert{'s' * (count > 1)}, peak {incident.peak_anomaly:.3g}")
    if abs(incident.observed - incident.expected) > 0.1 * incident.expected:
        observed, expected = (_format_sum(s) for s in (incident.observed, incident.expected))
        parts.append(f"sum {observed} instead of {expected}")
    modes = []
    for mode, rows in incident.top_rows.items():
        names = [sanitize_label(row.row) for row in rows if row.share >= rows[0].share / 3]
        text = f"{names[0]} ({rows[0].share:.0%})" + "".join(f", {name}" for name in names[1:])
        modes.append(f"{sanitize_label(mode) if isinstance(mode, str) else f'axis {mode}:'} {text}")
    return span, ", ".join(parts), "; ".join(modes)


def render_alert_table(tracker: Tracker) -> Html:
    """Return the table of the tracker's incidents, if it has any."""
    rows = [describe_incident(incident) for incident in sort_incidents(tracker.incidents)]
    return render_table(["incident", "change", "top rows"], rows) if rows else Html()


def _format_sum(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"
