"""Dates and times in their common text formats."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import numpy as np

from polyadic.checks import validate_choice
from polyadic.io.contents import AmbiguousError, format_option
from polyadic.io.tables.arrow import (
    Column,
    arrow,
    convert_chunks,
    factorize_column,
    get_time_zone,
    import_compute,
    partition_column,
)
from polyadic.io.tables.numbers import MISSING_TOKENS, get_first_text, is_number, normalize_cell
from polyadic.io.tables.text import format_excerpt
from polyadic.kernels.arrays import HostArray

_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_NUMERIC_DATE = re.compile(r"(\d{1,4})[./-] ?(\d\d?)[./-] ?(\d{4}|\d\d?)(?!\d)[.,]?", re.ASCII)
_ISO_DATE = re.compile(r"\d{4}-\d\d($|-\d\d)|\d{8}t\d")
_MONTH = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec")
_CLOCK = re.compile(r"\d\d?(?::\d\d[\d:.,]*| ?[ap]m)(?: ?[ap]m)?(?: ?[+-]\d\d?:?\d*)?")
#: What follows a time's first colon. Only in the Common Log Format does it include the hour.
_AFTER_COLON = re.compile(
    r"(?:([01]\d|2[0-3]):(?=\d\d:))?([0-5]\d)(?::([0-5]\d(?:\.\d{1,6})?))?(?![\d:.])(.*)", re.ASCII
)
_TIME_ZONE = re.compile(r"\d:\d\d[\d:., apm]*(z|utc|gmt|[+-]\d)")
#: A name after the clock, such as PST. These are not unique: CST and IST each name three zones.
_ZONE_ABBREVIATION = re.compile(
    rf"(?:\d:\d\d|\d ?[ap]m).*?(?<![a-z])(?!(?:[ap]m|utc|gmt|z)\b|{_MONTH.pattern})([a-z]+)"
)
_UTC_OFFSET = r":\d\d(?:\.\d+)? ?(?P<offset>[+-]\d\d(?::?\d\d)?)\s*$"
_REWRITES = [
    (re.compile(r"([ap])\. ?m\."), r"\1m"),
    (re.compile(r"^\[?(\d\d/[a-z]{3}/\d{4}):([^\]]*)\]?$"), r"\1 \2"),  # Common Log Format
    (re.compile(r"(?:gmt|utc)(?=[+-]\d)"), ""),  # dateutil inverts the sign of GMT+1.
    (re.compile(r"(:\d\d ?[+-]\d\d:?\d\d) (?:\(.*\)|[a-z]+)$"), r"\1"),  # A name after an offset
]


@dataclass
class DateParser:
    """Parses the dates of one table, and records ``order`` once a date determines it.

    Results are datetime64[us], in UTC if the input has a time zone, with NaT for missing cells.
    """

    order: str | None = None

    def __post_init__(self) -> None:
        if self.order is not None:
            validate_choice("date_order", self.order, list(_ORDERS))

    def parse_column(self, column: Column, unit: str = "us") -> HostArray:
        """Parse a column of timestamps, dates or text; ``unit`` applies to ISO 8601 and Arrow."""
        for time_zone in (getattr(column.type, "tz", None), "UTC"):
            with suppress(ValueError):
                _cast_to_timestamps(column[:1], time_zone, unit)  # A failing cast is not lazy.
                return _cast_to_timestamps(column, time_zone, unit)
        return self._parse_by_hour(column)

    def parse_cells(self, cells: Sequence[str]) -> HostArray:
        """Parse a list of strings."""
        texts = [normalize_cell(cell) for cell in cells]
        for pattern, replacement in _REWRITES:
            texts = [pattern.sub(replacement, text) for text in texts]
        matches = [_NUMERIC_DATE.match(text) for text in texts]
        iso_dates = self._resolve_order({match.groups(): match[0] for match in matches if match})
        full_texts = [
            iso_dates[match.groups()] + text[match.end() :] if match else self._expand_year(text)
            for text, match in zip(texts, matches, strict=True)
        ]
        for cell, text in zip(cells, full_texts, strict=True):
            if match := _ZONE_ABBREVIATION.search(text):
                raise AmbiguousError(
                    f"{match[1].upper()!r} in {format_excerpt(cell)} does not identify one time "
                    "zone; replace it with its UTC offset, such as -08:00"
                )
        times = _parse_with_pandas([text.upper() for text in full_texts])
        for index in np.flatnonzero(np.isnat(times)).tolist():
            if texts[index] not in MISSING_TOKENS:
                raise ValueError(
                    f"{format_excerpt(cells[index])} is not a date; "
                    "write it like 2024-01-31 14:30, or in Unix seconds"
                )
        by_zone = {bool(_TIME_ZONE.search(t)): cells[k] for k, t in enumerate(texts) if ":" in t}
        if len(by_zone) > 1:
            raise ValueError(
                f"{format_excerpt(by_zone[True])} gives a time zone and "
                f"{format_excerpt(by_zone[False])} does not; give all times a zone, or none"
            )
        return times

    def _parse_by_hour(self, column: Column) -> HostArray:
        """Parse one cell of each group that differs only in minutes and seconds."""
        import pandas

        (_, hour_codes), (remainders, codes) = map(factorize_column, partition_column(column, ":"))
        seconds, suffixes = zip(*map(_split_seconds, remainders), strict=True)
        suffix_codes, _ = pandas.factorize(np.array(suffixes, object))
        groups, keys = pandas.factorize(suffix_codes[codes] << 32 | hour_codes)
        first_rows = np.empty(len(keys), np.int64)
        first_rows[groups[::-1]] = np.arange(len(groups))[::-1]
        offsets = np.rint(np.array(seconds) * 1e6).astype("timedelta64[us]")[codes]
        times = self.parse_cells([cell or "" for cell in column.take(first_rows).to_pylist()])
        return np.asarray((times - offsets[first_rows])[groups] + offsets)

    def _resolve_order(self, dates: dict[tuple[str, ...], str]) -> dict[tuple[str, ...], str]:
        """Map the fields of each numeric date to ISO 8601, under the one order valid for all."""
        candidates = {
            order: {fields: _format_iso_date(fields, order) for fields in dates}
            for order in ([self.order] if self.order else _ORDERS)
        }
        valid = {order: result for order, result in candidates.items() if all(result.values())}
        if not valid:
            best = max(candidates.values(), key=lambda result: sum(map(bool, result.values())))
            invalid = next(dates[fields] for fields, iso_date in best.items() if not iso_date)
            raise ValueError(
                f"{format_excerpt(invalid)} is not a date, or not in the order of the others"
            )
        (order, result), *alternatives = valid.items()
        for other_order, other_result in alternatives:
            for fields in (fields for fields in dates if result[fields] != other_result[fields]):
                raise AmbiguousError(
                    f"dates like {format_excerpt(dates[fields])} could be {_ORDERS[order]} or "
                    f"{_ORDERS[other_order]}; set {format_option('date_order')} to "
                    + " or ".join(valid)
                )
        if not alternatives:
            self.order = order
        return result

    def _expand_year(self, text: str) -> str:
        """Return a date with a four-digit year, or "" if pandas would have to guess a field."""
        date_text = _CLOCK.sub(lambda clock: " " * len(clock[0]), text)
        has_month = _MONTH.search(text)
        if _ISO_DATE.match(text) or (has_month and re.search(r"\d{4}", date_text)):
            return text
        numbers = list(re.finditer(r"\d+", date_text))
        if not has_month or len(numbers) != 2:
            return ""
        year = numbers[0 if self.order == "ymd" else 1]
        return f"{text[: year.start()]}{_parse_year(year[0])}{text[year.end() :]}"


def is_date(cell: str) -> bool:
    """Return whether a cell is a date, even an ambiguous one, and not a plain number."""
    try:
        return not is_number(cell) and not np.isnat(DateParser().parse_cells([cell])[0])
    except ValueError as error:
        return isinstance(error, AmbiguousError)


def find_time_zone(column: Column) -> str | None:
    """Return the declared zone of a column of times, or the UTC offset that its text gives.

    Times with several offsets, as across a change to summer time, are marked as UTC.
    """
    if arrow.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.type != arrow.string() or not re.search(_UTC_OFFSET, get_first_text(column)):
        return get_time_zone(column)
    compute = import_compute()
    texts = compute.struct_field(compute.extract_regex(column, _UTC_OFFSET), "offset").unique()
    digits = (text.replace(":", "") for text in texts.drop_null().to_pylist())
    offsets = {f"{text[:3]}:{text[3:] or '00'}" for text in digits}
    return "UTC" if len(offsets) > 1 else next(iter(offsets - {"+00:00", "-00:00"}), None)


def _cast_to_timestamps(column: Column, time_zone: str | None, unit: str) -> HostArray:
    """Cast Arrow's temporal types and ISO 8601 text; other text raises ValueError."""
    dtype, is_text = arrow.timestamp(unit, time_zone), column.type == arrow.string()
    return convert_chunks(
        column,
        lambda chunk: chunk.cast(dtype, safe=is_text).to_numpy(zero_copy_only=False),
        f"datetime64[{unit}]",
    )


def _split_seconds(remainder: str) -> tuple[float, str]:
    """Return the seconds in what follows a time's first colon, and the suffix, such as a zone."""
    if not (match := _AFTER_COLON.fullmatch(remainder[:-1])):
        return 0, ":" + remainder
    hours, minutes, seconds = (float(field or 0) for field in match.groups()[:3])
    return 3600 * hours + 60 * minutes + seconds, match[4]


def _parse_year(text: str) -> int:
    """Apply the POSIX rule to a two-digit year: 69 to 99 are 19xx, and 00 to 68 are 20xx."""
    return int(text) + (0 if len(text) == 4 else 2000 if int(text) < 69 else 1900)


def _format_iso_date(fields: tuple[str, ...], order: str) -> str:
    """Return ``fields`` as an ISO 8601 date, or "" if they are invalid in ``order``."""
    order = "ymd" if len(fields[0]) == 4 else order
    year, month, day = (fields[order.index(letter)] for letter in "ymd")
    with suppress(ValueError):
        if len(year) in (2, 4):
            return date(_parse_year(year), int(month), int(day)).isoformat()
    return ""


def _parse_with_pandas(texts: list[str]) -> HostArray:
    """Try formats from the fastest to the most lenient, each on the cells not yet parsed."""
    import pandas
    from pandas.tseries.api import guess_datetime_format

    cells = np.array(texts, dtype=object)
    times = np.full(len(texts), "NaT", "datetime64[us]")
    for pattern in ("ISO8601", None, "mixed"):
        rows = np.flatnonzero(np.isnat(times) & (cells != ""))
        with warnings.catch_warnings(action="ignore"):
            if len(rows) and (pattern := pattern or guess_datetime_format(cells[rows[0]].title())):
                parsed = pandas.to_datetime(cells[rows], format=pattern, errors="coerce", utc=True)
                times[rows] = parsed.tz_localize(None).to_numpy()
    return times
