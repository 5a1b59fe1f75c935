"""A directory in which each file is a slice or a block of slices, followed as files arrive."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from polyadic.io.contents import get_natural_sort_key
from polyadic.io.files import PARQUET_SUFFIXES, SPREADSHEET_SUFFIXES, TABLE_SUFFIXES, open_file
from polyadic.io.formats.coordinates import detect_index_base
from polyadic.io.slices import (
    find_time_mode,
    iterate_file_slices,
    select_slices,
    to_time_block,
    validate_sparse_shape,
)
from polyadic.service.loop import TrackingLoop
from polyadic.service.offsets import (
    UNCORRECTABLE,
    compute_checksum,
    correct_past_times,
    get_increasing_times,
    record_checksums,
)
from polyadic.stream.tracker import Tracker
from polyadic.tensors.coo import SparseTensor

#: Seconds for which a file must be seen unchanged before it is read.
SETTLE_INTERVAL = 0.3
POLL_INTERVAL = 0.1
#: Files that their writer will rename, and files that only describe others.
_IGNORED_SUFFIXES = (".tmp", ".temp", ".part", ".partial", ".crdownload", "~")
_IGNORED_SUFFIXES += (".lock", ".hdr", ".json", ".jsonl", ".md")  # type: ignore[assignment]
#: Truncated text looks complete.
_TEXT_SUFFIXES = {*TABLE_SUFFIXES, ".tns"} - {*SPREADSHEET_SUFFIXES, *PARQUET_SUFFIXES}
_SPARSE_SUFFIXES = (".tns", ".tns.gz")

#: The size and modification time of a file.
type FileStat = list[int]
type Record = dict[str, Any]


@dataclass(eq=False)
class DirectorySource:
    """Tracks each file once, in the natural order of the names that exist at the time.

    The checkpoint has a record of each accepted file: its `FileStat`, checksum and slice count,
    and if it is undated, the tracker's index of its first slice.
    A rejected file has none, so the next run tries it again.

    Attributes
    ----------
    read_file
        Opens a file with the given options, as an array or as a table of events.
    timeout
        Seconds for which an unreadable file may be unchanged, and delay later files, before it is
        skipped. A text file counts as complete once it is unchanged for this long.
    """

    path: Path
    read_file: Callable[..., Any]
    options: dict[str, Any]
    time_axis: int | str | None
    timeout: float
    follow: bool

    def track(self, loop: TrackingLoop) -> None:
        """Track the files that have no record; then, if ``follow``, wait for more."""
        directories = loop.state["directories"]
        # A directory may have moved, so the records of the others are searched too.
        other_records = {name: one for known in directories.values() for name, one in known.items()}
        records = directories.setdefault(str(self.path.resolve()), {})
        self._records, self._last_name = records, max(records, key=_get_sort_key, default="")
        self._sparse_format = loop.state.get("sparse_format", {})
        stats = {name: record["stat"] for name, record in records.items()}
        for name, stat, data in loop.prefetch(self.read_files(stats, loop.checkpoint)):
            if name is None:  # A renamed file keeps its stat, and its checksum will confirm it.
                removed = [records.pop(name) for name in records.keys() - data.keys()]
                by_stat = {str(record["stat"]): record for record in removed}
                for new_name in data.keys() - records.keys():
                    if record := by_stat.get(str(data[new_name])):
                        records[new_name] = record | {"stat": None}
            elif isinstance(data, Exception):
                loop.skip(f"{name!r}: {data}")
            else:
                loop.state["sparse_format"] = self._sparse_format.copy()
                previous = records.get(name) or directories[""].pop(name, {})  # From version 1.
                if not previous and other_records.get(name, {}).get("checksum") == data[1]:
                    previous = other_records.pop(name)
                self._track_file(loop, name, {"stat": stat, "checksum": data[1]}, data[0], previous)

    def read_files(self, stats: dict[str, FileStat], ignored: Path | None) -> Iterator[Any]:
        """Yield (name, stat, content or error) for each file whose stat is not in ``stats``.

        (None, None, listing) comes whenever the set of names has changed, and None while waiting.
        """
        first_seen: dict[str, tuple[FileStat, float]] = {}
        names = set[str]()
        while True:
            start = time.monotonic()
            listing = self._list_files(ignored)
            pause = max(POLL_INTERVAL, 10 * (time.monotonic() - start))
            # An empty directory may be a volume that is not mounted yet, so its records stay.
            yield (None, None, listing) if listing and listing.keys() != names else None
            names = {*listing}
            stats = {name: stats[name] for name in names & stats.keys()} if names else stats
            first_seen = {
                name: first_seen[name] if first_seen.get(name, [None])[0] == stat else (stat, start)
                for name, stat in listing.items()
                if stats.get(name) != stat
            }
            for name in sorted(first_seen, key=_get_sort_key):
                if (content := self._try_read(name, *first_seen[name], names)) is None:
                    break
                stats[name] = listing[name]
                yield name, listing[name], content
            else:
                if not self.follow:
                    return
            time.sleep(pause)

    def _track_file(
        self, loop: TrackingLoop, name: str, record: Record, data: Any, previous: Record
    ) -> None:
        """Track the slices of a file that are new, or differ from its ``previous`` record."""
        mode = find_time_mode(data.labels, self.time_axis)
        length, start, span = data.shape[mode], 0, None
        times, old_count = get_increasing_times(data, mode), previous.get("count", 1)
        record["count"] = length

        def commit(index: int | None = None) -> None:
            self._records[name] = previous | record
            self._last_name = max(self._last_name, name, key=_get_sort_key)
            if times is not None:
                record_checksums(loop, times[start:], iterate_file_slices(data, mode, start))
            elif index is not None and not start:
                self._records[name]["index"] = index

        if record["checksum"] == previous.get("checksum"):
            start = length
        elif times is not None:
            start = correct_past_times(loop, data, mode, times, name)
        elif (index := _find_index(loop, name, previous)) is None:
            span = self._find_insertion(name) if loop.can_correct else None
        elif old_count < length and previous["checksum"] == compute_checksum(
            select_slices(data, mode, slice(old_count))
        ):
            start = old_count
            span = range(index + start, index + start) if loop.can_correct else None
        elif loop.can_correct:
            span = range(index, index + old_count)
        else:
            loop.late_count += length
            loop.skip(f"the new version of {name!r}: {UNCORRECTABLE}")
            start = length
        if start == length:
            commit()
            return
        block = select_slices(data, mode, slice(start, None)) if start else data
        if isinstance(block, SparseTensor) and "modes" not in self.options and loop.tracker.slices:
            block = _pad_to_tracker(block, mode, loop.tracker)
        loop.update(block, name, commit, span)

    def _find_insertion(self, name: str) -> range | None:
        """Return where an out-of-order file belongs, or None if its name does not show that.

        The names must differ only in numbers, and its two neighbours must be adjacent in the model.
        """
        key, last_name = _get_sort_key(name), self._last_name
        if (
            key >= _get_sort_key(last_name)
            or len({re.sub(r"\d+", "", n) for n in (name, last_name)}) > 1
        ):
            return None
        records = {_get_sort_key(n): one for n, one in self._records.items() if "index" in one}
        before = max((other for other in records if other < key), default=None)
        after = min((other for other in records if other > key), default=None)
        index = 0 if before is None else records[before]["index"] + records[before]["count"]
        return range(index, index) if after and records[after]["index"] == index else None

    def _list_files(self, ignored: Path | None) -> dict[str, FileStat]:
        listing, ignored = {}, ignored and ignored.resolve()
        ignored_name = ignored.name if ignored and ignored.parent == self.path.resolve() else None
        with os.scandir(self.path) as entries:
            for entry in entries:
                name = entry.name
                is_hidden = name.startswith((".", "~$")) or name.lower().endswith(_IGNORED_SUFFIXES)
                if not is_hidden and name != ignored_name and entry.is_file():
                    with suppress(FileNotFoundError):
                        listing[name] = _get_file_stat(entry)
        return listing

    def _try_read(self, name: str, stat: FileStat, seen_time: float, names: set[str]) -> Any:
        """Return a file's block and checksum, its error, or None if it may be unfinished."""
        path, unchanged_seconds = self.path / name, time.monotonic() - seen_time
        is_recent = max(unchanged_seconds, time.time() - stat[1] / 1e9) < self.timeout
        is_text = path.suffix.lower() in _TEXT_SUFFIXES
        if unchanged_seconds < SETTLE_INTERVAL or (is_recent and is_text):
            return None
        try:
            is_sparse = name.lower().endswith(_SPARSE_SUFFIXES)
            data = self._read_sparse(path, names) if is_sparse else self._read(path)
            block = to_time_block(data, self.time_axis, name)
            content = block, compute_checksum(block)
            return content if _get_file_stat(path) == stat else None
        except (ValueError, TypeError, OSError) as error:
            return None if is_recent and _may_be_unfinished(path) else error

    def _read(self, path: Path) -> Any:
        """Open a file. A table without ``modes`` is a dated wide table, or else one matrix."""
        if "modes" in self.options or path.suffix.lower() not in TABLE_SUFFIXES:
            return self.read_file(path, **self.options)
        with suppress(ValueError):
            if get_increasing_times(table := open_file(path, **self.options), 0) is not None:
                return table
        return open_file(path, kind="samples.read_sample", **self.options)

    def _read_sparse(self, path: Path, names: set[str]) -> Any:
        """Open sparse text with the index base, and at least the shape, of the first listing."""
        if not self._sparse_format:
            paths = [self.path / name for name in names if name.lower().endswith(_SPARSE_SUFFIXES)]
            base = detect_index_base(paths, self.options.get("encoding"))
            options, shapes = {"index_base": base} | self.options, []
            for other in paths:
                with suppress(ValueError, OSError):
                    shapes.append(validate_sparse_shape(open_file(other, **options)))
            shape = [*map(max, zip(*shapes, strict=False))]
            self._sparse_format = {"index_base": options["index_base"], "shape": shape}
        data = open_file(path, **{"index_base": self._sparse_format["index_base"]} | self.options)
        if not isinstance(data, SparseTensor) or data.ndim != len(self._sparse_format["shape"]):
            return data
        shape = [*map(max, self._sparse_format["shape"], validate_sparse_shape(data), strict=True)]
        return SparseTensor(data.coords, data.values, shape)


def _get_sort_key(name: str) -> tuple[Any, ...]:
    return get_natural_sort_key(Path(name)), name


def _find_index(loop: TrackingLoop, name: str, record: Record) -> int | None:
    """Return the index of the first slice of a tracked file: as recorded, or else by its label."""
    times = loop.get_times()
    if record and "index" not in record and times is not None and times.dtype.kind == "U":
        return next(iter(loop.find_span(name)), None)
    return record.get("index")


def _pad_to_tracker(data: SparseTensor, mode: int, tracker: Tracker) -> SparseTensor:
    """Reconcile a shape that sparse text only implies: pad it, or let the tracker grow."""
    known = np.insert(tracker.layout.shape, mode, 1)
    if len(known) != data.ndim:
        return data
    shape = np.maximum(known, data.shape)
    if (shape > known).any() and hasattr(tracker, "grow"):
        tracker.grow = True
    return SparseTensor(data.coords, data.values, shape.tolist(), data.labels)


def _get_file_stat(file: Path | os.DirEntry[str]) -> FileStat:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def _may_be_unfinished(path: Path) -> bool:
    """Whether more bytes could make a file readable. Only .npy shows that in its first bytes."""
    magic = np.lib.format.MAGIC_PREFIX
    with suppress(OSError), path.open("rb") as file:
        return path.suffix.lower() != ".npy" or magic.startswith(file.read(len(magic)))
    return True
