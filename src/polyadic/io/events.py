"""Event tables as sparse tensors."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from polyadic.io.contents import DroppedRowsWarning as DroppedRowsWarning
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.threads import map_parallel

if TYPE_CHECKING:
    from polyadic.io.tables.bins import TimeBins
    from polyadic.io.tables.event_rows import EventParser, EventRows
    from polyadic.tensors.coo import SparseTensor

MAX_BINS = 10_000_000
#: A longer run of empty bins suggests a placeholder date, such as 1970-01-01 or 9999-12-31.
_MAX_EXPECTED_GAP = 5000


def read_events(
    path: Any,
    modes: str | Sequence[str | int],
    value: str | int | None = None,
    time: str | int | None = None,
    every: str | float | None = None,
    *,
    aggregate: str | None = None,
    absent: str | None = None,
    date_order: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> SparseTensor:
    """Count or aggregate the rows of a table in a sparse tensor, with the time mode first.

    Rows may come in any order. One that lacks an ID, a time or a value is dropped, and a
    `DroppedRowsWarning` gives the count.

    Parameters
    ----------
    path : str, path-like or pandas.DataFrame
        Delimited text (compressed too), a Parquet file or directory, a spreadsheet, or a table in
        memory.
    modes : str or sequence of str or int
        The columns whose IDs become modes. IDs stay text, as typed, in natural order. In a table
        without a header, give every column by its index, from 0.
    value : str or int, optional
        The column of numbers to aggregate. Without one, rows are counted.
    time : str or int, optional
        A column of dates or Unix seconds. Times with a zone are binned in UTC.
    every : str or float, optional
        The width of a time bin, such as ``"15min"``, ``"1d"`` or ``"1mo"``. Empty bins are kept.
        A width with no unit bins plain numbers.
    aggregate : {"sum", "mean", "min", "max"}, optional
        How the values in one cell are combined; by default they are summed.
    absent : {"zero", "missing", "raise"}, optional
        The meaning of a cell that has no rows. By default it is zero for a count or a sum, and
        missing for the other aggregates. If ``aggregate`` is not given and no cell has two rows,
        the values may be measurements: that gives a warning, or an error under ``"raise"``.
    date_order : {"dmy", "mdy", "ymd"}, optional
        The order of the fields in dates such as 01/02/2024.
    decimal : {".", ","}, optional
        The decimal mark, for numbers such as 1,234.
    encoding, sheet : str, optional
        The text encoding, and the name of a spreadsheet's sheet.

    Returns
    -------
    SparseTensor

    Examples
    --------
    >>> path = getfixture("tmp_path") / "calls.csv"
    >>> _ = path.write_text("day,agent\\n2024-03-03,007\\n2024-03-01,NA\\n2024-03-03,007\\n")
    >>> X = read_events(path, ["agent"], time="day", every="1d")
    >>> X.labels.coords[1].tolist()
    ['007', 'NA']
    >>> X.to_array()
    array([[0., 1.],
           [0., 0.],
           [2., 0.]])
    """
    from polyadic.io.tables.event_rows import EventParser, create_id_array
    from polyadic.io.tables.sources import open_table_source

    events = EventParser(modes, value, time, every, aggregate, date_order, decimal, absent)
    with open_table_source(path) as source:
        rows = read_event_rows(source, events, sheet, encoding)
        coords, labels = rows.codes, [*map(create_id_array, rows.ids)]
        if events.bins and rows.bins is not None:
            coords = [rows.bins, *coords]
            labels = [_create_time_axis(events.bins, rows.bins), *labels]
        tensor = events.create_tensor(coords, rows.values, labels)
        events.validate_absent(tensor.shape, tensor.nnz, len(coords[0]))
    events.warn_dropped_rows()
    return tensor


def read_event_rows(
    source: Any, events: EventParser, sheet: str | None, encoding: str | None
) -> EventRows:
    """Return the complete rows of a table before aggregation, with IDs in natural order."""
    from polyadic.io.tables.event_rows import sort_ids
    from polyadic.io.tables.sources import read_columns

    label_count = len(events.modes)
    rows = events.parse_rows(
        read_columns(source, events.names, label_count, events.numbers, sheet, encoding)
    )
    if not len(rows.codes[0]):
        raise ValueError(
            events.format_dropped_rows() if events.dropped_counts else "it has no rows of data"
        )
    ids = map_parallel(lambda k: sort_ids(rows.ids[k], rows.codes[k]), range(label_count))
    return replace(rows, ids=ids)


def _create_time_axis(bins: TimeBins, indices: HostArray) -> HostArray:
    """Return the start of every bin from the first to the last, and rebase ``indices`` to 0."""
    first, last = int(indices.min()), int(indices.max())
    if last - first >= MAX_BINS:
        start, end = bins.get_start_times(np.array([first, last]))
        raise ValueError(
            f"its times run from {start} to {end}, which makes {last - first + 1:,} bins, and the "
            f"limit is {MAX_BINS:,}; correct any stray time, or widen the bins"
        )
    indices -= first
    starts = bins.get_start_times(np.arange(first, last + 1))
    if len(starts) > _MAX_EXPECTED_GAP:
        nonempty = np.flatnonzero(np.bincount(indices))
        gap = np.diff(nonempty).argmax()
        before, after = nonempty[gap : gap + 2]
        if after - before > max(_MAX_EXPECTED_GAP, 0.9 * len(starts)):
            warnings.warn(
                f"no row lies between {starts[before]} and {starts[after]}, which leaves "
                f"{after - before - 1:,} bins empty; check for a stray time",
                stacklevel=3,
            )
    return starts
