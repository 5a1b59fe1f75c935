"""The conversion between the values that a file stores and the values that they represent."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyadic.io.lazy import Box, LazyArray
from polyadic.kernels.arrays import HostArray, get_compute_dtype
from polyadic.tensors.conversion import get_storage_layout


@dataclass(frozen=True, eq=False)
class Encoding:
    """``value = (stored * scale + offset) / divisor``, or NaN where the stored value is invalid.

    Attributes
    ----------
    scale, offset, divisor
        Scalars, or arrays that broadcast against the data.
    fill_values, valid_min, valid_max
        Invalid values and the valid range, in stored units.
    valid_mask
        False for invalid cells; it broadcasts against the data.
    declared_dtype
        The type as which the stored values are interpreted, such as unsigned for signed bytes.
    decoded_dtype
        The floating-point type of the result; by default float64, or float32 for float32.
    """

    scale: float | HostArray = 1.0
    offset: float | HostArray = 0.0
    divisor: float = 1.0
    fill_values: tuple[float, ...] = ()
    valid_min: float = -np.inf
    valid_max: float = np.inf
    valid_mask: HostArray | None = None
    declared_dtype: np.dtype[Any] | None = None
    decoded_dtype: np.dtype[Any] | None = None

    @property
    def is_scaled(self) -> bool:
        """Whether valid values differ from the stored values."""
        return bool(np.any(self.scale != 1) or np.any(self.offset) or self.divisor != 1)

    @property
    def is_identity(self) -> bool:
        """Whether every stored value is valid and represents itself."""
        is_bounded = (self.valid_min, self.valid_max) != (-np.inf, np.inf)
        return not (self.is_scaled or is_bounded or self.fill_values) and self.valid_mask is None

    def add_fill_value(self, value: float | None) -> Encoding:
        """Return this encoding with one more fill value; None and NaN add nothing."""
        if value is None or value != value:
            return self
        return replace(self, fill_values=(*self.fill_values, value))

    def decode(self, stored: Any) -> Any:
        """Return the decoded form of the array ``stored``, without reading it."""
        if self.is_identity and self.declared_dtype is None:
            return stored
        shape, declared_dtype = tuple(stored.shape), self.declared_dtype or stored.dtype
        float_dtype = self.decoded_dtype or get_compute_dtype(declared_dtype)
        dtype = declared_dtype if self.is_identity else float_dtype

        def read_box(box: Box) -> HostArray:
            raw = np.asarray(stored[box]).astype(declared_dtype, copy=False)
            masks = self._find_invalid_cells(raw, shape, box)
            values = raw.astype(dtype, copy=bool(masks) or self.is_scaled)
            for mask in masks:
                np.copyto(values, np.nan, where=mask)
            if np.any(self.scale != 1):
                values *= _slice_parameter(self.scale, shape, box)
            if np.any(self.offset):
                values += _slice_parameter(self.offset, shape, box)
            if self.divisor != 1:
                values /= self.divisor
            return values

        return LazyArray(shape, dtype, read_box, *get_storage_layout(stored))

    def encode(self, values: HostArray, stored: HostArray, box: Box, original: Any) -> None:
        """Write ``values`` to ``stored[box]``; a NaN gets the stored value ``original`` has there.

        Integers are rounded and clipped, and a valid one never becomes a fill value.
        """
        scale, offset = (_slice_parameter(p, stored.shape, box) for p in (self.scale, self.offset))
        with np.errstate(divide="ignore", invalid="ignore"):  # A band's scale can be 0.
            values = (values * self.divisor - offset) / scale
        missing_mask = ~np.isfinite(values)
        if stored.dtype.kind == "f":
            values = np.clip(values, np.finfo(stored.dtype).min, np.finfo(stored.dtype).max)
        else:
            low, high = np.iinfo(stored.dtype).min, np.iinfo(stored.dtype).max
            # The largest 64-bit integer rounds up as a float, and would overflow.
            float_high = high if float(high) == high else np.nextafter(float(high), 0)
            values = np.clip(np.rint(np.nan_to_num(values)), low, float_high)
            for fill_value in self.fill_values:
                values[values == fill_value] += 1 if fill_value < high else -1
        values = values.astype(stored.dtype)
        if original is not None and missing_mask.any():
            np.copyto(values, original[box], where=missing_mask)
        stored[box] = values

    def _find_invalid_cells(self, raw: HostArray, shape: tuple[int, ...], box: Box) -> list[Any]:
        """Return a mask for each criterion that some cell of ``raw`` fails."""
        # A Python float is rounded to the stored precision, as it was when it was written.
        with np.errstate(over="ignore"):
            masks = [raw == fill_value for fill_value in self.fill_values]
            masks += [raw < self.valid_min] if self.valid_min > -np.inf else []
            masks += [raw > self.valid_max] if self.valid_max < np.inf else []
        if self.valid_mask is not None:
            masks.append(~_slice_parameter(self.valid_mask, shape, box))
        return [mask for mask in masks if mask.any()]


def _slice_parameter(parameter: Any, shape: tuple[int, ...], box: Box) -> Any:
    """Return the part of ``parameter`` that broadcasts against the cells in ``box``."""
    if not np.ndim(parameter):
        return parameter
    view = np.broadcast_to(parameter, shape)[box]
    return view[tuple(slice(None if stride else 1) for stride in view.strides)]
