"""Columns from delimited text, Parquet, spreadsheets and DataFrames."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, product
from pathlib import Path
from typing import Any

from polyadic.io.contents import format_option
from polyadic.io.errors import translate_read_errors
from polyadic.io.files import PARQUET_SUFFIXES, SPREADSHEET_SUFFIXES, validate_input_path
from polyadic.io.optional_imports import import_extra
from polyadic.io.tables.arrow import (
    Column,
    arrow,
    concatenate_columns,
    count_column_bytes,
    create_text_column,
    has_numeric_type,
)
from polyadic.io.tables.delimited import (
    MAX_TITLE_ROWS,
    ColumnSelection,
    Row,
    create_header_error,
    find_columns,
    find_table,
    parse_column_indices,
    trim_row,
)
from polyadic.io.tables.numbers import NumberParser, get_default_decimal
from polyadic.io.tables.spreadsheets import (
    read_sheets,
    remove_decimal_point,
    select_only_sheet,
    validate_formulas,
)
from polyadic.io.tables.text import collect_blocks, iterate_file_blocks
from polyadic.kernels.arrays import get_library_name
from polyadic.kernels.threads import get_thread_count, map_ordered

_TYPES = (arrow.float64(), arrow.timestamp("us"), arrow.timestamp("us", "UTC"), arrow.string())


def get_table_format(path: Path, sheet: str | None, encoding: str | None) -> str:
    """Return "spreadsheet", "parquet" or "text", and reject options that do not apply to it."""
    is_spreadsheet = path.suffix.lower() in SPREADSHEET_SUFFIXES
    is_parquet = path.suffix.lower() in PARQUET_SUFFIXES or path.is_dir()
    if encoding is not None and (is_spreadsheet or is_parquet):
        raise ValueError(f"{format_option('encoding')} does not apply to this kind of file")
    if sheet is not None and not is_spreadsheet:
        raise ValueError(
            f"it is not a spreadsheet, so a sheet or variable {sheet!r} does not apply"
        )
    return "spreadsheet" if is_spreadsheet else "parquet" if is_parquet else "text"


@contextmanager
def open_table_source(source: Any) -> Iterator[Any]:
    """Yield a validated path or a DataFrame for `read_columns`, and name it in any error."""
    if isinstance(source, str | os.PathLike):
        path = validate_input_path(source)
        with translate_read_errors(source):
            yield path
    elif get_library_name(source) == "pandas" and source.ndim == 2:
        with translate_read_errors("the DataFrame"):
            yield source
    else:
        raise TypeError(f"a table must be a path or a DataFrame, not {type(source).__name__}")


def read_columns(
    source: Any,
    names: Sequence[str],
    label_count: int,
    numbers: NumberParser,
    sheet: str | None,
    encoding: str | None,
) -> list[Column]:
    """Return the columns called ``names``, and set the default decimal mark of ``numbers``.

    The first ``label_count`` columns hold labels, and are never parsed as numbers or dates.
    """
    if not isinstance(path := source, Path):
        if sheet or encoding:
            raise ValueError("sheet and encoding apply only to a file")
        return _select_dataframe_columns(source, names)
    table_format = get_table_format(path, sheet, encoding)
    if table_format == "spreadsheet":
        return _select_sheet_columns(read_sheets(path, sheet), names, label_count)
    if table_format == "parquet":
        return list(read_parquet(path, names).values())

    def open_table() -> tuple[ColumnSelection, Iterator[bytes]]:
        return find_table(iterate_file_blocks(path, encoding), names, label_count)

    selection, blocks = open_table()
    numbers.default_decimal = get_default_decimal(selection.delimiter)
    try:
        return _parse_typed_blocks(selection, blocks, numbers.get_mark())
    except _SchemaMismatchError:
        return parse_blocks(selection.parse_text_columns, open_table()[1])


def parse_blocks(parse: Callable[[bytes], list[Column]], blocks: Iterator[bytes]) -> list[Column]:
    """Parse blocks of text in parallel, and concatenate each column."""
    parts = collect_blocks(map_ordered(parse, blocks, get_thread_count()), count_column_bytes)
    return [concatenate_columns(pieces) for pieces in zip(*parts, strict=True)]


def read_parquet(path: Path, names: Sequence[str] | None = None) -> dict[str, Column]:
    """Return the named columns of a Parquet file or directory; or all, a pandas index first."""
    files = [
        file.relative_to(path)
        for file in path.rglob("*")
        if file.suffix.lower() in PARQUET_SUFFIXES
    ]
    if path.is_dir() and not files:
        raise ValueError("only Parquet files are read as a directory; join other tables into one")
    # Arrow would infer integers for Hive partition keys, and merge 007 with 7.
    keys = {part.partition("=")[0] for file in files for part in file.parts[:-1] if "=" in part}
    partitioning = import_extra("pyarrow.dataset", "reading Parquet").partitioning(
        arrow.schema(dict.fromkeys(sorted(keys), arrow.string())), flavor="hive"
    )
    parquet = import_extra("pyarrow.parquet", "reading Parquet")
    dataset = parquet.ParquetDataset(path, partitioning=partitioning)
    header, metadata = dataset.schema.names, dataset.schema.pandas_metadata or {}
    if names is None:
        selected = sorted(header, key=lambda name: name not in metadata.get("index_columns", ()))
    elif indices := find_columns(header, names):
        selected = [header[index] for index in indices]
    else:
        raise create_header_error([header], names)
    dtypes = {column["field_name"]: column["numpy_type"] for column in metadata.get("columns", ())}
    table = dataset.read(selected)
    columns = {name: _normalize_column(table[name], dtypes.get(name, "")) for name in selected}
    match metadata.get("index_columns"):  # pandas stores a RangeIndex in the metadata only.
        case [{"name": str(name), "start": start, "stop": stop, "step": step}] if not names:
            rows = range(start, stop, step)
            if len(rows) == len(table) and all(map(has_numeric_type, table.columns)):
                return {name: arrow.chunked_array([rows], arrow.int64())} | columns
    return columns


def _select_dataframe_columns(frame: Any, names: Sequence[str]) -> list[Column]:
    """Return the columns or index levels of a pandas DataFrame that are called ``names``."""
    series = [column for _, column in frame.items()]
    series += [frame.index.get_level_values(k) for k, name in enumerate(frame.index.names) if name]
    header = [str(column.name) for column in series]
    if not (indices := find_columns(header, names)):
        raise create_header_error([header], names)
    table = arrow.table([arrow.array(series[k], from_pandas=True) for k in indices], names=names)
    return [_normalize_column(table[n], str(series[k].dtype)) for n, k in enumerate(indices)]


class _SchemaMismatchError(Exception):
    """A block does not parse with the column types of the first."""


def _parse_typed_blocks(
    selection: ColumnSelection, blocks: Iterator[bytes], decimal: str
) -> list[Column]:
    """Parse numbers and ISO dates in one pass, with the column types of the first block."""
    first_block = next(blocks)
    count = len(selection.indices) - selection.label_count  # A time, if any, and then values.
    candidates = dict.fromkeys((a, *[b] * count)[:count] for a, b in product(_TYPES, _TYPES))
    types = next(
        (t for t in candidates if selection.parse_typed_columns(first_block, t, decimal)), None
    )

    def parse(block: bytes) -> list[Column]:
        if types is None or not (columns := selection.parse_typed_columns(block, types, decimal)):
            raise _SchemaMismatchError
        return columns

    return parse_blocks(parse, chain([first_block], blocks))


def _normalize_column(column: Column, pandas_dtype: str) -> Column:
    """Convert periods to their start times, and UUIDs and other string types to strings."""
    if pandas_dtype.startswith("period"):
        import pandas

        ordinals = column.cast(arrow.int64()).fill_null(pandas.NaT.value).to_numpy()
        periods = pandas.arrays.PeriodArray(ordinals, dtype=pandas_dtype)
        return arrow.chunked_array([arrow.array(periods.to_timestamp())])
    if column.type == arrow.uuid():
        return create_text_column([str(value or "") for value in column.to_pylist()])
    if column.type in (arrow.string_view(), arrow.large_string()):
        return column.cast(arrow.string())
    return column.cast(arrow.binary()) if column.type == arrow.binary_view() else column


def _select_sheet_columns(
    sheets: dict[str, list[Row]], names: Sequence[str], label_count: int
) -> list[Column]:
    tables, given_indices = {}, parse_column_indices(names)
    for name, rows in sheets.items():
        for number, row in enumerate(rows[:MAX_TITLE_ROWS]):
            if indices := given_indices or find_columns(row, names):
                header = [] if given_indices else trim_row(row)
                validate_formulas(row[k] for row in rows[number:] for k in indices if k < len(row))
                body = [
                    [remove_decimal_point(c) if k in indices[label_count:] else c for k, c in cells]
                    for cells in map(enumerate, rows[number:])
                ]
                tables[name] = ColumnSelection(
                    "", len(row), indices, label_count, header
                ).select_columns(body)
                break
    if not tables:
        first_rows = (row for rows in sheets.values() for row in rows[:MAX_TITLE_ROWS])
        raise create_header_error(first_rows, names)
    return select_only_sheet(tables)
