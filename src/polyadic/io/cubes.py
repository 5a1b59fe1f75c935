"""Output cubes that have the shape and metadata of an input, and are written window by window."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from polyadic.io.atomic import replace_atomically
from polyadic.io.contents import FileArray
from polyadic.io.encoding import Encoding
from polyadic.io.formats import envi, gdal, matlab, npy, raster, tiff
from polyadic.io.formats.raster import CubeLayout, OutputCube
from polyadic.io.lazy import Box
from polyadic.kernels.arrays import HostArray

_FORMATS = {".npy": "NumPy", ".mat": "MATLAB", ".tif": "TIFF", ".tiff": "TIFF"}
_FORMATS |= dict.fromkeys((".hdr", *envi.BINARY_SUFFIXES), "ENVI")
#: Each takes an `OutputCube` and the paths of `list_output_files`, and writes the metadata.
_CREATORS: dict[str, Callable[..., CubeLayout]] = {
    "NumPy": npy.create_npy,
    "MATLAB": matlab.create_matlab,
    "ENVI": envi.create_envi,
    "TIFF": tiff.create_tiff,
}
_WRITE_BLOCK_BYTES = 2**22


@dataclass(eq=False)
class CubeWriter:
    """An array of decoded values, backed by the array ``stored``.

    A NaN is stored as the value that ``original`` has there: a fill value or a bad band's cell.
    """

    stored: HostArray
    encoding: Encoding = field(default_factory=Encoding)
    original: Any = None
    dtype = np.dtype(np.float64)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each mode."""
        return self.stored.shape

    def __setitem__(self, box: Box, values: HostArray) -> None:
        self.encoding.encode(values, self.stored, box, self.original)

    def __getitem__(self, box: Box) -> HostArray:
        return np.array(self.encoding.decode(self.stored)[box], dtype=float)


def list_output_files(path: Path) -> list[Path]:
    """Return the files that `create_cube` writes for ``path``; the first holds the values."""
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(
            f"cannot write {path}: name a .hdr or .img (ENVI), .tif, .mat or .npy file"
        )
    return envi.get_output_paths(path) if _FORMATS[path.suffix.lower()] == "ENVI" else [path]


@contextmanager
def create_cube(
    path: Path,
    source: FileArray,
    band_axis: int,
    missing: float | None = None,
    *,
    is_residual: bool = False,
) -> Iterator[CubeWriter]:
    """Yield a cube to fill. It is renamed to ``path`` on success, and stays readable.

    In the format of ``source`` the cube has its dtype and encoding, with the fill value
    ``missing``. A residual, or a cube whose encoding the file cannot declare, holds decoded
    floating-point values.
    """
    paths, file_format = list_output_files(path), _FORMATS[path.suffix.lower()]
    if file_format == "ENVI":
        envi.validate_output_names(*paths)
    cube = _describe_output(source, file_format, band_axis, missing, is_residual)
    if omitted := _list_omitted_metadata(cube, file_format):
        warnings.warn(f"{path.name} gets no {' or '.join(omitted)}; .mat holds them", stacklevel=3)

    def map_values(file: Path, mode: Any) -> Any:
        stored = np.memmap(file, cube.dtype, mode, offset, tuple(source.shape[m] for m in modes))
        return stored.transpose(np.argsort(modes))

    writer = CubeWriter(np.empty(0))
    if cube.is_encoded:
        writer.encoding, writer.original = source.encoding.add_fill_value(missing), source.stored
    with ExitStack() as stack:
        temporary_paths = [stack.enter_context(replace_atomically(p)) for p in paths[::-1]][::-1]
        offset, modes = _CREATORS[file_format](cube, *temporary_paths)
        writer.stored = map_values(temporary_paths[0], "r+")
        try:
            _allocate_blocks(temporary_paths[0], offset, prod(source.shape) * cube.dtype.itemsize)
            yield writer
            writer.stored.flush()
        finally:
            del writer.stored  # Windows cannot rename or delete a memory-mapped file.
    # A replaced file's sidecars would apply its scale and mask to this one. GDAL deletes them too.
    for sidecar in (gdal.get_sidecar_path(paths[0]), Path(f"{paths[0]}.msk")):
        sidecar.unlink(missing_ok=True)
    writer.stored = map_values(paths[0], "r")


def write_image(
    path: Path,
    bands: HostArray,
    band_names: list[str],
    name: str,
    source: FileArray,
    band_axis: int,
) -> None:
    """Write rows x columns x ``bands`` with the georeferencing of ``source``; NaN is no data.

    ``name`` is that of the variable in a MATLAB file.
    """
    labels = source.labels.remove_mode(band_axis).insert_mode(2, "band", None)
    header = {key: source.header[key] for key in envi.MAP_FIELDS if key in source.header}
    header |= {"band names": band_names}
    image = replace(
        source, data=bands, stored=bands, labels=labels, header=header, encoding=Encoding()
    )
    image = replace(image, name=source.name if source.format == "TIFF" else name)
    with create_cube(path, image, 2, np.nan, is_residual=True) as writer:
        writer.stored[...] = bands


def write_map(path: Path, values: HostArray, name: str, source: FileArray, band_axis: int) -> None:
    """Write ``values``, one for each pixel of ``source``, as an image of one band."""
    if path.suffix.lower() != ".npy":
        write_image(path, values[..., None], [name], name, source, band_axis)
        return
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, values)


def _describe_output(
    source: FileArray, file_format: str, band_axis: int, missing: float | None, is_residual: bool
) -> OutputCube:
    encoding, is_same_format = source.encoding, source.format == file_format
    parameters: list[Any] = [encoding.scale, encoding.offset, encoding.valid_mask]
    is_per_band = max(map(np.ndim, parameters)) <= 1
    is_unchanged = encoding.is_identity and encoding.declared_dtype is None
    is_encoded = not is_residual and (is_unchanged or (is_same_format and is_per_band))
    dtype = source.stored.dtype
    if not is_encoded or dtype.name in ("bool", "float16"):
        # An offset can put the quantization step below the resolution of float32.
        dtype = source.data.dtype if np.any(encoding.offset) else np.promote_types(dtype, "f4")
    elif dtype.name == "int8" and file_format == "ENVI":  # ENVI has no signed bytes.
        dtype = np.dtype(np.int16)
    header = dict(source.header) if is_encoded else raster.remove_encoding_fields(source.header)
    rows = source.labels.coords[band_axis]
    if source.format in ("ENVI", "TIFF") and band_axis != 2 and not is_same_format:
        header = {}  # Its per-band fields describe the last mode.
    if rows is not None and not {"wavelength", "band names"} & set(header):
        header["wavelength" if rows.dtype.kind in "iuf" else "band names"] = list(map(str, rows))
    if missing is not None and (is_encoded or np.isnan(missing)):
        header.setdefault(raster.FILL_VALUE, f"{missing:.17g}")
    has_world_file = any(file.suffix == ".tfw" for file in source.files)
    is_converted = file_format != "NumPy" and (has_world_file or not is_same_format)
    georeference = raster.read_georeference(source, band_axis) if is_converted else {}
    return OutputCube(source, band_axis, dtype.newbyteorder("<"), header, is_encoded, georeference)


def _list_omitted_metadata(cube: OutputCube, file_format: str) -> list[str]:
    """Return the names of the input's metadata that ``file_format`` cannot hold."""
    labels, omitted = cube.source.labels, []
    if file_format in ("MATLAB", cube.source.format):
        return []
    if file_format == "NumPy":
        omitted += ["map information"] * cube.source.is_georeferenced
        omitted += ["wavelengths"] * (labels.coords[cube.band_axis] is not None)
    labelled_modes = [mode for mode in cube.image_modes[:2] if labels.coords[mode] is not None]
    if not cube.georeference:
        omitted += [f"labels of {labels.get_mode_name(mode)}" for mode in labelled_modes]
    return omitted


def _allocate_blocks(path: Path, offset: int, byte_count: int) -> None:
    """Write zeros, so that a full disk raises OSError here and not SIGBUS in the memory map."""
    with path.open("rb+") as file:
        file.seek(offset)
        for start in range(0, byte_count, _WRITE_BLOCK_BYTES):
            file.write(bytes(min(_WRITE_BLOCK_BYTES, byte_count - start)))
