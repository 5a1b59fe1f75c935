"""Conversion of row labels to arrays that can be saved and compared."""

import re
from contextlib import suppress
from datetime import timezone
from typing import Any

import numpy as np

from polyadic.kernels.arrays import HostArray

#: Float labels match within this relative tolerance, which covers rounding to float32.
_FLOAT_TOLERANCE = 1e-6
#: The dtype for each result of ``pandas.api.types.infer_dtype``; other objects become text.
_OBJECT_DTYPES = {"boolean": "bool", "date": "datetime64[D]", "floating": "float64"}


def to_label_array(values: Any) -> HostArray:
    """Copy labels into an array that can be saved without pickle.

    Integers, floats, bytes and times keep their type, and time-zone-aware times become UTC
    ``datetime64``. Other objects, and mixtures of types, become text.
    """
    dtype = getattr(values, "dtype", None)
    if getattr(dtype, "tz", None) and values.ndim:
        import pandas as pd

        index = values.to_index() if hasattr(values, "to_index") else pd.DatetimeIndex(values)
        return np.array(index.tz_convert(None))
    # NumPy would convert a list of large integers, or nullable integers, to float64.
    array = np.array(values, None if isinstance(dtype, np.dtype) else object)
    if array.dtype.kind not in "OT":
        return array
    return _convert_objects(array.astype(object).ravel()).reshape(array.shape)


def to_metadata_array(values: Any) -> HostArray:
    """Return `to_label_array` of a variable, with NaN, NaT or empty text where it is missing."""
    array = np.asarray(values)
    if array.dtype.kind != "O":
        return decode_labels(to_label_array(array))
    import pandas as pd

    is_present = pd.notna(array)
    present = decode_labels(to_label_array(array[is_present]))
    if is_present.all():
        return present
    present = present.astype(
        {"b": str, "i": float, "u": float}.get(present.dtype.kind, present.dtype)
    )
    result = np.full(len(array), "" if present.dtype.kind == "U" else None, present.dtype)
    result[is_present] = present
    return result


def find_present_values(values: HostArray) -> HostArray:
    """Return where a metadata variable is not missing."""
    return np.asarray(values != "" if values.dtype.kind == "U" else values == values)


def get_time_zone(values: Any) -> str | None:
    """Return the name of the time zone of pandas or xarray times, or None if they have none."""
    zone = getattr(getattr(values, "dtype", None), "tz", None)
    if zone is None:
        return None
    name: str | None = getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo, pytz
    offset = zone.utcoffset(None)
    return name or ("UTC" if offset is None else str(timezone(offset)))


def decode_labels(rows: HostArray) -> HostArray:
    """Return byte labels as UTF-8 text, with invalid bytes escaped, and other labels unchanged."""
    return np.strings.decode(rows, "utf-8", "backslashreplace") if rows.dtype.kind == "S" else rows


def _convert_objects(objects: HostArray) -> HostArray:
    import pandas as pd

    kind = pd.api.types.infer_dtype(objects, skipna=False)
    if kind == "integer":
        for dtype in (np.int64, np.uint64):
            with suppress(OverflowError):
                return np.array([int(value) for value in objects], dtype)
    # NumPy's bytes dtype drops trailing NUL bytes.
    elif kind == "bytes" and not any(value.endswith(b"\0") for value in objects):
        return objects.astype(bytes)
    elif kind in ("datetime", "datetime64"):
        return np.array(pd.to_datetime(objects, utc=True).tz_localize(None))
    elif kind in ("timedelta", "timedelta64"):
        return np.array(pd.to_timedelta(objects))
    elif kind in _OBJECT_DTYPES:
        return objects.astype(_OBJECT_DTYPES[kind])
    return np.array([str(value) for value in objects], str)


def to_comparable_labels(expected: HostArray, actual: HostArray) -> tuple[HostArray, HostArray]:
    """Return two label arrays in a form in which matching labels are equal."""
    expected, actual = _parse_numbers(expected, actual), _parse_numbers(actual, expected)
    kinds = {expected.dtype.kind, actual.dtype.kind}
    if "f" in kinds and kinds <= set("fiu"):
        expected, actual = expected.astype(np.float64), actual.astype(np.float64)
        grid = np.unique(expected[np.isfinite(expected)])
        if not len(grid):
            return expected, actual
        # The spacing bounds the tolerance, so that a shifted axis of large values is refused.
        spacing = np.diff(grid).min(initial=np.inf)
        tolerance = min(_FLOAT_TOLERANCE * np.abs(grid).max(), spacing / 100)
        nearest = grid[np.searchsorted(grid, actual - tolerance).clip(max=len(grid) - 1)]
        return expected, np.where(np.abs(nearest - actual) <= tolerance, nearest, actual)
    if len(kinds) == 1:
        return expected, actual
    return decode_labels(expected).astype(str), decode_labels(actual).astype(str)


def _parse_numbers(labels: HostArray, other: HostArray) -> HostArray:
    """Return text, such as the header of a CSV file, as numbers if ``other`` has numbers.

    Text with a leading zero, such as ``"007"``, is an identifier.
    """
    is_mixed = labels.dtype.kind in "SU" and other.dtype.kind in "fiu"
    if is_mixed and not any(re.match(r"0\d", label) for label in decode_labels(labels)):
        for dtype in (other.dtype if other.dtype.kind == "u" else np.int64, np.float64):
            with suppress(ValueError, OverflowError):
                return labels.astype(dtype)
    return labels
