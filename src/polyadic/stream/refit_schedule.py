"""When a stream of counts is refitted."""

from dataclasses import dataclass
from typing import Annotated

from polyadic.stream.schema import Saved

# The constants were tuned on Hangzhou, NYC and the flights.
#: A refit is due when the stream has grown by this factor, and by enough entries to amortise the
#: fixed cost of a refit. An update costs as much as `_UPDATE_OVERHEAD` of its entries.
_GROWTH_RATIO, _MIN_WORK, _UPDATE_OVERHEAD = 4, 1 << 19, 512
#: A change is detected when the deviances beyond this multiple of their mean add up to this
#: fraction of the total deviance, and to this many mean deviances.
_CHANGE_RATIO, _CHANGE_FRACTION, _MIN_EXCESS = 1.2, 0.05, 8
#: This growth suffices after a change or before an eviction, and this work after a change.
_URGENT_GROWTH_RATIO, _CHANGE_WORK = 1.25, 1 << 17
#: At least this many slices separate two refits.
_MIN_INTERVAL = 16


@dataclass(eq=False)
class RefitSchedule:
    """A geometric schedule, and a CUSUM test for a rise of the deviance (Page, 1954).

    Attributes
    ----------
    slice_count, refit_index
        The number of non-blank slices so far, and at the last refit.
    deviance, weight
        The sums of the slices' deviances and of 1, with forgetting.
    excess, work
        The CUSUM statistic, and the entries and overheads since the last refit.
    """

    slice_count: Annotated[int, Saved("slice_count")] = 0
    refit_index: Annotated[int, Saved("refit_index")] = 0
    deviance: Annotated[float, Saved("deviance")] = 0.0
    weight: Annotated[float, Saved("weight")] = 0.0
    excess: Annotated[float, Saved("excess")] = 0.0
    work: Annotated[int, Saved("work")] = 0

    def add_slice(self, entry_count: int, deviance: float, decay: float) -> None:
        """Count a slice, after multiplying the weights of the others by ``decay``."""
        usual = self.deviance / (self.weight or 1)
        self.excess = max(self.excess + deviance - _CHANGE_RATIO * usual, 0)
        self.deviance, self.weight = decay * self.deviance + deviance, decay * self.weight + 1
        self.slice_count += 1
        self.work += entry_count + _UPDATE_OVERHEAD

    def record_refit(self, deviance: float) -> None:
        """Start a new interval after a fit with this weighted sum of deviances."""
        self.refit_index, self.deviance, self.excess, self.work = self.slice_count, deviance, 0.0, 0

    def is_due(self, *, is_evicting: bool) -> bool:
        """Return whether a refit should follow the last slice, and precede any eviction."""
        count, limit = self.slice_count, max(_CHANGE_FRACTION * self.weight, _MIN_EXCESS)
        if count < self.refit_index + _MIN_INTERVAL:
            return False
        has_changed = self.excess * self.weight > limit * self.deviance
        return (
            (count >= _GROWTH_RATIO * self.refit_index and self.work >= _MIN_WORK)
            or (count >= _URGENT_GROWTH_RATIO * self.refit_index and (has_changed or is_evicting))
            or (has_changed and self.work >= _CHANGE_WORK)
        )
