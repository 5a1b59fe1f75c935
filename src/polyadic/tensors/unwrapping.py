"""Access to the plain array inside another library's object, without reading a file."""

from typing import Any

import numpy as np

from polyadic.kernels.arrays import HostArray, get_library_name, to_host

DEVICE_LIBRARIES = ("torch", "cupy")
#: An xarray of up to this many bytes is read at once.
_EAGER_BYTES = 1 << 24


def unwrap_array(data: Any) -> Any:
    """Return the array inside labelled data; one that is in a file stays there."""
    library = get_library_name(data)
    if library == "xarray":
        return _unwrap_xarray(data)
    if hasattr(data, "iloc"):
        return _unwrap_pandas(data)
    if library == "pyttb" and not hasattr(data, "data"):
        raise TypeError(f"a pyttb {type(data).__name__} is a model, not data; pass X.full()")
    if library == "pyttb" or (library == "polyadic" and hasattr(data, "labels")):
        data = data.data
    if get_library_name(data) == "torch":
        return data.detach()
    is_array = all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__"))
    return data if is_array and not isinstance(data, np.matrix) else np.asarray(data)


def get_order(data: Any) -> int:
    """Return the number of modes of data of any kind, without reading it."""
    return len(data.shape) if hasattr(data, "shape") else np.ndim(data)


def is_ragged(data: Any) -> bool:
    """Return whether ``data`` is a list or tuple of arrays that differ in shape."""
    return isinstance(data, list | tuple) and len({getattr(x, "shape", 0) for x in data} - {0}) > 1


def read_cells(array: Any, index: tuple[Any, ...]) -> HostArray:
    """Return ``array[index]`` in host memory, for any kind of dense array."""
    cells = array[index]
    if get_library_name(cells) == "dask":
        cells = cells.compute()
    if get_library_name(cells) in DEVICE_LIBRARIES:
        return to_host(cells)
    return cells if np.ma.isMaskedArray(cells) else np.asarray(cells)


def _unwrap_pandas(table: Any) -> HostArray:
    dtypes = table.dtypes if table.ndim == 2 else [table.dtype]
    is_nullable = any(not isinstance(dtype, np.dtype) for dtype in dtypes)
    if is_nullable and all(dtype.kind in "biuf" for dtype in dtypes):
        return np.asarray(table.to_numpy(np.float64, na_value=np.nan))
    return np.asarray(table)


def _unwrap_xarray(data: Any) -> Any:
    if not hasattr(data, "dtype"):
        raise TypeError("an xarray Dataset is not one tensor; pick one of its variables")
    variable = getattr(data, "variable", data)
    if variable.nbytes <= _EAGER_BYTES or variable.chunks:
        return variable.copy(deep=False).data
    # Two slices of an array in memory share that memory, while two reads of a file do not.
    first, second = (variable[(slice(1),) * variable.ndim].data for _ in range(2))
    is_lazy = isinstance(first, np.ndarray) and not np.may_share_memory(first, second)
    return _LazyVariable(variable) if is_lazy else variable.data


class _LazyVariable:
    """An xarray variable in a file, as a plain array that reads only the requested slices."""

    def __init__(self, variable: Any) -> None:
        self._variable, self.shape, self.dtype = variable, variable.shape, variable.dtype
        dims, preferred = variable.dims, variable.encoding.get("preferred_chunks")
        self.chunks = tuple(preferred.get(dim, 1) for dim in dims) if preferred else None
        order = [dims.index(d) for d in variable.encoding.get("storage_order", ()) if d in dims]
        self.storage_order = tuple(order) if len(order) == len(dims) else None

    def __getitem__(self, index: tuple[Any, ...]) -> HostArray:
        return np.asarray(self._variable[index].values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.asarray(self[(...,)], dtype)
