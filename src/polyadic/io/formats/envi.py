"""ENVI cubes: a text header and a flat binary file."""

import re
import warnings
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from polyadic.io.contents import FileArray, validate_byte_count
from polyadic.io.formats import gdal, raster
from polyadic.io.formats.raster import CubeLayout, Header, OutputCube, parse_number
from polyadic.io.tables.text import iterate_file_blocks
from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels

BINARY_SUFFIXES = ("", ".img", ".dat", ".raw", ".bin", ".bsq", ".bil", ".bip", ".cube", ".hyspex")
_SIZE_FIELDS = ("lines", "samples", "bands")
MAP_FIELDS = ("map info", "projection info", "coordinate system string", "geo points", "rpc info")
#: Fields in braces that hold one string, not a comma-separated list.
_TEXT_FIELDS = ("description", "coordinate system string")
#: For each interleave, the index in `_SIZE_FIELDS` of each axis of the binary file.
_INTERLEAVE_AXES = {"bsq": (2, 0, 1), "bil": (0, 2, 1), "bip": (0, 1, 2)}
_DTYPES = {1: "u1", 2: "i2", 3: "i4", 4: "f4", 5: "f8", 6: "c8", 9: "c16"}
_DTYPES |= {12: "u2", 13: "u4", 14: "i8", 15: "u8"}
#: ``key = value`` to the end of the line, or ``key = {value}`` to a brace that ends a line.
_FIELD = re.compile(r"^([^=\n]*)=[ \t]*(\{(?s:.*?)(?:\}[ \t]*$|\Z)|.*)", re.MULTILINE)
_UNCLOSED_FIELD = re.compile(r"\n[\w ]+=\s*\{[^}]*\Z")
_DELIMITER_ESCAPES = str.maketrans("{},\r\n", "();  ")


def read_envi(path: Path) -> FileArray:
    """Memory-map a cube, given by its header or its binary file, as rows x columns x bands."""
    header_path = find_header(path) or path
    header = _read_header(header_path)
    binary_path = _find_binary(header_path) if path.suffix.lower() == ".hdr" else path
    stored = _map_binary(binary_path, header)
    sidecar = gdal.get_sidecar_path(binary_path)
    header = gdal.read_metadata(stored.shape[2], stored.dtype, sidecar) | header
    band_labels = raster.parse_band_labels(header, stored.shape[2])
    return FileArray(
        stored,
        Labels(("row", "column", "band"), (None, None, band_labels)),
        attrs=raster.remove_encoding_fields(header),
        encoding=raster.parse_encoding(header, stored.shape[2]),
        format="ENVI",
        header=header,
        is_georeferenced=any(key in header for key in MAP_FIELDS),
        files=(binary_path, header_path, *filter(Path.exists, [sidecar])),
    )


def find_header(path: Path) -> Path | None:
    """Return the header of the binary file ``path``, or ``path`` itself if it is a header."""
    stems = (path.stem,) if path.suffix.lower() == ".hdr" else (path.name, path.stem)
    return next(iter(_find_siblings(path, stems, (".hdr",))), None)


def get_output_paths(path: Path) -> list[Path]:
    """Return the binary file and the header to write for ``path``, which names either."""
    if path.suffix.lower() != ".hdr":
        return [path, path.with_suffix(".hdr")]
    has_suffix = Path(path.stem).suffix.lower() in BINARY_SUFFIXES[1:]
    return [path.with_suffix("" if has_suffix else ".img"), path]


def validate_output_names(binary: Path, header: Path) -> None:
    """Raise ValueError if a reader could pair ``binary`` or ``header`` with a third file."""
    headers = _find_siblings(binary, (binary.name, binary.stem), (".hdr",))
    for other in headers + _find_siblings(header, (header.stem,), BINARY_SUFFIXES):
        if not any(own.exists() and other.samefile(own) for own in (binary, header)):
            raise ValueError(
                f"{binary.name} and {header.name} would be mixed up with {other}; "
                "choose another name for the output, or remove that file"
            )


def create_envi(cube: OutputCube, binary_path: Path, header_path: Path) -> CubeLayout:
    """Write the header of ``cube`` and an empty binary file."""
    header: dict[str, Any] = {"file type": "ENVI Standard", "interleave": "bip", **cube.header}
    if cube.georeference:
        with raster.create_georeferenced_pixel(cube.georeference, "ENVI") as pixel_path:
            pixel_header = _read_header(pixel_path.with_suffix(".hdr"))
        header |= {key: pixel_header[key] for key in MAP_FIELDS if key in pixel_header}
    sizes = [cube.source.shape[mode] for mode in cube.image_modes]
    code = next(code for code, dtype in _DTYPES.items() if cube.dtype.str[1:] == dtype)
    header |= dict(zip(_SIZE_FIELDS, sizes, strict=True))
    header |= {"data type": code, "header offset": 0, "byte order": 0}
    _write_header(header_path, header)
    binary_path.touch()
    return 0, tuple(cube.image_modes[k] for k in _INTERLEAVE_AXES[header["interleave"].lower()])


def create_pixel_file(directory: Path, fields: Header) -> tuple[Path, Path]:
    """Write a cube of one cell with these header ``fields``; return its binary file and header."""
    binary_path, header_path = directory / "pixel.img", directory / "pixel.hdr"
    binary_path.write_bytes(bytes(4))
    layout = dict.fromkeys(_SIZE_FIELDS, 1) | {"data type": 4, "interleave": "bip"}
    _write_header(header_path, {**layout, **fields})
    return binary_path, header_path


def _write_header(path: Path, header: Header) -> None:
    lines = [f"{key} = {_format_field(key, value)}\n" for key, value in header.items()]
    path.write_text("".join(["ENVI\n", *lines]), "utf-8")


def _format_field(key: str, value: Any) -> str:
    if isinstance(value, list):
        return "{" + ", ".join(entry.translate(_DELIMITER_ESCAPES) for entry in value) + "}"
    return f"{{{value}}}" if key in _TEXT_FIELDS else " ".join(str(value).lstrip("{").split())


def _find_binary(header: Path) -> Path:
    candidates = _find_siblings(header, (header.stem,), BINARY_SUFFIXES)
    if not candidates:
        raise FileNotFoundError(
            f"{header}: its binary is missing; expected {header.stem} in the same directory, "
            f"with no suffix or one of {', '.join(BINARY_SUFFIXES[1:])}"
        )
    if len(candidates) > 1:
        names = " and ".join(path.name for path in candidates)
        raise ValueError(f"{names} both match this header; name the binary file instead")
    return candidates[0]


def _find_siblings(path: Path, stems: tuple[str, ...], suffixes: tuple[str, ...]) -> list[Path]:
    """Return the distinct files beside ``path`` with these stems and suffixes (in either case)."""
    siblings: list[Path] = []
    names = [stem + s for stem in stems for suffix in suffixes for s in (suffix, suffix.upper())]
    for candidate in map(path.with_name, names):
        if candidate.is_file() and not any(map(candidate.samefile, siblings)):
            siblings.append(candidate)
    return siblings


def _read_header(path: Path) -> dict[str, Any]:
    lines = [line.decode() for line in b"".join(iterate_file_blocks(path, None)).splitlines()]
    if not "".join(lines[:1]).strip().startswith("ENVI"):
        raise ValueError(
            "its header is not an ENVI header, which is text that starts with the word ENVI; "
            "convert an ESRI or other raster with gdal_translate -of ENVI"
        )
    header: dict[str, Any] = {}
    text = "\n".join(line.strip() for line in lines if not line.startswith(";"))
    for key, value in _FIELD.findall(text):
        key, content = key.strip().lower(), value[1:-1].strip()
        if not value.startswith("{"):
            header[key] = value
        elif not value.endswith("}") or _UNCLOSED_FIELD.search(content):
            raise ValueError(f"the field {key!r} has a {{ that is never closed, or text after a }}")
        else:
            header[key] = content if key in _TEXT_FIELDS else [*map(str.strip, content.split(","))]
    return header


def _map_binary(path: Path, header: Header) -> HostArray:
    header = {"byte order": 0, "header offset": 0, **header}
    sizes = [_parse_integer(header, key, 1) for key in _SIZE_FIELDS]
    code, interleave = _parse_integer(header, "data type", 1), str(header.get("interleave")).lower()
    if code not in _DTYPES:
        raise ValueError(f"the data type must be one of {list(_DTYPES)}, not {code}")
    if interleave not in _INTERLEAVE_AXES:
        raise ValueError(f"the interleave must be bsq, bil or bip, not {header.get('interleave')}")
    if parse_number(header, "file compression"):
        raise ValueError("the binary is compressed; gunzip it, and set 'file compression' to 0")
    for key in ("major frame offsets", "minor frame offsets"):
        if np.array(header.get(key, 0), float).any():
            raise ValueError(f"{key} are not supported; convert with gdal_translate -of ENVI")
    dtype = np.dtype((">" if _parse_integer(header, "byte order", 0) else "<") + _DTYPES[code])
    offset, axes = _parse_integer(header, "header offset", 0), _INTERLEAVE_AXES[interleave]
    declared_size, file_size = offset + prod(sizes) * dtype.itemsize, path.stat().st_size
    validate_byte_count(declared_size, file_size)
    if file_size > declared_size:
        warnings.warn(
            f"{path.name} has {file_size} bytes, but its header describes only {declared_size}; "
            "check its sizes, data type and header offset",
            stacklevel=2,
        )
    stored = np.memmap(path, dtype, "r", offset, tuple(sizes[axis] for axis in axes))
    return stored.transpose(np.argsort(axes))


def _parse_integer(header: Header, key: str, minimum: int) -> int:
    value = parse_number(header, key)
    if value is None or not value.is_integer() or value < minimum:
        raise ValueError(f"the field {key!r} must be an integer of at least {minimum}")
    return int(value)
