"""Variables under the NetCDF and CF conventions, in whichever container they are stored."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from polyadic.io.contents import (
    LAZY_THRESHOLD_BYTES,
    WAVELENGTH_NAME,
    FileArray,
    convert_label_vector,
    infer_labels,
    list_label_scopes,
    select_label_vector,
    select_variable,
)
from polyadic.io.encoding import Encoding
from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels

#: The fill value under its names in CF, the Open Data Cube and NEON's reflectance files.
_FILL_ATTRIBUTES = {"_FillValue", "missing_value", "nodata", "Data_Ignore_Value"}
_ENCODING_ATTRIBUTES = {"scale_factor", "add_offset", "Scale_Factor", "_Unsigned"}
_ENCODING_ATTRIBUTES |= {"valid_range", "valid_min", "valid_max", *_FILL_ATTRIBUTES}
_STRUCTURAL_ATTRIBUTES = {"coordinates", "dtype", "_ARRAY_DIMENSIONS"}
#: What NetCDF stores in unwritten cells of a variable without _FillValue (netcdf.h). Bytes have
#: no default fill value for readers.
_DEFAULT_FILL_VALUES = {
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
    "i2": 1 - 2**15,
    "i4": 1 - 2**31,
    "i8": 2 - 2**63,
    "u2": 2**16 - 1,
    "u4": 2**32 - 1,
    "u8": 2**64 - 2,
}


class Variable(NamedTuple):
    """A stored array that has not been read, its attributes, and its dimension names if any."""

    data: Any
    attrs: Mapping[str, Any]
    dims: tuple[str | None, ...] = ()


def read_variable(
    variables: Mapping[str, Variable], requested: str | None, *, is_netcdf: bool = False
) -> FileArray:
    """Select one of a file's ``variables``, which are keyed by path, with its labels."""
    shapes = {n: v.data.shape for n, v in variables.items() if v.data.dtype.kind in "biufc"}
    shapes = {name: shape for name, shape in shapes.items() if shape}
    name = select_variable(shapes, requested)
    stored, attrs, dims = variables[name]
    encoding = _parse_encoding(attrs, stored.dtype)
    default_fill = _DEFAULT_FILL_VALUES.get(stored.dtype.str[1:])
    if is_netcdf and "_FillValue" not in attrs and default_fill is not None:
        # An integer array stays integer if it is small enough to check for unwritten cells.
        is_checked = stored.dtype.kind in "iu" and np.prod(stored.shape) * 8 <= LAZY_THRESHOLD_BYTES
        stored = np.asarray(stored) if is_checked else stored
        if not is_checked or (stored == default_fill).any():
            fill_value = np.array(default_fill).astype(encoding.declared_dtype or stored.dtype)
            encoding = encoding.add_fill_value(fill_value.item())
    scopes = list_label_scopes(name, variables, shapes, "/")
    labels = _read_labels(variables[name], [{n: variables[n] for n in s} for s in scopes])
    hidden = _ENCODING_ATTRIBUTES | _STRUCTURAL_ATTRIBUTES
    # Plain HDF5 attributes can be object references, which are not passed on.
    attrs = {key: attrs[key] for key in attrs if dims and key not in hidden}
    for other in (other for scope in reversed(scopes) for other in scope):
        if _get_basename(other) == str(attrs.get("grid_mapping")):
            attrs |= {k: v for k, v in variables[other].attrs.items() if k == "crs_wkt"}
    return FileArray(stored, labels, name, shapes, attrs, encoding)


def read_coordinate(variable: Variable) -> HostArray:
    """Read and decode a vector of labels."""
    rows, attrs = np.asarray(variable.data), variable.attrs
    if rows.ndim == 2:  # NetCDF-3 stores strings as rows of characters.
        rows = np.ascontiguousarray(rows).view(f"S{rows.shape[1]}")[:, 0]
    if rows.dtype.kind not in "iuf":
        return convert_label_vector(rows)
    encoding = replace(_parse_encoding(attrs, rows.dtype), valid_min=-np.inf, valid_max=np.inf)
    if not np.isin(rows, encoding.fill_values).any():  # Keeps 64-bit integers exact.
        encoding = replace(encoding, fill_values=())
    rows = convert_label_vector(np.asarray(encoding.decode(rows)))
    if " since " in _decode_text(attrs.get("units")) or "dtype" in attrs:
        # Offsets that name no date, such as months in the standard calendar, stay numbers.
        with suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
            return _decode_times(rows, attrs)
    return rows


def _decode_times(offsets: HostArray, attrs: Mapping[str, Any]) -> HostArray:
    """Return datetime64 in UTC, or ISO 8601 strings for dates that it cannot represent."""
    import xarray

    attrs = {
        key: _decode_text(attrs[key]) for key in ("units", "calendar", "dtype") if key in attrs
    }
    dataset = xarray.Dataset({"time": ("row", offsets, attrs)})
    coder = xarray.coders.CFTimedeltaCoder(decode_via_units=False)
    times = xarray.decode_cf(dataset, decode_timedelta=coder)["time"].values
    return np.array([time.isoformat() for time in times]) if times.dtype.kind == "O" else times


def _read_labels(variable: Variable, scopes: list[dict[str, Variable]]) -> Labels:
    """Match vectors to modes by dimension name, or by length if the dimensions are unnamed."""
    shape, dims = variable.data.shape, variable.dims
    scopes = [{n: v for n, v in scope.items() if _is_vector(v, shape)} for scope in scopes]
    if not any(dims):
        # Outside its own group, a matching length is too weak a link for anything but wavelengths.
        scopes[1:] = [{n: v for n, v in s.items() if WAVELENGTH_NAME.search(n)} for s in scopes[1:]]
        vectors = [{_get_basename(n): read_coordinate(v) for n, v in s.items()} for s in scopes]
        return infer_labels(shape, vectors)
    auxiliary_names = str(variable.attrs.get("coordinates", "")).split()
    coords, metadata, zones = [], [], []
    for dim, size in zip(dims, shape, strict=True):
        candidates = {
            _get_basename(name): vector
            for scope in reversed(scopes)
            for name, vector in scope.items()
            if len(vector.data) == size
            and (vector.dims[:1] == (dim,) or (not vector.dims and _get_basename(name) == dim))
        }
        labels = {
            name: read_coordinate(vector)
            for name, vector in candidates.items()
            if name == dim or name in auxiliary_names or WAVELENGTH_NAME.search(name)
        }
        label_name = str(dim if dim in labels else select_label_vector(labels))
        coords.append(labels.pop(label_name, None))
        metadata.append({name: labels[name] for name in auxiliary_names if name in labels})
        has_times = coords[-1] is not None and coords[-1].dtype.kind == "M"
        zone = candidates[label_name].attrs.get("time_zone") if has_times else None
        zones.append(None if zone is None else _decode_text(zone))
    return Labels(dims, tuple(coords), tuple(zones), tuple(metadata))


def _is_vector(variable: Variable, lengths: tuple[int, ...]) -> bool:
    is_characters = variable.data.ndim == 2 and variable.data.dtype == "S1"
    return (variable.data.ndim == 1 or is_characters) and len(variable.data) in lengths


def _get_basename(path: str) -> str:
    return path.rpartition("/")[2]


def _parse_encoding(attrs: Mapping[str, Any], dtype: np.dtype[Any]) -> Encoding:
    """Return the encoding that the attributes declare (CF conventions, sections 2.5.1 and 8.1)."""
    numbers = {key: _parse_numbers(key, attrs[key]) for key in _ENCODING_ATTRIBUTES & set(attrs)}
    numbers = {key: values for key, values in numbers.items() if values.size}
    packing = [numbers[key] for key in ("scale_factor", "add_offset") if key in numbers]
    scale, offset = numbers.get("scale_factor", [1])[0], numbers.get("add_offset", [0])[0]
    if any(np.ptp(values) for values in packing):
        raise ValueError("scale_factor and add_offset must be scalars")
    declared_dtype = None
    signedness = {"true": "u", "false": "i"}.get(_decode_text(attrs.get("_Unsigned")).lower())
    if dtype.kind in "iu" and signedness not in (None, dtype.kind):
        declared_dtype = np.dtype(f"{signedness}{dtype.itemsize}")
        numbers |= {k: v.astype(declared_dtype) for k, v in numbers.items() if v.dtype.kind in "iu"}
    low, high = (
        numbers.get("valid_range", numbers.get(key, np.array([default])))[index]
        for key, default, index in (("valid_min", -np.inf, 0), ("valid_max", np.inf, -1))
    )
    # Floating-point bounds on packed integers are in unpacked units.
    if packing and dtype.kind in "iu" and low.dtype.kind == high.dtype.kind == "f":
        low, high = np.sort(np.rint((np.array([low, high], float) - offset) / scale))
    fill_values = [numbers[key].tolist() for key in _FILL_ATTRIBUTES & set(numbers)]
    # NEON's scale factor divides. Other producers use the same name for a multiplier.
    divisor = numbers.get("Scale_Factor", [1])[0] if "Data_Ignore_Value" in numbers else 1
    return Encoding(
        float(scale),
        float(offset),
        float(divisor),
        fill_values=tuple({value for values in fill_values for value in values if value == value}),
        valid_min=low.item(),
        valid_max=high.item(),
        declared_dtype=declared_dtype,
        decoded_dtype=np.result_type(np.float32, dtype, *packing),
    )


def _parse_numbers(key: str, value: Any) -> HostArray:
    """Return an attribute as a vector; text that is not numeric masks nothing."""
    values = np.ravel(value)
    if values.dtype.kind in "biuf":
        return values
    try:
        return np.array(" ".join(map(_decode_text, values)).replace(",", " ").split(), float)
    except ValueError:
        if key in ("scale_factor", "add_offset"):
            raise ValueError(f"the attribute {key} must be a number, not {value!r}") from None
        return np.empty(0)


def _decode_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
