"""The columns of a long table of measurements as a tensor."""

import re

import numpy as np

from polyadic.io.contents import format_option
from polyadic.io.tables.arrow import Column, arrow, factorize_column
from polyadic.io.tables.dates import DateParser, find_time_zone, is_date
from polyadic.io.tables.event_rows import aggregate_rows, create_id_array, sort_ids
from polyadic.io.tables.matrix import parse_labels
from polyadic.io.tables.numbers import NumberParser
from polyadic.io.tables.text import normalize_label
from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels
from polyadic.tensors.coo import SparseTensor

_INT64 = re.compile(r"0|-?[1-9][0-9]{0,17}")


def pivot_columns(
    names: list[str],
    columns: list[Column],
    mode_count: int,
    aggregate: str | None,
    numbers: NumberParser,
    dates: DateParser,
) -> SparseTensor:
    """Return a mode for each of the first ``mode_count`` columns, and one for the others."""
    values = numbers.parse_columns(columns[mode_count:])
    variables, rows = np.nonzero(~np.isnan(values))
    if not len(rows):
        raise ValueError("it has no measurements")
    coords, axes, time_zones = [], [], []
    for name, column in zip(names[:mode_count], columns, strict=False):
        cells, codes = factorize_column(column)
        ids = sort_ids([*map(normalize_label, cells)], codes)
        if not ids[0]:  # A blank label sorts first.
            ids, codes = ids[1:], codes - 1
        if count := len({*rows[codes[rows] < 0]}):
            raise ValueError(f"{count:,} rows have a value but no {name}; label or remove them")
        is_declared_text = column.type == arrow.string()  # Text files give dictionary columns.
        axis = (
            create_id_array(ids) if is_declared_text else _parse_ids(ids, numbers.get_mark(), dates)
        )
        if arrow.types.is_duration(column.type):
            axis = axis.astype(f"timedelta64[{column.type.unit}]")
        time_zones.append(find_time_zone(column) if axis.dtype.kind == "M" else None)
        if axis.dtype.kind != "U":
            axis, new_codes = np.unique(axis, return_inverse=True)
            codes = new_codes[codes]
        coords.append(codes[rows])
        axes.append(axis)
    labels = Labels(
        (*names[:mode_count], "variable"),
        (*axes, create_id_array(names[mode_count:])),
        (*time_zones, None),
    )
    coords.append(variables)
    tensor = aggregate_rows(coords, values[variables, rows], labels, aggregate or "sum", "missing")
    if aggregate is None and tensor.nnz < len(rows):
        indices, counts = np.unique(coords, axis=1, return_counts=True)
        cell = ", ".join(
            str(axis[index]) for axis, index in zip(axes, indices[:, counts.argmax()], strict=False)
        )
        raise ValueError(
            f"{counts.max():,} rows measure the cell ({cell}); add the column that tells them "
            f"apart to modes, or set {format_option('aggregate')}, such as to 'mean'"
        )
    return tensor


def _parse_ids(ids: list[str], decimal: str, dates: DateParser) -> HostArray:
    """Return IDs as integers, dates or floats if that keeps them distinct, else as text."""
    if all(map(_INT64.fullmatch, ids)):
        return np.array(ids, np.int64)
    are_dates = is_date(ids[0]) and is_date(ids[-1])
    axis = dates.parse_cells(ids) if are_dates else np.array(parse_labels(tuple(ids), decimal))
    return axis if len(np.unique(axis)) == len(ids) else create_id_array(ids)
