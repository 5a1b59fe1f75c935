"""A stream over time: its components' scores, its error, and its alerts."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from polyadic.kernels.arrays import HostArray
from polyadic.plot.alerts import find_alerts, get_slice_names
from polyadic.plot.cycles import draw_cycles, find_cycle
from polyadic.plot.modes import get_curve_positions, select_extreme_indices, set_x_ticks
from polyadic.plot.style import (
    ALERT_COLOR,
    MUTED_COLOR,
    annotate_points,
    create_figure,
    get_color,
    truncate_label,
    use_style,
)

if TYPE_CHECKING:
    from polyadic.stream.history import History
    from polyadic.stream.incidents import Incident
    from polyadic.stream.tracker import Tracker

_MAX_COMPONENTS = 6


@use_style
def plot_timeline(
    tracker: Tracker, threshold: float | None = None, *, figure: Figure | None = None
) -> Figure:
    """Draw the largest components' scores, the error and the anomaly score of every slice.

    If the scores repeat, as traffic does by the day, each one's typical cycle is drawn beside it.

    Parameters
    ----------
    tracker
        Any tracker that has received slices.
    threshold
        Slices with a higher anomaly score are marked as alerts; by default, the tracker's.
        The tracker's incidents are shaded in every panel.
    figure
        An empty figure to draw in, instead of a new one of pyplot's.
    """
    model, history = tracker.model, tracker.history
    shown = np.sort(np.argsort(-np.abs(model.weights), kind="stable")[:_MAX_COMPONENTS])
    scores = model.factors[tracker.time_mode][:, shown] * model.weights[shown]
    scores, label = (
        (abs(scores), "|component {}|") if model.is_complex else (scores, "component {}")
    )
    colors = [get_color(component) for component in shown]
    times = (
        None if history.times is None else get_curve_positions(history.times, len(history.times))
    )
    x = history.index if times is None else times
    time_zone = getattr(model.labels.get_zoned_coords(tracker.time_mode), "tz", None)
    threshold = tracker.threshold if threshold is None else threshold
    alerts = find_alerts(history, threshold)
    incidents = [i for i in tracker.incidents if i.end_index >= history.index[0]]

    heights = [0.75] * len(shown) + [1.0, 1.6]
    figure = create_figure(11.0, sum(heights) + 0.9, figure)
    period = find_cycle(scores)
    widths = [5, 1] if period else [1]
    grid = figure.add_gridspec(
        len(heights), len(widths), width_ratios=widths, height_ratios=heights
    )
    panels = [figure.add_subplot(grid[0, 0])]
    panels += [figure.add_subplot(grid[k, 0], sharex=panels[0]) for k in range(1, len(heights))]
    for component, column, color, axes in zip(shown, scores.T, colors, panels, strict=False):
        _draw_series(axes, x, column, label.format(component), color)
    if period:
        cycle_panels = [figure.add_subplot(grid[k, 1], sharey=panels[k]) for k in range(len(shown))]
        draw_cycles(cycle_panels, x, scores, period, colors, time_zone)
    _draw_series(panels[-2], x, history.relative_error, "relative error")
    _draw_series(panels[-1], x, history.anomaly, "anomaly score")
    panels[-1].set_xlabel(truncate_label(model.labels.dims[tracker.time_mode] or "slice"))
    panels[-1].axhline(threshold, color=MUTED_COLOR, linestyle="--", linewidth=0.8)
    set_x_ticks(panels[-1], x, 12, time_zone)
    _draw_alerts(panels, x, history, alerts, incidents)
    suffix = f"; the {len(shown)} largest of {model.rank} components" * (len(shown) < model.rank)
    counts = f"{len(x):,} slices, {len(alerts):,} above the alert threshold"
    figure.suptitle(f"{counts}, {len(incidents):,} incident{'s' * (len(incidents) != 1)}{suffix}")
    figure.align_ylabels(panels)
    return figure


def _draw_alerts(
    panels: list[Axes], x: HostArray, history: History, alerts: HostArray, incidents: list[Incident]
) -> None:
    """Shade the incidents that have alerts, mark where the others begin, and name the strongest."""
    bounds = np.array([(i.start_index, i.end_index) for i in incidents], int).reshape(-1, 2)
    bounds = (bounds - history.index[0]).clip(0, len(x) - 1)
    has_alerts = np.array([incident.alert_count > 0 for incident in incidents], bool)
    for axes in panels:
        for start, end in x[bounds[has_alerts]]:
            axes.axvspan(start, end, color=ALERT_COLOR, alpha=0.2, linewidth=1.2, zorder=1)
        axes.tick_params(labelbottom=axes is panels[-1])
    last, marked = panels[-1], alerts[:1000]
    for direction, marker in (("up", "^"), ("down", "v")):
        is_shift = ~has_alerts & np.array([i.direction == direction for i in incidents], bool)
        if len(starts := x[bounds[is_shift, 0]]):
            heights, transform = np.full(len(starts), 0.04), last.get_xaxis_transform()
            label = f"level shift {direction}"
            last.scatter(
                starts, heights, 20, MUTED_COLOR, marker=marker, transform=transform, label=label
            )
            last.legend(loc="upper left", ncols=2, fontsize="small")
    last.scatter(x[marked], history.anomaly[marked], 16, ALERT_COLOR, zorder=3)
    last.margins(y=0.15)
    peaks = [start + history.anomaly[start : end + 1].argmax() for start, end in bounds[has_alerts]]
    order = np.argsort(-history.anomaly[peaks], kind="stable")
    names = get_slice_names(history, bounds[has_alerts, 0][order[:8]])
    peak_indices = np.array(peaks, int)[order]
    annotate_points(last, x[peak_indices], history.anomaly[peak_indices], names)


def _draw_series(
    axes: Axes, x: HostArray, values: HostArray, name: str, color: str = "#444"
) -> None:
    indices = select_extreme_indices(values)
    axes.plot(x[indices], values[indices], color=color, linewidth=0.7 if len(x) > 600 else 1.2)
    axes.set_ylabel(name, rotation=0, horizontalalignment="right", verticalalignment="center")
    axes.locator_params(axis="y", nbins=3)
    axes.margins(x=0.005)
