"""Sentinel values, such as -9999, and other gross cells: they are learned as missing."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.stream.arrays import Slices, get_values, replace_values
from polyadic.stream.schema import Saved

#: A gross cell is this many times as large as every other cell of an outlier slice, or of all
#: initial slices.
_GAP_RATIO, _INITIAL_GAP_RATIO = 3.0, 10.0
#: After this many consecutive slices, gross cells are learned unless they repeat one value.
_MAX_RUN_LENGTH = 16


@dataclass(eq=False, slots=True)
class SentinelFilter:
    """The latest gross ``magnitude``, the index of its slice, and that at which its run began."""

    magnitude: Annotated[float, Saved("magnitude")] = 0.0
    last_index: Annotated[int, Saved("last_index")] = -2
    first_index: Annotated[int, Saved("first_index")] = 0

    def find_cells(self, values: HostArray, index: int, usual_peak: float) -> HostArray:
        """Return the mask of the gross ``values`` of outlier slice ``index``.

        ``usual_peak`` estimates the largest magnitude in ordinary slices.
        """
        magnitudes = abs(values)
        ordered = np.sort(magnitudes[magnitudes > 0])
        upper = ordered[(len(ordered) - 1) // 2 :]
        gaps = np.flatnonzero(upper[1:] > _GAP_RATIO * upper[:-1].clip(usual_peak))
        is_constant = len(ordered) > values.size / 2 and upper[0] == upper[-1]
        if not len(gaps) and not (is_constant and upper[0] > _GAP_RATIO * usual_peak):
            return np.zeros(values.shape, bool)
        if index != self.last_index + 1:
            self.first_index = index
        is_masked = upper[-1] == self.magnitude or index < self.first_index + _MAX_RUN_LENGTH
        self.magnitude, self.last_index = float(upper[-1]), index
        return np.asarray(is_masked & (magnitudes >= upper[gaps[-1] + 1 if len(gaps) else 0]))


def mask_initial_sentinels(data: Slices) -> Slices:
    """Return the initial slices with NaN for their largest magnitude, if it dwarfs all others."""
    cells = get_values(data)
    values = abs(cells) if np.iscomplexobj(cells) else cells
    largest = max(np.fmax.reduce(values, None, initial=0), -np.fmin.reduce(values, None, initial=0))
    is_large = (values > largest / _INITIAL_GAP_RATIO) | (values < -largest / _INITIAL_GAP_RATIO)
    if is_large.sum() > values.size / 4 or (abs(values[is_large]) < largest).any():
        return data
    # A cell that always has the value is a constant, and indicator data has no other value.
    is_large &= ~is_large.all(axis=0)
    if not is_large.any() or np.count_nonzero(abs(values) > 0) < 4 * is_large.sum():
        return data
    return replace_values(data, np.where(is_large, np.nan, cells))
