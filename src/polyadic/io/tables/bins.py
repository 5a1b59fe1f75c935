"""Conversion of times to bin indices."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from polyadic.checks import validate_float
from polyadic.io.contents import format_option
from polyadic.io.tables.arrow import Column, arrow
from polyadic.io.tables.dates import DateParser
from polyadic.io.tables.numbers import NumberParser, get_first_text, is_number
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.sorting import split_entries
from polyadic.kernels.threads import map_parallel

#: The bin index of a row that has no time. It has the bits of NaT.
NO_BIN = np.iinfo(np.int64).min
_DAY = 86_400 * 10**6
#: The length of each unit of ``every``, in microseconds ("us") or months ("M").
_UNITS = {
    "ms|milliseconds?": (10**3, "us"),
    "s|secs?|seconds?": (10**6, "us"),
    "m|mins?|minutes?": (60 * 10**6, "us"),
    "h|hrs?|hours?": (3600 * 10**6, "us"),
    "d|days?": (_DAY, "us"),
    "w|weeks?": (7 * _DAY, "us"),
    "mo|months?": (1, "M"),
    "q|quarters?": (3, "M"),
    "y|years?": (12, "M"),
}
#: The scale that marks ISO 8601 basic format, such as 20240131 and 202401311430.
_BASIC_FORMAT = -1.0


class TimeBins:
    """Bins of width ``every``, indexed from 1970; weeks start on Monday.

    A width with no unit bins a column of plain numbers, indexed from zero.
    """

    def __init__(self, every: str | float, dates: DateParser, numbers: NumberParser) -> None:
        self.dates, self.numbers = dates, numbers
        self.width, self.unit = _parse_width(every)
        self.origin = 4 * _DAY if re.search("w", str(every), re.IGNORECASE) else 0
        #: Microseconds per unit of a numeric time; inferred from the first times.
        self.scale: float | None = None

    def parse_times(self, column: Column) -> HostArray:
        """Return each row's time: datetime64[us], or float if the width has no unit."""
        if self.unit is None:
            return self.numbers.parse_column(column)
        if arrow.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if not (first_text := get_first_text(column)):
            return np.full(len(column), "NaT", "datetime64[us]")
        if not is_number(first_text):
            return self.dates.parse_column(column)
        values = self.numbers.parse_column(column)
        self.scale = self.scale or self._infer_scale(values)
        if self.scale == _BASIC_FORMAT:
            unique_values, codes = np.unique(values, return_inverse=True)
            return self._parse_basic_format(unique_values)[codes]
        return _floor_in_place(values, self.scale).view("datetime64[us]")

    def convert_to_indices(self, times: HostArray) -> HostArray:
        """Return the bin index of each time, or `NO_BIN`. This may overwrite ``times``."""
        if self.unit is None:  # The tolerance puts 0.3 in bin 3 of width 0.1.
            return _floor_in_place(times / self.width + 1e-9, 1)
        indices = times.view(np.int64)

        def convert_span(span: slice) -> None:
            ticks = times[span].astype(f"datetime64[{self.unit}]", copy=False).view(np.int64)
            indices[span] = np.where(ticks == NO_BIN, NO_BIN, (ticks - self.origin) // self.width)

        map_parallel(convert_span, split_entries(len(times)))
        return indices

    def get_start_times(self, indices: HostArray) -> HostArray:
        """Return the time at which each bin starts."""
        if self.unit is None:
            return np.asarray(np.round(indices * self.width, 12))
        times: HostArray = (indices * self.width + self.origin).astype(f"datetime64[{self.unit}]")
        has_whole_seconds = self.unit == "M" or self.width % 10**6 == 0
        return times.astype("datetime64[s]" if has_whole_seconds else "datetime64[us]")

    def _parse_basic_format(self, values: HostArray) -> HostArray:
        """Parse numbers such as 202401, 20240131 or 202401311430 as dates."""
        texts = [f"{value:.0f}" for value in values]
        template = "{}-{}-{} {:0<2}:{:0<2}:{:0<2}"
        fields = [(t[:4], t[4:6], t[6:8] or "01", t[8:10], t[10:12], t[12:]) for t in texts]
        return self.dates.parse_cells(
            ["" if f[0] == "nan" else template.format(*f) for f in fields]
        )

    def _infer_scale(self, values: HostArray) -> float:
        """Distinguish Unix time, and its unit, from the other numeric formats of a time."""
        low, high = np.nanmin(values), np.nanmax(values)
        is_daily = self.unit == "M" or self.width >= _DAY  # Or coarser.
        for digit_count in (6, 8, 10, 12, 14) if is_daily else (8, 10, 12, 14):
            if 19 * 10 ** (digit_count - 2) <= low <= high < 21 * 10 ** (digit_count - 2):
                with suppress(ValueError):
                    self._parse_basic_format(np.r_[low, high, values[:100]])
                    return _BASIC_FORMAT
        if low >= 32874 and high < 54789 and (is_daily or (values % 1 > 0).any()):  # 1990 to 2049
            name = "spreadsheet day numbers"
        elif is_daily and low >= 1900 and high <= 2100:
            name = "years"
        elif is_daily and low >= 10**5 and high < 10**8:
            name = "dates without separators"
        else:  # As seconds, 1e11 would be the year 5138, so it is in milliseconds; and so on.
            return float(10.0 ** (6 - 3 * np.searchsorted([1e11, 1e14, 1e17], max(high, -low))))
        raise ValueError(
            f"times like {low:.10g} look like {name}, not Unix seconds; "
            f"save them as dates like 2024-01-31, or give {format_option('every')} without a unit"
        )


def _parse_width(every: Any) -> tuple[Any, str | None]:
    """Return a width and its unit: microseconds (``us``), months (``M``) or None."""
    if not isinstance(every, str):
        return validate_float("every", every, 1e-12), None
    match = re.fullmatch(r"(\d{0,9}\.?\d{1,9})? *([a-zA-Z]*)", every.strip())
    count, name = (float(match[1] or 1), match[2]) if match and every.strip() else (0, "")
    if count and not name:
        return (int(count) if count % 1 == 0 else count), None
    # M and MS mean a month to pandas, and a minute or a millisecond elsewhere.
    for pattern, (length, unit) in _UNITS.items() if name not in ("M", "MS") else ():
        width = round(count * length, 3)
        if re.fullmatch(pattern, name.lower()) and 1 <= width < 2**62 and width % 1 == 0:
            return int(width), unit
    raise ValueError(f"every must be a width such as 30s, 5min, 1h, 1d, 1w or 1mo, not {every!r}")


def _floor_in_place(values: HostArray, scale: float) -> HostArray:
    """Overwrite ``values`` with ``floor(values * scale)`` as int64, and `NO_BIN` for NaN."""
    integers = values.view(np.int64)

    def convert_span(span: slice) -> None:
        scaled = values[span] * scale
        if (abs(scaled) >= 2.0**62).any():
            raise ValueError("it has a time too far from zero to be binned")
        integers[span] = np.fmax(np.floor(scaled), NO_BIN)

    map_parallel(convert_span, split_entries(len(values)))
    return integers
