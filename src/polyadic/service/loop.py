"""The loop that every source drives: prefetch, update, write the journal, save, roll back."""

import queue
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from polyadic.io.serialization import load
from polyadic.kernels.arrays import HostArray
from polyadic.service.journal import Journal
from polyadic.stream.corrections import CorrectableTracker
from polyadic.stream.step import Step
from polyadic.stream.tracker import Tracker

_PREFETCH_COUNT = 16
#: Seconds between checks of the clock and of a stop request, while the input is idle.
_POLL_INTERVAL = 0.1
#: Up to this many first slices are discarded if this many more have another shape.
_SHAPE_MARGIN = 3
_END = object()


@dataclass(eq=False)
class TrackingLoop:
    """Updates a tracker, and saves it in one file with the offsets of its input.

    A save happens only in `poll` and after the source returns or raises. At those points the
    source must have recorded in ``state`` exactly the input that the tracker contains.

    Attributes
    ----------
    create_tracker
        Returns a new tracker for the first data, whose labels settle some options.
    state
        The offsets and the journal's state; see `offsets.load_state`.
    is_live
        Whether a slice that the tracker refuses is skipped, instead of ending the run.
    before_save
        Lets a source complete ``state``.
    on_step
        Receives each step, and whether it corrects the past.
    is_save_deferred
        Whether `save` does nothing for now.
    late_count
        How many rows or slices were rejected because the tracker cannot correct its past.
    """

    tracker: Tracker
    create_tracker: Callable[[Any], Tracker]
    state: dict[str, Any]
    journal: Journal
    checkpoint: Path | None
    checkpoint_interval: float
    is_live: bool
    warn: Callable[[str], None]
    stop_event: threading.Event
    before_save: Callable[[], None] = lambda: None
    on_step: Callable[[Step, bool], None] = lambda step, is_correction: None
    is_save_deferred: bool = False
    mask_count: int = 0
    skipped_count: int = 0
    late_count: int = 0
    _has_changes: bool = False
    is_provisional: bool = False
    _save_time: float = field(default_factory=time.monotonic)
    #: The shape, error message and `update` arguments of each slice that may replace the first.
    _candidates: list[tuple[tuple[int, ...], str, Any]] = field(default_factory=list)

    def run(self, track_source: Callable[[TrackingLoop], None]) -> None:
        """Call ``track_source`` with this loop, and save when it ends."""
        try:
            track_source(self)
            self._resolve_candidates(margin=1)
            self._write_journal()
        except ValueError, TypeError, OSError, ImportError:  # These leave the tracker consistent.
            self._resolve_candidates(margin=1)
            with suppress(OSError):
                self._write_journal()
            self.save()
            raise
        self.save()

    def update(
        self,
        data: Any,
        file: str | None = None,
        commit: Callable[[int], None] | None = None,
        span: range | None = None,
        *,
        is_repeat: bool = False,
    ) -> None:
        """Update the tracker, and if it accepts ``data``, call ``commit`` with its first index.

        Given a ``span`` of indices, ``data`` replaces those slices, or is inserted if it is empty.
        ``is_repeat`` marks a slice that is unchanged after `roll_back`, so it gets no second line.
        """
        tracker = self.tracker if self.tracker.slices else self.create_tracker(data)
        span = None if span is not None and span.start == tracker.slices else span
        old_count = tracker.slices
        if tracker.threshold != self.journal.threshold:
            tracker.threshold = self.journal.threshold
        try:
            if span is None:
                step = tracker.update(data, repeat_times=True)
            else:
                assert isinstance(tracker, CorrectableTracker)
                step = tracker.replace_range(span.start, span.stop, data)
        except (ValueError, TypeError) as error:
            name = repr(file) if file else f"slice {old_count if span is None else span.start}"
            message = f"{name}: {error}"
            # If the first slice of a pipe is refused, the options are the likely cause.
            if not self.is_live or not (tracker.slices or file):
                raise ValueError(message) from error
            if 0 < tracker.slices <= _SHAPE_MARGIN and not tracker.ready and span is None:
                shape, mode = data.shape, tracker.time_mode
                shape = shape if isinstance(data, np.ndarray) else shape[:mode] + shape[mode + 1 :]
                self._candidates.append((shape, message, (data, file, commit)))
                self._resolve_candidates(_SHAPE_MARGIN, can_wait=True)
            else:
                self.skip(message)
            return
        if self._candidates:
            self._resolve_candidates(margin=len(self._candidates))
        self.tracker, self._has_changes = tracker, True
        if not self.is_provisional:
            self.state["rollback"] = None
        if span is not None and tracker.slices != old_count:
            shift_indices(self.state, span.stop, span.stop, tracker.slices - old_count)
        if commit:
            commit(step.index)
        self.on_step(step, span is not None)
        if not is_repeat:
            self.journal.add_step(step, file, None if span is None else len(span))

    @property
    def can_correct(self) -> bool:
        """Whether `update` takes a ``span``."""
        return isinstance(self.tracker, CorrectableTracker) and self.tracker.can_replace_slices

    @property
    def can_correct_times(self) -> bool:
        """Whether `find_span` can locate a date or a number."""
        times = self.get_times()
        is_ordered = not self.tracker.slices or (times is not None and times.dtype.kind in "Miuf")
        return self.can_correct and is_ordered

    def get_times(self) -> HostArray | None:
        """Return the time labels of the slices that can be corrected, if they have any."""
        return self.tracker.get_times() if isinstance(self.tracker, CorrectableTracker) else None

    def find_span(self, time: Any) -> range:
        """Return the index of the slice at ``time``, or else the empty range where it belongs."""
        times = self.get_times()
        assert times is not None
        if len(indices := np.flatnonzero(times == time)):
            return range(indices[-1], indices[-1] + 1)
        return range(index := int(np.count_nonzero(times < time)), index)

    def skip(self, description: str, count: int = 1) -> None:
        """Report ``count`` slices or files that are rejected, with the reason."""
        self.skipped_count, self._has_changes = self.skipped_count + count, True
        self.warn(f"skipped {description}")

    def poll(self, *, is_idle: bool = False) -> bool:
        """Write the journal, and save if the interval has elapsed; return False once stopped."""
        is_due = time.monotonic() >= self._save_time + self.checkpoint_interval
        if self.journal.pending and (is_due or is_idle or self.tracker.slices > _SHAPE_MARGIN):
            self._write_journal()
        if is_due and not self._candidates:
            self.save()
        return not self.stop_event.is_set()

    def prefetch[T](self, items: Iterable[T | None], *, drain: bool = False) -> Iterator[T]:
        """Iterate over ``items`` on a thread, and call `poll` between them and while none comes.

        After a stop request, ``drain`` yields the items that were already read, since a pipe
        cannot repeat them. None is not yielded: it lets a waiting iterator be stopped.
        """
        ready: queue.Queue[Any] = queue.Queue(_PREFETCH_COUNT)
        is_closed, is_stopped = threading.Event(), self.stop_event.is_set
        arguments = items, ready, lambda: is_stopped() or is_closed.is_set()
        threading.Thread(None, _read_items, "polyadic-input", arguments, daemon=True).start()
        try:
            while True:
                try:  # Emptying the queue wakes the reader once per batch, not once per item.
                    batch = [ready.get(timeout=_POLL_INTERVAL) for _ in range(ready.qsize() or 1)]
                except queue.Empty:
                    batch = [_END if is_stopped() else None]
                for item in batch:
                    # The signal that stops this process may also truncate its input.
                    if isinstance(item, Exception) and not is_stopped():
                        raise item
                    if item is _END or isinstance(item, Exception):
                        return
                    if item is not None:
                        self._has_changes = True
                        yield item
                    if not self.poll(is_idle=item is None) and not drain:
                        return
        finally:
            is_closed.set()
            with suppress(queue.Empty):  # Unblock the reader, so that it sees `is_closed`.
                while True:
                    ready.get_nowait()

    def begin_provisional_updates(self) -> None:
        """Keep a copy of the tracker, because a later run may extend the slices that follow."""
        self.is_provisional = self._has_changes = True
        if self.checkpoint:
            self.tracker.metadata.pop("track", None)
            with tempfile.TemporaryDirectory() as directory:
                self.tracker.save(path := Path(directory, "rollback.npz"))
                self.state["rollback"] = np.fromfile(path, np.uint8)

    def roll_back(self) -> None:
        """Undo the provisional updates of an earlier run."""
        if (archive := self.state["rollback"]) is not None:
            with tempfile.TemporaryDirectory() as directory:
                archive.tofile(path := Path(directory, "rollback.npz"))
                tracker = load(path)
            if getattr(self.tracker, "grow", False):
                tracker.grow = True
            self.tracker, self.state["rollback"] = tracker, None

    def _resolve_candidates(self, margin: int, *, can_wait: bool = False) -> None:
        """Restart from the candidates if they outnumber the first slices by ``margin``."""
        candidates, tracker = self._candidates, self.tracker
        shapes = {shape for shape, _, _ in candidates}
        if not shapes:
            return
        is_new_shape = len(shapes) == 1 and tracker.layout.shape not in shapes
        if is_new_shape and len(candidates) >= tracker.slices + margin:
            self.skip(
                f"the first {tracker.slices} of the slices: their shape is "
                f"{tracker.layout.shape}, but the next {len(candidates)} have {shapes.pop()}",
                tracker.slices,
            )
            shift_indices(self.state, 0, tracker.slices, 0)
            if len(self.journal.pending) == tracker.slices:
                self.journal.pending.clear()
                self.journal.state["next_index"] = 0
            self._candidates, self.tracker = [], self.create_tracker(candidates[0][2][0])
            for _, _, arguments in candidates:
                self.update(*arguments)
        else:
            keep_count = (len(candidates) if is_new_shape else 1) if can_wait else 0
            if candidates[-1][0] == tracker.layout.shape:
                keep_count = 0
            while len(candidates) > keep_count:
                self.skip(candidates.pop(0)[1])

    def _write_journal(self) -> None:
        if self.journal.pending:
            if self.journal.needs_position:
                self.save()
            self.journal.write_pending()
            self._has_changes = True

    def save(self) -> None:
        """Replace the checkpoint, if anything has changed."""
        if self.checkpoint and self._has_changes and not self.is_save_deferred:
            self.before_save()
            if self.tracker.slices or self.state["events"].get("row_counts"):
                self.journal.save_position()
                self.tracker.metadata["track"] = self.state | {"slice_count": self.tracker.slices}
                self.tracker.save(self.checkpoint)
            self._has_changes = False
        self._save_time = time.monotonic()


def shift_indices(state: dict[str, Any], start: int, stop: int, shift: int) -> None:
    """Forget the recorded slice indices from ``start`` to ``stop``; add ``shift`` to later ones."""
    files = [record for records in state["directories"].values() for record in records.values()]
    for record in (*files, *state["inputs"]):
        if start <= (index := record.get("index", -1)) < stop:
            del record["index"]
        elif index >= stop:
            record["index"] += shift


def _read_items(
    items: Iterable[Any], ready: queue.Queue[Any], is_stopped: Callable[[], bool]
) -> None:
    try:
        for item in items:
            ready.put(item)
            if is_stopped():
                break
        ready.put(_END)
    except Exception as error:
        ready.put(error)
