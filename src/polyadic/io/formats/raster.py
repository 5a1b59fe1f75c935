"""Band metadata and georeferencing, shared by the readers and writers of image cubes."""

import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from polyadic.io.contents import FileArray
from polyadic.io.encoding import Encoding
from polyadic.io.optional_imports import import_extra
from polyadic.kernels.arrays import HostArray

#: Metadata under ENVI's field names; a value is a string or a list of strings.
type Header = Mapping[str, Any]
#: The byte offset of a new file's data, and the cube's modes from slowest to fastest.
type CubeLayout = tuple[int, tuple[int, ...]]

GAIN, OFFSET, FILL_VALUE = "data gain values", "data offset values", "data ignore value"
_DIVISOR = "reflectance scale factor"
_REFLECTANCE_GAIN = "data reflectance gain values"
_REFLECTANCE_OFFSET = "data reflectance offset values"
_ENCODING_FIELDS = (GAIN, OFFSET, FILL_VALUE, _DIVISOR, _REFLECTANCE_GAIN, _REFLECTANCE_OFFSET)
_GEOGRAPHIC_DIMS = (("lat", "lon"), ("latitude", "longitude"))
#: Grid coordinates may deviate from even spacing by this fraction of a pixel (float32 rounding).
_GRID_TOLERANCE = 0.1


@dataclass(frozen=True, eq=False)
class OutputCube:
    """The description of a file to create, with the shape and metadata of ``source``.

    Attributes
    ----------
    header
        The band metadata to write; it has encoding fields only if ``is_encoded``.
    is_encoded
        Whether the values are stored as in ``source``, rather than decoded.
    georeference
        The result of `read_georeference`; empty if the format's own fields can be copied.
    """

    source: FileArray
    band_axis: int
    dtype: np.dtype[Any]
    header: Header
    is_encoded: bool
    georeference: dict[str, Any]

    @property
    def image_modes(self) -> tuple[int, ...]:
        """The modes of ``source`` that hold the rows, the columns and the bands."""
        return (*(mode for mode in range(3) if mode != self.band_axis), self.band_axis)


def parse_encoding(header: Header, band_count: int) -> Encoding:
    """Return the encoding that ``header`` declares for an array whose last mode is the bands."""
    fields = (
        (GAIN, OFFSET) if {GAIN, OFFSET} & set(header) else (_REFLECTANCE_GAIN, _REFLECTANCE_OFFSET)
    )
    gains, offsets, flags = (_parse_band_values(header, k, band_count) for k in (*fields, "bbl"))
    divisor = parse_number(header, _DIVISOR)
    if divisor is not None and not 0 < divisor < np.inf:
        raise ValueError(f"the {_DIVISOR} must be positive, not {divisor}")
    if divisor is None or (gains is not None and np.allclose(gains * divisor, 1)):
        divisor = 1.0  # A gain of 1 / divisor states the same scaling, which applies once.
    return Encoding(
        scale=1.0 if gains is None else gains,
        offset=0.0 if offsets is None else offsets,
        divisor=divisor,
        valid_mask=None if flags is None or flags.all() else flags != 0,
    ).add_fill_value(parse_number(header, FILL_VALUE))


def parse_band_labels(header: Header, band_count: int) -> HostArray | None:
    """Return the wavelengths in ``header``, or else the band names."""
    wavelengths = _parse_band_values(header, "wavelength", band_count)
    if wavelengths is not None:
        return wavelengths
    names = np.array(header.get("band names", []), str, ndmin=1)
    return names if len(names) == band_count else None


def parse_number(header: Header, key: str) -> float | None:
    """Return the numeric field ``key``, or None if it is absent or empty."""
    value = header.get(key, "")
    try:
        (text,) = value if isinstance(value, list) else [value]
        return None if text == "" else float(text)
    except ValueError:
        raise ValueError(f"the field {key!r} must be a number, not {value!r}") from None


def remove_encoding_fields(header: Header) -> dict[str, Any]:
    """Return the fields of ``header`` that also hold for the decoded values."""
    return {key: value for key, value in header.items() if key not in _ENCODING_FIELDS}


def read_georeference(source: FileArray, band_axis: int) -> dict[str, Any]:
    """Return the georeferencing of ``source`` as arguments of ``rasterio.open``, if it has any."""
    if not source.is_georeferenced:
        return _infer_georeference(source, band_axis)
    with _open_raster(source.files[0], "r", str(source.format)) as raster:
        control_points, control_crs = raster.gcps
        if control_points:
            return {"gcps": control_points, "crs": control_crs, "rpcs": raster.rpcs}
        transform = None if raster.transform.is_identity else raster.transform
        return {"transform": transform, "crs": raster.crs, "rpcs": raster.rpcs}


@contextmanager
def create_georeferenced_pixel(georeference: dict[str, Any], file_format: str) -> Iterator[Path]:
    """Yield a one-pixel file in which GDAL has written ``georeference``, to copy it from."""
    with tempfile.TemporaryDirectory() as directory:
        path, size = Path(directory, "pixel.img"), {"width": 1, "height": 1, "count": 1}
        with _open_raster(path, "w", file_format, dtype="uint8", **size, **georeference):
            pass
        with _open_raster(path, "r", file_format) as raster:
            expected = georeference.get("transform") or raster.transform
            if not np.allclose(raster.transform[:6], expected[:6], rtol=1e-6, atol=1e-12):
                raise ValueError(f"{file_format} cannot store the input's map grid; write a .tif")
        yield path


@contextmanager
def _open_raster(path: Path, mode: str, file_format: str, **options: Any) -> Iterator[Any]:
    rasterio, driver = _import_rasterio(), "GTiff" if file_format == "TIFF" else file_format
    with (
        warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning),
        rasterio.open(path.absolute(), mode, driver, **options) as raster,
    ):
        yield raster


def _import_rasterio() -> Any:
    return import_extra("rasterio", "converting georeferencing to another format")


def _infer_georeference(source: FileArray, band_axis: int) -> dict[str, Any]:
    """Return the transform of a regular grid of latitudes and longitudes, or with a CF CRS."""
    labels = source.labels.remove_mode(band_axis)
    dims = tuple(str(dim).lower() for dim in labels.dims)
    is_transposed = dims[::-1] in (*_GEOGRAPHIC_DIMS, ("y", "x"))
    is_geographic = dims in _GEOGRAPHIC_DIMS or dims[::-1] in _GEOGRAPHIC_DIMS
    crs = source.attrs.get("crs_wkt") or ("EPSG:4326" if is_geographic else None)
    grids = []
    for centers in labels.coords:
        if crs is None or centers is None or centers.dtype.kind not in "iuf" or len(centers) < 2:
            return {}
        grid, step = np.linspace(float(centers[0]), float(centers[-1]), len(centers), retstep=True)
        if not np.allclose(centers, grid, rtol=0, atol=_GRID_TOLERANCE * abs(step)):
            return {}
        grids.append((step, grid[0] - step / 2))
    (row_step, top), (column_step, left) = grids
    coefficients = [(column_step, 0, left), (0, row_step, top)][:: -1 if is_transposed else 1]
    return {"transform": _import_rasterio().Affine(*np.ravel(coefficients)), "crs": crs}


def _parse_band_values(header: Header, key: str, band_count: int) -> HostArray | None:
    value = header.get(key, [])
    entries = list(filter(None, value if isinstance(value, list) else [value]))
    if entries and len(entries) != band_count:
        raise ValueError(f"the field {key!r} has {len(entries)} entries for {band_count} bands")
    try:
        return np.array(entries, float) if entries else None
    except ValueError:  # `parse_number` raises the error that names the entry.
        return np.array([parse_number({key: entry}, key) for entry in entries])
