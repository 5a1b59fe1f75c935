"""The typical cycle of series that repeat, such as the day in hourly traffic."""

from datetime import tzinfo

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import DateFormatter

from polyadic.kernels.arrays import HostArray
from polyadic.plot.modes import set_x_ticks
from polyadic.stream.period import find_period

#: Fewer cycles than this can be read off the series itself.
_MIN_CYCLE_COUNT = 6
_DATE_FORMATS = {np.timedelta64(1, "D"): "%H:%M", np.timedelta64(7, "D"): "%a"}


def find_cycle(series: HostArray) -> int | None:
    """Return the longest cycle of the columns of ``series`` that repeats often enough to draw."""
    lengths = find_period(series / (np.abs(series).max() or 1)) or ()
    return next((n for n in lengths if n * _MIN_CYCLE_COUNT <= len(series)), None)


def draw_cycles(
    panels: list[Axes],
    x: HostArray,
    series: HostArray,
    period: int,
    colors: list[str],
    time_zone: tzinfo | None,
) -> None:
    """Draw each column's median cycle, between its 0.1 and 0.9 quantiles."""
    date_format = None
    if x.dtype.kind == "M" and np.ptp(np.diff(x)) == np.timedelta64(0, "s"):
        duration = x[period] - x[0]
        date_format = next((text for span, text in _DATE_FORMATS.items() if duration == span), None)
    positions = x[:period] if date_format else np.arange(period)
    bands = np.quantile(_fold_cycles(series, period), [0.1, 0.5, 0.9], axis=0).transpose(2, 0, 1)
    for axes, (low, middle, high), color in zip(panels, bands, colors, strict=True):
        axes.fill_between(positions, low, high, color=color, alpha=0.2, linewidth=0)
        axes.plot(positions, middle, color=color)
        axes.margins(x=0.02)
        axes.tick_params(labelleft=False, labelbottom=axes is panels[-1])
        set_x_ticks(axes, positions, 4, time_zone)
        if date_format:
            axes.xaxis.set_major_formatter(DateFormatter(date_format, time_zone))  # type: ignore[no-untyped-call]
    panels[0].set_title("typical cycle")
    panels[-1].set_xlabel(f"{period:,} slices")


def _fold_cycles(series: HostArray, period: int) -> HostArray:
    return series[: len(series) // period * period].reshape(-1, period, series.shape[1])
