"""The service's state in a checkpoint, and the detection of slices that it already contains.

An input is identified by its content, not by its name. So a file may move or grow, and a pipe
may either replay its stream or continue it.
"""

import operator
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NotRequired, TypedDict

import numpy as np

from polyadic.io.contents import FileArray
from polyadic.io.slices import iterate_file_slices
from polyadic.kernels.arrays import HostArray
from polyadic.service.loop import TrackingLoop, shift_indices
from polyadic.stream.tracker import Tracker
from polyadic.tensors.coo import SparseTensor

#: This many distinct slices or rows are taken as proof that two inputs are the same.
MIN_DISTINCT_COUNT = 4
UNCORRECTABLE = "the model is past that time, and this tracker cannot correct it"
#: The checksums of single slices that are kept; more if a changed slice can be corrected.
_MAX_CHECKSUM_COUNT, _MAX_CORRECTABLE_COUNT = 1000, 100_000
#: A rewritten file has an unchanged slice among this many first ones.
_PROBE_COUNT = 32


class InputOffset(TypedDict):
    """The checksums of an input's first slices and of its last, and the number of its slices."""

    prefix: list[int]
    last: int
    count: int
    #: Whether it was a pipe that reached its end.
    is_finished: bool
    #: Of a file: the tracker's index of its first slice, and the checksums of those that follow it.
    index: NotRequired[int]
    checksums: NotRequired[list[int]]


def load_state(tracker: Tracker) -> dict[str, Any]:
    """Remove and return the service's part of ``tracker.metadata``, migrated from version 1."""
    saved: dict[str, Any] = tracker.metadata.pop("track", {})
    if "version" in saved:
        if saved["slice_count"] != tracker.slices:  # A rollback would undo a caller's own updates.
            saved["rollback"], events = None, saved["events"]
            if reported := events.get("reported"):
                events["next_bin"] = max(events["next_bin"], max(map(int, reported)) + 1)
        if saved["slice_count"] > tracker.slices:
            shift_indices(saved, 0, saved["slice_count"], 0)
            saved["journal"]["next_index"] = tracker.slices
        return saved
    state: dict[str, Any] = {"version": 2, "settings": saved.get("settings"), "rollback": None}
    state |= {"journal": {}, "inputs": [], "checksums": {}, "directories": {"": {}}, "events": {}}
    bookmarks = saved.get("bookmarks", {})
    for key, value in bookmarks.items():
        if key.startswith("input "):
            prefix = value.pop("opening")
            state["inputs"].append(value | {"prefix": prefix, "is_finished": False})
        elif key.startswith("file "):
            state["directories"][""][key[5:]] = {"stat": value[0], "checksum": value[1]}
    if "time" in bookmarks:
        times = [bookmarks["first"], bookmarks["time"]]
        state["events"] = {"unchecked_times": times, "absent": tracker.absent}
    return state


def compute_checksum(data: Any) -> int:
    """Return the CRC-32 of the cells of an array, a `FileArray` or a sparse tensor."""
    if isinstance(data, SparseTensor):
        return zlib.crc32(data.values.tobytes(), zlib.crc32(data.coords.tobytes()))
    cells = data.data if isinstance(data, FileArray) else data
    return zlib.crc32(np.ascontiguousarray(cells).reshape(-1).view(np.uint8).data)


def match_input(
    slices: Iterator[Any], offsets: list[InputOffset], expects_replay: Callable[[], bool]
) -> tuple[InputOffset | None, list[Any]]:
    """Return the offset whose prefix ``slices`` begin with, and the slices read to decide that.

    Constant slices prove nothing. Unless ``expects_replay()``, they match only the whole of an
    input that may be unfinished.
    """
    match, head, is_constant = None, list[Any](), not expects_replay()
    for index, data in enumerate(slices):
        head.append(data)
        checksum, cells = compute_checksum(data), _get_cells(data).ravel()
        is_constant = is_constant and cells.tobytes() == cells[:1].tobytes() * len(cells)
        offsets = [offset for offset in offsets if offset["prefix"][index] == checksum]
        for offset in offsets:
            if len(offset["prefix"]) == index + 1 and not (is_constant and offset["is_finished"]):
                match = offset
        if not (offsets := [offset for offset in offsets if len(offset["prefix"]) > index + 1]):
            return match, head
    is_replay = head and (not is_constant or expects_replay())
    return match or (offsets[0] if is_replay else None), head


def advance_offset(offset: InputOffset, data: Any) -> None:
    """Count one more slice of an input."""
    prefix, checksum = offset["prefix"], compute_checksum(data)
    if len(prefix) < _MAX_CHECKSUM_COUNT and len(set(prefix)) < MIN_DISTINCT_COUNT:
        prefix.append(checksum)
    offset["last"], offset["is_finished"] = checksum, False
    offset["count"] += 1


def record_slice(offset: InputOffset, index: int) -> None:
    """Keep the checksum of a file's latest slice, while its slices are consecutive in the model."""
    if offset["count"] == 1:
        offset["index"], offset["checksums"] = index, []
    checksums = offset.get("checksums", [])
    is_consecutive = offset["count"] - 1 == len(checksums) == index - offset.get("index", index + 1)
    if is_consecutive and len(checksums) < _MAX_CORRECTABLE_COUNT:
        checksums.append(offset["last"])


def correct_rewritten_slices(loop: TrackingLoop, seek: Callable[[int], Iterator[Any]]) -> None:
    """If most slices of an undated file repeat an earlier file, replace those that differ."""
    offsets = [offset for offset in loop.state["inputs"] if "index" in offset]
    head = [*map(compute_checksum, islice(seek(0), _PROBE_COUNT))] if offsets else []
    for offset in offsets:
        known = offset["checksums"]
        if not any(map(operator.eq, head, known, strict=False)):
            continue
        checksums = [*map(compute_checksum, islice(seek(0), len(known)))]
        unchanged = {new for new, old in zip(checksums, known, strict=False) if new == old}
        if len(unchanged) < MIN_DISTINCT_COUNT or 2 * len(unchanged) <= len({*known}):
            continue
        changed = [k for k, checksum in enumerate(checksums) if checksum != known[k]]
        for position, data in enumerate(islice(seek(0), max(changed, default=-1) + 1)):
            if checksums[position] != known[position]:
                index = offset["index"] + position
                loop.update(data, span=range(index, index + 1))
                known[position] = checksums[position]
                offset["prefix"][: len(known)] = known[: len(offset["prefix"])]
                offset["last"] = known[-1] if offset["count"] == len(known) else offset["last"]
        return


def get_increasing_times(
    data: FileArray | SparseTensor, mode: int, *, allow_numbers: bool = False
) -> HostArray | None:
    """Return the labels of ``mode`` as floats, if they are strictly increasing dates."""
    labels = data.labels.coords[mode]
    if labels is None or labels.dtype.kind not in ("Miuf" if allow_numbers else "M"):
        return None
    times = _to_floats(labels)
    return times if (np.diff(times, prepend=-np.inf) > 0).all() else None


def record_checksums(loop: TrackingLoop, times: Iterable[float], slices: Iterable[Any]) -> None:
    """Store the checksum of the slice at each time, and keep only the most recent ones."""
    checksums = loop.state["checksums"]
    for time, data in zip(times, slices, strict=False):
        checksums[str(time)] = compute_value_checksum(data)
        if len(checksums) > (_MAX_CORRECTABLE_COUNT if loop.can_correct else _MAX_CHECKSUM_COUNT):
            del checksums[next(iter(checksums))]


def correct_past_times(
    loop: TrackingLoop,
    data: FileArray | SparseTensor,
    mode: int,
    times: HostArray,
    file: str | None = None,
) -> int:
    """Return the index of the first slice after the tracker's last time.

    An earlier slice is a replay, unless it is new or has changed. Then it corrects the tracker, or
    is reported if that is not possible.
    """
    tracker, checksums = loop.tracker, loop.state["checksums"]
    labels = tracker.history.times if tracker.slices else None
    known = checked = np.array([*map(float, checksums)])
    if labels is not None and labels.dtype.kind in "Miuf":
        known = np.concatenate([checked, _to_floats(labels)])
    start = int(times.searchsorted(known.max(initial=-np.inf), "right"))
    must_read = np.isin(times[:start], checked) | ~np.isin(times[:start], known)
    if not tracker.keep_history and start and (count := times.searchsorted(known.min())):
        loop.warn(f"ignored {count:,} slices that are older than the checkpoint's checksums")
        must_read[:count] = False
    first, late_indices = int(np.append(must_read, True).argmax()), []
    expected = checksums.copy()
    for index, part in zip(
        range(first, start), iterate_file_slices(data, mode, first), strict=False
    ):
        if must_read[index] and expected.get(str(times[index])) != compute_value_checksum(part):

            def commit(_: int, time: float = times[index], part: Any = part) -> None:
                record_checksums(loop, [time], [part])

            if loop.can_correct_times:
                loop.update(part, file, commit, loop.find_span(part.labels.coords[mode][0]))
            else:
                late_indices.append(index)
                commit(index)
    if count := len(late_indices):
        label = data.labels.get_row_label(mode, late_indices[0])
        loop.late_count += count
        loop.skip(f"{count:,} new or changed slices from {label}: {UNCORRECTABLE}", count)
    return start


def compute_value_checksum(data: Any) -> int:
    """Return a checksum that ignores NaN and cell order, which a new table column changes."""
    cells = _get_cells(data)
    cells = cells.astype(complex if cells.dtype.kind == "c" else float, copy=False)
    bits = cells[~np.isnan(cells)].view(np.uint64)
    return int((((bits >> 32) ^ bits) ** 3).sum())  # A plain sum would equate 1, 4 and 2, 2.


def _get_cells(data: Any) -> HostArray:
    return data.values if isinstance(data, SparseTensor) else np.asarray(data)


def _to_floats(labels: HostArray) -> HostArray:
    """Return numbers as they are, and dates in microseconds."""
    if labels.dtype.kind == "M":
        return np.where(np.isnat(labels), np.nan, labels.astype("datetime64[us]").view(np.int64))
    return labels.astype(np.float64)
