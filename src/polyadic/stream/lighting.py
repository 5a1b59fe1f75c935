"""A change of light that a background model has not learned yet, as a local gain."""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.stream.ghosts import find_pixel_modes
from polyadic.stream.kernels.outlier_filter import CUTOFF
from polyadic.stream.outlier_filter import choose_sample

#: The light may have changed if this fraction of the pixels is at twice the cutoff; it has if a
#: local gain leaves under this fraction of them beyond the cutoff.
_MIN_CHANGED_FRACTION, _MAX_REMAINING_FRACTION = 0.15, 0.25
#: The grid points along the shorter side of a frame, and the widths of the windows for the median
#: of the gains and for their range, which spans the edge of a shadow.
_GRID_LENGTH, _MEDIAN_WIDTH, _RANGE_WIDTH = 32, 9, 5


def compensate_lighting(
    shape: tuple[int, ...], frame: HostArray, model: HostArray, scale: float
) -> HostArray | None:
    """Return ``model`` times a local gain, or None unless that explains many outliers of ``frame``.

    Both are flat images of ``shape``, and ``scale`` is the usual deviation between them.
    """
    sample = choose_sample(len(frame))
    cells, limit = frame[sample], CUTOFF * scale
    is_changed = abs(cells - model[sample]) > 2 * limit
    if is_changed.mean() < _MIN_CHANGED_FRACTION:
        return None
    from scipy import ndimage

    modes = find_pixel_modes(shape)
    step = max(min(shape[k] for k in modes) // _GRID_LENGTH, 1)
    grid = tuple(slice(None, None, step if k in modes else 1) for k in range(len(shape)))
    with np.errstate(all="ignore"):
        ratios = frame.reshape(shape)[grid] / model.reshape(shape)[grid]
    ratios[~np.isfinite(ratios)] = 1
    gains = ndimage.median_filter(ratios, _MEDIAN_WIDTH, axes=modes)
    indices = np.ix_(*(np.arange(size) // s.step for size, s in zip(shape, grid, strict=True)))
    relit = model * gains[indices].ravel()
    if (abs(cells - relit[sample]) > limit)[is_changed].mean() > _MAX_REMAINING_FRACTION:
        return None
    bounds = [
        model * select(gains, _RANGE_WIDTH, axes=modes)[indices].ravel()
        for select in (ndimage.minimum_filter, ndimage.maximum_filter)
    ]
    nearest = frame.clip(np.minimum(*bounds), np.maximum(*bounds))
    return np.where(abs(frame - nearest) <= limit, nearest, relit)
