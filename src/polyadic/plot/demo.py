"""The synthetic stream and the figure of ``polyadic demo``."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from polyadic.kernels.arrays import HostArray
from polyadic.model.cp_model import CPModel
from polyadic.plot.style import ALERT_COLOR, COLORS, create_figure, use_style
from polyadic.stream.anomaly import ALERT_THRESHOLD

if TYPE_CHECKING:
    from polyadic.stream.history import History

#: The slices in the warm-up, and the slice at which the fourth pattern appears.
WARMUP, ONSET = 60, 375
_THUMBNAIL_COUNT = 8
_SHADE_COLOR, _TEXT_COLOR = "#f1f2f5", "#3b4048"


def create_demo_stream(seed: int) -> tuple[CPModel, HostArray]:
    """Return a model of four overlapping patterns, and its 600 images with 20% noise."""

    def compute_peak(x: HostArray, center: float, width: float) -> HostArray:
        return np.asarray(np.exp(-0.5 * ((x - center) / width) ** 2))

    t, y, x = np.arange(600), np.linspace(0, 1, 40), np.linspace(0, 1, 50)
    scores = [
        1 + 0.7 * np.sin(t / 16),
        0.3 + 1.5 * compute_peak(t % 110, 45, 11),
        1.3 - t / 900 + 0.3 * np.sin(t / 6.5),
        (t >= ONSET) * (1.3 + 0.4 * np.cos((t - ONSET) / 12)),
    ]
    rows = [compute_peak(y, *p) for p in ((0.25, 0.14), (0.75, 0.16), (0.5, 0.25), (0.2, 0.07))]
    rows[3] += compute_peak(y, 0.55, 0.07)
    columns = [compute_peak(x, *p) for p in ((0.25, 0.13), (0.7, 0.2), (0.8, 0.07))]
    columns.insert(2, np.sin(3 * np.pi * x) ** 2)
    truth = CPModel(None, [np.column_stack(factor) for factor in (scores, rows, columns)])
    clean = truth.to_array()
    noise = np.random.default_rng(seed).standard_normal(clean.shape)
    return truth, clean + 0.2 * np.sqrt(np.mean(clean**2)) * noise


def find_alerts(history: History) -> HostArray:
    """Return the ascending indices of the slices that raised an alert."""
    return np.flatnonzero(history.anomaly > ALERT_THRESHOLD)


@use_style
def plot_demo(
    X: HostArray, tracked: CPModel, batch: CPModel, history: History, figure: Figure
) -> Figure:
    """Plot a stream of images, its two aligned models, and its alerts."""
    figure = create_figure(9.4, 6.6, figure)
    figure.set_layout_engine("constrained", w_pad=0.08, h_pad=0.05, wspace=0)
    heights = [1.08, *[1] * tracked.rank, 1.1]
    panels = figure.subplots(len(heights), 2, width_ratios=[1, 8.6], height_ratios=heights)
    images, *score_panels, alert_panel = panels[:, 1]
    for axes in panels[:, 1]:
        axes.axvspan(ONSET, len(X), color=_SHADE_COLOR, linewidth=0, zorder=0)
        axes.set_xlim(0, len(X))
        axes.locator_params(axis="y", nbins=3)
        axes.tick_params(length=2, labelbottom=axes is alert_panel)
    _draw_slices(images, X)
    for component in range(tracked.rank):
        _draw_component(panels[component + 1], tracked, batch, component)
    _draw_alerts(alert_panel, history)

    _set_heading(images, f"In: {len(X)} noisy images, one at a time")
    _set_heading(score_panels[0], "Out: the patterns, and how strong each is over time")
    _set_heading(alert_panel, "Alerts: how unusual each image is as it arrives")
    for axes, text in ((panels[0, 0], "the\nstream"), (panels[-1, 0], "anomaly\nscore")):
        axes.axis("off")
        axes.text(0.5, 0.5, text, ha="center", va="center", color=_TEXT_COLOR)
    names = {"streaming, in one pass": tracked, "batch fit of all the data": batch}
    labels = [f"{name}: error {model.relative_error(X):.4f}" for name, model in names.items()]
    score_panels[-1].legend(score_panels[-1].lines, labels, loc="upper left", borderaxespad=0.4)
    return figure


def _set_heading(axes: Axes, text: str) -> None:
    axes.set_title(text, fontweight="bold", fontsize=11, pad=7)


def _draw_slices(axes: Axes, X: HostArray) -> None:
    """Draw a few slices, each at its position on the time axis."""
    peak = np.quantile(X, 0.999)
    for k in range(_THUMBNAIL_COUNT):
        image = axes.inset_axes(((k + 0.025) / _THUMBNAIL_COUNT, 0, 0.95 / _THUMBNAIL_COUNT, 1))
        values = X[int((k + 0.5) / _THUMBNAIL_COUNT * len(X))]
        image.imshow(values, "magma", vmin=0, vmax=peak, interpolation="nearest")
        image.axis("off")
    axes.axis("off")


def _draw_component(panels: Sequence[Axes], tracked: CPModel, batch: CPModel, r: int) -> None:
    (pattern_axes, score_axes), color = panels, COLORS[r]
    scores, batch_scores = (m.factors[0][:, r] * m.weights[r] for m in (tracked, batch))
    colormap = LinearSegmentedColormap.from_list("", ["white", color])
    pattern = np.outer(tracked.factors[1][:, r], tracked.factors[2][:, r])
    pattern_axes.imshow(pattern, colormap, vmin=0, interpolation="bilinear")
    pattern_axes.set(xticks=[], yticks=[])
    pattern_axes.spines[:].set_visible(True)
    score_axes.fill_between(range(len(scores)), scores, color=color, alpha=0.14, linewidth=0)
    score_axes.plot(scores, color=color, linewidth=2.8)
    score_axes.plot(batch_scores, color="black", linewidth=0.6)
    score_axes.set_ylim(-0.06 * scores.max(), 1.1 * scores.max())


def _draw_alerts(axes: Axes, history: History) -> None:
    anomaly, alert_indices = history.anomaly, find_alerts(history)
    axes.plot(anomaly, color=_TEXT_COLOR, linewidth=0.8)
    axes.fill_between(
        history.index, anomaly, where=anomaly > ALERT_THRESHOLD, color=ALERT_COLOR, linewidth=0
    )
    axes.set_xlabel("slice")
    axes.margins(y=0.08)
    if len(after_onset := alert_indices[alert_indices >= ONSET]):
        start, y = after_onset[0], np.nanmax(anomaly) / 2
        end = start + np.argmin(anomaly[start:] > ALERT_THRESHOLD)
        annotate = partial(axes.annotate, textcoords="offset points", va="center")
        text = f"a new pattern is flagged\nat slice {start}"
        annotate(text, (start, y), (-8, 0), ha="right", color=ALERT_COLOR)
        annotate(f"and learned\nby slice {end}", (end, y), (8, 0), color=_TEXT_COLOR)
