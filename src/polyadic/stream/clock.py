"""The spacing of a stream's time labels: its gaps, its calendar periods, and its future labels."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.stream.history import find_label_dtype
from polyadic.stream.schema import Saved

_LABEL_COUNT = 33
_DAY = 86_400.0
_MONTH = _DAY * 365.25 / 12


@dataclass(eq=False, slots=True)
class Clock:
    """The latest time ``labels``, and their ``interval`` in seconds if they are regular times.

    ``seconds`` is the local time of the latest position, so that a daily cycle survives a change
    to daylight saving time.
    """

    labels: Annotated[HostArray | None, Saved("labels")] = None
    interval: Annotated[float, Saved("interval")] = 0.0
    seconds: Annotated[float | None, Saved("seconds")] = None

    def advance(self, label: HostArray | None, zone: str | None) -> int:
        """Add the one-element ``label``, and return the number of intervals since the last."""
        earlier = self.labels
        if label is None or label.dtype.kind not in "iufmM" or label[0] != label[0]:
            self.labels, self.seconds = None, None
            return 1
        if earlier is None or (dtype := find_label_dtype(earlier, label)) is None:
            self.labels, self.seconds = label.copy(), None
        else:
            self.labels = np.concatenate(
                [earlier[1 - _LABEL_COUNT :], label], dtype=dtype, casting="unsafe"
            )
        if label.dtype.kind not in "mM":
            return 1
        seconds = float(_to_seconds(_to_local_time(label, zone))[0])
        is_regular = self.interval and self.seconds is not None
        count = round((seconds - (self.seconds or 0)) / self.interval) if is_regular else 1
        self.seconds = seconds if count else self.seconds
        return count

    def get_age(self, label: HostArray | None, zone: str | None) -> int | None:
        """Return the number of intervals from ``label`` to the next slice, if that is known."""
        if (
            label is None
            or label.dtype.kind not in "mM"
            or not self.interval
            or self.seconds is None
        ):
            return None
        elapsed = float(self.seconds - _to_seconds(_to_local_time(label, zone))[0])
        return 1 + round(elapsed / self.interval)

    def estimate_interval(self, labels: HostArray | None) -> None:
        """Set `interval` to the median spacing of ``labels``, if most spacings are near it."""
        if labels is not None and labels.dtype.kind in "mM" and len(labels) > 2:
            spacings = np.diff(_to_seconds(labels))
            median = float(np.median(spacings))
            if np.mean(abs(spacings - median) < median / 4) > 0.6:
                self.interval = median
            elif len(labels) > _LABEL_COUNT or not self.interval:
                self.interval = 0.0

    def get_calendar_periods(self) -> list[int]:
        """Return the number of intervals in a day and a week, or in a year of months."""
        if self.interval > 27 * _DAY:
            return [round(12 * _MONTH / self.interval)]
        counts = [days * _DAY / self.interval for days in (1, 7) if self.interval]
        return [round(count) for count in counts if count > 1.5 and abs(count - round(count)) < 0.1]

    def get_future_labels(self, count: int, zone: str | None) -> HostArray | None:
        """Return the next ``count`` labels, or None unless the labels increase."""
        labels, steps = self.labels, np.arange(1, count + 1)
        if labels is None or len(labels) < 2 or not labels[-1] > labels[0]:
            return None
        spacing = np.sort(np.diff(labels))[(len(labels) - 2) // 2]
        is_calendar = labels.dtype.kind == "M" and np.datetime_data(labels.dtype)[0] not in "YM"
        if not is_calendar or (seconds := float(_to_seconds(spacing))) < 0.95 * _DAY:
            return np.asarray(labels[-1] + steps.astype(np.uint32) * spacing)
        import pandas as pd

        last, months = pd.Timestamp(_to_local_time(labels[-1:], zone)[0]), round(seconds / _MONTH)
        if (
            months
            and abs(seconds - months * _MONTH) < 1.5 * _DAY
            and labels[-1] - labels[-2] >= np.timedelta64(28, "D")
        ):
            end = pd.offsets.MonthEnd(0) if last.is_month_end else pd.Timedelta(0)
            times = pd.DatetimeIndex(
                [last + pd.DateOffset(months=int(months * k)) + end for k in steps]
            )
        else:
            days = (
                round(seconds / _DAY)
                if zone and abs(seconds % _DAY - _DAY / 2) > 0.45 * _DAY
                else seconds / _DAY
            )
            times = last + pd.to_timedelta(steps * round(days * _DAY), "s")
        if zone:
            times = times.tz_localize(zone, np.ones(count, bool), "shift_forward").tz_convert(None)
        return np.asarray(times).astype(labels.dtype)


def _to_seconds(times: HostArray) -> HostArray:
    times = times - np.datetime64(0, "s") if times.dtype.kind == "M" else times.astype("m8[ns]")
    return times / np.timedelta64(1, "s")


def _to_local_time(times: HostArray, zone: str | None) -> HostArray:
    if zone is None:
        return times
    import pandas as pd

    return np.asarray(pd.DatetimeIndex(times, tz="UTC").tz_convert(zone).tz_localize(None))
