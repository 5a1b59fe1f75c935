"""Conversion of a file's array to xarray."""

from collections.abc import Sequence
from typing import Any

import xarray
from xarray.backends import BackendArray
from xarray.core import indexing

from polyadic.io.contents import FileArray
from polyadic.io.lazy import LazyArray
from polyadic.model.labels import Labels


class _LazyBackendArray(BackendArray):
    """Adapts a `LazyArray` to xarray's lazy indexing."""

    def __init__(self, array: LazyArray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self.array.__getitem__)


def to_data_array(array: FileArray) -> xarray.DataArray:
    """Wrap ``array`` without reading it."""
    data, dims, encoding = array.data, get_dimension_names(array.labels), dict[str, Any]()
    if isinstance(data, LazyArray):
        if data.chunks:
            encoding["preferred_chunks"] = dict(zip(dims, data.chunks, strict=True))
        if data.storage_order:
            encoding["storage_order"] = tuple(dims[mode] for mode in data.storage_order)
        data = indexing.LazilyIndexedArray(_LazyBackendArray(data))
    coords = {dim: array.labels.get_zoned_coords(mode) for mode, dim in enumerate(dims)}
    coords = {dim: rows for dim, rows in coords.items() if rows is not None}
    coords = get_metadata_coords(array.labels, dims) | coords
    variable = xarray.Variable(dims, data)
    result = xarray.DataArray(variable, coords, name=array.name, attrs=dict(array.attrs))
    result.encoding = encoding
    return result


def get_metadata_coords(
    labels: Labels, dims: Sequence[str], reserved: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the metadata as non-index coordinates; a name that is taken gets a suffix."""
    coords: dict[str, Any] = {}
    for dim, variables in zip(dims, labels.metadata, strict=True):
        for name, values in variables.items():
            while name in (*dims, *reserved, *coords):
                name += "_"
            coords[name] = (dim, values)
    return coords


def get_dimension_names(labels: Labels, reserved: tuple[str, ...] = ()) -> list[str]:
    """Return a distinct name for each mode, none of them in ``reserved``."""
    names: list[str] = []
    for mode, dim in enumerate(labels.dims):
        name = dim or f"mode_{mode}"
        while name in names or name in reserved:
            name += f"_{mode}"
        names.append(name)
    return names
