"""Long tables of measurements as dense labelled arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from polyadic.checks import validate_choice
from polyadic.io.contents import FileArray

if TYPE_CHECKING:
    import xarray

    from polyadic.tensors.coo import SparseTensor


def read_table(
    source: Any,
    modes: str | Sequence[str | int],
    value: str | int | Sequence[str | int],
    *,
    aggregate: str | None = None,
    date_order: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> xarray.DataArray:
    """Pivot a table with a row per measurement into an array, with NaN where unmeasured.

    Parameters
    ----------
    source : str, path-like or pandas.DataFrame
        Delimited text, Parquet, a spreadsheet, or a table in memory.
    modes : str or sequence of str or int
        The columns whose labels become modes, in natural order. Numbers and dates are parsed
        unless that would alter a label, as it would ``007``.
    value : str, int or sequence of them
        The column of measurements. A sequence of columns becomes a last mode, ``variable``.
    aggregate : {"sum", "mean", "min", "max"}, optional
        How several measurements of one cell are combined. By default they are an error.
    date_order, decimal, encoding, sheet : str, optional
        As in `read_events`.

    Returns
    -------
    xarray.DataArray

    Examples
    --------
    >>> import pandas
    >>> table = pandas.DataFrame({"site": ["a", "a", "b"], "week": [2, 10, 2], "ph": [7, 6, 8]})
    >>> read_table(table, ["site", "week"], "ph").values
    array([[ 7.,  6.],
           [ 8., nan]])
    """
    from polyadic.io.labelled import to_data_array

    tensor = read_measurements(
        source, modes, value, aggregate, date_order, decimal, encoding, sheet
    )
    name = str(value) if isinstance(value, str | int) else None
    return to_data_array(FileArray(tensor.to_array(), tensor.labels, name))


def read_measurements(
    source: Any,
    modes: str | Sequence[str | int],
    value: str | int | Sequence[str | int],
    aggregate: str | None = None,
    date_order: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> SparseTensor:
    """Return the array of `read_table` as a sparse tensor whose absent cells are missing."""
    from polyadic.io.tables.dates import DateParser
    from polyadic.io.tables.event_rows import AGGREGATES
    from polyadic.io.tables.numbers import NumberParser
    from polyadic.io.tables.pivot import pivot_columns
    from polyadic.io.tables.sources import open_table_source, read_columns

    dims = [str(mode).strip() for mode in (modes.split(",") if isinstance(modes, str) else modes)]
    has_variable_mode = not isinstance(value, str | int)
    names = [*dims, *map(str, np.atleast_1d(value))]
    if not 0 < len(dims) < len(names) == len({*names}):
        raise ValueError(f"modes and value must each name columns, and each column once: {names}")
    validate_choice("aggregate", aggregate or "sum", AGGREGATES)
    numbers, dates = NumberParser(decimal), DateParser(date_order)
    with open_table_source(source) as table:
        columns = read_columns(table, names, len(dims), numbers, sheet, encoding)
        tensor = pivot_columns(names, columns, len(dims), aggregate, numbers, dates)
    return tensor if has_variable_mode else tensor[(*[slice(None)] * len(dims), 0)]
