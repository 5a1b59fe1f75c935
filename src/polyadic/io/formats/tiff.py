"""TIFF stacks and multi-band images, including GeoTIFF, OME-TIFF and ImageJ files."""

import json
import logging
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import product, takewhile
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from polyadic.checks import require_memory
from polyadic.io.contents import FileArray, select_variable, validate_byte_count
from polyadic.io.encoding import Encoding
from polyadic.io.formats import gdal, raster
from polyadic.io.formats.raster import FILL_VALUE, GAIN, OFFSET, CubeLayout, Header, OutputCube
from polyadic.io.lazy import Box, LazyArray, get_box_shape, transpose_lazily
from polyadic.io.optional_imports import import_extra
from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels

_DIMS = {"Y": "row", "X": "column", "S": "band", "T": "time", "Z": "depth", "C": "channel"}
#: GeoTIFF's scale, tie points, transformation and keys, and rational polynomial coefficients.
_MAP_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
#: The attributes that hold those tags as JSON, and the text of a world file.
MAP_ATTRIBUTES = _TAGS_ATTRIBUTE, _WORLD_FILE_ATTRIBUTE = "geotiff_tags", "world_file"
_GDAL_METADATA, _GDAL_NODATA = 42112, 42113
#: The values of the ExtraSamples tag for associated and unassociated alpha.
_ALPHA_SAMPLES = {1, 2}


def read_tiff(path: Path, variable: str | None = None) -> FileArray:
    """Open one series of a TIFF file as pages x rows x columns x bands."""
    tifffile = import_extra("tifffile", "reading TIFF")
    with _reject_missing_pages(), tifffile.TiffFile(path) as file:
        series, masks, name, variables = _select_series(tifffile, file, variable)
        sidecar, mask_path = gdal.get_sidecar_path(path), Path(f"{path}.msk")
        world_file = path.with_suffix(".tfw")
        has_map_tags = any(code in series.keyframe.tags for code in _MAP_TAGS)
        header = _read_header(series.keyframe, sidecar)
        map_attributes = _read_map_attributes(series.keyframe, world_file)
        fill_value = raster.parse_number(header, FILL_VALUE)
        if fill_value is not None and series.dtype.kind == "f":
            # Unwritten tiles hold it. tifffile would use 0 for the lowest float32.
            with np.errstate(over="ignore"):
                series.keyframe.nodata = series.dtype.type(fill_value)
        stored, axes = _open_series(series), series.axes
        if axes.endswith("SYX"):  # Planar configuration: move the bands last.
            *pages, band, row, column = range(len(axes))
            stored, axes = transpose_lazily(stored, [*pages, row, column, band]), axes[:-3] + "YXS"
        masks = [tifffile.imread(mask_path)] if mask_path.exists() else masks
        # As in GDAL, a mask or a no-data value takes precedence over the alpha band.
        has_alpha = has_map_tags and _ALPHA_SAMPLES & {*series.keyframe.extrasamples[-1:]}
        if has_alpha and not masks and fill_value is None:
            masks = [stored[..., -1]]
        encoding = _parse_encoding(series, header, masks, stored.shape[: axes.index("Y")])
        coords = {"S": raster.parse_band_labels(header, series.keyframe.samplesperpixel)}
        names = np.asarray(series.coords.get("C", []) if "C" in axes else [])
        if names.dtype.kind in "UT" and len(set(names)) == stored.shape[axes.index("C")]:
            coords["C"] = np.array(names.tolist())
        parts = {Path(p.parent.filehandle.path) for p in series} if series.is_multifile else set()
    dims = tuple(_DIMS.get(axis) if axes.count(axis) == 1 else None for axis in axes)
    return FileArray(
        stored,
        Labels(dims, tuple(map(coords.get, axes))),
        name,
        variables,
        attrs=raster.remove_encoding_fields(header) | map_attributes,
        encoding=encoding,
        format="TIFF",
        header=header,
        is_georeferenced=bool(map_attributes),
        files=(path, *filter(Path.exists, (sidecar, mask_path, world_file)), *parts),
    )


def create_tiff(cube: OutputCube, path: Path) -> CubeLayout:
    """Write an uncompressed TIFF file for ``cube``, without its pixel values."""
    tifffile, source = import_extra("tifffile", "writing TIFF"), cube.source
    options: dict[str, Any] = {"planarconfig": "contig", "metadata": None}
    modes, tags, gdal_xml = cube.image_modes, [], gdal.format_metadata(cube.header)
    if source.format == "TIFF":
        with tifffile.TiffFile(source.files[0]) as file:
            series = file.series[int(source.name or 0)]
            page, tags = series.keyframe, _copy_map_tags(series.keyframe)
            if source.shape[cube.band_axis] > 1:
                options = _get_writer_options(tifffile, series, cube)
                modes = (2, 0, 1) if options["planarconfig"] == "separate" else (0, 1, 2)
            if cube.is_encoded and len(source.files) == 1:  # Also keeps the items not parsed.
                gdal_xml = page.tags.valueof(_GDAL_METADATA)
    if cube.georeference and not tags:
        with (
            raster.create_georeferenced_pixel(cube.georeference, "TIFF") as pixel_path,
            tifffile.TiffFile(pixel_path) as file,
        ):
            tags = _copy_map_tags(file.pages.first)
    for code, text in ((_GDAL_METADATA, gdal_xml), (_GDAL_NODATA, cube.header.get(FILL_VALUE))):
        tags += [(code, "s", 0, text.encode(), True)] if text else []
    offset, _ = tifffile.imwrite(
        path,
        shape=tuple(source.shape[mode] for mode in modes),
        dtype=cube.dtype,
        photometric="minisblack",
        extratags=tags,
        returnoffset=True,
        **options,
    )
    return offset, modes


def create_pixel_file(directory: Path, attrs: Mapping[str, Any]) -> tuple[Path, ...]:
    """Write an image of one pixel with the `MAP_ATTRIBUTES` in ``attrs``; return its files."""
    path, world_file = directory / "pixel.tif", directory / "pixel.tfw"
    tags = [
        (code, dtype, count, value.encode() if isinstance(value, str) else value, True)
        for code, dtype, count, value in json.loads(attrs.get(_TAGS_ATTRIBUTE, "[]"))
        if code in _MAP_TAGS
    ]
    import_extra("tifffile", "writing TIFF").imwrite(
        path, np.zeros((1, 1, 2)), photometric="minisblack", planarconfig="contig", extratags=tags
    )
    if _WORLD_FILE_ATTRIBUTE not in attrs:
        return (path,)
    world_file.write_text(attrs[_WORLD_FILE_ATTRIBUTE], "utf-8")
    return path, world_file


def _read_map_attributes(page: Any, world_file: Path) -> dict[str, Any]:
    """Return the `MAP_ATTRIBUTES` that the file has, with the size of the image they describe."""
    tags = [(t.code, t.dtype, t.count, t.value) for t in page.tags if t.code in _MAP_TAGS]
    attrs = {_TAGS_ATTRIBUTE: json.dumps(tags, default=list)} if tags else {}
    if world_file.exists():
        attrs[_WORLD_FILE_ATTRIBUTE] = world_file.read_text("utf-8", "replace")
    return attrs and attrs | {"lines": page.imagelength, "samples": page.imagewidth}


def _select_series(
    tifffile: Any, file: Any, variable: str | None
) -> tuple[Any, list[HostArray], str | None, dict[str, tuple[int, ...]]]:
    """Return a series, its transparency masks, its name, and the shapes of all image series."""
    images = {str(i): s for i, s in enumerate(file.series) if not _is_auxiliary(s)} or {
        str(i): series for i, series in enumerate(file.series)
    }
    variables = {name: tuple(series.shape) for name, series in images.items()}
    # Pages that were written one by one are each a series.
    is_stack = variable is None and len(images) > 1 and len(file.series) == len(file.pages)
    if is_stack and len({(series.shape, series.dtype) for series in images.values()}) == 1:
        name, variables, pages = None, {}, [series.keyframe for series in images.values()]
        shape, axes = (len(pages), *pages[0].shape), "I" + pages[0].axes
        series, following = tifffile.TiffPageSeries(pages, shape, axes=axes), file.series
    else:
        name = select_variable(variables, variable)
        series, following = images[name], takewhile(_is_auxiliary, file.series[int(name) + 1 :])
    size = series.keyframe.shaped[2:4]
    masks = [s for s in following if s.keyframe.is_mask and s.keyframe.shaped[2:4] == size]
    return series, [mask.asarray() for mask in masks], name, variables


def _is_auxiliary(series: Any) -> bool:
    return bool(series.keyframe.is_mask or series.keyframe.is_reduced)


@contextmanager
def _reject_missing_pages() -> Iterator[None]:
    """Raise ValueError for a broken chain of pages, which tifffile only logs."""
    messages: list[str] = []
    thread_id, logger = threading.get_ident(), logging.getLogger("tifffile")

    def filter_record(record: logging.LogRecord) -> bool:
        if record.thread != thread_id:
            return True
        if "TiffPages" in (message := record.getMessage()):
            messages.append(message.partition("> ")[2])
        return not messages and "GDAL_NODATA" not in message  # `_read_header` parses that tag.

    logger.addFilter(filter_record)
    try:
        yield
    finally:
        logger.removeFilter(filter_record)
    if messages:
        raise ValueError(f"the file is truncated or corrupt, and pages are missing ({messages[0]})")


def _open_series(series: Any) -> Any:
    """Memory-map contiguous data, or return an array that decodes one page at a time."""
    shape, file = tuple(series.shape), series.keyframe.parent  # OME data can be in another file.
    if series.transform is not None:
        return series.asarray()
    if series.dataoffset is not None and series[-1].parent is series[0].parent is file:
        validate_byte_count(series.dataoffset + series.nbytes, file.filehandle.size)
        dtype = series.dtype.newbyteorder(file.byteorder)
        return np.memmap(file.filehandle.path, dtype, "r", series.dataoffset, shape)
    pages = list(series)
    for page in pages:
        if page is None:
            raise ValueError("some of the pages that the metadata lists are missing")
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        validate_byte_count(max(ends), page.parent.filehandle.size)
        if page.keyframe.compression == 1 and all(page.databytecounts):
            page_bytes = page.keyframe.size * page.keyframe.bitspersample // 8
            validate_byte_count(page_bytes, page.parent.filehandle.size)
    page_ndim = next(ndim for ndim in range(len(shape)) if prod(shape[:ndim]) == len(pages))
    lock = threading.Lock()

    @lru_cache(maxsize=1)  # Successive boxes often lie in the same page.
    def decode_page(index: tuple[int, ...]) -> Any:
        require_memory(series.nbytes / len(pages), "decoding a page", "save it uncompressed")
        with warnings.catch_warnings(action="ignore"):  # tifffile warns when it reopens the file.
            page = pages[np.ravel_multi_index(index, shape[:page_ndim])]
            return page.asarray().reshape(shape[page_ndim:])

    def read_box(box: Box) -> HostArray:
        values = np.empty(get_box_shape(box), series.dtype)
        indices = product(*(range(side.start, side.stop, side.step) for side in box[:page_ndim]))
        with lock:
            for target, index in zip(np.ndindex(values.shape[:page_ndim]), indices, strict=True):
                values[target] = decode_page(index)[box[page_ndim:]]
        return values

    return LazyArray(shape, series.dtype, read_box, (1,) * page_ndim + shape[page_ndim:])


def _parse_encoding(
    series: Any, header: Header, masks: list[HostArray], page_shape: tuple[int, ...]
) -> Encoding:
    """Return the encoding in ``header``, with each page's own scale, offset and mask."""
    keyframe, band_count = series.keyframe, series.keyframe.samplesperpixel
    encoding, band_shape = (
        raster.parse_encoding(header, band_count),
        (band_count,) * (band_count > 1),
    )
    if len(series) > 1 and _GDAL_METADATA in keyframe.tags:
        pages = [page.aspage() for page in series]
        encodings = [
            raster.parse_encoding(_read_header(page), band_count)
            if _GDAL_METADATA in page.tags
            else encoding
            for page in pages
        ]
        values = [[np.broadcast_to(v, band_count) for v in (e.scale, e.offset)] for e in encodings]
        if np.ptp(values, axis=0).any():
            scale, offset = np.swapaxes(values, 0, 1).reshape(2, *page_shape, 1, 1, *band_shape)
            encoding = replace(encoding, scale=scale, offset=offset)
    if not masks:
        return encoding
    valid_mask = np.reshape(masks, (-1, *keyframe.shaped[2:4], *(1 for _ in band_shape))) != 0
    valid_mask = valid_mask.reshape(page_shape * (len(valid_mask) > 1) + valid_mask.shape[1:])
    band_mask = True if encoding.valid_mask is None else encoding.valid_mask
    return replace(encoding, valid_mask=valid_mask & band_mask)


def _read_header(page: Any, sidecar: Path | None = None) -> dict[str, Any]:
    """Return GDAL's metadata and ImageJ's linear calibration under ENVI's field names."""
    tags = map(page.tags.valueof, (_GDAL_METADATA, _GDAL_NODATA))
    header = gdal.read_metadata(page.samplesperpixel, np.dtype(page.dtype), sidecar, *tags)
    calibration = page.parent.imagej_metadata or {}
    if calibration.get("cf") == 0 and page.samplesperpixel == 1:  # value = c0 + c1 * stored
        header |= {OFFSET: [str(calibration["c0"])], GAIN: [str(calibration["c1"])]}
    return header


def _copy_map_tags(page: Any) -> list[tuple[Any, ...]]:
    """Return the georeferencing tags of ``page`` by value, so the byte order does not matter."""
    tags = [tag for tag in page.tags if tag.code in _MAP_TAGS]
    return [
        (t.code, t.dtype, t.count, t.value.encode() if isinstance(t.value, str) else t.value, True)
        for t in tags
    ]


def _get_writer_options(tifffile: Any, series: Any, cube: OutputCube) -> dict[str, Any]:
    """Return the interleave, resolution and ImageJ or OME metadata of ``series``."""
    page = series.keyframe
    interleave = "contig" if page.planarconfig == 1 else "separate"
    options = {
        "planarconfig": interleave if page.samplesperpixel > 1 else None,
        "resolution": page.resolution,
        "resolutionunit": page.resolutionunit,
    }
    if series.kind == "imagej":
        uncalibrated = re.sub(r"(?m)^c[f\d]=.*\n?", "", page.description)
        description = page.description if cube.is_encoded else uncalibrated
        options |= {"description": description.encode(), "metadata": None}
    elif series.kind == "ome":
        images = tifffile.xml2dict(series.parent.ome_metadata)["OME"]["Image"]
        pixels = np.atleast_1d(images)[int(cube.source.name or 0)]["Pixels"]
        keys = [key for key in pixels if key.startswith(("PhysicalSize", "Time", "Channel"))]
        options |= {"ome": True, "metadata": {"axes": series.axes} | {k: pixels[k] for k in keys}}
    return options
