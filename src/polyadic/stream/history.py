"""The scores, statistics and time label that a tracker keeps for each slice."""

from copy import copy
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.stream.arrays import GrowableArray
from polyadic.stream.schema import Saved


@dataclass(frozen=True, eq=False)
class History:
    """One value for each slice of `Tracker.model`.

    Attributes
    ----------
    index
        The slice indices, from 0.
    times
        The time labels, or None unless every slice had one.
    relative_error, anomaly
        Those of each slice against the factors before its update. The initial slices are measured
        against their batch fit.
    """

    index: HostArray
    times: HostArray | None
    relative_error: HostArray
    anomaly: HostArray


@dataclass(eq=False, slots=True)
class HistoryBuffer:
    """Copies of the `SliceFit` scores and statistics of the latest of ``slice_count`` slices."""

    scores: Annotated[GrowableArray, Saved("scores")]
    statistics: Annotated[GrowableArray, Saved("statistics")]
    times: Annotated[GrowableArray | None, Saved("times")] = None
    slice_count: Annotated[int, Saved("slice_count")] = 0

    def append(
        self, scores: HostArray, statistics: HostArray, times: HostArray | None, keep_earlier: bool
    ) -> None:
        """Append the rows of a batch; unless ``keep_earlier``, they replace all others."""
        if not keep_earlier:
            self.scores.length = self.statistics.length = 0
        if times is not None or self.times:
            self.times = append_times(self.times, times, is_first=not self.scores.length)
        self.scores.append(scores)
        self.statistics.append(statistics)
        self.slice_count += len(scores)

    def select_slices(self, sources: HostArray) -> None:
        """Keep the slices at the indices ``sources``, in that order."""
        self.scores = GrowableArray(self.scores.array[sources])
        self.statistics = GrowableArray(self.statistics.array[sources])
        self.times = self.times and GrowableArray(self.times.array[sources])
        self.slice_count = len(sources)


def require_new_times(earlier: GrowableArray | None, times: HostArray, name: str | None) -> None:
    """Refuse a date, or a label of a mode called time, that an earlier slice has.

    Other labels may repeat: a weekday, or a constant scalar coordinate.
    """
    is_time = times.dtype.kind == "M" or (name or "").lower() == "time"
    if not is_time or not earlier or find_label_dtype(earlier.array, times) is None:
        return
    if not (times > earlier.array[-1]).all() and (is_taken := np.isin(times, earlier.array)).any():
        raise ValueError(
            f"the tracker already has a slice at {times[is_taken][0]}; correct it with "
            "StreamingCP.replace_slice(), or pass repeat_times=True to append another"
        )


def append_times(
    earlier: GrowableArray | None, times: HostArray | None, *, is_first: bool
) -> GrowableArray | None:
    """Return ``earlier`` followed by ``times``; None unless all slices have labels of one kind."""
    if times is None or is_first:
        return None if times is None else GrowableArray(times.copy())
    if earlier is None or (dtype := find_label_dtype(earlier.array, times)) is None:
        return None
    same_dtype = dtype == earlier.array.dtype
    result = copy(earlier) if same_dtype else GrowableArray(earlier.array.astype(dtype))
    result.append(times)
    return result


def find_label_dtype(first: HostArray, second: HostArray) -> np.dtype | None:
    """Return a dtype that holds the labels of both arrays exactly, or None."""
    kinds = {first.dtype.kind, second.dtype.kind}
    if len(kinds) == 1:
        return np.result_type(first, second)
    # NumPy would promote int64 with uint64 to float64, which rounds 64-bit IDs.
    for target, source in ((first, second), (second, first)) if kinds <= set("iuf") else ():
        with np.errstate(all="ignore"):
            if source.astype(target.dtype).tolist() == source.tolist():
                return target.dtype
    return None
