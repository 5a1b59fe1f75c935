"""Diagonal ridges common to the samples, such as Rayleigh and Raman scatter in fluorescence.

A ridge is not trilinear, so it takes many components and mixes with the true ones. A scan
therefore treats its cells as missing.
"""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels
from polyadic.tensors.base import Tensor, rescale_tensor
from polyadic.tensors.conversion import to_tensor
from polyadic.tensors.masked import MaskedTensor

# These were tuned on one set of raw fluorescence spectra and on planted ridges.
#: A ridge reaches at most this fraction of the longer mode to each side of its line.
MAX_HALF_WIDTH_FRACTION = 1 / 12
#: The sharpest peaks of this fraction of the columns lie on its line, in this many distinct rows.
MIN_COLUMN_FRACTION, MIN_ROW_COUNT = 0.25, 10
#: A ridge ends where it has fallen to this fraction of its height.
EDGE_HEIGHT = 0.03
#: Rayleigh and Raman scatter, each of the first and the second order.
MAX_RIDGE_COUNT = 4
#: Ridges with a lower share of the sum of squares than this do not disturb a scan.
MIN_RIDGE_SHARE = 1e-3
#: Larger slices are not spectra, and are not searched.
MAX_SLICE_CELLS = 1 << 18


def exclude_scatter(tensor: Tensor, labels: Labels, sample_mode: int) -> tuple[Tensor, str | None]:
    """Return ``tensor`` with its ridges missing and a note, or unchanged if it has none.

    Only real arrays of order 3 in host memory are searched.
    """
    values = tensor.values if isinstance(tensor, MaskedTensor) else tensor
    array, sample_count = values.get_host_array(), tensor.shape[sample_mode]
    if (
        array is None
        or tensor.is_complex
        or array.ndim != 3
        or array.size > MAX_SLICE_CELLS * sample_count
    ):
        return tensor, None
    total = rescale_tensor(values)[0].project({sample_mode: np.ones((sample_count, 1))})
    matrix = total.squeeze(sample_mode).astype(np.float64)
    mask = (
        _find_ridge_mask(matrix) if len(matrix) >= len(matrix.T) else _find_ridge_mask(matrix.T).T
    )
    if not mask.any():
        return tensor, None
    is_observed = np.broadcast_to(np.expand_dims(~mask, sample_mode), tensor.shape)
    if isinstance(tensor, MaskedTensor):
        is_observed = is_observed & (tensor.pattern.get_host_array() != 0)
    names = " and ".join(labels.get_mode_name(mode) for mode in range(3) if mode != sample_mode)
    return to_tensor(array, mask=is_observed), (
        f"Diagonal ridges across {names}, such as scatter, are not counted: the scan treats their "
        f"cells ({mask.mean():.0%} of each sample) as missing. Set them to NaN for other fits."
    )


def _find_ridge_mask(matrix: HostArray) -> HostArray:
    """Return the cells near the diagonal lines on which the columns have narrow peaks."""
    mask, rows = np.zeros(matrix.shape, bool), np.arange(len(matrix))[:, None]
    inner = max(round(MAX_HALF_WIDTH_FRACTION * len(matrix) / 2), 1)
    outer = 2 * inner
    padded = np.pad(matrix, ((outer, outer), (0, 0)), "edge")

    def shift_rows(offset: int) -> HostArray:
        return padded[outer + offset :][: len(matrix)]

    heights = matrix - np.maximum(shift_rows(-inner), shift_rows(inner))
    # The second term cancels the first on a parabola, and so on a broad peak.
    sharpness = heights - (matrix - (shift_rows(-outer) + shift_rows(outer)) / 2).clip(0) / 4
    ridge_squares = 0.0
    for _ in range(MAX_RIDGE_COUNT):
        peak_rows = np.where(mask, -np.inf, sharpness).argmax(axis=0)
        columns = _find_collinear_columns(peak_rows)
        if len(columns) < max(MIN_COLUMN_FRACTION * len(peak_rows), MIN_ROW_COUNT):
            break
        peaks = peak_rows[columns], columns
        profile = np.array([shift_rows(k)[peaks].mean() for k in range(-outer, outer + 1)])
        profile -= np.linspace(profile[0], profile[-1], len(profile))
        if not max(profile[inner], profile[-1 - inner], 0) < 0.6 * profile[outer]:
            break
        half_width = np.count_nonzero(profile > EDGE_HEIGHT * profile[outer]) / 2 + 1
        line = np.polyval(np.polyfit(columns, peaks[0], 1), np.arange(len(peak_rows)))
        mask |= abs(rows - line) <= half_width
        ridge_squares += len(columns) * float(profile @ profile)
    return mask & (ridge_squares > MIN_RIDGE_SHARE * np.vdot(matrix, matrix))


def _find_collinear_columns(peak_rows: HostArray) -> HostArray:
    """Return the columns whose ``peak_rows`` are within one row of the best diagonal line."""
    columns, distance = np.arange(len(peak_rows)), MIN_ROW_COUNT - 2
    slopes = (peak_rows[distance:] - peak_rows[:-distance])[:, None] / distance
    lines = peak_rows[:-distance, None] + slopes * (columns - columns[:-distance, None])
    inliers = abs(lines - peak_rows) <= 1
    row_counts = [len(set(peak_rows[is_inlier].tolist())) for is_inlier in inliers]
    is_diagonal = max(row_counts, default=0) >= MIN_ROW_COUNT
    return columns[inliers[np.argmax(row_counts)]] if is_diagonal else columns[:0]
