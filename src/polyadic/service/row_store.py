"""The rows of the open time bins and of recently closed ones, merged across runs."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from polyadic.io.tables.bins import NO_BIN
from polyadic.kernels.arrays import HostArray
from polyadic.service.replays import (
    Boundaries,
    append_boundary,
    count_replayed_rows,
    find_rewritten_bins,
    merge_rows,
)

#: The rows of closed bins that are kept for corrections: 16 MB with two modes.
MAX_RETAINED_ROW_COUNT = 500_000
_MAX_BOUNDARY_COUNT = 10_000


@dataclass
class BinState:
    """What a checkpoint holds of the time bins. Keys are bin numbers as text, as in JSON."""

    #: Earlier bins are closed. With a rollback copy, this is the state of that copy.
    next_bin: int = NO_BIN
    #: Per stored row: its key, the bits of its value, and the index of each of its IDs.
    rows: HostArray | None = None
    #: The number of ``rows`` of each bin, least recently changed first.
    row_counts: dict[str, int] = field(default_factory=dict)
    #: Per mode, the IDs that follow the tracker's own.
    new_ids: list[list[str]] = field(default_factory=list)
    boundaries: dict[str, Boundaries] = field(default_factory=dict)
    #: The first and last closed bin whose boundaries are no longer known.
    unchecked_range: list[int] = field(default_factory=list)
    #: The row count and key sum of each stored bin when its slice was last reported.
    reported: dict[str, Boundaries] = field(default_factory=dict)
    largest_gap: int = 1
    absent: str | None = None
    #: The last table that was read from a file.
    path: str | None = None
    #: The fields of the `EventRows` of each input's last line, if it had no line break. Such a row
    #: may be half written, so it stays provisional until the next input continues without it.
    unterminated_rows: list[dict[str, Any]] = field(default_factory=list)


class RowStore:
    """Merges the rows of this run with those of the checkpoint, without the replayed ones.

    Attributes
    ----------
    pending
        The bins that are open, or may have changed since they were closed.
    parts
        The rows that this run has read, by bin.
    is_replay, has_overlap
        Whether the input has repeated a closed bin; and any stored rows.
    """

    def __init__(self, state: BinState, *, retains_rows: bool) -> None:
        self._state, self._limit = state, MAX_RETAINED_ROW_COUNT if retains_rows else 0
        stops = np.cumsum([*state.row_counts.values()], dtype=int)
        tables = [] if state.rows is None else np.split(state.rows, stops)
        self._saved = dict(zip(map(int, state.row_counts), tables, strict=False))
        self._rows, self._row_count = self._saved.copy(), sum(state.row_counts.values())
        self._known = {int(key): value for key, value in state.boundaries.items()}
        self._rewritten, self.resumed_bin = set[int](), state.next_bin
        self.parts = defaultdict[int, list[HostArray]](list)
        self.is_replay = self.has_overlap = False
        self.pending = {
            number
            for number in self._saved
            if number >= state.next_bin
            or state.reported.get(str(number)) != self._known[number][-1:]
        }

    def add_part(self, number: int, rows: HostArray) -> None:
        """Add rows that were read for a bin."""
        self.parts[number].append(rows)
        self.pending.add(number)

    def get_keys(self, number: int) -> HostArray:
        """Return the keys of the rows that this run has read for a bin."""
        return np.concatenate([np.zeros(0, np.int64), *(part[:, 0] for part in self.parts[number])])

    def count_replayed(self, number: int) -> int:
        """Return how many leading rows of a bin repeat those of an earlier run."""
        known = self._known.get(number)
        return count_replayed_rows(known, self.get_keys(number)) if known else 0

    def detect_rewrite(self, path: str) -> None:
        """Given a whole table, find the bins in which its rows replace the earlier ones."""
        keys = {number: self.get_keys(number) for number in self.pending if self.parts[number]}
        self._rewritten = find_rewritten_bins(
            self._known, keys, is_same_path=path == self._state.path
        )
        no_rows = self.parts[next(iter(keys))][0][:0]
        for number in self._rewritten:
            self.is_replay = True
            self.add_part(number, no_rows)

    def is_complete(self, number: int) -> bool:
        """Return whether `get_rows` has all the rows of a closed bin."""
        if number in self._rows or number in self._rewritten:
            return True
        if boundaries := self._state.boundaries.get(str(number)):
            return self.count_replayed(number) == boundaries[-1][0]
        first, last = self._state.unchecked_range or (0, -1)
        return not first <= number <= last

    def has_changed(self, number: int, rows: HostArray) -> bool:
        """Return whether ``rows`` differ from those of a bin's last slice."""
        state, key = self._state, str(number)
        last = (
            state.reported.get(key, []) if number in self._rows else state.boundaries.get(key, [])
        )
        return append_boundary([], rows[:, 0]) != last[-1:]

    def get_rows(self, number: int) -> HostArray:
        """Return the saved and the new rows of a bin."""
        saved, parts = self._saved.get(number), self.parts[number]
        if saved is not None and not parts:
            return saved
        parts[:] = [np.concatenate(parts)] if len(parts) > 1 else parts
        if saved is None or number in self._rewritten:
            return parts[0]
        is_open = number >= self.resumed_bin
        rows = merge_rows(saved, parts[0], self._known[number], self.is_replay, is_open=is_open)
        self.has_overlap |= len(rows) < len(saved) + len(parts[0])
        return rows

    def close_bin(self, number: int, rows: HostArray, *, is_whole_table: bool) -> None:
        """Record that the model has ``rows`` as the slice of a bin."""
        state, key = self._state, str(number)
        is_one_source = is_whole_table and len(rows) == sum(map(len, self.parts[number]))
        state.reported[key] = append_boundary([], rows[:, 0])
        state.boundaries[key] = (
            state.reported[key] if is_one_source else self._get_boundaries(number, rows)
        )
        self._row_count += len(rows) - len(self._rows.pop(number, ()))
        self._rows[number] = rows
        self.pending.remove(number)

    def discard_bin(self, number: int) -> None:
        """Forget the rows of a bin, but not its boundaries."""
        self._row_count -= len(self._rows.pop(number, ()))
        self._saved.pop(number, None)
        self.parts.pop(number, None)
        self._state.reported.pop(str(number), None)
        self._rewritten.discard(number)
        self.pending.discard(number)

    def evict_bins(self) -> None:
        """Discard the least recently changed rows and boundaries that exceed their limits."""
        state = self._state
        while self._row_count > self._limit:
            if (oldest := next((n for n in self._rows if n not in self.pending), None)) is None:
                break
            self.discard_bin(oldest)
        if len(state.boundaries) > _MAX_BOUNDARY_COUNT:
            for oldest in islice(
                (n for n in map(int, state.boundaries) if n not in self.pending), 1
            ):
                self.discard_bin(oldest)
                del state.boundaries[str(oldest)]
                bounds = [oldest, *state.unchecked_range]
                state.unchecked_range = [min(bounds), max(bounds)]

    def get_state(self, *, include_pending: bool) -> dict[str, Any]:
        """Return the fields of `BinState`; a file can be read again, so it may omit new rows."""
        state, stored, boundaries = self._state, self._rows.copy(), self._state.boundaries.copy()
        for number in sorted(self.pending) if include_pending else ():
            is_storable = number >= state.next_bin or (self._limit and self.is_complete(number))
            if is_storable and self.parts[number]:
                stored[number] = self.get_rows(number)
                boundaries[str(number)] = self._get_boundaries(number, stored[number])
        rows = np.concatenate([*stored.values()]) if stored else None
        row_counts = {str(number): len(table) for number, table in stored.items()}
        return vars(state) | {"rows": rows, "row_counts": row_counts, "boundaries": boundaries}

    def _get_boundaries(self, number: int, rows: HostArray) -> Boundaries:
        earlier = [] if number in self._rewritten else self._state.boundaries.get(str(number), [])
        return [one for one in earlier if one[0] < len(rows)] + append_boundary([], rows[:, 0])
