"""Format detection, and the entry points that open a data file."""

from __future__ import annotations

import errno
import inspect
import os
from annotationlib import Format
from dataclasses import replace
from functools import partial
from importlib import import_module
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from polyadic.io.contents import LAZY_THRESHOLD_BYTES, FileArray, format_option
from polyadic.io.errors import translate_read_errors
from polyadic.io.formats import envi, video
from polyadic.io.lazy import LazyArray

if TYPE_CHECKING:
    import xarray

    from polyadic.tensors.coo import SparseTensor

#: Readers are named relative to `polyadic.io.formats`, and imported on first use.
_READERS_BY_SIGNATURE = {
    (b"\x93NUMPY",): "npy.read_npy",
    (b"MATLAB",): "matlab.read_matlab",
    (b"\x89HDF",): "hierarchies.read_hdf5",
    (b"CDF\x01", b"CDF\x02"): "hierarchies.read_netcdf3",
    (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"): "tiff.read_tiff",
}
_READERS_BY_SUFFIX = {
    (".npy",): "npy.read_npy",
    (".npz",): "npy.read_npz",
    (".mat",): "matlab.read_matlab",
    (".h5", ".hdf5"): "hierarchies.read_hdf5",
    (".hdr",): "envi.read_envi",
    video.SUFFIXES: "video.read_video",
}
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".asc", *SPREADSHEET_SUFFIXES)
_PICKLE_SIGNATURES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib", ".pt", ".pth")
_NON_ENVI_SUFFIXES = (
    ".npy",
    ".npz",
    ".tns",
    ".gz",
    ".csv",
    ".txt",
    *SPREADSHEET_SUFFIXES,
    *PARQUET_SUFFIXES,
)


def read(
    path: str | os.PathLike[str],
    variable: str | None = None,
    *,
    missing: float | None = None,
    keep_excluded: bool = False,
    colour: bool = False,
    downscale: int = 1,
    decimal: str | None = None,
    encoding: str | None = None,
    date_order: str | None = None,
    index_base: int | None = None,
) -> xarray.DataArray | SparseTensor:
    """Read a labelled tensor from a file.

    The values are decoded as the file declares, ``value = stored * scale + offset``, with NaN for
    fill values and masked cells. An array above 128 MiB is read lazily.

    Parameters
    ----------
    path : str or path-like
        A NumPy, MATLAB, HDF5, NetCDF, Zarr, TIFF, ENVI or video file; a FROSTT or Tensor Toolbox
        text file; a table with a time column and a column per sensor; or a directory with one
        labelled matrix per sample.
    variable : str, optional
        The array or sheet to read. By default, the only array with three or more modes.
    missing : float, optional
        A stored value, before scaling, that means "not measured". It becomes NaN.
    keep_excluded : bool, default False
        Keep the rows that a PLS Toolbox dataset marks as excluded.
    colour : bool, default False
        Keep a video's red, green and blue as a fourth mode.
    downscale : int, default 1
        Divide a video's height and width by this factor.
    decimal, encoding : str, optional
        The decimal mark and the encoding of a text file, where they are ambiguous.
    date_order : {"dmy", "mdy", "ymd"}, optional
        The order of the fields in a table's dates, where it is ambiguous.
    index_base : {0, 1}, optional
        The first index in a sparse text file. By default, 0 if any index is 0, and otherwise 1.

    Returns
    -------
    xarray.DataArray or SparseTensor
        A `SparseTensor` if the format is sparse.

    Raises
    ------
    ValueError
        If the file cannot be parsed, is ambiguous, or an option does not apply to its format.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "run.npz"
    >>> np.savez(path, X=np.ones((2, 3, 4)), nm=[250.0, 255.5, 261.0])
    >>> X = read(path)
    >>> X.shape, X["nm"].values
    ((2, 3, 4), array([250. , 255.5, 261. ]))
    """
    from polyadic.io.labelled import to_data_array

    tensor = open_file(
        path,
        variable=variable,
        missing=missing,
        keep_excluded=keep_excluded or None,
        colour=colour or None,
        downscale=None if downscale == 1 else downscale,
        decimal=decimal,
        encoding=encoding,
        date_order=date_order,
        index_base=index_base,
    )
    return to_data_array(tensor) if isinstance(tensor, FileArray) else tensor


def open_file(path: str | os.PathLike[str], **options: Any) -> FileArray | SparseTensor:
    """Call `open_lazily`, and load the array into memory unless it is large."""
    tensor = open_lazily(path, **options)
    if not isinstance(tensor, FileArray) or type(tensor.data) is np.ndarray:
        return tensor
    if prod(tensor.shape) * tensor.data.dtype.itemsize > LAZY_THRESHOLD_BYTES:
        return replace(tensor, stored=None)
    values = np.asarray(tensor.data)
    values = values.astype(values.dtype.newbyteorder("="), copy=not values.flags.writeable)
    return replace(tensor, data=values, stored=None)


def open_lazily(
    path: str | os.PathLike[str],
    *,
    kind: str | None = None,
    missing: float | None = None,
    **options: Any,
) -> FileArray | SparseTensor:
    """Open and decode a file, reading as few cells as its format allows.

    ``kind`` names a reader and overrides format detection. Options that are None are ignored.
    """
    path = validate_input_path(path)
    options = {name: value for name, value in options.items() if value is not None}
    missing = None if missing is None else float(missing)
    with translate_read_errors(path):
        module, name = (kind or _detect_reader(path)).split(".")
        reader = getattr(import_module(f"polyadic.io.formats.{module}"), name)
        parameters = inspect.signature(reader, annotation_format=Format.FORWARDREF).parameters
        for name in sorted(options.keys() - parameters.keys()):
            raise ValueError(f"{format_option(name)} does not apply to this kind of file")
        tensor: FileArray | SparseTensor = reader(path, **options)
        if not isinstance(tensor, FileArray):
            if missing is not None:
                raise ValueError(
                    f"{format_option('missing')} does not apply to a sparse tensor; to exclude "
                    "its absent cells from a fit, set absent to 'missing'"
                )
            return tensor
        if tensor.data.dtype.kind not in "biufc":
            raise ValueError(f"the dtype is {tensor.data.dtype}; only numbers can be fitted")
        data = tensor.encoding.add_fill_value(missing).decode(tensor.data)
    if isinstance(data, LazyArray):
        reopen = partial(_reopen_array, path.absolute(), kind=kind, missing=missing, **options)
        data = replace(data, read_box=translate_read_errors(path)(data.read_box), reopen=reopen)
    return replace(tensor, data=data, stored=tensor.data)


def validate_input_path(path: str | os.PathLike[str]) -> Path:
    """Return ``path`` as a Path; raise an error unless it is a regular file or a directory."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or os.PathLike, not {type(path).__name__}")
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if not (path.is_file() or path.is_dir()):  # Format detection would consume its first bytes.
        raise ValueError(f"{path} is a pipe or a device, not a file; save its contents to one")
    return path


def is_zarr(path: Path) -> bool:
    """Return whether the directory ``path`` is a Zarr array or group."""
    return any((path / name).exists() for name in ("zarr.json", ".zgroup", ".zarray"))


def _reopen_array(path: Path, **options: Any) -> Any:
    tensor: Any = open_lazily(path, **options)
    return tensor.data


def _detect_reader(path: Path) -> str:
    """Return the name of the reader for ``path``. A signature takes precedence over the suffix."""
    if path.is_dir():
        return "hierarchies.read_zarr" if is_zarr(path) else "samples.read_samples"
    with path.open("rb") as file:
        signature = file.read(8)
    suffix = path.suffix.lower()
    if not signature:
        raise ValueError("the file is empty")
    header = suffix not in _NON_ENVI_SUFFIXES and envi.find_header(path)
    if suffix in _PICKLE_SUFFIXES or (signature.startswith(_PICKLE_SIGNATURES) and not header):
        raise ValueError("the file is a pickle, which can run code; save the array with numpy.save")
    readers = [name for keys, name in _READERS_BY_SIGNATURE.items() if signature.startswith(keys)]
    readers += [name for keys, name in _READERS_BY_SUFFIX.items() if suffix in keys]
    if readers:
        return readers[0]
    if not header and signature.startswith((b"CDF\x05", b"\x0e\x03\x13\x01")):
        raise ValueError("CDF-5 and HDF4 files are not supported; convert with nccopy -k nc4")
    return "envi.read_envi" if header else "wide.read_table_file"
