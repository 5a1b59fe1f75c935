"""Centring and scaling, which a model stores and inverts."""

from dataclasses import dataclass

import numpy as np

from polyadic.kernels.arrays import HostArray, is_complex, square_magnitudes


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """The map from data ``X`` to ``X / spread - offset``, which is what the factors describe.

    Both arrays have the data's order, and length one along the modes that they do not vary in.
    """

    offset: HostArray
    spread: HostArray

    @classmethod
    def learn(cls, array: HostArray, center: int | None, scale: int | None) -> Preprocessing:
        """Return the means across mode ``center`` and the RMS of each slab of mode ``scale``."""
        spread = np.ones((1,) * array.ndim, array.real.dtype)
        if scale is not None:
            # Means across the scaled mode itself would mix slabs that have different units.
            centered = array if center in (None, scale) else array - _compute_mean(array, center)
            other_modes = tuple(mode for mode in range(array.ndim) if mode != scale)
            peak = np.fmax.reduce(abs(array), other_modes, keepdims=True, initial=0)
            peak[peak == 0] = 1
            rms = np.sqrt(_compute_mean(square_magnitudes(centered / peak), other_modes))
            # Scaling a constant slab by its spread would amplify its rounding error.
            spread = peak * np.where(rms > 100 * np.finfo(array.dtype).eps, rms, 1)
        if center is None:
            return cls(np.zeros((1,) * array.ndim, array.dtype), spread)
        return cls(_compute_mean(array / spread, center), spread)

    def apply(self, array: HostArray) -> HostArray:
        """Return a centred and scaled copy of ``array``."""
        result: HostArray = array / self.spread.astype(array.real.dtype)
        result = result + 0j if is_complex(self.offset) > is_complex(result) else result
        result -= self.offset
        return result

    def undo(self, array: HostArray) -> HostArray:
        """Convert ``array`` back to the data's units, in place."""
        array += self.offset
        array *= self.spread
        return array

    def varies_along(self, mode: int) -> bool:
        """Return whether the offset or spread depends on the index of ``mode``."""
        return bool(max(self.offset.shape[mode], self.spread.shape[mode]) > 1)


def _compute_mean(array: HostArray, modes: int | tuple[int, ...] | None) -> HostArray:
    """Return the mean of the observed cells, or zero where there are none."""
    observed = ~np.isnan(array)
    total = array.sum(modes, np.result_type(array, np.float64), keepdims=True, where=observed)
    return np.asarray(total / np.maximum(observed.sum(modes, keepdims=True), 1), array.dtype)
