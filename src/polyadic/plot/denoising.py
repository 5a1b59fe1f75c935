"""The figure of a denoised cube."""

from math import ceil
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from polyadic.checks import validate_integer
from polyadic.kernels.arrays import HostArray
from polyadic.plot.style import (
    ALERT_COLOR,
    COLORS,
    MUTED_COLOR,
    create_figure,
    set_log_scale,
    truncate_label,
    use_style,
)

if TYPE_CHECKING:
    from polyadic.denoising.result import Denoised

_MAX_CELLS = 10_000_000  # A larger scene is shown at every second, third, ... pixel.


@use_style
def plot_denoised(
    result: Denoised, band: int | None = None, figure: Figure | None = None
) -> Figure:
    """Draw one band and a false-colour image before and after, spectra, and each band's noise."""
    height, width, bands = result.source.shape
    if band is not None:
        band = validate_integer("band", band, -bands, bands - 1) % bands
    stride = slice(None, None, ceil(np.sqrt(height * width * bands / _MAX_CELLS)))
    before, after = result.source.read(stride, stride), result.scene.read(stride, stride)
    fitted = np.flatnonzero((result.band_sigma > 0) & ~np.isnan(before).all(axis=(0, 1)))
    if band is None:
        snr = np.nanstd(before[..., fitted] / result.band_sigma[fitted], axis=(0, 1))
        band = int(fitted[np.argsort(snr)[len(fitted) // 50]])
    colours = fitted[[len(fitted) * decile // 10 for decile in (7, 3, 1)]].tolist()
    row_height = 3 * float(np.clip(height / width, 0.4, 1.3))
    figure = create_figure(9, 2 * row_height + 3.2, figure)
    image_panel, curve_panel = figure.subfigures(
        2, height_ratios=[2 * row_height + 0.6, 2.6], squeeze=False
    ).flat
    rows = image_panel.subplots(2, 3)
    _draw_images(rows[0], before[..., [band]], after[..., [band]], f"band {band}")
    _draw_images(
        rows[1], before[..., colours], after[..., colours], "bands {}, {}, {}".format(*colours)
    )
    left, right = curve_panel.subplots(1, 2, width_ratios=[2, 1])
    coords = result.labels.coords[result.source.band_axis]
    is_numeric = coords is not None and coords.dtype.kind in "iuf"
    x = np.asarray(coords) if is_numeric else np.arange(bands)
    name = truncate_label(result.labels.dims[result.source.band_axis] or "band")
    for axes in (left, right):
        axes.set_xlabel(("wavelength" if name == "band" else name) if is_numeric else "band")
    _draw_spectra(left, x, before, after)
    _draw_noise(right, x, result.band_sigma, band)
    return figure


def _draw_images(row: list[Axes], before: HostArray, after: HostArray, caption: str) -> None:
    """Before and after share one stretch; what was removed has its own, with zero as grey."""
    is_shown = ~np.isnan(before + after).any(axis=2)
    removed = before - after
    low, high, limit = np.zeros((3, before.shape[2]))
    if is_shown.any():
        low, high = np.percentile(after[is_shown], [1, 99], axis=0)
        limit = np.percentile(np.abs(removed[is_shown]), 99, axis=0)
    panels = {
        "Before": (before, low, high),
        "After": (after, low, high),
        "Removed": (removed, -limit, limit),
    }
    for axes, (title, (image, black, white)) in zip(row, panels.items(), strict=True):
        scaled = np.clip((image - black) / np.where(white > black, white - black, 1), 0, 1)
        rgb = np.broadcast_to(np.nan_to_num(scaled), (*is_shown.shape, 3))
        axes.imshow(np.dstack([rgb, ~np.isnan(image).any(axis=2)]), interpolation="nearest")
        axes.set_title(f"{title}, {caption}")
        axes.set_axis_off()
    if before.shape[2] == 1:
        row[2].set_title(f"Removed, {caption} (±{limit[0]:.2g})")


def _draw_spectra(axes: Axes, x: HostArray, before: HostArray, after: HostArray) -> None:
    has_data = ~np.isnan(before).all(axis=2)
    before, after = before[has_data], after[has_data]
    by_brightness = np.argsort(np.nansum(after, axis=1))
    for colour, quantile in zip(COLORS, (0.95, 0.5, 0.05), strict=False):
        pixel = by_brightness[int(quantile * len(after))]
        axes.plot(x, before[pixel], ".", color=colour, markersize=2.5, alpha=0.5)
        axes.plot(x, after[pixel], color=colour, linewidth=1.1)
    axes.set_title("A bright, a median and a dark pixel: before (dots) and after")


def _draw_noise(axes: Axes, x: HostArray, sigma: HostArray, band: int) -> None:
    sigma = np.where(sigma > 0, sigma, np.nan)
    axes.plot(x, sigma, ".", color=MUTED_COLOR, markersize=3)
    axes.plot(x[band], sigma[band], "o", color=ALERT_COLOR)
    if np.nanmax(sigma) > 20 * np.nanmin(sigma):
        set_log_scale(axes.yaxis)
    else:
        axes.set_ylim(0, 1.1 * np.nanmax(sigma))
    axes.set_title("Noise per band (standard deviation)")
