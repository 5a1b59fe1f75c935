"""The style that every figure shares."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from polyadic.kernels.arrays import HostArray
from polyadic.plot.text import sanitize_label

#: Okabe and Ito's palette and four darker shades, distinguishable under colour blindness too.
COLORS = (
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9",
    "#8c510a", "#5e3c99", "#7f8c1f", "#01665e", "#882255",
)  # fmt: skip
ALERT_COLOR = "#d1351b"
MUTED_COLOR = "#8a8f98"

_STYLE: dict[Any, Any] = {
    "axes.edgecolor": MUTED_COLOR,
    "axes.prop_cycle": mpl.rcsetup.cycler(color=COLORS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "date.converter": "concise",
    "figure.titlesize": 11,
    "font.size": 9,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
}
_PLAIN_TEXT: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False}


class NotebookFigure(Figure):
    """A figure that a notebook does not show twice: as a cell's value, and again at its end."""

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        from matplotlib import pyplot

        if "inline" in mpl.get_backend():
            pyplot.close(self)
        return {}


def use_style[**Arguments](plot: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    """Decorate ``plot`` with the shared style, except where the user has changed ``rcParams``.

    In every style, ``$x$`` is text and not a formula.
    """

    @functools.wraps(plot)
    def plot_with_style(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Figure:
        keys = [key for key in _STYLE if mpl.rcParams[key] == mpl.rcParamsDefault[key]]
        if "font.size" not in keys:  # Matplotlib's own sizes are relative to it.
            keys = [key for key in keys if not key.endswith(("titlesize", "labelsize"))]
        with mpl.rc_context({key: _STYLE[key] for key in keys} | _PLAIN_TEXT):
            return plot(*args, **kwargs)

    return plot_with_style


def get_color(index: int) -> Any:
    """Return a colour of the current cycle."""
    colors = mpl.rcParams["axes.prop_cycle"].by_key().get("color", COLORS)
    return colors[index % len(colors)]


def get_font_scale() -> float:
    """Return the current font size, relative to that for which sizes in inches were chosen."""
    return float(mpl.rcParams["font.size"] / _STYLE["font.size"])


def create_figure(width: float, height: float, figure: Figure | None = None) -> Figure:
    """Return ``figure``, or else a new pyplot figure, with this size in inches."""
    if figure is None:
        from matplotlib import pyplot

        return pyplot.figure(
            figsize=(width, height), layout="constrained", FigureClass=NotebookFigure
        )
    figure.set_size_inches(width, height)
    figure.set_layout_engine("constrained")
    return figure


def truncate_label(label: object, max_length: int = 28) -> str:
    """Return a label as one line of at most ``max_length`` characters."""
    text = sanitize_label(label)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def set_log_scale(axis: Axis) -> None:
    """Set a logarithmic scale, with plain-text tick labels, on an axis that already has data."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
    low, high = sorted(axis.get_view_interval())
    axis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def annotate_points(axes: Axes, x: HostArray, y: HostArray, names: Sequence[object]) -> None:
    """Annotate the first points with ``names``, except where one would overlap a point or name."""
    points = np.column_stack([axes.convert_xunits(x), y])  # type: ignore[no-untyped-call]
    axes.autoscale_view()
    fractions = (axes.transScale + axes.transLimits).transform(points)
    inches = np.divide(axes.bbox.size, axes.figure.dpi)
    positions = fractions * inches
    boxes: list[Bbox] = []
    for point, (left, low), name in zip(
        points, positions, map(truncate_label, names), strict=False
    ):
        for side in (1, -1):
            bounds = sorted([left + 0.05 * side, left + (0.08 + 0.07 * len(name)) * side])
            box = Bbox.from_extents(bounds[0], low - 0.02, bounds[1], low + 0.13)
            is_inside = bounds[0] > 0 and bounds[1] < inches[0] and np.isfinite(low)
            if is_inside and not box.count_overlaps(boxes) and not box.count_contains(positions):
                boxes.append(box)
                alignment = "left" if side > 0 else "right"
                axes.annotate(
                    name,
                    tuple(point),
                    (5 * side, 2),
                    textcoords="offset points",
                    ha=alignment,
                    size=8,
                )
                break
