"""Sources of slices: an array file, and .npy arrays or a wide table on a pipe."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice, takewhile
from typing import Any

import numpy as np

from polyadic.io.contents import FileArray
from polyadic.io.slices import iterate_file_slices
from polyadic.service.loop import TrackingLoop
from polyadic.service.offsets import (
    InputOffset,
    advance_offset,
    compute_checksum,
    compute_value_checksum,
    correct_past_times,
    correct_rewritten_slices,
    get_increasing_times,
    match_input,
    record_checksums,
    record_slice,
)
from polyadic.tensors.coo import SparseTensor

#: A time this many times the largest gap after the others may be mistyped.
_OUTLIER_GAP_RATIO = 100
#: This many unreadable rows before the first readable one indicate another kind of table.
_MAX_INITIAL_ERROR_COUNT = 10


def track_file(
    loop: TrackingLoop, data: FileArray | SparseTensor, mode: int, *, is_table: bool
) -> None:
    """Track the slices along ``mode`` that the checkpoint does not contain.

    The last row of a wide table is provisional, because its writer may not have finished it.
    """
    seek = partial(iterate_file_slices, data, mode)
    times = get_increasing_times(data, mode, allow_numbers=is_table)

    def read_slices(slices: Iterator[Any]) -> Iterator[Any]:
        if isinstance(data, FileArray) and type(data.data) is not np.ndarray:
            return loop.prefetch(slices)
        return takewhile(lambda _: loop.poll(), slices)  # In memory, a thread only adds overhead.

    if times is None or not loop.checkpoint:
        correct_rewritten_slices(loop, seek)
        _track_by_offset(loop, seek(0), seek, read_slices)
        return
    checksums, provisional = loop.state["checksums"], None
    if loop.state["rollback"] is not None and (time := loop.state["provisional_time"]) in times:
        provisional = loop.tracker.slices - 1, time, checksums.pop(str(time), None)
        loop.roll_back()
    start = correct_past_times(loop, data, mode, times)
    for index, part in enumerate(read_slices(seek(start)), start):
        if is_table and index == len(times) - 1:
            loop.begin_provisional_updates()
            loop.state["provisional_time"] = float(times[index])
        key = provisional and (loop.tracker.slices, times[index], compute_value_checksum(part))
        loop.update(part, is_repeat=key is not None and key == provisional)
        record_checksums(loop, [times[index]], [part])


def track_pipe(loop: TrackingLoop, items: Iterator[Any]) -> None:
    """Track each array or table row as one slice, after any replay of earlier inputs."""
    items = loop.prefetch(items, drain=True)
    if isinstance(first := next(items, None), np.ndarray):
        _track_by_offset(loop, chain([first], items), None, iter)
    elif first is not None:
        _track_table_rows(loop, chain([first], items))


def _track_table_rows(loop: TrackingLoop, tables: Iterator[FileArray | str]) -> None:
    """Track rows by their time. One beyond an outlier gap waits until a later row confirms it."""
    latest, largest_gap, unconfirmed = -math.inf, 0.0, None

    def track_row(time: float, row: FileArray) -> None:
        nonlocal latest, largest_gap
        loop.update(row, commit=lambda _: record_checksums(loop, [time], [row]))
        largest_gap, latest = max(largest_gap, time - latest if latest > -math.inf else 0), time

    for table in tables:
        if (
            isinstance(table, str)
            and not loop.tracker.slices
            and loop.skipped_count >= _MAX_INITIAL_ERROR_COUNT
        ):
            raise ValueError(f"{table}; for a table of events, give --modes, --time and --every")
        if isinstance(table, str):
            loop.skip(table)
            continue
        if (times := get_increasing_times(table, 0, allow_numbers=True)) is None:
            loop.skip(
                f"the row {table.labels.get_row_label(0, 0)!r}: its label is not a time",
                len(table.data),
            )
            continue
        is_new = -math.inf < latest < times[0]
        start = 0 if is_new else correct_past_times(loop, table, 0, times)
        for time, row in zip(times[start:], iterate_file_slices(table, 0, start), strict=True):
            if unconfirmed and time < unconfirmed[0]:
                label = unconfirmed[1].labels.get_row_label(0, 0)
                loop.skip(f"the row at {label}: it is far after the others")
            elif unconfirmed and time > unconfirmed[0]:
                track_row(*unconfirmed)
            is_outlier = 0 < _OUTLIER_GAP_RATIO * largest_gap < time - latest
            if not (unconfirmed := (time, row) if is_outlier else None):
                track_row(time, row)
    if unconfirmed:
        track_row(*unconfirmed)


def _track_by_offset(
    loop: TrackingLoop,
    slices: Iterator[Any],
    seek: Callable[[int], Iterator[Any]] | None,
    read_slices: Callable[[Iterator[Any]], Iterator[Any]],
) -> None:
    """Skip the earlier inputs that ``slices`` begin with; ``seek(n)`` restarts at slice ``n``."""
    offsets, position = loop.state["inputs"], 0
    unmatched, offset = offsets.copy(), InputOffset(prefix=[], last=0, count=0, is_finished=False)

    def expects_replay() -> bool:
        return position > 0 or loop.stop_event.is_set()

    while unmatched:
        match, head = match_input(slices, unmatched, expects_replay)
        slices = chain(head, slices)
        if match is None:
            break
        offset, position = match, position + match["count"]
        unmatched.remove(match)
        slices = seek(position - 1) if seek else islice(slices, match["count"] - 1, None)
        if (last := next(slices, None)) is None:
            return
        if compute_checksum(last) != match["last"]:
            raise ValueError(
                "the input begins like one that the checkpoint contains, but its slice "
                f"{position - 1} has changed; give the same data, or start a new checkpoint"
            )
    for data in read_slices(slices):
        loop.update(data)
        if loop.checkpoint:
            advance_offset(offset, data)
            if seek and loop.can_correct:
                record_slice(offset, loop.tracker.slices - 1)
            if offset["count"] == 1:
                offsets.append(offset)
    offset["is_finished"] = not seek and not loop.stop_event.is_set()
