"""HDF5, NetCDF and Zarr: hierarchies of named arrays with attributes."""

import base64
import struct
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from posixpath import basename, dirname, join
from typing import Any

import numpy as np

from polyadic.io.contents import LAZY_THRESHOLD_BYTES, FileArray, validate_byte_count
from polyadic.io.files import is_zarr
from polyadic.io.formats.cf import Variable, read_coordinate, read_variable
from polyadic.io.lazy import Box, LazyArray
from polyadic.io.optional_imports import import_extra
from polyadic.model.labels import Labels
from polyadic.tensors.hdf5 import map_hdf5_dataset

#: Storage fill values that are data: the default, and that of ``zarr.ones``. Any other marks
#: cells that were never written.
_DATA_FILL_VALUES = (0, 1)
#: HDF5 before 2.0 has no complex type, so programs store records with these fields.
_COMPLEX_FIELDS = (("real", "imag"), ("re", "im"), ("r", "i"))


def read_hdf5(path: Path, variable: str | None = None) -> FileArray:
    """Open one dataset of an HDF5 or NetCDF-4 file; ``variable`` is its path in the file."""
    h5py = import_extra("h5py", "reading HDF5 or NetCDF-4")
    file, variable = h5py.File(path, "r"), variable and variable.lstrip("/")
    if "_NCProperties" in file.attrs:
        return _read_netcdf4(path, variable)
    datasets = _list_datasets(h5py, file, variable)
    array = read_variable({name: _wrap_hdf5(d) for name, d in datasets.items()}, variable)
    dataset = datasets[str(array.name)]
    dims, coords = list(array.labels.dims), list(array.labels.coords)
    for mode, dimension in enumerate(dataset.dims):
        for scale in dimension.values()[:1]:
            if "_Netcdf4Dimid" in scale.attrs:  # NetCDF before 4.4.1 wrote no _NCProperties.
                return _read_netcdf4(path, variable)
            if scale.shape == (dataset.shape[mode],):
                dims[mode], coords[mode] = basename(scale.name), read_coordinate(_wrap_hdf5(scale))
        dims[mode] = dimension.label or dims[mode]
    return replace(array, labels=Labels(tuple(dims), tuple(coords)))


def open_hdf5_dataset(dataset: Any) -> Any:
    """Return an h5py dataset as a memory map if it is large and contiguous, or a `LazyArray`."""
    array = map_hdf5_dataset(dataset) if dataset.nbytes > LAZY_THRESHOLD_BYTES else dataset
    return _join_complex_fields(
        _wrap_lazily(dataset, dataset.chunks) if array is dataset else array
    )


def _join_complex_fields(array: Any) -> Any:
    """Return records of a real and an imaginary part as complex numbers, without reading them."""
    names: tuple[str, ...] = array.dtype.names or ()
    if tuple(map(str.lower, names)) not in _COMPLEX_FIELDS:
        return array
    dtype = np.result_type(np.complex64, *(array.dtype[name] for name in names))

    def read_box(box: Box) -> Any:
        records = np.asarray(array[box])
        values = records[names[0]].astype(dtype)
        values.imag = records[names[1]]
        return values

    return LazyArray(array.shape, dtype, read_box, getattr(array, "chunks", None))


def read_netcdf3(path: Path, variable: str | None = None) -> FileArray:
    """Open one variable of a classic NetCDF file."""
    import xarray

    dataset = xarray.open_dataset(path, engine="scipy", decode_cf=False, cache=False)
    validate_byte_count(dataset.nbytes, path.stat().st_size)
    variables = {
        str(name): Variable(_wrap_lazily(array, None), array.attrs, tuple(map(str, array.dims)))
        for name, array in dataset.variables.items()
    }
    return read_variable(variables, variable, is_netcdf=True)


def read_zarr(path: Path, variable: str | None = None) -> FileArray:
    """Open a Zarr array, or one array of a Zarr group."""
    zarr = import_extra("zarr", "reading Zarr")
    root, variable = zarr.open(path, mode="r"), variable and variable.lstrip("/")
    if isinstance(root, zarr.Array):
        path = path.resolve()
        if is_zarr(path.parent):  # The parent group holds the coordinates.
            return read_zarr(path.parent, path.name)
        array = read_variable({path.name: _wrap_zarr(root)}, None)
        return replace(array, name=None, variables={})
    members = sorted(root.members(max_depth=None))
    arrays = {name: node for name, node in members if isinstance(node, zarr.Array)}
    # xarray gives a coordinate no fill value, or NaN; Zarr's own default is 0.
    is_from_xarray = any(
        array.attrs.get("_ARRAY_DIMENSIONS") == [basename(name)]
        and array.dtype.kind in "iuf"
        and array.fill_value != 0
        for name, array in arrays.items()
    )
    variables = {name: _wrap_zarr(array, is_from_xarray) for name, array in arrays.items()}
    # OME-Zarr lists its axes, and its resolution levels from finest to coarsest.
    for image in root.attrs.get("ome", root.attrs).get("multiscales", [])[:1]:
        dims = tuple(a["name"] if isinstance(a, dict) else a for a in image.get("axes", ()))
        levels = [level["path"] for level in image["datasets"] if level["path"] in variables]
        variables |= {n: variables[n]._replace(dims=variables[n].dims or dims) for n in levels}
        variable = variable or next(iter(levels), None)
    return read_variable(variables, variable)


def _list_datasets(h5py: Any, file: Any, variable: str | None) -> dict[str, Any]:
    """Return each non-scalar dataset once, and also under its links in ``variable``'s group."""
    names, external = list[str](), h5py.h5l.TYPE_EXTERNAL
    file.visit(names.append)
    file.id.links.visit(
        lambda name, link: names.append(name.decode()) if link.type == external else None, info=True
    )
    if variable and isinstance(group := file.get(dirname(variable) or "/"), h5py.Group):
        names += [join(dirname(variable), name) for name in group]
    nodes = {name: file.get(name) for name in names}
    return {name: node for name, node in nodes.items() if getattr(node, "shape", None)}


def _read_netcdf4(path: Path, variable: str | None) -> FileArray:
    root = import_extra("h5netcdf", "reading NetCDF-4").File(path, "r", phony_dims="sort")
    return read_variable(dict(_iterate_netcdf4(root, root)), variable, is_netcdf=True)


def _iterate_netcdf4(root: Any, group: Any) -> Iterator[tuple[str, Variable]]:
    """Yield the variables in and below ``group``. They refer to ``root``, to keep it open."""
    for name, array in group.variables.items():
        path = join(group.name, name).lstrip("/")
        data = LazyArray(
            array.shape, np.dtype(array.dtype), partial(_read_box, root, path), array.chunks
        )
        yield path, Variable(_join_complex_fields(data), array.attrs, array.dimensions)
    for child in group.groups.values():
        yield from _iterate_netcdf4(root, child)


def _read_box(root: Any, path: str, box: Box) -> Any:
    return root[path][box]


def _wrap_hdf5(dataset: Any) -> Variable:
    attrs = dataset.attrs
    if dataset.dtype.kind in "iuf" and dataset.fillvalue not in _DATA_FILL_VALUES:
        attrs = ChainMap(attrs, {"_FillValue": dataset.fillvalue})
    return Variable(open_hdf5_dataset(dataset), attrs)


def _wrap_zarr(array: Any, is_from_xarray: bool = False) -> Variable:
    attrs = dict(array.attrs)
    dims = getattr(array.metadata, "dimension_names", None) or attrs.get("_ARRAY_DIMENSIONS", ())
    if array.dtype.kind == "f" and str(attrs.get("_FillValue")).endswith("="):
        attrs["_FillValue"] = struct.unpack("<d", base64.b64decode(attrs["_FillValue"]))[0]
    if array.dtype.kind in "iuf" and array.fill_value is not None:
        # xarray stores _FillValue as Zarr 2's fill_value, so there 0 and 1 can be missing too.
        is_packed = "scale_factor" in attrs or "add_offset" in attrs
        is_cf = array.metadata.zarr_format == 2 and dims and (is_packed or is_from_xarray)
        if (is_cf and array.ndim > 1) or array.fill_value not in _DATA_FILL_VALUES:
            attrs.setdefault("_FillValue", array.fill_value)
    return Variable(_wrap_lazily(array, array.chunks), attrs, tuple(dims))


def _wrap_lazily(array: Any, chunks: tuple[int, ...] | None) -> LazyArray:
    return LazyArray(tuple(array.shape), array.dtype, array.__getitem__, chunks)
