"""The compiled parts of `polyadic.stream.profiles` and `polyadic.stream.shifts`."""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.arrays import allocate_empty, allocate_zeros
from polyadic.kernels.compiled.jit import compile_kernel

#: A profile holds the mean and the innovation of each cell, and then these values,
#: as indices from its end.
WEIGHT, SAMPLE_COUNT, IS_CONTRADICTED = range(-(FOOTER_LENGTH := 3), 0)
#: The weight that remains per period, tuned on NYC taxi trips.
_DECAY = 0.85
#: A bin is compared with those of two to five weeks earlier, and the last two weeks vote.
BINS_PER_WEEK, BIN_COUNT, VOTE_COUNT = 7, 36, 14
#: A level shift is a change by this factor in this many of the votes. The chance of that is near
#: 1e-6 in a cell of Poisson counts.
_SHIFT_FACTOR, MIN_VOTE_COUNT = 1.5, 10


@compile_kernel
def create_profile(cell_count: int) -> HostArray:
    """Return an empty profile. It takes the same memory as those of `blend_profile`."""
    return allocate_zeros(2 * cell_count + FOOTER_LENGTH, np.float32)


@compile_kernel
def blend_profile(old: HostArray, cells: HostArray, total: float, is_alert: bool) -> HostArray:
    """Return the profile ``old`` after the shape ``cells / total``, as a new array.

    An alert leaves the mean unchanged, unless the previous slice at this phase was an alert too;
    then it replaces the mean.
    """
    weight, count, size = (
        min(_DECAY * old[WEIGHT], 50 * total),
        _DECAY * old[SAMPLE_COUNT],
        len(cells),
    )
    is_ignored = is_alert and not old[IS_CONTRADICTED]
    if is_alert and not is_ignored:
        weight = count = 0.0
    new, inverse = allocate_empty(len(old), np.float32), 1 / total
    gain = np.float32(0 if is_ignored else total / (weight + total))
    innovations, innovation_gain = new[size:], np.float32(count > 0 and not is_alert)
    for c in range(size):
        difference = np.float32(cells[c] * inverse) - old[c]
        new[c], innovations[c] = old[c] + gain * difference, innovation_gain * difference
    new[WEIGHT] = old[WEIGHT] if is_ignored else min(weight + total, 1e30)
    new[SAMPLE_COUNT], new[IS_CONTRADICTED] = count + 1 - is_ignored, is_ignored
    return new


@compile_kernel
def add_to_bin(sums: HostArray, cells: HostArray, total: float) -> None:
    """Add ``|cells|`` to ``sums``, and ``total`` to its last element."""
    for c in range(len(sums) - 1):
        sums[c] += np.float32(abs(cells[c]))
    sums[-1] += total


@compile_kernel
def vote_on_shifts(bins: HostArray, index: int, votes: HostArray) -> bool:
    """Add the votes of bin ``index`` on a rise and a fall of each cell's share of the total.

    ``votes`` is 2 x cells, with the latest vote in bit 0. Returns whether any is a level shift.
    """
    latest, week_count, has_shift = bins[index % BIN_COUNT], 0, False
    low, high = allocate_empty(votes.shape[1]), allocate_zeros(votes.shape[1])
    for c in range(len(low)):
        low[c] = np.inf
    for week in range(2, BIN_COUNT // BINS_PER_WEEK + 1):
        earlier = bins[(index - week * BINS_PER_WEEK) % BIN_COUNT]
        if 0 < latest[-1] < 2 * earlier[-1] < 4 * latest[-1]:  # Otherwise the noise differs.
            week_count, scale = week_count + 1, latest[-1] / earlier[-1]
            for c in range(len(low)):
                low[c], high[c] = min(low[c], scale * earlier[c]), max(high[c], scale * earlier[c])
    for c in range(len(low)):
        rise, fall = latest[c] > _SHIFT_FACTOR * high[c], _SHIFT_FACTOR * latest[c] < low[c]
        votes[0, c] = (2 * votes[0, c] + (rise and week_count > 2)) % (1 << VOTE_COUNT)
        votes[1, c] = (2 * votes[1, c] + (fall and week_count > 2)) % (1 << VOTE_COUNT)
        has_shift |= _is_shift(votes[0, c]) or _is_shift(votes[1, c])
    for c in range(bins.shape[1]):
        bins[(index + 1) % BIN_COUNT, c] = 0
    return has_shift


@compile_kernel
def _is_shift(votes: int) -> bool:
    count = 0
    for bit in range(VOTE_COUNT):
        count += (votes >> bit) & 1
    return count >= MIN_VOTE_COUNT
