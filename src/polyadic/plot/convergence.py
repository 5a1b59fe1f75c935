"""The error of a fit, by sweep."""

import numpy as np
from matplotlib.figure import Figure

from polyadic.model.report import FitReport
from polyadic.plot.modes import set_x_ticks
from polyadic.plot.style import create_figure, set_log_scale, use_style


@use_style
def plot_convergence(report: FitReport, *, figure: Figure | None = None) -> Figure:
    """Plot the relative error after each sweep, and its relative decrease."""
    figure = create_figure(8.4, 2.7, figure)
    error_axes, gain_axes = figure.subplots(1, 2, sharex=True)
    history = np.asarray(report.history, float)
    sweeps = np.arange(1, len(history) + 1)
    marker = "o" if len(history) <= 40 else ""
    error_axes.plot(sweeps, history, marker=marker)
    title = "Relative error" if report.deviance is None else "Root of the relative deviance"
    error_axes.set(xlabel="sweep", title=title)
    if len(history) and 0 < 10 * history.min() < history.max():
        set_log_scale(error_axes.yaxis)
    else:  # Without zero on the axis, a change in the ninth digit would look steep.
        error_axes.set_ylim(0, 1.1 * history.max(initial=0) or 1)
    gains = -np.diff(history) / np.where(history[:-1] > 0, history[:-1], 1)
    gain_axes.plot(
        sweeps[1:], np.where(gains > 0, gains, np.nan), marker=marker or ".", markersize=3
    )
    gain_axes.set(xlabel="sweep", title="Share of the error that the sweep removed")
    gain_axes.set(
        xlim=(0.5, max(len(history), 2) + 0.5), ylim=(gains[gains > 0].min(initial=1e-6) / 5, 2)
    )
    set_log_scale(gain_axes.yaxis)
    set_x_ticks(error_axes, sweeps)
    figure.suptitle(repr(report).splitlines()[0].capitalize())
    return figure
