"""Which rows of a time bin an earlier run has already counted.

A row's key is a hash of its exact time, IDs and value. A bin's boundaries are the cumulative row
count and key sum after each run that added rows to it.
"""

import zlib

import numpy as np

from polyadic.io.tables.event_rows import EventRows
from polyadic.kernels.arrays import HostArray
from polyadic.service.offsets import MIN_DISTINCT_COUNT

type Boundaries = list[list[int]]

#: The 64-bit multiplier of Fibonacci hashing, 2**64 divided by the golden ratio.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
#: Bounds the search for an overlap where many rows are identical.
_MAX_OVERLAP_COUNT = 1000
#: The fraction of the known rows' number that a new version of a table has, at least.
_MIN_COVERAGE = 0.9


def compute_row_keys(rows: EventRows) -> HostArray:
    """Return the int64 key of each row."""
    columns = [column.view(np.uint64) for column in (rows.times, rows.values) if column is not None]
    for ids, codes in zip(rows.ids, rows.codes, strict=True):
        columns.append(np.array([zlib.crc32(text.encode()) for text in ids], np.uint64)[codes])
    keys = np.ones(len(rows.codes[0]), np.uint64)
    for column in columns:
        for _ in range(2):
            keys = (keys + column) * _MULTIPLIER
            keys ^= keys >> 32
    return keys.view(np.int64)


def append_boundary(boundaries: Boundaries, keys: HostArray) -> Boundaries:
    """Return ``boundaries`` after the rows with these keys were added."""
    count, total = boundaries[-1] if boundaries else (0, 0)
    added = [[count + len(keys), (total + int(keys.sum())) % 2**64]] if len(keys) else []
    return boundaries + added


def count_replayed_rows(boundaries: Boundaries, keys: HostArray) -> int:
    """Return how many leading ``keys`` are, in any order, the rows between two boundaries."""
    sums = keys.cumsum().view(np.uint64)
    for start_count, start_total in [[0, 0], *boundaries]:
        for stop_count, stop_total in reversed(boundaries):
            count = stop_count - start_count
            if (
                0 < count <= len(keys)
                and int(sums[count - 1]) == (stop_total - start_total) % 2**64
            ):
                return count
    return 0


def find_rewritten_bins(
    known: dict[int, Boundaries], keys: dict[int, HostArray], *, is_same_path: bool
) -> set[int]:
    """Return the bins whose earlier rows a table replaces, given the ``keys`` of its rows by bin.

    The table is a new version of the earlier input if most bins of its range are unchanged, or if
    it has the same path and about as many rows there. It then replaces a bin that one input has
    filled, unless it only touches that bin: at the edge of its range, or with a late row.
    """
    numbers = sorted(number for number, boundaries in known.items() if boundaries)
    shared = [index for index, number in enumerate(numbers) if number in keys]
    span = numbers[shared[0] : shared[-1] + 1] if shared else []
    counts = {number: len(keys.get(number, ())) for number in span}
    unchanged = [n for n in span if n in keys and append_boundary([], keys[n]) == known[n][-1:]]
    covered_count = sum(min(counts[number], known[number][-1][0]) for number in span)
    is_covered = covered_count >= _MIN_COVERAGE * sum(known[number][-1][0] for number in span)
    if 2 * len(unchanged) <= len(span) and not (is_same_path and is_covered and len(span) > 2):
        return set()
    rewritten, first, last = set(), min(unchanged or span), max(unchanged or span)
    for index, number in enumerate(span, shared[0]):
        has_neighbours = all(
            n in keys for n in numbers[max(index - 1, 0) : index + 2] if n != number
        )
        is_inside = first < number < last or counts[number] >= known[number][-1][0]
        if len(known[number]) == 1 and has_neighbours and is_inside:
            rewritten.add(number)
    return rewritten - {*unchanged}


def merge_rows(
    saved: HostArray, rows: HostArray, boundaries: Boundaries, is_replay: bool, *, is_open: bool
) -> HostArray:
    """Return the ``saved`` rows of a bin, followed by the ``rows`` that are new.

    Column 0 holds the keys. Identical rows are distinct events, so they match only where the
    input is a replay: ``is_replay`` says that it has repeated an earlier bin.
    """
    saved_keys, keys = saved[:, 0], rows[:, 0]
    is_superset = len(np.unique(keys)) == len(keys) and np.isin(saved_keys, keys).all()
    if is_replay or is_superset:
        saved_keys, keys = _make_unique(saved_keys), _make_unique(keys)
        is_repeated = np.isin(saved_keys, keys)
        if (
            is_open
            and len(keys) >= len(saved_keys)
            and np.array_equal(np.flatnonzero(~is_repeated), [len(saved) - 1])
        ):
            saved = saved[:-1]  # The earlier run read that line while it was half written.
        return np.concatenate([saved, rows[~np.isin(keys, saved_keys)]])
    replayed_count = len(keys) if count_replayed_rows(boundaries, keys) == len(keys) else 0
    run_starts = {0, *(count for count, _ in boundaries)}
    for start in np.flatnonzero(saved_keys == keys[0])[:_MAX_OVERLAP_COUNT].tolist():
        overlap = saved_keys[start : start + len(keys)]
        if np.array_equal(overlap, keys[: len(overlap)]) and (
            start in run_starts or len(np.unique(overlap)) >= MIN_DISTINCT_COUNT
        ):
            replayed_count = max(replayed_count, len(overlap))
            break
    return np.concatenate([saved, rows[replayed_count:]])


def _make_unique(keys: HostArray) -> HostArray:
    """Add to each key the number of its earlier occurrences, to compare keys as multisets."""
    order = np.argsort(keys, kind="stable")
    sorted_keys, result = keys[order], np.empty_like(keys)
    result[order] = sorted_keys + np.arange(len(keys)) - sorted_keys.searchsorted(sorted_keys)
    return result
