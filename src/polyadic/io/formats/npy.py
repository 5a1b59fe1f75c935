"""NumPy's .npy and .npz files."""

import zipfile
from math import prod
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from polyadic.checks import require_memory
from polyadic.io.archive import METADATA
from polyadic.io.contents import (
    LAZY_THRESHOLD_BYTES,
    MAX_DEFLATE_RATIO,
    FileArray,
    convert_label_vector,
    infer_labels,
    select_variable,
    validate_byte_count,
)
from polyadic.io.formats.raster import CubeLayout, OutputCube
from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]
    data_offset: int

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def read_npy(path: Path) -> FileArray:
    """Memory-map an .npy file."""
    with path.open("rb") as file:
        header = read_header(file, path.stat().st_size)
    _reject_object_array(header)
    return FileArray(_map_array(path, header, 0), Labels.create_empty(len(header.shape)))


def read_npz(path: Path, variable: str | None = None) -> FileArray:
    """Read one array of an .npz file; a large uncompressed one is memory-mapped."""
    with zipfile.ZipFile(path) as archive:
        members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
        if METADATA in members and variable is None:
            raise ValueError("the file holds a saved model, not data; polyadic.load reads it")
        headers = {}
        for name, member in members.items():
            with archive.open(member) as file:
                headers[name] = read_header(file, member.file_size)
        variables = {name: h.shape for name, h in headers.items() if h.dtype.kind in "biufcO"}
        name = select_variable(variables, variable)
        _reject_object_array(headers[name])
        shape = variables[name]
        vectors = {
            other: convert_label_vector(_read_member(path, archive, members[other], header))
            for other, header in headers.items()
            if len(header.shape) == 1 and header.shape[0] in shape and not header.dtype.hasobject
        }
        data = _read_member(path, archive, members[name], headers[name])
    return FileArray(data, infer_labels(shape, [vectors]), name, variables)


def create_npy(cube: OutputCube, path: Path) -> CubeLayout:
    """Write the header of an .npy file for ``cube``."""
    header = {"descr": cube.dtype.str, "fortran_order": False, "shape": cube.source.shape}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        return file.tell(), tuple(range(cube.source.ndim))


def read_header(file: IO[bytes], file_size: int) -> _Header:
    """Return the header of an .npy file, unless it declares more than ``file_size`` bytes."""
    if np.lib.format.read_magic(file) == (1, 0):
        header = _Header(*np.lib.format.read_array_header_1_0(file), file.tell())
    else:
        header = _Header(*np.lib.format.read_array_header_2_0(file), file.tell())
    if not header.dtype.hasobject:
        validate_byte_count(header.data_offset + header.nbytes, file_size)
    return header


def _reject_object_array(header: _Header) -> None:
    if header.dtype.hasobject:
        raise ValueError("an object array is a pickle, which can run code; save a numeric array")


def _map_array(path: Path, header: _Header, header_offset: int) -> HostArray:
    offset = header_offset + header.data_offset
    return np.memmap(
        path, header.dtype, "r", offset, header.shape, "F" if header.fortran_order else "C"
    )


def _read_member(
    path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, header: _Header
) -> HostArray:
    if member.compress_type == zipfile.ZIP_STORED and header.nbytes > LAZY_THRESHOLD_BYTES:
        # The 30-byte local header ends with the lengths of the name and extra field after it.
        lengths = np.fromfile(path, "<u2", 2, offset=member.header_offset + 26)
        return _map_array(path, header, member.header_offset + 30 + int(lengths.sum()))
    validate_byte_count(header.nbytes, path.stat().st_size * MAX_DEFLATE_RATIO)
    require_memory(header.nbytes, member.filename, "save it uncompressed, to be read lazily")
    with archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)
