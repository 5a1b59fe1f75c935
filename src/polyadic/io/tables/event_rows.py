"""Parsing and aggregation of the rows of an event table, for files and live feeds."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress
from math import prod

import numpy as np

from polyadic.checks import require_memory, validate_choice
from polyadic.io.contents import AmbiguousError, DroppedRowsWarning, format_option
from polyadic.io.tables.arrow import Column, factorize_column, get_time_zone
from polyadic.io.tables.bins import NO_BIN, TimeBins
from polyadic.io.tables.dates import DateParser
from polyadic.io.tables.numbers import NumberParser
from polyadic.io.tables.text import get_natural_key, normalize_label
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.sorting import CHUNK_ENTRIES, find_run_starts, split_entries
from polyadic.kernels.threads import map_parallel
from polyadic.model.labels import Labels
from polyadic.tensors.coo import SparseTensor

AGGREGATES = ("sum", "mean", "min", "max")
_INTEGER = re.compile(r"-?[0-9]{1,40}")


@dataclass
class EventRows:
    """Parsed events: the ID of row ``i`` in mode ``k`` is ``ids[k][codes[k][i]]``.

    ``times`` are int64 microseconds, or floats if the bins have no unit.
    """

    ids: list[list[str]]
    codes: list[HostArray]
    bins: HostArray | None = None
    values: HostArray | None = None
    times: HostArray | None = None

    def select_rows(self, mask: HostArray) -> EventRows:
        """Return the rows that ``mask`` selects."""
        arrays = (None if a is None else a[mask] for a in (self.bins, self.values, self.times))
        return EventRows(self.ids, [codes[mask] for codes in self.codes], *arrays)


class EventParser:
    """Parses and aggregates the columns of one table, and counts the rows that it drops.

    The parameters are those of `read_events`. Set ``keep_times`` to fill in the rows' ``times``.
    """

    def __init__(
        self,
        modes: str | Sequence[str | int],
        value: str | int | None,
        time: str | int | None,
        every: str | float | None,
        aggregate: str | None,
        date_order: str | None,
        decimal: str | None,
        absent: str | None = None,
    ) -> None:
        modes = modes.split(",") if isinstance(modes, str) else modes
        self.modes = [str(mode).strip() for mode in modes]
        self.time, self.value = (None if name is None else str(name) for name in (time, value))
        self.names = [name for name in (*self.modes, self.time, self.value) if name is not None]
        self.dims = tuple(name for name in (self.time, *self.modes) if name is not None)
        self.aggregate = validate_choice("aggregate", aggregate or "sum", AGGREGATES)
        if len(self.dims) < 2 or "" in self.names or len(set(self.names)) < len(self.names):
            raise ValueError(
                f"name two or more modes, time included, and each column once: {self.names}"
            )
        if (time is None) != (every is None) or (time is None and date_order):
            raise ValueError(
                f"{format_option('time')} and {format_option('every')} go together, "
                "as in every='1h'"
            )
        if value is None and self.aggregate != "sum":
            raise ValueError(
                f"{format_option('aggregate')} needs a {format_option('value')} column"
            )
        self._raises_if_ambiguous = absent == "raise"
        absent = None if self._raises_if_ambiguous else absent
        self._may_be_ambiguous = value is not None and not (aggregate or absent)
        default = "zero" if self.aggregate == "sum" else "missing"
        self.absent = validate_choice("absent", absent or default, ("zero", "missing"))
        self.numbers = NumberParser(decimal)
        self.bins = None if every is None else TimeBins(every, DateParser(date_order), self.numbers)
        self.keep_times = False
        self.time_zone: str | None = None
        self.dropped_counts: Counter[str] = Counter()
        self.row_count = 0

    def parse_rows(self, columns: list[Column]) -> EventRows:
        """Parse the columns, which are in the order of ``names``, and drop incomplete rows."""
        rows = EventRows([], [])
        missing_masks: dict[str, HostArray] = {}
        for name, column in zip(self.modes, columns, strict=False):
            with _name_column_in_errors(name):
                cells, codes = factorize_column(column)
            ids = [normalize_label(cell) for cell in cells]
            rows.ids.append(ids)
            rows.codes.append(codes)
            if "" in ids:
                missing_masks[name] = np.array([not label for label in ids])[codes]
        if self.bins and self.time:
            self.time_zone = get_time_zone(columns[len(self.modes)])
            with _name_column_in_errors(self.time):
                times = self.bins.parse_times(columns[len(self.modes)])
                if self.keep_times:
                    rows.times = times.astype(np.int64 if self.bins.unit else float)
                rows.bins = self.bins.convert_to_indices(times)
            missing_masks[self.time] = rows.bins == NO_BIN
        if self.value:
            with _name_column_in_errors(self.value):
                rows.values = self.numbers.parse_column(columns[-1])
            missing_masks[self.value] = np.isnan(rows.values)
        is_kept = np.ones(len(columns[0]), bool)
        if len(missing_masks) == len(self.names):  # A row of only delimiters is a blank line.
            is_kept = ~np.logical_and.reduce(list(missing_masks.values()))
        self.row_count += int(np.count_nonzero(is_kept))
        for name, mask in missing_masks.items():
            self.dropped_counts += Counter(
                {f"with no {name}": int(np.count_nonzero(mask & is_kept))}
            )
            is_kept &= ~mask
        return rows if is_kept.all() else rows.select_rows(is_kept)

    def format_dropped_rows(self) -> str:
        """Return how many rows were dropped, and why."""
        causes = ", ".join(f"{count:,} {cause}" for cause, count in self.dropped_counts.items())
        return f"dropped {self.dropped_counts.total():,} of {self.row_count:,} rows: {causes}"

    def warn_dropped_rows(self) -> None:
        """Warn if any row was dropped."""
        if self.dropped_counts:
            warnings.warn(self.format_dropped_rows(), DroppedRowsWarning, stacklevel=3)

    def validate_absent(self, shape: Sequence[int], cell_count: int, row_count: int) -> None:
        """Warn or raise if the values may be measurements, whose absent cells are not zeros.

        ``cell_count`` is the number of distinct cells among the table's ``row_count`` rows.
        """
        if self._may_be_ambiguous and row_count == cell_count < prod(shape):
            message = (
                f"{prod(shape) - cell_count:,} of {prod(shape):,} cells have no row, and no cell "
                f"has two; set {format_option('absent')} to 'missing' if {self.value!r} holds "
                "measurements, or to 'zero' if it holds counts or totals"
            )
            if self._raises_if_ambiguous:
                raise AmbiguousError(message)
            warnings.warn(f"{message} (the default)", stacklevel=3)

    def create_tensor(
        self, coords: Sequence[HostArray], values: HostArray | None, rows: Sequence[HostArray]
    ) -> SparseTensor:
        """Aggregate the events at ``coords``, in a tensor whose row labels are ``rows``."""
        labels = Labels(self.dims, tuple(rows), (self.time_zone, *[None] * (len(rows) - 1)))
        return aggregate_rows(coords, values, labels, self.aggregate, self.absent)


def aggregate_rows(
    coords: Sequence[HostArray],
    values: HostArray | None,
    labels: Labels,
    aggregate: str,
    absent: str,
) -> SparseTensor:
    """Combine the values in each cell, or count the rows if ``values`` is None."""
    shape = tuple(np.size(rows) for rows in labels.coords if rows is not None)
    create_tensor = partial(SparseTensor, shape=shape, labels=labels, absent=absent)
    if values is None or aggregate == "sum":
        return create_tensor(*_sum_duplicates(coords, values, shape))
    counts = create_tensor(*_sum_duplicates(coords, None, shape))
    if aggregate == "mean":
        sums = create_tensor(*_sum_duplicates(coords, values, shape))
        return create_tensor(counts.coords, sums.values / counts.values)
    starts = (np.cumsum(counts.values) - counts.values).astype(np.int64)
    ufunc = np.minimum if aggregate == "min" else np.maximum
    return create_tensor(counts.coords, ufunc.reduceat(values[np.lexsort(coords[::-1])], starts))


def sort_ids(ids: list[str], codes: HostArray) -> list[str]:
    """Return the IDs that occur, in natural order, and renumber ``codes`` in place."""
    is_used = np.zeros(len(ids), bool)
    for span in split_entries(len(codes)):
        is_used[codes[span]] = True
        if len(ids) < CHUNK_ENTRIES and is_used.all():
            break
    sorted_ids = sorted({*compress(ids, is_used.tolist())})  # This breaks ties, as of 007 and 7.
    sorted_ids.sort(key=int if all(map(_INTEGER.fullmatch, sorted_ids)) else get_natural_key)
    indices = {name: index for index, name in enumerate(sorted_ids)}
    new_codes = np.array([indices.get(name, 0) for name in ids], np.int32)
    for span in split_entries(len(codes)):
        codes[span] = new_codes.take(codes[span])
    return sorted_ids


def create_id_array(ids: Sequence[str]) -> HostArray:
    """Return IDs as a fixed-width string array, if that fits in memory."""
    size = 4 * len(ids) * max(map(len, ids), default=0)
    require_memory(size, "labelling a mode", "choose a column of short IDs")
    return np.array(ids, dtype=str)


def _sum_duplicates(
    coords: Sequence[HostArray], weights: HostArray | None, shape: tuple[int, ...]
) -> tuple[Sequence[HostArray], HostArray]:
    """Sum the events in each cell where that is faster than leaving it to `SparseTensor`."""
    event_count, cell_count = len(coords[0]), prod(shape)
    is_dense = cell_count <= 2 * event_count
    if not is_dense and (weights is not None or cell_count >= 2**63 or not event_count):
        return coords, np.ones(event_count) if weights is None else weights
    keys = np.empty(event_count, np.int64)

    def ravel_span(span: slice) -> None:
        keys[span] = np.ravel_multi_index([codes[span] for codes in coords], shape)

    map_parallel(ravel_span, split_entries(event_count))
    if is_dense:
        sums = map_parallel(
            partial(np.bincount, keys), [None] if weights is None else [None, weights]
        )
        keys = np.flatnonzero(sums[0] > 0)
        return _unravel_keys(keys, shape), sums[-1][keys]
    keys.sort()
    starts = np.flatnonzero(find_run_starts([keys]))
    return _unravel_keys(keys.take(starts), shape), np.diff(starts, append=event_count)


def _unravel_keys(keys: HostArray, shape: tuple[int, ...]) -> list[HostArray]:
    """Return ``np.unravel_index(keys, shape)`` as int32, computed in parallel."""
    coords = np.empty((len(shape), len(keys)), np.int32)

    def unravel_span(span: slice) -> None:
        remaining = keys[span]
        for mode in reversed(range(len(shape))):
            quotient = remaining // shape[mode]
            coords[mode, span], remaining = remaining - quotient * shape[mode], quotient

    map_parallel(unravel_span, split_entries(len(keys)))
    return list(coords)


@contextmanager
def _name_column_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        error_type = AmbiguousError if isinstance(error, AmbiguousError) else ValueError
        raise error_type(f"in column {name!r}, {error}") from None
    except NotImplementedError as error:
        raise ValueError(f"column {name!r} is of the wrong type: {error}") from None
