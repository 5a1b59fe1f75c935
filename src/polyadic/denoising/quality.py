"""Quality metrics of a cube against a clean reference."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from polyadic.denoising.scene import Scene
from polyadic.kernels.arrays import HostArray

_WINDOW = 7


class Quality(NamedTuple):
    """PSNR in dB and SSIM, each a mean over bands, and the mean spectral angle in degrees."""

    psnr: float
    ssim: float
    angle: float


def compute_quality(cube: Scene, reference: Scene) -> Quality:
    """Compare the cells that have data in both, a strip at a time.

    The peak is the range of the whole reference. SSIM has a uniform 7 x 7 window.
    """
    extremes = [
        extreme.reduce(reference.read(rows), None)
        for rows in reference.iterate_strips()
        for extreme in (np.fmin, np.fmax)
    ]
    peak = np.fmax.reduce(extremes) - np.fmin.reduce(extremes)
    if not peak > 0:
        raise ValueError("the reference is constant or empty, so it gives no peak for PSNR")
    errors, similarity = np.zeros((2, 2, cube.shape[2]))
    angles = np.zeros(2)
    for rows in cube.iterate_strips():
        extended = slice(rows.start, min(rows.stop + _WINDOW - 1, cube.shape[0]))
        x, y = cube.read(extended) / peak, reference.read(extended) / peak
        for band in range(x.shape[2]):
            similarity[:, band] += _sum_and_count(_compute_ssim(x[..., band], y[..., band]))
        x, y = x[: rows.stop - rows.start], y[: rows.stop - rows.start]
        errors += _sum_and_count((x - y) ** 2)
        angles += _sum_and_count(_compute_angles(x, y))
    with np.errstate(divide="ignore", invalid="ignore"):
        # A band that was passed through exactly would make the mean infinite.
        inexact = errors[:, errors[0] > 0] if errors[0].any() else errors[:, errors[1] > 0]
        psnr = -10 * np.log10(inexact[0] / inexact[1])
        ssim = (similarity[0] / similarity[1])[similarity[1] > 0]
        return Quality(psnr.sum() / len(psnr), ssim.sum() / len(ssim), angles[0] / angles[1])


def _sum_and_count(values: HostArray) -> HostArray:
    """Return the sum over the pixels of what is not NaN, and its count."""
    return np.array([np.nansum(values, axis=(0, 1)), np.sum(~np.isnan(values), axis=(0, 1))])


def _compute_ssim(x: HostArray, y: HostArray) -> HostArray:
    """Return the index of Wang et al. (2004) in each window; NaN if a cell is missing."""
    is_missing = np.isnan(x + y)
    x, y = np.where(is_missing, 0, x), np.where(is_missing, 0, y)
    interior = slice(_WINDOW // 2, -(_WINDOW // 2))
    moments = np.stack([x, y, x * x + y * y, x * y, is_missing])
    a, b, squares, product, missing_fraction = ndimage.uniform_filter(
        moments, _WINDOW, axes=(1, 2)
    )[:, interior, interior]
    bessel_factor = _WINDOW**2 / (_WINDOW**2 - 1)
    luminance = (2 * a * b + 0.01**2) / (a * a + b * b + 0.01**2)
    variances = bessel_factor * (squares - a * a - b * b)
    structure = (2 * bessel_factor * (product - a * b) + 0.03**2) / (variances + 0.03**2)
    return np.where(missing_fraction > 0.01, np.nan, luminance * structure)


def _compute_angles(x: HostArray, y: HostArray) -> HostArray:
    is_missing = np.isnan(x + y)
    x, y = np.where(is_missing, 0, x), np.where(is_missing, 0, y)
    with np.errstate(invalid="ignore"):
        cosine = np.vecdot(x, y) / np.sqrt(np.vecdot(x, x) * np.vecdot(y, y))
    return np.asarray(np.degrees(np.arccos(np.clip(cosine, -1, 1))))
