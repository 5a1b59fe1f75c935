"""Residual against leverage, a point per sample."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from polyadic.plot.images import ImageAxis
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
    from polyadic.selection.influence import Outliers


@use_style
def plot_outliers(outliers: Outliers, *, figure: Figure | None = None) -> Figure:
    """Plot each sample's residual against its leverage, or merged pixels' as an image."""
    merge = outliers.labels.merge
    if merge and merge.mode == outliers.mode:
        return _plot_residual_image(outliers, ImageAxis.from_merge(merge), figure)
    figure = create_figure(7.0, 4.0, figure)
    axes = figure.subplots()
    leverage, residual, flagged = outliers.leverage, outliers.residual, outliers.flagged
    count, name = len(leverage), truncate_label(outliers.labels.get_mode_name(outliers.mode))
    axes.scatter(leverage, residual, 18, get_color(0), alpha=0.7, rasterized=count > 3000)
    axes.scatter(leverage[flagged], residual[flagged], 24, ALERT_COLOR, rasterized=count > 3000)
    axes.axhline(outliers.residual_limit, color=MUTED_COLOR, linestyle="--", linewidth=0.8)
    if outliers.leverage_limit < 1:
        axes.axvline(outliers.leverage_limit, color=MUTED_COLOR, linestyle="--", linewidth=0.8)
    axes.set(
        xlim=(0, 1.08 * axes.get_xlim()[1]),
        ylim=(0, 1.08 * axes.get_ylim()[1]),
        xlabel="leverage (influence on the model)",
        ylabel="residual (root mean square)",
        title=f"{name}: {len(flagged):,} of {count:,} stand out",
    )
    labelled_rows = np.arange(count) if count <= 12 else flagged[:12]
    names = [outliers.labels.get_row_label(outliers.mode, row) for row in labelled_rows.tolist()]
    annotate_points(axes, leverage[labelled_rows], residual[labelled_rows], names)
    return figure


def _plot_residual_image(outliers: Outliers, image: ImageAxis, figure: Figure | None) -> Figure:
    figure = create_figure(2 * image.width, 4.4, figure)
    axes = figure.subplots()
    image.draw_column(axes, outliers.residual)
    image.set_labels(axes)
    counts = f"{len(outliers.flagged):,} of {len(outliers.residual):,}"
    axes.set_title(f"residual (root mean square): {counts} stand out")
    return figure
