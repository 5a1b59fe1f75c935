"""MATLAB files, including Tensor Toolbox and PLS Toolbox objects.

Both file versions are first converted to one tree: a struct or an object is a dict, a cell array
is an object array, text is a vector of strings, and numbers are arrays.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from polyadic.checks import require_memory
from polyadic.io.contents import (
    MAX_DEFLATE_RATIO,
    DroppedRowsWarning,
    FileArray,
    format_option,
    infer_labels,
    list_label_scopes,
    select_variable,
    validate_byte_count,
)
from polyadic.io.formats.hierarchies import open_hdf5_dataset
from polyadic.io.formats.matlab_tags import validate_tags
from polyadic.io.formats.raster import CubeLayout, OutputCube
from polyadic.io.lazy import transpose_lazily
from polyadic.io.optional_imports import import_extra
from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels, format_items

if TYPE_CHECKING:
    from polyadic.tensors.coo import SparseTensor

type Tree = dict[str, Any]
_MAX_DEPTH = 6  # References in a v7.3 file can form a cycle.
#: The fields that identify a tensor, a PLS Toolbox dataset and an sptensor.
_TOOLBOX_FIELDS = ({"data", "size"}, {"data", "axisscale"}, {"subs", "vals", "size"})


def read_matlab(
    path: Path, variable: str | None = None, keep_excluded: bool = False
) -> FileArray | SparseTensor:
    """Read one array of a .mat file; a field of a struct is named ``struct.field``."""
    from scipy.io.matlab import matfile_version

    if (version := matfile_version(path)[0]) == 1:
        validate_tags(path)
    nodes = _load_v73(path) if version == 2 else _load_v5(path)
    variables = {name: _get_shape(node) for name, node in nodes.items() if not _is_text(node)}
    if not variables:
        raise ValueError(
            "the file holds no numeric array; cell arrays, tables and classdef objects are not "
            "read, so in MATLAB save double(X) or struct(X)"
        )
    name = select_variable(variables, variable)
    node, shape = nodes[name], variables[name]
    if isinstance(node, dict) and "subs" in node:
        from polyadic.tensors.coo import SparseTensor

        coords = np.asarray(node["subs"]).reshape(-1, len(shape)).T.astype(np.int64) - 1
        return SparseTensor(coords, np.ravel(node["vals"]), shape)
    if isinstance(node, dict) and "axisscale" in node:
        data, labels = _read_pls_dataset(node, keep_excluded)
    else:
        arrays = {other: array for other, array in nodes.items() if not isinstance(array, dict)}
        vectors = [other for other, a in arrays.items() if prod(a.shape) == max(a.shape) in shape]
        scopes = list_label_scopes(name, vectors, variables, ".")
        labels = infer_labels(shape, [{n: np.ravel(arrays[n]) for n in s} for s in scopes])
        data = node["data"] if isinstance(node, dict) else node
    return FileArray(data, labels, name, variables, format="MATLAB")


def create_matlab(cube: OutputCube, path: Path) -> CubeLayout:
    """Write a v5 file with the labels and georeferencing of ``cube``, and zeros for its values."""
    from scipy.io import savemat

    source, variables = cube.source, dict[str, Any]()
    byte_count = prod(source.shape) * cube.dtype.itemsize
    if byte_count >= 2**31:
        raise ValueError("a .mat array is limited to 2 GB; write ENVI, .tif or .npy")
    for mode, (dim, rows) in enumerate(zip(source.labels.dims, source.labels.coords, strict=True)):
        if rows is not None:
            is_wavelength = mode == cube.band_axis and "wavelength" in cube.header
            name = "wavelength" if is_wavelength and source.format != "MATLAB" else dim
            values = rows.astype(str) if rows.dtype.kind in "mM" else rows
            variables[_get_identifier(name, f"mode_{mode}")] = values
    if transform := cube.georeference.get("transform"):
        crs = str(cube.georeference["crs"] or "")
        variables |= {"map_transform": np.reshape(transform[:6], (2, 3)), "map_crs": crs}
    name = _get_identifier(source.name, "cube")
    variables.pop(name, None)
    savemat(path, variables | {name: np.zeros(source.shape, cube.dtype, "F")}, appendmat=False)
    # The last variable's values end the file, padded to a multiple of 8 bytes.
    return path.stat().st_size - byte_count - -byte_count % 8, tuple(range(source.ndim))[::-1]


def write_variables(path: Path, variables: dict[str, HostArray]) -> None:
    """Write a v5 file. Times become text, and a name that MATLAB forbids is replaced."""
    from scipy.io import savemat

    contents = {
        _get_identifier(name, f"variable_{k}"): array.astype(str)
        if array.dtype.kind in "mM"
        else array
        for k, (name, array) in enumerate(variables.items())
    }
    savemat(path, contents, appendmat=False)


def _get_identifier(name: str | None, default: str) -> str:
    """Return the last component of ``name`` if it is a MATLAB identifier, or else ``default``."""
    name = re.split("[./]", name or "")[-1]
    return name if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) else default


def _iterate_leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the arrays, text and toolbox objects in ``tree``, each with its dotted name."""
    for name, node in tree.items():
        if isinstance(node, dict) and not _is_toolbox_object(node):
            yield from _iterate_leaves(node, f"{prefix}{name}.")
        elif isinstance(node, dict) or (node is not None and node.dtype.kind != "O"):
            yield prefix + name, node
        elif (strings := _convert_cell_strings(node)) is not None:
            yield prefix + name, strings


def _convert_cell_strings(node: Any) -> HostArray | None:
    """Return a cell array of strings as a vector, and None for any other node."""
    if node is None or not all(_is_text(cell) and cell.size == 1 for cell in node.flat):
        return None
    return np.array([cell[0] for cell in node.flat], dtype=str)


def _is_toolbox_object(node: Tree) -> bool:
    fields = {name for name, value in node.items() if hasattr(value, "shape")}
    return any(required <= fields for required in _TOOLBOX_FIELDS)


def _is_text(node: Any) -> bool:
    return isinstance(node, np.ndarray) and node.dtype.kind == "U"


def _get_values(node: Any) -> Any:
    return node["vals" if "subs" in node else "data"] if isinstance(node, dict) else node


def _get_shape(node: Any) -> tuple[int, ...]:
    if isinstance(node, dict) and "subs" in node:
        return tuple(map(int, np.ravel(node["size"])))
    return tuple(_get_values(node).shape)


def _read_pls_dataset(node: Tree, keep_excluded: bool) -> tuple[Any, Labels]:
    """Unpack a PLS Toolbox DataSet, whose cell arrays have a row (values, name) per mode."""

    def get_cell(field: str, mode: int, column: int) -> HostArray:
        cells = node.get(field)
        if not isinstance(cells, np.ndarray) or mode >= len(cells) or column >= cells.shape[1]:
            return np.empty(0)
        values = np.ravel(cells[(mode, column) + (0,) * (cells.ndim - 2)])
        strings = _convert_cell_strings(values) if values.dtype.kind == "O" else None
        return values if strings is None else strings

    data, dims, coords = node["data"], [], []
    for mode, size in enumerate(data.shape):
        # Distinct names take precedence over sample numbers and indices, but not over an axis.
        scale = get_cell("axisscale", mode, 0)
        is_index = mode == 0 or np.array_equal(scale, np.arange(1, size + 1))
        has_names = len(set(get_cell("label", mode, 0))) == size
        fields = ["label", "axisscale"] if is_index and has_names else ["axisscale", "label"]
        fields = [field for field in fields if len(get_cell(field, mode, 0)) == size]
        rows = get_cell(fields[0], mode, 0) if fields else None
        names = [name for field in (*fields, "label") for name in get_cell(field, mode, 1)]
        names += [*get_cell("title", mode, 0)]
        included = get_cell("include" if "include" in node else "includ", mode, 0).astype(int) - 1
        if 0 < len(included) < size and not keep_excluded:
            excluded = np.setdiff1d(np.arange(size), included) + 1
            warnings.warn(
                f"dropped {len(excluded)} of {size} rows of mode {mode} that the dataset marks as "
                f"excluded (numbered from 1: {format_items(excluded)}); to keep them, set "
                f"{format_option('keep_excluded')}",
                DroppedRowsWarning,
                stacklevel=2,
            )
            data = np.take(np.asarray(data), included, axis=mode)
            rows = included + 1 if rows is None else rows[included]
        dims.append(next((str(name) for name in names if name and name not in dims), None))
        coords.append(rows)
    return data, Labels(tuple(dims), tuple(coords))


def _load_v5(path: Path) -> Tree:
    """Load each variable in its class; MATLAB stores whole numbers in smaller integer types."""
    from scipy.io import loadmat, whosmat

    def load_leaves(mat_dtype: bool) -> Tree:
        contents = loadmat(path, mat_dtype=mat_dtype, spmatrix=False)
        tree = {name: _convert_v5(value) for name, value in contents.items() if name[0] != "_"}
        return dict(_iterate_leaves(tree))

    listing = []
    with suppress(TypeError):  # SciPy cannot list a file that also holds a string or a table.
        listing = whosmat(path)
    cell_count = sum(prod(shape) for _, shape, kind in listing if kind != "sparse")
    validate_byte_count(cell_count, path.stat().st_size * MAX_DEFLATE_RATIO)
    require_memory(8 * cell_count, "reading the file", "save it with -v7.3, to be read lazily")
    classes = {name: "bool" if kind == "logical" else kind for name, _, kind in listing}
    if classes and not {"struct", "object", "function"} & {*classes.values()}:
        # mat_dtype would copy every array, which takes a third longer.
        return {
            name: array.astype(classes[name], copy=False) if array.dtype.kind in "iu" else array
            for name, array in load_leaves(mat_dtype=False).items()
        }
    try:
        with warnings.catch_warnings(action="error", category=np.exceptions.ComplexWarning):
            return load_leaves(mat_dtype=True)
    except np.exceptions.ComplexWarning:  # mat_dtype discards imaginary parts.
        with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
            leaves, stored = load_leaves(mat_dtype=True), load_leaves(mat_dtype=False)
        return leaves | {n: v for n, v in stored.items() if np.iscomplexobj(_get_values(v))}


def _convert_v5(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or type(value).__name__ == "MatlabOpaque":
        return None
    if value.dtype.names:
        record = value.flat[0] if value.size == 1 else None
        return None if record is None else {n: _convert_v5(record[n]) for n in value.dtype.names}
    if value.dtype.kind == "O":
        return _map_cells(_convert_v5, value)
    return np.strings.strip(value) if value.dtype.kind == "U" else value


def _load_v73(path: Path) -> Tree:
    file = import_extra("h5py", "reading MATLAB v7.3").File(path, "r")
    return dict(_iterate_leaves({n: _convert_v73(file[n], 0) for n in file if n[0] != "#"}))


def _convert_v73(node: Any, depth: int) -> Any:
    """Convert an HDF5 node, whose axes are MATLAB's in reverse order."""
    if depth > _MAX_DEPTH or "MATLAB_sparse" in node.attrs:
        return None
    if hasattr(node, "keys"):
        return {name: _convert_v73(node[name], depth + 1) for name in node}
    if node.attrs.get("MATLAB_empty"):
        return np.empty((0, 0))
    if node.attrs.get("MATLAB_object_decode") == 3:  # A classdef object is only a handle.
        return None
    if node.dtype.kind == "O":
        return _map_cells(lambda target: _convert_v73(node.file[target], depth + 1), node[()].T)
    if node.attrs.get("MATLAB_class") == b"char":
        lines = [row.astype("<u2").tobytes() for row in node[()].T]
        return np.array([line.decode("utf-16-le").strip() for line in lines], dtype=str)
    return transpose_lazily(open_hdf5_dataset(node), range(node.ndim)[::-1])


def _map_cells(convert: Callable[[Any], Any], cells: HostArray) -> HostArray:
    return np.fromiter(map(convert, cells.flat), object).reshape(cells.shape)
