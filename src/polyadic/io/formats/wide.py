"""A wide table: a time column, then a column per sensor."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from polyadic.checks import require_memory
from polyadic.io.contents import AmbiguousError, FileArray, format_option
from polyadic.io.files import TABLE_SUFFIXES
from polyadic.io.formats.coordinates import UnknownFormatError, read_coordinates
from polyadic.io.tables.arrow import (
    Column,
    arrow,
    factorize_column,
    has_numeric_type,
    import_compute,
)
from polyadic.io.tables.dates import DateParser, find_time_zone, is_date
from polyadic.io.tables.delimited import (
    MAX_TITLE_ROWS,
    ColumnSelection,
    Row,
    join_quoted_rows,
    split_line,
)
from polyadic.io.tables.matrix import (
    detect_delimiter,
    find_matrix_header,
    has_numbers,
    is_monotonic,
    parse_labels,
    validate_header,
    validate_labels,
)
from polyadic.io.tables.numbers import (
    NumberParser,
    get_default_decimal,
    get_first_text,
    is_number,
)
from polyadic.io.tables.sources import (
    get_table_format,
    parse_blocks,
    read_parquet,
)
from polyadic.io.tables.spreadsheets import read_only_sheet, remove_decimal_point
from polyadic.io.tables.text import format_excerpt, iterate_file_blocks, normalize_label
from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels, format_items
from polyadic.tensors.coo import SparseTensor


def read_table_file(
    path: Path,
    variable: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    date_order: str | None = None,
    index_base: int | None = None,
) -> FileArray | SparseTensor:
    """Read sparse text or, if the file is not that, a wide table as time x column."""
    table_format = get_table_format(path, variable, encoding)
    if table_format == "text" and decimal is None and date_order is None:
        try:
            return read_coordinates(path, encoding, index_base)
        except UnknownFormatError:
            if not {*map(str.lower, path.suffixes)} & {*TABLE_SUFFIXES, ".zip"}:
                raise
    if index_base is not None:
        raise ValueError(f"{format_option('index_base')} applies only to sparse text")
    numbers, dates = NumberParser(decimal), DateParser(date_order)
    try:
        if table_format == "parquet":
            table = read_parquet(path)
            header, columns = list(table), list(table.values())
        elif table_format == "spreadsheet":
            header, columns = _read_sheet(read_only_sheet(path, variable))
        else:
            header, columns = _read_text(path, encoding, numbers)
        matrix = _create_matrix([*map(normalize_label, header)], columns, numbers, dates)
        match matrix.labels.coords:
            case (np.ndarray() as rows, np.ndarray() as names) if table_format != "parquet":
                if rows.dtype.kind == "U" != names.dtype.kind:
                    validate_header(header[0], rows, names, matrix.data)
        return matrix
    except AmbiguousError:
        raise
    except (ValueError, NotImplementedError) as error:
        raise ValueError(
            f"cannot read it as a time column and a column per sensor: {error}; "
            "for a row per event or measurement, use read_events, read_table or --modes"
        ) from None


def iterate_table_blocks(
    blocks: Iterator[bytes], decimal: str | None = None, date_order: str | None = None
) -> Iterator[FileArray | str]:
    """Yield the rows of each block of a live table, and the error of each unreadable row."""
    numbers, dates, head = NumberParser(decimal), DateParser(date_order), b""
    for block in blocks:  # Titles, and a header of numbers, are told from data by the rows below.
        lines = (head := head + block).decode(errors="replace").splitlines()[: 2 * MAX_TITLE_ROWS]
        delimiter = detect_delimiter(lines)
        row_count = sum(has_numbers(split_line(line, delimiter)) for line in lines)
        if row_count >= 3 or len(lines) == 2 * MAX_TITLE_ROWS:
            break
    selection, body = _split_header(head, numbers)
    names = [*map(normalize_label, selection.header)]

    def parse_lines(lines: list[bytes]) -> Iterator[FileArray | str]:
        try:
            table = _create_matrix(
                names, selection.parse_text_columns(b"".join(lines)), numbers, dates
            )
        except AmbiguousError:
            raise
        except (ValueError, csv.Error) as error:
            if len(lines) == 1:
                yield f"the row {format_excerpt(lines[0].decode().strip())}: {error}"
            else:
                yield from parse_lines(lines[: len(lines) // 2])
                yield from parse_lines(lines[len(lines) // 2 :])
        else:
            yield table

    for block in chain([body], blocks):
        if rows := [line for line in block.splitlines(keepends=True) if line.strip(b" \t\r\n,;")]:
            yield from parse_lines(rows)


def _find_selection(rows: list[Row], delimiter: str) -> tuple[ColumnSelection, int]:
    """Return the layout of all columns, and the index of the first row below header and units."""
    index, header = find_matrix_header(rows)
    if is_date(header[0]) or is_number(header[0]):
        raise ValueError(f"it has no header above the row {format_excerpt(header[0])}")
    start = index + 1
    first_label = next((row[0] for row in rows[start:] if has_numbers(row)), "")
    if is_date(first_label) or is_number(first_label):  # Then rows without a time hold units.
        start = next(k for k in range(start, len(rows)) if _is_data_row(rows[k]))
    header += [""] * (len(rows[index]) - len(header))
    return ColumnSelection(delimiter, len(header), tuple(range(len(header))), 1, header), start


def _is_data_row(row: Row) -> bool:
    return has_numbers(row) or any(map(str.isdigit, "".join(row[:1])))


def _read_sheet(rows: list[Row]) -> tuple[Row, list[Column]]:
    selection, start = _find_selection(rows[: 2 * MAX_TITLE_ROWS], "")
    body = ([row[0], *map(remove_decimal_point, row[1:])] for row in rows[start:])
    return list(selection.header), selection.select_columns(body)


def _read_text(path: Path, encoding: str | None, numbers: NumberParser) -> tuple[Row, list[Column]]:
    blocks = iterate_file_blocks(path, encoding)
    selection, body = _split_header(next(blocks, b"") + next(blocks, b""), numbers)
    body_blocks = join_quoted_rows(chain([body], blocks), selection.delimiter)
    return list(selection.header), parse_blocks(selection.parse_text_columns, body_blocks)


def _split_header(head: bytes, numbers: NumberParser) -> tuple[ColumnSelection, bytes]:
    """Return the layout of the text that begins with ``head``, and the rest of ``head``."""
    lines = head.splitlines(keepends=True)[: 2 * MAX_TITLE_ROWS]
    texts = [line.decode(errors="replace") for line in lines]
    delimiter = detect_delimiter(texts)
    numbers.default_decimal = get_default_decimal(delimiter)
    selection, start = _find_selection([split_line(text, delimiter) for text in texts], delimiter)
    return selection, head[sum(map(len, lines[:start])) :]


def _create_matrix(
    names: Row, columns: list[Column], numbers: NumberParser, dates: DateParser
) -> FileArray:
    """Label the rows with the one column that is not numeric, or else with the first."""
    if len(columns) < 2 or not len(columns[0]):
        raise ValueError("it needs at least two columns and one row")
    columns = [
        c.cast(c.type.value_type) if arrow.types.is_dictionary(c.type) else c for c in columns
    ]
    is_typed = any(map(has_numeric_type, columns))
    index, *others = [k for k, c in enumerate(columns) if not _is_numeric(c, is_typed)] or [0]
    label_column, label_indices = columns[index], {index}
    if others and re.fullmatch(r"\d\d?:\d\d.*", get_first_text(columns[others[0]])):
        parts = (columns[k].cast(arrow.string()) for k in (index, others[0]))  # Date, then clock.
        label_column = import_compute().binary_join_element_wise(*parts, " ")
        label_indices.add(others.pop(0))
    if others:
        cell = format_excerpt(get_first_text(columns[others[0]]))
        raise ValueError(f"{cell} in column {names[others[0]]!r} is text, not a number")
    if index and (not names[0] or names[0].startswith("__index_level_")):
        label_indices.add(0)  # The row numbers that pandas and R write.
    indices = [k for k in range(len(columns)) if k not in label_indices]
    indices = [k for k in indices if names[k] or get_first_text(columns[k])]
    sensors = [names[k] for k in indices]
    if "" in sensors or len({*sensors}) < len(sensors) or not sensors:
        raise ValueError(f"each column needs a name of its own, not {format_items(sensors)}")
    require_memory(24 * len(indices) * len(label_column), "reading it", "split the table")
    values = numbers.parse_columns([columns[k] for k in indices]).T
    labels, rows = _parse_row_labels(label_column, values, numbers.get_mark(), dates, is_typed)
    name = "" if names[index].startswith("__index_level_") else names[index]
    dims = (name or ("time" if labels.dtype.kind == "M" else "row"), "column")
    sensor_labels = _parse_label_array(sensors, numbers.get_mark())
    # The names 1.1 and 1.10 are distinct only as text.
    coords = (labels, sensor_labels if len({*sensor_labels}) == len(sensors) else np.array(sensors))
    if (
        labels.dtype.kind == "U"
        and coords[1].dtype.kind == "f"
        and not is_monotonic(coords[1].tolist())
    ):
        raise ValueError(f"it has no header above the row {format_excerpt(names[index])}")
    time_zone = find_time_zone(label_column) if labels.dtype.kind == "M" else None
    return FileArray(values[rows], Labels(dims, coords, (time_zone, None)))


def _parse_row_labels(
    column: Column, values: HostArray, decimal: str, dates: DateParser, is_typed: bool
) -> tuple[HostArray, HostArray]:
    """Return unique labels and the rows that they label: text as given, others ascending."""
    first_text = get_first_text(column)
    is_duration = arrow.types.is_duration(column.type)
    if is_duration or is_date(first_text) or is_date(get_first_text(column[len(column) // 2 :])):
        has_nanoseconds = getattr(column.type, "unit", "") == "ns" or re.search(
            r"\.\d{7}", first_text
        )
        unit = "ns" if has_nanoseconds else "us"
        labels = column.to_numpy() if is_duration else dates.parse_column(column, unit)
        is_blank = np.isnat(labels)
        labels = labels[~is_blank]
    else:
        cells, codes = factorize_column(column)
        is_blank = np.array([not normalize_label(cell) for cell in cells])[codes]
        cells = [cells[code] for code in codes[~is_blank].tolist()]
        if is_typed and column.type == arrow.string():
            labels = np.array([*map(normalize_label, cells)], str)
        else:
            labels = _parse_label_array(cells, decimal)
        if labels.dtype.kind == "U":
            validate_labels(tuple(labels.tolist()), values[~is_blank], corner="")
        elif not is_monotonic(labels.tolist()):
            raise ValueError(
                "its first column is neither dates nor numbers in order (sort the rows by it if "
                "it holds IDs, or else add a first column of row labels)"
            )
    if not np.isnan(values[is_blank]).all():
        raise ValueError("a row with values has no time or label")
    sorted_labels, order, counts = np.unique(labels, return_index=True, return_counts=True)
    if len(sorted_labels) < len(labels):
        raise ValueError(
            f"{counts.max()} rows have the time {sorted_labels[counts.argmax()]} "
            "(a local time repeats when clocks go back, unless it has a UTC offset)"
        )
    rows = np.flatnonzero(~is_blank)
    return (labels, rows) if labels.dtype.kind == "U" else (sorted_labels, rows[order])


def _parse_label_array(cells: Row, decimal: str) -> HostArray:
    """Return labels as integers if all are written so, else as `parse_labels` does."""
    labels = np.array(parse_labels(tuple(cells), decimal))
    are_integers = labels.dtype.kind == "f" and all(c.strip(" +-").isdigit() for c in cells)
    return labels.astype(np.int64) if are_integers else labels


def _is_numeric(column: Column, is_typed: bool) -> bool:
    """Return whether a column holds values. Beside numeric types, a string column holds IDs."""
    text = get_first_text(column)
    if text and is_typed and column.type == arrow.string():
        return False
    return is_number(text or "0") or column.type == arrow.bool_()
