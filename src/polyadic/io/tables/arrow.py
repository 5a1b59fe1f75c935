"""Operations on PyArrow columns, which hold the cells of every table."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from polyadic.io.optional_imports import import_extra
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.threads import map_parallel

arrow = import_extra("pyarrow", "reading tables")
_csv = import_extra("pyarrow.csv", "reading tables")

#: A chunked Arrow array.
type Column = Any

#: The common spellings of a missing value. Others are recognised in Python, more slowly.
NULL_VALUES = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "NaT")


def import_compute() -> Any:
    """Import ``pyarrow.compute``, which is slow to load and unused by sparse text."""
    return import_extra("pyarrow.compute", "reading tables")


def parse_block(
    block: bytes,
    delimiter: str,
    column_count: int,
    types: Mapping[int, Any],
    decimal: str = ".",
    null_values: Sequence[str] = NULL_VALUES,
) -> list[Column] | None:
    """Return the columns indexed in ``types``, or None if a row does not match the schema."""
    names = [str(index) for index in range(column_count)]
    try:
        table = _csv.read_csv(
            arrow.BufferReader(block),
            _csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
            _csv.ParseOptions(delimiter=delimiter),
            _csv.ConvertOptions(
                check_utf8=False,
                column_types={names[index]: dtype for index, dtype in types.items()},
                include_columns=[names[index] for index in types],
                decimal_point=decimal,
                null_values=null_values,
            ),
        )
    except arrow.ArrowInvalid:
        return None
    return list(table.columns)


def create_text_column(cells: Sequence[str]) -> Column:
    """Return strings as a column."""
    return arrow.chunked_array([arrow.array(cells, arrow.string())])


def concatenate_columns(columns: Sequence[Column]) -> Column:
    """Join columns of one type end to end, without a copy."""
    chunks = [chunk for column in columns for chunk in column.chunks]
    return arrow.chunked_array(chunks, columns[0].type)


def count_column_bytes(columns: Sequence[Any]) -> int:
    """Return the size of Arrow columns or NumPy arrays."""
    return sum(column.nbytes for column in columns)


def has_numeric_type(column: Column) -> bool:
    """Return whether the declared type of a column is an integer or a float."""
    return bool(arrow.types.is_integer(column.type) or arrow.types.is_floating(column.type))


def get_time_zone(column: Column) -> str | None:
    """Return the time zone of a timestamp column; None if it has none or it is UTC."""
    time_zone: str | None = getattr(column.type, "tz", None)
    return None if time_zone == "UTC" else time_zone


def convert_chunks(column: Column, convert: Callable[[Any], Any], dtype: Any) -> HostArray:
    """Convert the chunks of a column in parallel, into one array."""
    chunks, result = column.chunks, np.empty(len(column), dtype)
    parts = np.split(result, np.cumsum([len(chunk) for chunk in chunks], dtype=int))
    map_parallel(lambda k: np.copyto(parts[k], convert(chunks[k])), range(len(chunks)))
    return result


def cast_to_floats(column: Column, decimal: str = ".") -> HostArray:
    """Return float64 values, with NaN for nulls. Text that is no plain number raises ValueError."""
    compute = import_compute()

    def convert(chunk: Any) -> Any:
        if chunk.type == arrow.string():
            chunk = compute.if_else(compute.is_in(chunk, arrow.array(NULL_VALUES)), None, chunk)
            if decimal == ",":  # A point would be a thousands separator, so it must not parse.
                chunk = compute.replace_substring(chunk, ".", "_")
                chunk = compute.replace_substring(chunk, ",", ".")
        return chunk.cast(arrow.float64(), safe=False)

    return convert_chunks(column, convert, float)


def partition_column(column: Column, separator: str) -> list[Column]:
    """Return the text before each cell's first ``separator``, and the rest plus ``separator``."""
    compute = import_compute()

    def partition_chunk(chunk: Any) -> list[Any]:
        padded = compute.binary_join_element_wise(chunk.cast(arrow.string()), "", separator)
        parts = compute.split_pattern(padded, separator, max_splits=1)
        return [compute.list_element(parts, side).dictionary_encode() for side in (0, 1)]

    sides = zip(*map_parallel(partition_chunk, column.chunks), strict=True)
    return [arrow.chunked_array(chunks) for chunks in sides]


def factorize_column(column: Column) -> tuple[list[str], HostArray]:
    """Return the unique cells as text, with "" for null, and each row's index into them."""
    if not len(column):
        return [], np.empty(0, np.int32)
    encoded = column.dictionary_encode().unify_dictionaries()
    texts = _format_values(encoded.chunk(0).dictionary)
    codes = convert_chunks(encoded, lambda chunk: chunk.indices.fill_null(len(texts)), np.int32)
    return texts + [""] * bool(column.null_count), codes


def _format_values(values: Any) -> list[str]:
    if arrow.types.is_floating(values.type):  # pandas stores integer IDs so, once one is missing.
        numbers = values.to_numpy(zero_copy_only=False)
        return ["" if np.isnan(n) else np.format_float_positional(n, trim="-") for n in numbers]
    try:
        return [text or "" for text in values.cast(arrow.string()).to_pylist()]
    except arrow.ArrowInvalid:  # Binary IDs that are not UTF-8, such as hashes.
        return [(value or b"").hex() for value in values.to_pylist()]
