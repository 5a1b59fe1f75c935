"""Validation of the element tags of a MATLAB v5 file. SciPy crashes on an unexpected one."""

import mmap
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_HEADER_BYTES, _MATRIX, _COMPRESSED = 128, 14, 15
_VALUE_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
#: The elements of a real array of each class that holds values: text, sparse and numeric ones.
_ELEMENT_COUNTS = {4: 4, 5: 6} | dict.fromkeys(range(6, 16), 4)
_COMPLEX_FLAG = 0x800
#: Only this much of a compressed variable is inspected, so that it is not decompressed twice.
_INSPECTED_BYTES = 2**16
_CORRUPT = "its MATLAB elements are inconsistent; the file is truncated or corrupt"


def validate_tags(path: Path) -> None:
    """Raise ValueError unless each array of a v5 file has the elements that its class needs."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        order = "<" if content[_HEADER_BYTES - 2 : _HEADER_BYTES] == b"IM" else ">"
        for kind, start, stop in _iterate_elements(content, order, _HEADER_BYTES, len(content)):
            if kind == _COMPRESSED:
                head = content[start : min(stop, start + _INSPECTED_BYTES)]
                head = zlib.decompressobj().decompress(head, _INSPECTED_BYTES)
                size = int.from_bytes(head[4:8], "little" if order == "<" else "big")
                _validate_array(head, order, 8, 8 + size)
            else:
                _validate_array(content, order, start, stop)


def _iterate_elements(content: Any, order: str, start: int, stop: int) -> Iterator[tuple[int, ...]]:
    """Yield the type of each element, and the offsets at which its data starts and stops."""
    while start + 8 <= min(stop, len(content)):
        kind, size = struct.unpack_from(f"{order}II", content, start)
        if kind >> 16:  # A small element has its size and its data within the tag.
            kind, size = kind & 0xFFFF, 0
        yield kind, start + 8, start + 8 + size
        start += 8 + size + (kind != _COMPRESSED) * (-size % 8)


def _validate_array(content: Any, order: str, start: int, stop: int) -> None:
    if start == stop or start + 16 > len(content):
        return
    elements = list(_iterate_elements(content, order, start, stop))
    if not elements or elements[0][2] != start + 16 or elements[-1][2] > stop + 8:
        raise ValueError(_CORRUPT)
    (flags,) = struct.unpack_from(f"{order}I", content, start + 8)
    if count := _ELEMENT_COUNTS.get(flags & 0xFF):
        is_short = stop <= len(content) and len(elements) < count + bool(flags & _COMPLEX_FLAG)
        if is_short or any(kind not in _VALUE_TYPES for kind, *_ in elements):
            raise ValueError(_CORRUPT)
    for kind, *span in elements:
        if kind == _MATRIX:
            _validate_array(content, order, *span)
