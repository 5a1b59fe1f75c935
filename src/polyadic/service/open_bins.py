"""Time bins, from the arrival of their rows until they are in the model or rejected."""

import math
from collections import Counter
from typing import Any

import numpy as np

from polyadic.io.contents import AmbiguousError, format_option
from polyadic.io.tables.bins import NO_BIN
from polyadic.io.tables.event_rows import EventParser, EventRows, create_id_array
from polyadic.kernels.arrays import HostArray
from polyadic.service.loop import TrackingLoop
from polyadic.service.replays import append_boundary, compute_row_keys
from polyadic.service.row_store import BinState, RowStore
from polyadic.service.watermark import OUTLIER_CONFIRMATION_COUNT, OUTLIER_GAP_RATIO

CLOSED = "in closed time bins that cannot be corrected"
#: A gap of up to this many bins is tracked slice by slice, and a longer one in blocks.
_MAX_SHORT_GAP = 100
_MAX_BLOCK_LENGTH, _MAX_BLOCK_CELLS = 1024, 2**22
#: A longer gap gets no empty slices, which would only fill the history.
_MAX_GAP = 1_000_000
#: In a short input, a gap below about this many bins is never an outlier.
_MIN_OUTLIER_GAP = 500


class OpenBins:
    """Groups rows by bin, passes each closed bin to the loop, and corrects it after late rows.

    Attributes
    ----------
    rejected
        The number of rows rejected in this run, by reason.
    unchecked_count
        The number of rows that were taken for a replay without a comparison.
    """

    def __init__(self, loop: TrackingLoop, events: EventParser, state: BinState) -> None:
        assert events.bins is not None
        self.loop, self.events, self.bins, self.state = loop, events, events.bins, state
        self.rejected, self.unchecked_count = Counter[str](), 0
        self.can_correct = loop.can_correct_times
        self._store = RowStore(state, retains_rows=self.can_correct)
        self._unchecked_range = state.unchecked_range or [0, -1]
        self._reported_bin = max(map(int, state.reported), default=NO_BIN)
        #: The bin of the input's first row, which a replay may have entered in the middle.
        self._leading_bin: int | None = None
        self._is_whole_table = False
        self._labels = self._get_tracker_ids()
        self._sizes = np.array([*map(len, self._labels)])
        self._indices = [
            {text: index for index, text in enumerate(dict.fromkeys([*known.tolist(), *new]))}
            for known, new in zip(
                self._labels, state.new_ids or [[]] * len(self._labels), strict=True
            )
        ]

    def add_rows(self, rows: EventRows, path: str | None = None) -> None:
        """Add rows to their bins. The slices of a whole table at ``path`` have all its IDs."""
        assert rows.bins is not None
        if not len(bins := rows.bins):
            return
        table = np.empty((2 + len(rows.codes), len(bins)), np.int64)
        table[0] = compute_row_keys(rows) if self.loop.checkpoint else 0
        table[1].view(np.float64)[:] = 1 if rows.values is None else rows.values
        for column, indices, ids, codes in zip(
            table[2:], self._indices, rows.ids, rows.codes, strict=True
        ):
            lookup = np.array([indices.get(text, -1) for text in ids])
            is_new = lookup[codes] < 0
            is_new &= self.can_correct or bins >= self.state.next_bin
            used, first_rows = np.unique(codes[is_new], return_index=True)
            for code in (used if path else used[first_rows.argsort()]).tolist():
                lookup[code] = indices.setdefault(ids[code], len(indices))
            column[:] = lookup[codes]
        if (np.diff(bins) < 0).any():
            order = np.argsort(bins, kind="stable")
            bins, table = bins[order], table[:, order]
        starts = np.flatnonzero(np.diff(bins, prepend=bins[0] - 1))
        for number, part in zip(bins[starts].tolist(), np.split(table.T, starts[1:]), strict=True):
            self._store.add_part(number, part)
        self._leading_bin = int(bins[0]) if self._leading_bin is None else self._leading_bin
        if path:
            self._sizes, self._is_whole_table = np.array([*map(len, self._indices)]), True
            self._infer_absent(np.stack([bins, *table[2:]]), table[1].view(np.float64), 0)
            if self.can_correct:
                self._store.detect_rewrite(path)
            self.state.path = path

    def close_bins(self, stop: int) -> None:
        """Close the bins before ``stop`` and correct closed ones, until the loop is stopped."""
        self._detect_replay()
        if stop > self._store.resumed_bin:
            self._resolve_unterminated_rows()
        self._track_open_bins(stop)
        # Until the input passes the checkpoint's last bin, more rows may show that it is a replay.
        self._revise_closed_bins(stop, can_wait=stop <= self._store.resumed_bin)

    def can_defer(self, number: int, first_open_bin: int, first_bin: int = NO_BIN) -> bool:
        """Return whether `finish` can take an unterminated row of the bin ``number``."""
        is_closed = first_bin <= number < max(first_open_bin, self.state.next_bin)
        can_grow = hasattr(self.loop.tracker, "grow")
        return bool(self.loop.checkpoint and can_grow and (self.can_correct or not is_closed))

    def finish(self, confirmed_bin: int, unterminated: EventRows | None = None) -> None:
        """Track the open bins provisionally, except isolated ones after ``confirmed_bin``.

        The ``unterminated`` row is provisional in any bin, and so are its IDs.
        """
        state, store = self.state, self._store
        self._detect_replay()
        self._resolve_unterminated_rows()
        if state.next_bin == NO_BIN and store.pending and not self.loop.stop_event.is_set():
            self._start(math.inf)
        self._count_open_rows()
        self._revise_closed_bins(math.inf, can_wait=False)  # It reads `has_overlap`, as set above.
        row_counts = self._count_open_rows()
        is_stopped = self.loop.stop_event.is_set()
        if unterminated and not (is_stopped and self._is_whole_table):  # A file is read again.
            state.unterminated_rows = [*state.unterminated_rows, _encode_row(unterminated)]
        if is_stopped or not (row_counts or state.unterminated_rows):
            return
        # The checkpoint keeps these bins open; only `reported` is shared with the saved state.
        self.loop.before_save = lambda: None
        if self.loop.checkpoint:
            self.save_state(include_pending=True)
        self.loop.begin_provisional_updates()
        if state.unterminated_rows:
            self._add_unterminated_rows(self._get_first_bin())
            self.loop.tracker.grow = True
            self._revise_closed_bins(math.inf, can_wait=False)
            row_counts = self._count_open_rows()
        numbers, largest_gap = sorted(row_counts), state.largest_gap
        confirmed_bin, stop = max(confirmed_bin, self._reported_bin), state.next_bin
        closed_count = sum(int(key) < state.next_bin for key in state.boundaries)
        for bin_count, number in enumerate(numbers, closed_count + 1):
            limit = max(OUTLIER_GAP_RATIO * largest_gap, _MIN_OUTLIER_GAP // bin_count)
            if number > confirmed_bin and number - stop >= limit:
                break
            largest_gap, stop = max(largest_gap, number - stop + 1), number + 1
        if count := sum(row_counts[number] for number in numbers if number >= stop):
            reason = f"far after the others, up to {self._get_time(numbers[-1])}"
            if self.loop.checkpoint:
                self.loop.warn(f"rows {reason}, stay in open time bins: {count:,}")
            else:
                self.rejected[reason] += count
        store.pending = {number for number in numbers if number < stop}
        self._track_open_bins(stop)

    def save_state(self, *, include_pending: bool) -> None:
        """Write the state to the loop's."""
        known = self._get_tracker_ids()
        self.state.new_ids = [
            [*indices][len(ids) :] for indices, ids in zip(self._indices, known, strict=True)
        ]
        self.loop.state["events"] = self._store.get_state(include_pending=include_pending)

    def _count_open_rows(self) -> dict[int, int]:
        store = self._store
        return {n: len(store.get_rows(n)) for n in store.pending if n >= self.state.next_bin}

    def _resolve_unterminated_rows(self) -> None:
        """Once the input reaches the open bins, drop those rows if it is a replay, or add them."""
        store = self._store
        if not self.state.unterminated_rows:
            return
        if any(store.parts[number] for number in self._count_open_rows()):
            if not (store.is_replay or store.has_overlap):
                self._add_unterminated_rows()
            self.state.unterminated_rows = []

    def _add_unterminated_rows(self, first_bin: int = NO_BIN) -> None:
        for fields in self.state.unterminated_rows:
            if fields["bins"][0] < first_bin:  # Its time is likely to be truncated.
                self.loop.warn(
                    f"the last line lies before all others, at {self._get_time(*fields['bins'])}, "
                    "and has no line break; it waits in the checkpoint until it gets one"
                )
                continue
            arrays = {
                k: None if v is None else np.array(v) for k, v in fields.items() if k != "ids"
            }
            codes = [np.zeros(1, int)] * len(fields["ids"])
            self.add_rows(EventRows([[text] for text in fields["ids"]], codes, **arrays))

    def _detect_replay(self) -> None:
        store, (first, last) = self._store, self._unchecked_range
        closed = (n for n in store.pending if n < store.resumed_bin and store.parts[n])
        store.is_replay = store.is_replay or any(
            first <= number <= last or store.count_replayed(number) for number in closed
        )

    def _track_open_bins(self, stop: int) -> None:
        state = self.state
        for number in sorted(n for n in self._store.pending if state.next_bin <= n <= stop):
            if state.next_bin == NO_BIN and not self._start(stop):
                return
            while state.next_bin < number and self.loop.poll():
                state.next_bin += self._track_gap(state.next_bin, number)
            if not self.loop.poll():
                return
            if state.next_bin == number < stop:
                self._track_bin(number)
                state.next_bin += 1

    def _start(self, stop: float) -> bool:
        """Choose the first bin, and reject up to two rows that lie far before the next ones."""
        numbers = sorted(self._store.pending)[: OUTLIER_CONFIRMATION_COUNT + 2]
        counts = [len(self._store.get_rows(number)) for number in numbers]
        row_bins = np.repeat(numbers, counts)[: OUTLIER_CONFIRMATION_COUNT + 2].tolist()
        first = numbers[0]
        if counts[0] <= 2 and len(numbers) > 1 and numbers[1] > stop:
            return False
        for count in (1, 2):
            following = row_bins[count:][:OUTLIER_CONFIRMATION_COUNT]
            if len(following) == OUTLIER_CONFIRMATION_COUNT:
                limit = max(_MIN_OUTLIER_GAP, OUTLIER_GAP_RATIO * (following[-1] - following[0]))
                first = following[0] if following[0] - row_bins[count - 1] > limit else first
        for number in numbers[: numbers.index(first)]:
            self._reject_early_bin(number)
        self.state.next_bin = first
        return True

    def _revise_closed_bins(self, stop: float, *, can_wait: bool) -> None:
        """Correct the closed bins that have new rows, or else reject those rows."""
        store, first_bin, early_bins = self._store, self._get_first_bin(), []
        for number in sorted(n for n in store.pending if n < min(stop, self.state.next_bin)):
            if not (self.can_correct and store.is_complete(number)):
                self._reject_closed_rows(number, can_wait=can_wait)
            elif not store.has_changed(number, rows := store.get_rows(number)):
                self._close_bin(number, rows)
            elif number < first_bin:
                early_bins.append(number)
            elif (
                store.is_replay or not can_wait or len(rows) == len(store.get_keys(number))
            ) and self.loop.poll():
                self._track_bin(number)
        row_count = sum(len(store.get_rows(number)) for number in early_bins)
        limit = max(_MIN_OUTLIER_GAP, OUTLIER_GAP_RATIO * self.state.largest_gap)
        for number in reversed(early_bins):
            if first_bin - number > limit and row_count < OUTLIER_CONFIRMATION_COUNT:
                if stop == math.inf:
                    self._reject_early_bin(number)
            elif self.loop.poll():
                if not self.loop.tracker.slices:  # An insertion needs a slice to precede.
                    self._track_bin(first_bin)
                    self.state.next_bin += 1
                row_count -= len(store.get_rows(number))
                self._track_bin(number)
                start = number + 1
                while start < first_bin:
                    start += self._track_gap(start, first_bin)
                first_bin = number

    def _reject_early_bin(self, number: int) -> None:
        rows = self._store.get_rows(number)
        self.rejected[f"far before the others, at {self._get_time(number)}"] += len(rows)
        self._store.close_bin(number, rows, is_whole_table=True)
        self._store.discard_bin(number)

    def _reject_closed_rows(self, number: int, *, can_wait: bool) -> None:
        """Count the rows of a closed bin that are not a replay, and record them as reported."""
        store, (first, last) = self._store, self._unchecked_range
        keys, boundaries = store.get_keys(number), self.state.boundaries.get(str(number), [])
        replayed_count, known_count = store.count_replayed(number), (boundaries or [[0]])[-1][0]
        is_partial = number == self._leading_bin and not replayed_count and len(keys) < known_count
        if not boundaries and first <= number <= last:
            self.unchecked_count += len(keys)
        elif replayed_count < len(keys) and can_wait:
            return
        elif store.is_replay and not replayed_count and 0 < known_count < len(keys):
            self.rejected[CLOSED] += len(keys) - known_count  # Rows were inserted in a replay.
            self.state.boundaries[str(number)] = boundaries + append_boundary([], keys)
        elif replayed_count < len(keys) and not (
            is_partial and (store.is_replay or store.has_overlap)
        ):
            self.rejected[CLOSED] += len(keys) - replayed_count
            if boundaries or not self.can_correct:
                self.state.boundaries[str(number)] = append_boundary(
                    boundaries, keys[replayed_count:]
                )
        store.discard_bin(number)

    def _track_bin(self, number: int) -> None:
        rows = self._store.get_rows(number)
        coords, values = rows[:, 2:].T, rows[:, 1].view(np.float64)
        self._sizes = np.maximum(self._sizes, coords.max(axis=1, initial=0) + 1)
        self._infer_absent(coords, values, math.prod(self._sizes.tolist()))
        is_repeat = self.state.reported.get(str(number)) == append_boundary([], rows[:, 0])
        self._update(number, 1, coords, values, is_repeat=is_repeat)
        self._close_bin(number, rows)

    def _close_bin(self, number: int, rows: HostArray) -> None:
        self._store.close_bin(number, rows, is_whole_table=self._is_whole_table)
        if not self.loop.is_provisional:
            self._store.evict_bins()

    def _track_gap(self, start: int, stop: int) -> int:
        """Track the first of the empty bins from ``start`` to ``stop``, and return how many."""
        state, length = self.state, stop - start
        state.largest_gap = max(state.largest_gap, length + 1)
        if length > _MAX_GAP:
            times = self._get_time(start), self._get_time(stop)
            self.loop.warn("no row lies from {} to {}; these bins get no slices".format(*times))
            return length
        cell_count = math.prod(self._sizes.tolist())
        coords, values = np.empty((len(self._sizes), 0), np.int64), np.empty(0)
        self._infer_absent(coords, values, cell_count)
        limit = (
            _MAX_BLOCK_LENGTH if self.events.absent == "zero" else _MAX_BLOCK_CELLS // cell_count
        )
        count = max(1, min(length, limit, _MAX_BLOCK_LENGTH)) if length > _MAX_SHORT_GAP else 1
        reported_count = self.loop.journal.state.get("next_index", 0) - self.loop.tracker.slices
        is_repeat = start >= state.next_bin and count <= reported_count
        self._update(start, count, coords, values, is_repeat=is_repeat)
        return count

    def _update(
        self, start: int, count: int, coords: HostArray, values: HostArray, *, is_repeat: bool
    ) -> None:
        """Pass ``count`` bins from ``start`` to the loop; only the first may have rows."""
        for mode, size in enumerate(self._sizes):
            if size > len(self._labels[mode]):
                self._labels[mode] = create_id_array([*self._indices[mode]])
        labels = [ids[:size] for ids, size in zip(self._labels, self._sizes, strict=True)]
        times = self.bins.get_start_times(start + np.arange(count))
        tensor = self.events.create_tensor(
            [np.zeros(len(values), int), *coords], values, [times, *labels]
        )
        span = self.loop.find_span(times[0]) if start < self.state.next_bin else None
        self.loop.update(tensor, is_repeat=is_repeat, span=span)

    def _get_first_bin(self) -> int:
        if not self.can_correct or (times := self.loop.get_times()) is None:
            return self.state.next_bin
        return int(self.bins.convert_to_indices(times[:1].copy())[0])

    def _infer_absent(self, coords: HostArray, values: HostArray, cell_count: int) -> None:
        """Set whether a cell without rows is zero or missing, unless that is settled already.

        Sums are zero there if some cell has several rows. Otherwise the values may be
        measurements, and the first bin that has fewer rows than ``cell_count`` needs the option.
        """
        state, events = self.state, self.events
        if state.absent is None:
            is_integer = not (values % 1).any() and (len(values) or events.absent == "zero")
            advice = f"set {format_option('absent')} to missing if they were not measured"
            if np.unique(coords, axis=1).shape[1] < len(values):
                state.absent = "zero"
            elif len(values) >= cell_count:
                events.absent = "zero" if is_integer else "missing"
                return
            elif is_integer:
                state.absent = "zero"
                self.loop.warn(f"cells without a row count as zeros; {advice}")
            else:
                raise AmbiguousError(f"some cells have no row; {advice}, or to zero")
        events.absent = state.absent

    def _get_time(self, number: int) -> Any:
        return self.bins.get_start_times(np.array([number]))[0]

    def _get_tracker_ids(self) -> list[HostArray]:
        tracker = self.loop.tracker
        coords = tracker.layout.labels.coords if tracker.slices else [None] * len(self.events.modes)
        return [create_id_array([]) if ids is None else ids for ids in coords]


def _encode_row(row: EventRows) -> dict[str, Any]:
    """Return one row as JSON values."""
    ids = [texts[codes[0]] for texts, codes in zip(row.ids, row.codes, strict=True)]
    arrays = {"bins": row.bins, "values": row.values, "times": row.times}
    return {"ids": ids} | {k: None if a is None else a.tolist() for k, a in arrays.items()}
