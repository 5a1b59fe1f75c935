"""How one mode is drawn: as a curve along its axis, or as a bar for each category."""

import re
from dataclasses import dataclass
from datetime import tzinfo

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels
from polyadic.plot.style import MUTED_COLOR, set_log_scale, truncate_label
from polyadic.plot.text import format_number

#: Up to this many rows each get a tick with their label; of more, the largest are named.
_MAX_TICKS = 24
_MAX_BARS = 60
_MAX_POINTS = 4000
_CONTINUOUS_MODE_NAME = re.compile(
    r"\b(time|hours?|minutes?|seconds?|frames?|bands?|wave\w*|emission|excitation|freq\w*)\b"
)


@dataclass(frozen=True, eq=False)
class ModeAxis:
    """The horizontal axis of a mode. ``positions`` are the coordinates of a curve's points."""

    labels: Labels
    mode: int
    size: int
    positions: HostArray | None

    @classmethod
    def from_factor(cls, labels: Labels, mode: int, factor: HostArray) -> ModeAxis:
        """Choose a curve for ordered, fractional coordinates or smooth columns, and else bars."""
        size, coords = len(factor), labels.coords[mode]
        positions = get_curve_positions(coords, size)
        if positions is not None and positions.dtype.kind != "M" and not is_geometric(positions):
            is_fractional = bool((positions % 1).any())
            has_continuous_name = _CONTINUOUS_MODE_NAME.search(
                re.sub(r"[\W_]", " ", labels.get_mode_name(mode).lower())
            )
            if not (is_fractional or (size > 12 and (has_continuous_name or _is_smooth(factor)))):
                positions = None
        return cls(labels, mode, size, positions if size > 3 else None)

    @property
    def width(self) -> float:
        """The width in inches of a panel of this mode."""
        if self.positions is not None:
            return 4.6 if self.size > 600 else 3.0
        return 3.6 if self.size > _MAX_TICKS else max(1.0, 0.6 + 0.13 * self.size)

    def draw_interval(self, axes: Axes, lower: HostArray, upper: HostArray, color: str) -> None:
        """Draw a column's confidence intervals: a band around a curve, or whiskers on bars."""
        if self.positions is None:
            axes.vlines(np.arange(self.size), lower, upper, mpl.rcParams["text.color"], lw=0.7)
        else:
            axes.fill_between(self.positions, lower, upper, color=color, alpha=0.3, linewidth=0)

    def draw_column(self, axes: Axes, values: HostArray, color: str) -> None:
        """Draw one column of the mode's factor."""
        axes.axhline(0, color=MUTED_COLOR, linewidth=0.6, zorder=1)
        if self.positions is not None:
            indices = select_extreme_indices(values)
            width = mpl.rcParams["lines.linewidth"] / (2 if self.size > 600 else 1)
            marker = "o" if self.size <= 12 else ""
            axes.plot(
                self.positions[indices], values[indices], color=color, lw=width, marker=marker
            )
        elif self.size <= _MAX_BARS:
            axes.add_collection(_create_bars(values, color))
        else:
            indices = select_extreme_indices(values)
            stems = np.outer(values[indices], [0, 1, np.nan]).ravel()  # One path draws fastest.
            axes.plot(indices.repeat(3), stems, color=color, linewidth=0.8, solid_capstyle="butt")
        axes.margins(x=0.02)
        if self.positions is not None or self.size > _MAX_TICKS:
            self._annotate_largest(axes, values, color)

    def set_labels(self, axes: Axes) -> None:
        """Put the mode's name and its rows' labels under a panel."""
        axes.set_xlabel(truncate_label(self.labels.get_mode_name(self.mode), 40))
        if self.positions is not None:
            zone = getattr(self.labels.get_zoned_coords(self.mode), "tz", None)
            set_x_ticks(axes, self.positions, time_zone=zone)
        elif self.size <= _MAX_TICKS:
            names = [self._format_row_label(row, 18) for row in range(self.size)]
            is_crowded = self.size * (max(map(len, names)) + 0.5) > 14 * self.width
            axes.set_xticks(range(self.size), names, rotation=90 if is_crowded else 0)
        elif self.labels.coords[self.mode] is None:
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        else:
            axes.set_xticks([])

    def _format_row_label(self, row: int, max_length: int) -> str:
        return truncate_label(self.labels.get_row_label(self.mode, row), max_length)

    def _annotate_largest(self, axes: Axes, values: HostArray, color: str) -> None:
        is_curve = self.positions is not None
        rows = np.argsort(-np.abs(values), kind="stable")[: 1 if is_curve else 3]
        rows = rows[abs(values[rows]) > 0]
        if not len(rows):
            return
        x = rows if self.positions is None else self.positions[rows]
        if is_curve or self.size > _MAX_BARS:
            axes.scatter(x, values[rows], 9, color, clip_on=False)
        names = ", ".join(self._format_row_label(row, 20) for row in rows)
        if self.positions is not None and is_geometric(self.positions):
            names = format_number(x[0])
        elif (
            is_curve
            and x.dtype.kind == "f"
            and np.asarray(self.labels.coords[self.mode]).dtype.kind == "f"
        ):
            names = f"{x[0]:.6g}"
        title = f"peak at {names}" if is_curve else f"largest: {names}"
        axes.set_title(title, fontsize="small", alpha=0.8, pad=3, y=1)


def _create_bars(values: HostArray, color: str) -> PolyCollection:
    """Return bars as one artist, since ``Axes.bar`` takes a millisecond for each."""
    x = np.arange(len(values))[:, None] + [-0.4, -0.4, 0.4, 0.4]
    corners = np.stack([x, np.outer(np.nan_to_num(values), [0, 1, 1, 0])], axis=-1)
    bars = PolyCollection(list(corners), facecolors=color, linewidths=0)
    bars.sticky_edges.y.append(0)
    return bars


def get_curve_positions(coords: HostArray | None, size: int) -> HostArray | None:
    """Return the x positions of a curve, or None if ``coords`` are not nearly monotonic."""
    if coords is None:
        return np.arange(size)
    if coords.dtype.kind == "m":
        coords = coords / np.timedelta64(1, "s")
    if coords.dtype.kind not in "iufM":
        return None
    # A spectrometer's detectors overlap, so a few steps may go backward.
    increase_count = np.count_nonzero(coords[1:] > coords[:-1])
    decrease_count = np.count_nonzero(coords[1:] < coords[:-1])
    return coords if max(increase_count, decrease_count) >= 0.9 * (size - 1) else None


def set_x_ticks(
    axes: Axes, positions: HostArray, max_ticks: int = 6, time_zone: tzinfo | None = None
) -> None:
    """Set up to about ``max_ticks`` x ticks for dates, integers or floats."""
    if is_geometric(positions):
        _set_dilution_scale(axes, positions)
    elif positions.dtype.kind == "M":
        locator = AutoDateLocator(time_zone, minticks=max_ticks // 3, maxticks=max_ticks + 1)  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, time_zone))  # type: ignore[no-untyped-call]
    else:
        is_integer = positions.dtype.kind in "iu"
        axes.xaxis.set_major_locator(
            MaxNLocator(max_ticks, steps=[1, 2, 4, 5, 10], integer=is_integer)
        )


def is_geometric(positions: HostArray) -> bool:
    """Return whether positions are a dilution series, which may include a control at zero."""
    if positions.dtype.kind not in "iuf" or not (positions >= 0).all():
        return False
    levels = np.unique(positions[positions > 0])
    if len(levels) < 4 or levels[-1] < 8 * levels[0]:
        return False
    linear, logarithmic = (
        steps.max() / steps.mean() for steps in np.diff([levels, np.log(levels)])
    )
    return bool(logarithmic < min(0.75 * linear, 3))


def _set_dilution_scale(axes: Axes, positions: HostArray) -> None:
    lowest = positions[positions > 0].min()
    if positions.min() > 0:
        set_log_scale(axes.xaxis)
        return
    axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(lowest)), linscale=0.6)
    axes.xaxis.set_major_formatter("{x:g}")


def select_extreme_indices(values: HostArray) -> HostArray:
    """Return the indices to draw: all, or for a long series each bin's minimum and maximum."""
    if len(values) <= _MAX_POINTS:
        return np.arange(len(values))
    bin_size = -(-2 * len(values) // _MAX_POINTS)
    bins = np.pad(np.nan_to_num(values), (0, -len(values) % bin_size), mode="edge").reshape(
        -1, bin_size
    )
    starts = bin_size * np.arange(len(bins))
    return np.union1d(starts + bins.argmin(axis=1), starts + bins.argmax(axis=1))


def _is_smooth(factor: HostArray) -> bool:
    """Return whether adjacent rows are correlated, as samples of a curve are."""
    factor = factor / (np.abs(factor).max() or 1)
    steps = (np.diff(factor, axis=0) ** 2).sum()
    return bool(steps < 0.7 * ((factor - factor.mean(axis=0)) ** 2).sum())
