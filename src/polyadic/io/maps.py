"""Component maps as an image file, with the georeferencing of the data that was fitted."""

import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from polyadic.io.contents import FileArray, format_option
from polyadic.io.cubes import write_image
from polyadic.io.formats import envi, tiff
from polyadic.io.formats.raster import read_georeference
from polyadic.kernels.arrays import HostArray
from polyadic.model.mode_merge import ModeMerge

_GRID_DIMS = ("row", "column")


def validate_map_output(merged_mode_count: int, path: Path) -> None:
    """Raise ValueError unless a model with this many merged modes has images to write."""
    if merged_mode_count != 2:
        raise ValueError(
            f"cannot write maps to {path}: that needs a model with two merged modes, not "
            f"{merged_mode_count}; set {format_option('merge_modes')} to the rows and columns"
        )


def write_maps(path: Path, columns: Mapping[str, HostArray], merge: ModeMerge | None) -> None:
    """Write a band for each of the named ``columns``, which have a value per merged row."""
    validate_map_output(len(merge.modes) if merge else 0, path)
    assert merge is not None
    maps = merge.unmerge_rows(np.column_stack(list(columns.values())))
    with tempfile.TemporaryDirectory() as directory:
        source = _restore_georeference(_create_image(maps, merge), Path(directory))
        write_image(path, source.data, list(columns), "maps", source, 2)


def create_grid_coords(merge: ModeMerge) -> dict[str, Any]:
    """Return the georeferencing as CF coordinates: a grid mapping, and the centres of pixels."""
    if "crs_wkt" in merge.attrs:
        return {"spatial_ref": ((), 0, {"crs_wkt": merge.attrs["crs_wkt"]})}
    if len(merge.modes) != 2:
        return {}
    with tempfile.TemporaryDirectory() as directory:
        image = _create_image(np.broadcast_to(0, (*merge.shape, 1)), merge)
        source = _restore_georeference(image, Path(directory))
        georeference = read_georeference(source, 2) if source.is_georeferenced else {}
    if not (transform := georeference.get("transform")):
        return {}
    attrs = {"GeoTransform": " ".join(map(str, transform.to_gdal()))}
    attrs |= {"crs_wkt": georeference["crs"].to_wkt()} if georeference["crs"] else {}
    coords: dict[str, Any] = {"spatial_ref": ((), 0, attrs)}
    if not (transform.b or transform.d):
        rows, columns = (np.arange(size) + 0.5 for size in image.shape[:2])
        coords["row"] = ("row", transform.f + transform.e * rows, {"axis": "Y"})
        coords["column"] = ("column", transform.c + transform.a * columns, {"axis": "X"})
    return coords


def _create_image(maps: HostArray, merge: ModeMerge) -> FileArray:
    labels = merge.labels
    if labels.dims == _GRID_DIMS[::-1]:  # The file's georeferencing has the rows first.
        maps, labels = maps.swapaxes(0, 1), labels.select_modes([1, 0])
    return FileArray(maps, labels.insert_mode(2, "band", None), attrs=merge.attrs)


def _restore_georeference(image: FileArray, directory: Path) -> FileArray:
    """Return ``image`` as if read from a file with the georeferencing that its attributes hold.

    That file has one pixel, and is created in ``directory``.
    """
    attrs = image.attrs
    header: dict[str, Any] = {key: attrs[key] for key in envi.MAP_FIELDS if key in attrs}
    if not header and not attrs.keys() & tiff.MAP_ATTRIBUTES:
        return image
    size = tuple(float(attrs.get(key, 0)) for key in ("lines", "samples"))
    if image.labels.dims[:2] != _GRID_DIMS or image.shape[:2] != size:
        warnings.warn(
            f"the maps get no georeferencing: it describes {size[0]:g} rows x {size[1]:g} columns, "
            f"but the merged modes are {image.labels.dims[:2]} with the shape {image.shape[:2]}",
            stacklevel=2,
        )
        return image
    files: tuple[Path, ...]
    if header:
        files = envi.create_pixel_file(directory, header)
    else:
        files = tiff.create_pixel_file(directory, attrs)
    file_format = "ENVI" if header else "TIFF"
    return replace(image, format=file_format, header=header, is_georeferenced=True, files=files)
