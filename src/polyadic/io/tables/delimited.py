"""Delimited text: splitting rows, finding the header, and selecting columns."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from polyadic.io.tables.arrow import Column, arrow, create_text_column, import_compute, parse_block
from polyadic.io.tables.text import MAX_LINE_BYTES, fold_name, format_excerpt

#: A space comes last, since a title may name the columns in a sentence.
DELIMITERS = (",", ";", "\t", "|", " ")
MAX_TITLE_ROWS = 100
_COMMENT_MARKERS = ("#", "%")
#: Rows of column metadata below a header that starts with ``#``. QIIME 2's may follow any header.
_DIRECTIVES = ("#types", "#units")
_DICTIONARY = arrow.dictionary(arrow.int32(), arrow.string())

type Row = list[str]


@dataclass(frozen=True)
class ColumnSelection:
    """The selected columns of a table.

    Attributes
    ----------
    delimiter
        Empty for a spreadsheet.
    column_count, indices
        The number of cells in a row, and the indices of the selected ones.
    label_count
        How many of the selected columns, from the first, hold labels.
    header
        The column names, if any. Concatenated tables repeat this row.
    """

    delimiter: str
    column_count: int
    indices: tuple[int, ...]
    label_count: int
    header: Sequence[str] = ()

    def parse_text_columns(self, block: bytes) -> list[Column]:
        """Return the selected columns of a block of whole rows, as text."""
        types = [arrow.string()] * (len(self.indices) - self.label_count)
        columns = self.parse_typed_columns(block, types)
        return columns or self.select_columns(split_rows(block.decode(), self.delimiter))

    def parse_typed_columns(
        self, block: bytes, types: Sequence[Any], decimal: str = "."
    ) -> list[Column] | None:
        """Parse a block with Arrow; return None if a row needs `select_columns` or other types."""
        # Arrow would keep comments, and the quotes of a cell that starts with a space.
        # Searching for one byte is far faster than searching for several.
        markers = {marker for marker in (*_COMMENT_MARKERS, '"') if marker.encode() in block}
        patterns = ["\n" + prefix for prefix in self._comment_prefixes if prefix[0] in markers]
        patterns += [self.delimiter + ' "'] if '"' in markers else []
        if any(pattern.encode() in b"\n" + block for pattern in patterns):
            return None
        schema = dict(zip(self.indices, [_DICTIONARY] * self.label_count + [*types], strict=True))
        columns = parse_block(block, self.delimiter, self.column_count, schema, decimal)
        if not columns or self._may_contain_header(block, columns[: self.label_count]):
            return None
        line_end = b"\n" if b"\n" in block else b"\r"
        if '"' in markers and len(columns[0]) <= block.strip().count(line_end):
            split_rows(block.decode(), self.delimiter)  # Validates the cells that span lines.
        return columns

    def select_columns(self, rows: Iterable[Row]) -> list[Column]:
        """Return the selected columns of split rows; a short row ends in empty cells."""
        rows = [row for row in map(trim_row, rows) if row and self._is_data_row(row)]
        cells = ([row[k] if k < len(row) else "" for row in rows] for k in self.indices)
        columns = map(create_text_column, cells)
        return [c.dictionary_encode() if k < self.label_count else c for k, c in enumerate(columns)]

    @cached_property
    def _names(self) -> list[str]:
        return [fold_name(name) for name in _strip_marker(self.header, self.delimiter)]

    @cached_property
    def _selected_names(self) -> set[str]:
        return {self._names[index] for index in self.indices} if self.header else set()

    @cached_property
    def _comment_prefixes(self) -> tuple[str, ...]:
        """What may start a comment: any ``#`` if it marks the header's unused first column."""
        has_marker = bool(self.header) and self.header[0].startswith("#")
        directives = _DIRECTIVES if 0 in self.indices else ("#",)
        return ("# ", "% ", "#q2:", *(directives if has_marker else ()))

    def _may_contain_header(self, block: bytes, label_columns: list[Column]) -> bool:
        if not self.header or not len(label_columns[0]):
            return False
        matches = [_find_names(column.chunk(0).dictionary, self._names) for column in label_columns]
        # One ID may equal the name of an unused column, as the airport DAY does.
        if not all(matches) and self._selected_names.isdisjoint(chain(*matches)):
            return False
        text = fold_name(block.decode())
        return all(name in text for name in self._selected_names)

    def _is_comment(self, row: Row) -> bool:
        """Return whether a row is a comment, and not an event with an ID such as ``#general``."""
        if not row[0].startswith(_COMMENT_MARKERS):
            return False
        if row[0][1:2] in ("", " ") and "#" not in self._comment_prefixes:
            is_row_length = max(self.indices) < len(row) <= self.column_count
            return self.delimiter == " " or not is_row_length
        is_number = row[0][1:2].isdigit()
        return len(row) == 1 or (row[0].startswith(self._comment_prefixes) and not is_number)

    def _is_data_row(self, row: Row) -> bool:
        """Return False for a comment or a repeated header, and reject a malformed row."""
        if row == self.header or self._is_comment(row):
            return False
        if self.header and not self._selected_names.isdisjoint(
            cell.strip().lower() for cell in row
        ):
            names = [*map(fold_name, row)]
            if names == self._names:
                return False
            if self._selected_names <= {*names}:
                raise ValueError(
                    f"the row {self._format_row(row)} is a second header, with other columns than "
                    "the first; give concatenated tables the same columns in the same order"
                )
        if len(row) > self.column_count:
            raise ValueError(
                f"the row {self._format_row(row)} has {len(row)} cells, but the header has "
                f"{self.column_count}; quote any cell that holds {self.delimiter!r}"
            )
        if len(row) < self.column_count and self.delimiter == " ":
            raise ValueError(
                f"the row {self._format_row(row)} has fewer cells than the header, and spaces do "
                "not show which is absent; write NA for it"
            )
        return True

    def _format_row(self, row: Row) -> str:
        return format_excerpt((self.delimiter or ",").join(row))


def split_rows(text: str, delimiter: str) -> list[Row]:
    """Split text into rows of cells, blank rows included."""
    lines = io.StringIO(text, newline="").readlines()
    if delimiter == " ":
        lines = [line.replace("\t", " ").rstrip(" \r\n") + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, start = [], 0
    for row in reader:
        if reader.line_num > start + 1:
            _validate_quotes(lines[start : reader.line_num], delimiter, len(row))
        rows.append(row)
        start = reader.line_num
    return rows


def split_line(line: str, delimiter: str) -> Row:
    """Split one line into cells."""
    return next(iter(split_rows(line, delimiter)), [])


def trim_row(row: Row) -> Row:
    """Return ``row`` without its trailing blank cells."""
    length = len(row)
    while length and not row[length - 1].strip():
        length -= 1
    return row[:length]


def find_table(
    blocks: Iterator[bytes], names: Sequence[str], label_count: int, join_quoted: bool = True
) -> tuple[ColumnSelection, Iterator[bytes]]:
    """Find the header that has all ``names``; return the layout and the blocks of rows below it.

    Names that are all numbers are column indices in a table without a header. No block is read
    past the header, so that a live feed does not wait. With ``join_quoted``, no block ends
    inside a quoted cell.
    """
    head = b""
    for block in blocks:
        head += block
        lines = head[: 2**20].splitlines(keepends=True)[:MAX_TITLE_ROWS]
        texts = [line.decode(errors="replace") for line in lines]
        if result := _find_selection(texts, names, label_count):
            selection, line_count = result
            body = chain([head[sum(map(len, lines[:line_count])) :]], blocks)
            return selection, join_quoted_rows(body, selection.delimiter) if join_quoted else body
        if len(lines) == MAX_TITLE_ROWS or len(head) > 2**20:
            break
    texts = head[: 2**16].decode(errors="replace").splitlines()[:MAX_TITLE_ROWS]
    rows = [split_line(text, delimiter) for delimiter in DELIMITERS[:-1] for text in texts]
    if all(len(row) < 2 for row in rows):
        rows = [split_line(text, " ") for text in texts]
    raise create_header_error(rows, names)


def find_columns(header: Sequence[str], names: Sequence[str]) -> tuple[int, ...] | None:
    """Return the indices of ``names`` in a row. Letter case matters only to break a tie."""
    matches = []
    for name in names:
        indices = [k for k, cell in enumerate(header) if fold_name(cell) == fold_name(name)]
        if not indices:
            return None
        matches.append([k for k in indices if header[k].strip() == name] or indices)
    for name, indices in zip(names, matches, strict=True):
        if len(indices) > 1:
            raise ValueError(f"it has {len(indices)} columns called {name!r}; rename all but one")
    return tuple(indices[0] for indices in matches)


def parse_column_indices(names: Sequence[str]) -> tuple[int, ...] | None:
    """Return ``names`` as column indices, if all are integers below 1,000."""
    are_indices = all(name.isdecimal() and len(name) < 4 for name in names)
    return tuple(map(int, names)) if are_indices else None


def create_header_error(rows: Iterable[Row], names: Sequence[str]) -> ValueError:
    """Return the error for a table that lacks some of ``names``, listing the likeliest header."""

    def score_row(row: Row) -> tuple[int, int]:
        return len({*map(fold_name, row)} & {*map(fold_name, names)}), len(row)

    if not (header := max(map(trim_row, rows), key=score_row, default=[])):
        return ValueError("it is empty")
    absent_names = [name for name in names if fold_name(name) not in map(fold_name, header)]
    return ValueError(
        f"it has no column {' or '.join(map(repr, absent_names))}; its columns are "
        f"{', '.join(map(format_excerpt, header[:40]))} (without a header, number them from 0)"
    )


def join_quoted_rows(blocks: Iterable[bytes], delimiter: str) -> Iterator[bytes]:
    """Join blocks that were cut at a line break inside quotes."""
    ends = re.escape(delimiter.encode()) + rb"\r\n"
    closed_cells = re.compile(
        rb'(?:(?:"(?:[^"]++|"")*+"|(?!"))[^%b]*+(?:[%b]|\Z))*+' % (ends, ends)
    )
    buffer, stop = b"", 0
    for block in blocks:
        buffer = buffer + block if buffer else block
        is_unbalanced = b'"' in buffer and buffer.count(b'"') % 2
        match = closed_cells.match(buffer) if is_unbalanced else None
        stop = match.end() if match else len(buffer)
        if stop == len(buffer):
            yield buffer
            buffer = b""
        elif len(buffer) > MAX_LINE_BYTES:
            break
    if buffer:
        text = buffer[stop : stop + 80].decode(errors="replace")
        raise ValueError(f"the quote that opens {format_excerpt(text)} is never closed")


def _validate_quotes(lines: list[str], delimiter: str, cell_count: int) -> None:
    """Reject a row that spans ``lines`` if it is malformed, or if each line could be a row."""
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
        if any(line.count(delimiter) < max(cell_count - 1, 1) for line in lines if line.strip()):
            return
    except csv.Error:
        pass
    raise ValueError(
        f"the quote in the row {format_excerpt(lines[0].rstrip())} would merge {len(lines)} lines "
        "into one row; close the quote on its line, or remove it"
    )


def _find_names(labels: Any, names: list[str]) -> list[str]:
    """Return the ``names`` in an Arrow string array, ignoring letter case and padding."""
    content = labels.buffers()[2].to_pybytes().decode().lower()
    if not (names := [name for name in names if name in content]):
        return []
    compute = import_compute()
    labels = compute.utf8_lower(compute.utf8_trim_whitespace(labels))
    return list(labels.filter(compute.is_in(labels, arrow.array(names))).to_pylist())


def _strip_marker(row: Sequence[str], delimiter: str) -> Row:
    """Return the names in a header that may be written as a comment."""
    if not row or not row[0].startswith(_COMMENT_MARKERS):
        return list(row)
    name = row[0].lstrip("#% ")
    return [name, *row[1:]] if name or delimiter != " " else list(row[1:])


def _find_selection(
    lines: list[str], names: Sequence[str], label_count: int
) -> tuple[ColumnSelection, int] | None:
    """Return the layout, and the number of lines before the first data row."""
    given_indices = parse_column_indices(names)
    for delimiter in DELIMITERS:
        rows = [split_line(line, delimiter) for line in lines]
        candidates = []
        for number, row in enumerate(map(trim_row, rows)):
            if given_indices:
                if len(row) > max(given_indices) and not row[0].startswith(_COMMENT_MARKERS):
                    return ColumnSelection(
                        delimiter, len(rows[number]), given_indices, label_count
                    ), number
                continue
            header = _strip_marker(row, delimiter)
            is_aligned = len(header) == len(row)
            if indices := find_columns(header, names) or (is_aligned and find_columns(row, names)):
                # A header may end in unnamed columns.
                column_count = len(header if delimiter == " " else rows[number])
                selection = ColumnSelection(delimiter, column_count, indices, label_count, row)
                # Between spaces, only its length distinguishes a header from a title.
                next_row = next(filter(None, rows[number + 1 :]), header)
                if delimiter != " " or len(next_row) == column_count:
                    return selection, number + 1
                candidates.append((selection, number + 1))
        if candidates:
            return candidates[0]
    return None
