"""The wavelength axes of excitation-emission matrices."""

from typing import Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels

DIMS = ("sample", "emission", "excitation")
#: In nm. Labels outside this range are indices, or are in another unit.
MIN_WAVELENGTH, MAX_WAVELENGTH = 150, 2500
#: In nm. A monochromator reports the same nominal wavelength with this much variation.
_WAVELENGTH_TOLERANCE = 0.25


def are_wavelengths(values: HostArray | None) -> bool:
    """Return whether ``values`` are two or more distinct wavelengths in nm."""
    if values is None or values.dtype.kind not in "iuf":
        return False
    is_in_range = ((values >= MIN_WAVELENGTH) & (values <= MAX_WAVELENGTH)).all()
    return bool(is_in_range) and 1 < len(values) == len(np.unique(values))


def find_spectral_modes(labels: Labels, name: str) -> tuple[int, int]:
    """Return the indices of the modes whose names begin with "em" and "ex"."""
    modes = [
        [
            mode
            for mode, dim in enumerate(labels.dims)
            if (dim or "").lower().startswith(prefix) and are_wavelengths(labels.coords[mode])
        ]
        for prefix in ("em", "ex")
    ]
    if [*map(len, modes)] != [1, 1]:
        raise ValueError(
            f"{name} needs modes named emission and excitation, labelled with wavelengths in nm, "
            f"as pa.read_eems returns; its modes are {labels.dims}"
        )
    return modes[0][0], modes[1][0]


def to_standard_order(eems: Any, name: str) -> Any:
    """Return a float DataArray with emission and excitation as its last modes, ascending."""
    if not hasattr(eems, "sortby") or not hasattr(eems, "dtype"):
        raise TypeError(f"{name} must be an xarray.DataArray, not {type(eems).__name__}")
    if eems.dtype.kind == "c":
        raise TypeError(f"{name} must hold real intensities, not complex numbers")
    dims = [eems.dims[k] for k in find_spectral_modes(Labels.from_data(eems, eems.ndim), name)]
    unsorted = [dim for dim in dims if not eems.indexes[dim].is_monotonic_increasing]
    eems = eems.sortby(unsorted) if unsorted else eems
    return eems.transpose(..., *dims).astype(np.result_type(eems.dtype, np.float32), copy=False)


def restore_order(result: Any, original: Any) -> Any:
    """Invert `to_standard_order`."""
    indexers = {dim: original[dim].values for dim in result.dims[-2:]}
    return result.reindex(indexers, copy=False).transpose(*original.dims)


def interpolate_axis(
    values: HostArray, source: HostArray, target: HostArray, axis: int = -1
) -> HostArray:
    """Interpolate linearly from the ascending wavelengths ``source``; NaN outside their range."""
    if np.array_equal(source, target):
        return values
    position = np.interp(target, source, np.arange(len(source)))
    lower, upper = (
        np.moveaxis(values, axis, -1)[..., rounded(position).astype(int)]
        for rounded in (np.floor, np.ceil)
    )
    result = lower + (upper - lower) * (position % 1)
    distance = np.maximum(source[0] - target, target - source[-1])
    result[..., distance > _WAVELENGTH_TOLERANCE] = np.nan
    return np.asarray(np.moveaxis(result, -1, axis))
