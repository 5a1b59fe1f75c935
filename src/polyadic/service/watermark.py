"""The event-time watermark of a live feed, which decides when a time bin closes."""

import zoneinfo
from datetime import datetime
from functools import cache, lru_cache

import numpy as np

from polyadic.io.tables.bins import NO_BIN, TimeBins
from polyadic.kernels.arrays import HostArray

#: A gap is an outlier if it is this many times the largest so far.
OUTLIER_GAP_RATIO = 10
#: Consecutive rows that confirm an ordinary gap, and an outlier gap.
CONFIRMATION_COUNT, OUTLIER_CONFIRMATION_COUNT = 2, 20


class Watermark:
    """Follows the latest bin, but crosses a gap only once consecutive rows confirm it.

    Attributes
    ----------
    first_open_bin
        Rows of earlier bins are late. It never decreases.
    unconfirmed_bins
        The bins of the last rows, as far as all of them lie beyond a gap.
    """

    def __init__(self, bins: TimeBins, lateness: int) -> None:
        self._bins, self._lateness = bins, lateness
        self.latest_bin: int = NO_BIN
        self._largest_gap = 1
        self.first_open_bin: int = NO_BIN
        self.unconfirmed_bins: list[int] = []

    def advance(self, row_bins: HostArray) -> HostArray:
        """Return the mask of the rows that are on time; their batching does not affect it."""
        starts = np.flatnonzero(np.diff(row_bins, prepend=row_bins[:1] - 1))
        lengths, is_on_time = np.diff(starts, append=len(row_bins)), []
        for number, length in zip(row_bins[starts].tolist(), lengths.tolist(), strict=True):
            is_on_time.append(number >= self.first_open_bin)
            for _ in range(min(length, OUTLIER_CONFIRMATION_COUNT)):
                if not self._observe(number):
                    break
        return np.repeat(np.array(is_on_time, bool), lengths)

    def _observe(self, number: int) -> bool:
        """Take the bin of one row, and return whether it is unconfirmed."""
        unconfirmed = self.unconfirmed_bins
        if number <= self.latest_bin + max(1, self._lateness):
            unconfirmed.clear()
            self._set_latest_bin(number)
            return False
        unconfirmed.append(number)
        gap = 1 if self.latest_bin == NO_BIN else min(unconfirmed) - self.latest_bin
        is_outlier = gap > OUTLIER_GAP_RATIO * self._largest_gap
        if len(unconfirmed) >= (OUTLIER_CONFIRMATION_COUNT if is_outlier else CONFIRMATION_COUNT):
            self._largest_gap = max(self._largest_gap, gap)
            self._set_latest_bin(min(unconfirmed))
            self.unconfirmed_bins = []
            for later in unconfirmed[unconfirmed.index(self.latest_bin) + 1 :]:
                self._observe(later)
        return True

    def _set_latest_bin(self, number: int) -> None:
        if number <= self.latest_bin:
            return
        self.latest_bin, first = number, number - self._lateness
        bins = self._bins
        if bins.unit == "us" and bins.width < 3_600_000_000 and (bins.scale or -1) < 0:
            # Local times repeat an hour when daylight saving time ends, so that hour stays open.
            hour = first * bins.width // 3_600_000_000
            if _is_repeated_hour(hour):
                first = hour * 3_600_000_000 // bins.width
        self.first_open_bin = max(self.first_open_bin, first)


@lru_cache(1)
def _is_repeated_hour(hour: int) -> bool:
    """Whether local time passes twice, in any zone, through this hour counted from 1970."""
    end = np.datetime64(60 * hour + 59, "m").item()
    if not isinstance(end, datetime) or 4 <= end.hour < 22:
        return False
    return any(
        end.replace(tzinfo=zone).utcoffset() > end.replace(tzinfo=zone, fold=1).utcoffset()  # type: ignore[operator]
        for zone in _load_time_zones()
    )


@cache
def _load_time_zones() -> list[zoneinfo.ZoneInfo]:
    return [zoneinfo.ZoneInfo(name) for name in zoneinfo.available_timezones()]
