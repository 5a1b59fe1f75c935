"""The figure of a rank scan."""

import textwrap
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from polyadic.plot.style import ALERT_COLOR, COLORS, create_figure, set_log_scale, use_style

if TYPE_CHECKING:
    from polyadic.selection.scan import RankScan


@use_style
def plot_scan(scan: RankScan, *, figure: Figure | None = None) -> Figure:
    """Plot error, CORCONDIA and agreement against rank, with the recommended rank shaded."""
    ranks, errors, held_out, corcondia, agreement, degenerate = map(
        np.array, zip(*scan.table, strict=True)
    )
    figure = create_figure(10.0, 3.3, figure)
    error_axes, corcondia_axes, agreement_axes = panels = figure.subplots(1, 3, sharex=True)
    error_axes.plot(ranks, errors, "o-", label="all cells")
    error_axes.plot(ranks, held_out, "s--", markerfacecolor="none", label="held-out cells")
    if degenerate.any():
        points = ranks[degenerate], errors[degenerate]
        error_axes.plot(*points, "x", color=ALERT_COLOR, markersize=9, label="degenerate")
    if 0 < 10 * errors.min() < errors.max():
        set_log_scale(error_axes.yaxis)
    error_axes.set_title("Relative error")
    error_axes.legend()

    is_negative = corcondia < 0
    corcondia_axes.plot(ranks, corcondia.clip(0), "o-", markevery=list(~is_negative))
    if is_negative.any():
        corcondia_axes.plot(
            ranks[is_negative], np.zeros(is_negative.sum()), "v", color=COLORS[0], label="below 0"
        )
        corcondia_axes.legend()
    corcondia_axes.set(title="CORCONDIA", ylim=(-5, 105))
    agreement_axes.plot(ranks, agreement, "o-")
    agreement_axes.set(title="Agreement between starts", ylim=(-0.05, 1.05))
    for axes in panels:
        axes.set(xlabel="rank", xticks=ranks[:: -(-len(ranks) // 12)])
        if scan.rank is not None:
            axes.axvspan(scan.rank - 0.3, scan.rank + 0.3, color=COLORS[2], alpha=0.15, linewidth=0)
    figure.suptitle(textwrap.fill(scan.reason, 120), fontsize=10)
    return figure
