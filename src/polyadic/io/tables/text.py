"""Text files, compressed or not, as blocks of whole lines in UTF-8."""

import codecs
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from polyadic.checks import require_memory
from polyadic.io.contents import format_option
from polyadic.io.optional_imports import import_extra

BLOCK_BYTES = 2**20
MAX_LINE_BYTES = 2**24
#: The memory that text takes once each of its cells is a Python string.
_BYTES_PER_CHARACTER = 16
#: Tried in this order after any byte-order mark. Statistical guesses garble short files.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
#: A whole label that is a number; a decimal outside a dotted sequence such as 10.0.0.2; or digits.
_NUMBER_IN_LABEL = re.compile(
    r"(?=[\d.+-])"  # Rejects other positions quickly.
    r"(^[+-]?\d*\.?\d+(?:[eE][+-]?\d{1,3})?$|(?:^-|(?<![\d.,]))\d+(?:[.,]\d+)?(?![.,]?\d)|\d+)",
    re.ASCII,
)


def iterate_file_blocks(path: Path, encoding: str | None) -> Iterator[bytes]:
    """Yield the text of a file in blocks of whole lines."""
    with _open_decompressed(path) as file:
        yield from iterate_stream_blocks(file.read, encoding)


def read_text(path: Path, encoding: str | None) -> str:
    """Return the whole text of a file that is to be split into cells."""
    require_memory(_BYTES_PER_CHARACTER * path.stat().st_size, "reading it", "split the file")
    blocks = iterate_file_blocks(path, encoding)
    return b"".join(
        collect_blocks(blocks, lambda block: _BYTES_PER_CHARACTER * len(block))
    ).decode()


def collect_blocks[Block](
    blocks: Iterable[Block], count_bytes: Callable[[Block], int]
) -> list[Block]:
    """Return ``blocks`` as a list, unless the memory for their next stage runs out first.

    The size of compressed text is unknown until it has been read.
    """
    collected, byte_count = [], 0
    for block in blocks:
        collected.append(block)
        byte_count += count_bytes(block)
        require_memory(byte_count, "the part of it read so far", "split the file, or use track")
    return collected


def iterate_stream_blocks(read: Callable[[int], bytes], encoding: str | None) -> Iterator[bytes]:
    """Yield the complete lines of each ``read``, without any byte-order mark.

    If no encoding is given, the first chunk that is not ASCII determines it.
    """
    decoder, remainder = _create_decoder(encoding or "utf-8"), b""
    while chunk := read(BLOCK_BYTES):
        is_ascii = chunk.isascii()
        if encoding is None and not is_ascii:
            while not chunk[-1:].isascii() and len(chunk) < 2 * BLOCK_BYTES and (more := read(2)):
                chunk += more  # Do not end inside a character.
            decoder = _create_decoder(encoding := _detect_encoding(chunk))
        try:
            if not (encoding in (None, "utf-8") and is_ascii and not decoder.getstate()[0]):
                chunk = decoder.decode(chunk).replace("\ufeff", "").encode()
        except UnicodeError:
            advice = f"set {format_option('encoding')}, such as cp1252 for a file from Windows"
            raise ValueError(f"its text is not all {encoding}; {advice}") from None
        end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
        if end:
            yield b"".join((remainder, memoryview(chunk)[:end]))
        remainder = chunk[end:] if end else remainder + chunk
        if len(remainder) > MAX_LINE_BYTES:
            raise ValueError(
                f"it has a line of more than {MAX_LINE_BYTES:,} bytes, so it is not a table"
            )
    if remainder or decoder.getstate()[0]:
        yield remainder + decoder.getstate()[0]


def normalize_label(cell: str) -> str:
    """Return a cell as a label: without padding, and with its accents composed."""
    return unicodedata.normalize("NFC", cell).strip(" \t\r\n\0\xa0")


def get_natural_key(label: str) -> list[Any]:
    """Return a sort key that compares the numbers in labels by value: D3 < D14, 0.25 < 0.5."""
    parts: list[Any] = _NUMBER_IN_LABEL.split(label)
    parts[1::2] = [Decimal(number.replace(",", ".")) for number in parts[1::2]]
    return parts


def fold_name(name: str) -> str:
    """Return the form of a name that is compared: normalised, stripped and case-folded."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def format_excerpt(text: str) -> str:
    """Quote text for a message, truncated and with control characters escaped."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def _create_decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding)  # The registry also has codecs that are not for text, such as zip.
    except LookupError:
        raise ValueError(f"{encoding!r} is not the name of an encoding") from None
    return codecs.getincrementaldecoder(encoding)()


def _detect_encoding(sample: bytes) -> str:
    detected = import_extra("bs4.dammit", "reading text").UnicodeDammit(
        sample, user_encodings=_ENCODINGS
    )
    is_binary = b"\0" in sample  # A binary file is rejected later, so no warning is needed.
    if detected.original_encoding in _ENCODINGS[1:] and not is_binary:
        word = next(w for w in re.split("[\t\r\n ,;|]", detected.unicode_markup) if not w.isascii())
        warnings.warn(
            f"the text is not UTF-8, so it was read as Windows-1252; if {format_excerpt(word)} "
            f"looks wrong, set {format_option('encoding')}",
            stacklevel=1,
        )
    return str(detected.original_encoding)


def _open_decompressed(path: Path) -> Any:
    if path.suffix.lower() != ".zip" and not zipfile.is_zipfile(path):
        return import_extra("xopen", "reading text").xopen(path, "rb", threads=0)
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.rpartition("/")[2][:1] not in "."]
        if len(names) != 1:
            raise ValueError(f"a zip file must hold one table, not {len(names)}; unpack it")
        return archive.open(names[0])
