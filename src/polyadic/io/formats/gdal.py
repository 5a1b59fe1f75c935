"""GDAL's band metadata, in a TIFF tag or an ``.aux.xml`` sidecar, under ENVI's field names."""

import html
from collections import defaultdict
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from polyadic.io.formats.raster import FILL_VALUE, GAIN, OFFSET, Header

#: The header field for each of GDAL's per-band roles, and for each of its per-band items.
_ROLE_FIELDS = {"scale": GAIN, "offset": OFFSET, "description": "band names"}
_ITEM_FIELDS = {key: key for key in ("wavelength", "fwhm", "bbl")}
#: The CF attribute that GDAL may have copied from NetCDF in place of each role.
_CF_PACKING_ITEMS = {"scale": "scale_factor", "offset": "add_offset"}
#: The entry for a band that has no item; other fields are used only if every band has one.
_DEFAULT_ENTRIES = {GAIN: "1", OFFSET: "0", "bbl": "1"}


def get_sidecar_path(path: Path) -> Path:
    """Return the file in which GDAL stores the metadata that ``path`` cannot hold."""
    return Path(f"{path}.aux.xml")


def read_metadata(
    band_count: int,
    dtype: np.dtype[Any],
    sidecar: Path | None,
    xml: str | None = None,
    nodata: str | None = None,
) -> dict[str, Any]:
    """Return the fields of the TIFF tags ``xml`` and ``nodata``, overridden by ``sidecar``."""
    items = _read_items(xml, sidecar)
    if not items["wavelength"] and (centers := items["central_wavelength_um"]):
        items |= {"wavelength": centers, "wavelength_units": {None: "Micrometers"}}
    header: dict[str, Any] = {}
    bands = [*map(str, range(band_count))]
    # Tools that unpack integers to floats copy these attributes, which then no longer apply.
    if dtype.kind in "iu" and not (items["scale"] or items["offset"]):
        for role, name in _CF_PACKING_ITEMS.items():
            texts = items[name]  # An item of no band applies to every band.
            items[role] = {b: text for b in bands if (text := texts.get(b) or texts.get(None))}
    for name, key in (_ROLE_FIELDS | _ITEM_FIELDS).items():
        texts, default = items[name], _DEFAULT_ENTRIES.get(key)
        if texts and all(entries := [texts.get(band) or default for band in bands]):
            header[key] = entries
    declared: dict[str | None, str] = items["_fillvalue"] if nodata is None else {None: nodata}
    items["nodatavalue"] = items["nodatavalue"] or declared or items["missing_value"]
    if len(fill_values := {*items["nodatavalue"].values()}) > 1:
        raise ValueError(
            f"its bands have different no-data values, {sorted(fill_values)}; "
            "give them one with gdalwarp -dstnodata"
        )
    for name, key in (("wavelength_units", "wavelength units"), ("nodatavalue", FILL_VALUE)):
        if items[name]:
            header[key] = items[name].popitem()[1]
    return header


def format_metadata(header: Header) -> str | None:
    """Return the band fields of ``header`` as the XML of a TIFF tag; None if it has none."""
    root = ElementTree.Element("GDALMetadata")
    for name, key in (_ROLE_FIELDS | _ITEM_FIELDS).items():
        attributes = (
            {"name": name.upper(), "role": name} if name in _ROLE_FIELDS else {"name": name}
        )
        for band, entry in enumerate(filter(None, np.atleast_1d(header.get(key, [])))):
            item = ElementTree.SubElement(root, "Item", attributes, sample=str(band))
            item.text = html.escape(entry, quote=False)
            if key == "wavelength" and "wavelength units" in header:
                item = ElementTree.SubElement(root, "Item", item.attrib, name="wavelength_units")
                item.text = html.escape(str(header["wavelength units"]), quote=False)
    return ElementTree.tostring(root, "unicode") if len(root) else None


def _read_items(xml: str | None, sidecar: Path | None) -> dict[str, dict[str | None, str]]:
    """Return the text of each item by its name, and then by its band index."""
    items = defaultdict[str, dict[str | None, str]](dict)
    for item in ElementTree.fromstring(xml or "<GDALMetadata/>"):
        name, text = item.get("role") or item.get("name", ""), item.text or ""
        # GDAL escapes the text twice.
        items[name.lower()][item.get("sample")] = html.unescape(text) if "&" in text else text
    if sidecar and sidecar.exists():
        for element in ElementTree.parse(sidecar).iterfind("PAMRasterBand"):
            band = str(int(element.attrib["band"]) - 1)
            for item in [*element, *element.iter("MDI")]:
                items[item.get("key", item.tag).lower()][band] = item.text or ""
    return items
