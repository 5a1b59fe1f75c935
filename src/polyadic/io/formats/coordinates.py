"""FROSTT and Tensor Toolbox text: a line of indices and a value for each stored cell."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from math import prod
from pathlib import Path

import numpy as np

from polyadic.checks import MAX_ORDER, validate_integer
from polyadic.io.contents import FileArray, format_option, format_shape
from polyadic.io.tables.arrow import arrow, count_column_bytes, parse_block
from polyadic.io.tables.text import (
    MAX_LINE_BYTES,
    collect_blocks,
    format_excerpt,
    iterate_file_blocks,
)
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.threads import get_thread_count, map_ordered, map_parallel
from polyadic.model.labels import Labels
from polyadic.tensors.coo import SparseTensor

_COMMENT = re.compile(rb"[#%][^\r\n]*")
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|\Z)")


@dataclass(frozen=True)
class _Header:
    """The content of the first ``line_count`` lines. A dense tensor has ``index_count`` 0."""

    line_count: int
    index_count: int
    shape: tuple[int, ...] | None = None
    entry_count: int | None = None


class UnknownFormatError(ValueError):
    """The first lines of a file are not FROSTT or Tensor Toolbox text."""


class _InvalidLineError(ValueError):
    """A block has a line that is not an entry."""


def read_coordinates(
    path: Path, encoding: str | None = None, index_base: int | None = None
) -> FileArray | SparseTensor:
    """Read entries whose indices start at ``index_base``: by default 1, or 0 if any index is 0."""
    if index_base is not None:
        validate_integer("index_base", index_base, 0, 1)
    header, coords, values = _read_entries(path, encoding)
    if header.shape and not coords:
        array = values.reshape(header.shape, order="F")
        return FileArray(array, Labels.create_empty(array.ndim))
    minima = [int(row.min(initial=1)) for row in coords]
    base = int(0 not in minima) if index_base is None else index_base
    lengths = [int(row.max(initial=0)) + 1 - base for row in coords]
    shape = header.shape or tuple(lengths)

    def find_line(entry: int) -> int:
        lines = _iterate_tokens(iterate_file_blocks(path, encoding))
        return next(islice((n for n, _ in lines if n > header.line_count), entry, None))

    for mode, row in enumerate(coords):
        if minima[mode] < base or lengths[mode] > shape[mode]:
            entry = int(np.argmax((row < base) | (row >= shape[mode] + base)))
            reason = f"; see {format_option('index_base')}"
            if index_base is None and base == 0:
                reason = f" (line {find_line(int(coords[minima.index(0)].argmin()))} has a 0)"
            raise ValueError(
                f"line {find_line(entry)}: index {row[entry]} is out of range for mode {mode} of "
                f"a {format_shape(shape)} tensor whose indices start at {base}{reason}"
            )
    for row in coords:
        row -= base
    return SparseTensor(coords, values, shape)


def detect_index_base(paths: Iterable[Path], encoding: str | None = None) -> int:
    """Return 0 if any of these files is sparse text with an index 0, else 1."""
    for path in paths:
        with suppress(ValueError, OSError), warnings.catch_warnings(action="ignore"):
            if not all(row.all() for row in _read_entries(path, encoding)[1]):
                return 0
    return 1


def _read_entries(path: Path, encoding: str | None) -> tuple[_Header, list[HostArray], HostArray]:
    """Return the header, the indices as written, and the values."""
    blocks = iterate_file_blocks(path, encoding)
    head = b""
    for block in blocks:
        head += block
        if len(first_lines := list(islice(_iterate_tokens([head]), 5))) == 5:
            break
        if len(head) > MAX_LINE_BYTES:
            raise ValueError(f"its first {MAX_LINE_BYTES:,} bytes hold fewer than five entries")
    if head.startswith(b"%%MatrixMarket"):  # Its line of sizes would parse as an entry.
        raise ValueError("it holds a Matrix Market matrix; read it with scipy.io.mmread")
    header = _parse_header(first_lines if head else [])
    start = sum(len(match[0]) for match in islice(_LINE.finditer(head), header.line_count))
    parse = partial(_parse_entries, header.index_count)
    try:
        parsed = map_ordered(parse, chain([head[start:]], blocks), get_thread_count())
        parts = collect_blocks(parsed, count_column_bytes)
    except _InvalidLineError:
        raise _create_line_error(header, iterate_file_blocks(path, encoding)) from None
    *coords, values = map_parallel(np.concatenate, list(zip(*parts, strict=True)))
    del parts
    if header.entry_count not in (None, len(values)):
        raise ValueError(
            f"its header promises {header.entry_count} entries, but it has {len(values)}"
        )
    if not header.shape and _starts_with_shape(coords, values):
        warnings.warn("took the first line for the shape and the number of entries", stacklevel=2)
        header = _Header(first_lines[0][0], len(coords), tuple(int(row[0]) for row in coords))
        coords, values = [row[1:] for row in coords], values[1:]
    return header, coords, values


def _iterate_tokens(blocks: Iterable[bytes]) -> Iterator[tuple[int, list[bytes]]]:
    """Yield the line number and tokens of each line that is not blank or a comment."""
    lines = (match[0] for block in blocks for match in _LINE.finditer(block) if match[0])
    for number, line in enumerate(lines, 1):
        if tokens := _COMMENT.sub(b"", line).split():
            yield number, tokens


def _parse_header(lines: list[tuple[int, list[bytes]]]) -> _Header:
    """Recognise a keyword, then the order, the shape and the count; each may be absent."""
    if not lines:
        raise ValueError("it has no entries")
    rows = [tokens for _, tokens in lines]
    keyword = rows[0][0].lower()
    if keyword == b"matrix" and len(rows[0]) == 1:
        raise ValueError("it holds a Tensor Toolbox matrix, not a tensor")
    start = index = int(keyword in (b"sptensor", b"tensor"))
    widths = [len(row) for row in rows] + [0] * 3
    counts: list[bytes] = []
    if (
        widths[index] in (1, 2)
        and widths[index + 1]
        and rows[index][0] == b"%d" % widths[index + 1]
    ):
        counts, index = rows[index][1:], index + 1
    elif start or widths[0] + 1 != widths[1]:
        if start or not 3 <= widths[0] <= MAX_ORDER + 1 or not _is_entry(rows[0], widths[0] - 1):
            raise _create_format_error(*lines[min(index, len(lines) - 1)])
        return _Header(0, widths[0] - 1)
    sizes, is_dense = rows[index], keyword == b"tensor"
    if not is_dense and not counts and widths[index + 1] == 1:
        counts, index = rows[index + 1], index + 1
    if not all(token.isdigit() for token in sizes + counts) or not 2 <= len(sizes) <= MAX_ORDER:
        raise _create_format_error(*lines[index])
    shape = tuple(map(int, sizes))
    entry_count = prod(shape) if is_dense else int(counts[0]) if counts else None
    return _Header(lines[index][0], 0 if is_dense else len(shape), shape, entry_count)


def _parse_entries(index_count: int, block: bytes) -> list[HostArray]:
    """Return each column of a block. Arrow parses regular lines, and NumPy all others."""
    types = dict(enumerate([arrow.int32()] * index_count + [arrow.float64()]))
    parse = partial(parse_block, column_count=len(types), types=types, null_values=())
    delimiter = "\t" if b"\t" in block[:200] else " "
    columns = parse(block, delimiter) or parse(_collapse_spaces(block), " ")
    if columns and columns[0].num_chunks == 1:
        # Unlike to_numpy, this does not import pandas.
        return [np.from_dlpack(column.chunk(0)) for column in columns]
    text = _COMMENT.sub(b"", block)
    lines = text.splitlines() if index_count else text.split()
    with suppress(ValueError):
        table = np.loadtxt(lines, ndmin=2).T if text.strip() else np.empty((len(types), 0))
        if len(table) == len(types) and _are_integers(table[:-1]):
            return [*table[:-1].astype(np.int64), table[-1]]
    raise _InvalidLineError


def _collapse_spaces(block: bytes) -> bytes:
    """Return lines with one space between their tokens, and none at their ends."""
    text = np.frombuffer(b"\n" + block.replace(b"\t", b" ") + b"\n", np.uint8)
    space = ord(" ")  # Line ends come before it in ASCII.
    text = text[:-1].compress((text[:-1] != space) | (text[1:] > space))
    return text[1:].compress((text[1:] != space) | (text[:-1] > space)).tobytes()


def _starts_with_shape(coords: list[HostArray], values: HostArray) -> bool:
    """Return whether the first entry is really a header of the form ``I J K count``."""
    return bool(values[0] == len(values) - 1 >= 3) and all(row[0] == row.max() for row in coords)


def _are_integers(numbers: HostArray) -> bool:
    return bool(((numbers == np.floor(numbers)) & (abs(numbers) < 2**53)).all())


def _is_entry(tokens: list[bytes], index_count: int) -> bool:
    try:
        numbers = np.array([float(token.replace(b"_", b"?")) for token in tokens])
    except ValueError:
        return False
    return not index_count or (len(tokens) == index_count + 1 and _are_integers(numbers[:-1]))


def _create_line_error(header: _Header, blocks: Iterable[bytes]) -> ValueError:
    count = header.index_count
    expected = f"{count} whole indices and a value" if count else "numbers"
    for number, tokens in _iterate_tokens(blocks):
        if number > header.line_count and not _is_entry(tokens, count):
            return ValueError(f"line {number} should hold {expected}, not {_format_tokens(tokens)}")
    return ValueError(f"each line should hold {expected}")


def _create_format_error(number: int, tokens: list[bytes]) -> ValueError:
    return UnknownFormatError(
        f"it is in no known array format, and line {number}, {_format_tokens(tokens)}, is not "
        "FROSTT or Tensor Toolbox text; for a table of events, use read_events or --modes"
    )


def _format_tokens(tokens: list[bytes]) -> str:
    return format_excerpt(b" ".join(tokens).decode(errors="replace"))
