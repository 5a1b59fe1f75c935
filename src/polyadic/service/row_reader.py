"""The readable rows of a live feed, which must continue after its unreadable ones."""

import csv
from collections.abc import Iterable, Iterator

from polyadic.io.contents import AmbiguousError
from polyadic.io.tables.delimited import ColumnSelection, join_quoted_rows
from polyadic.io.tables.event_rows import EventParser, EventRows

#: This many unreadable rows before the first readable one indicate a wrong option.
_MAX_INITIAL_ERROR_COUNT = 100
#: A quote that is still open after this many lines is an error in the row that opens it.
_MAX_ROW_LINE_COUNT = 100


class TolerantRowReader:
    """Parses many rows at once, with the result of parsing them one by one.

    A block is bisected until an unreadable row is isolated. So is a block that settles the
    number or date format, since that format applies only from the row that shows it.
    """

    def __init__(self, events: EventParser, layout: ColumnSelection) -> None:
        assert events.bins is not None
        self._events, self._bins, self._layout = events, events.bins, layout
        self._has_rows, self._error_count, self._first_error = False, 0, ""

    def read_rows(self, blocks: Iterable[bytes]) -> Iterator[EventRows | None]:
        """Yield the readable rows in order, and None after counting a row in ``events.dropped``."""
        lines: list[bytes] = []
        for block in blocks:
            if not lines and (rows := self._parse(block)):
                yield rows
            else:
                records, lines = self._join_lines(lines + block.splitlines(keepends=True))
                yield from self._bisect(records)
        yield from self._bisect(self._join_lines(lines, is_final=True)[0])
        if self._error_count and not self._has_rows:
            raise ValueError(self._first_error)

    def _join_lines(
        self, lines: list[bytes], *, is_final: bool = False
    ) -> tuple[list[bytes], list[bytes]]:
        """Return the text of each row, and the last lines, whose quote may yet be closed."""
        records, index = [], 0
        while index < len(lines):
            window = lines[index : index + _MAX_ROW_LINE_COUNT]
            try:
                record = next(join_quoted_rows(window, self._layout.delimiter))
            except ValueError:
                if len(window) < _MAX_ROW_LINE_COUNT and not is_final:
                    break
                record = window[0]
            records.append(record)
            index += len(record.splitlines())
        return records, lines[index:]

    def _bisect(self, records: list[bytes]) -> Iterator[EventRows | None]:
        if len(records) > 1:
            middle = len(records) // 2
            for half in (records[:middle], records[middle:]):
                rows = self._parse(b"".join(half)) if len(half) > 1 else None
                yield from [rows] if rows else self._bisect(half)
        elif records:
            rows = self._parse(records[0], is_one_row=True)
            yield rows
            if rows is None:  # A stray quote may have joined readable rows to this one.
                lines = records[0].splitlines(keepends=True)[1:]
                yield from self._bisect(self._join_lines(lines, is_final=True)[0])

    def _parse(self, block: bytes, *, is_one_row: bool = False) -> EventRows | None:
        events, numbers, bins = self._events, self._events.numbers, self._bins
        formats = numbers.decimal, bins.dates.order, bins.scale
        counts, error = (events.row_count, events.dropped_counts.copy()), None
        try:
            (block,) = join_quoted_rows([block], self._layout.delimiter)  # Refuses an open quote.
            rows = events.parse_rows(self._layout.parse_text_columns(block))
            if not numbers.decimal and rows.values is not None and (rows.values % 1).any():
                numbers.decimal = numbers.default_decimal
            if is_one_row or formats == (numbers.decimal, bins.dates.order, bins.scale):
                self._has_rows |= len(rows.codes[0]) > 0
                return rows
        except (ValueError, csv.Error) as caught:
            error = caught
        numbers.decimal, bins.dates.order, bins.scale = formats
        events.row_count, events.dropped_counts = counts
        if is_one_row:
            if isinstance(error, AmbiguousError):  # Later rows would be dropped as well.
                raise error
            self._error_count += 1
            self._first_error = self._first_error or str(error)
            if self._error_count >= _MAX_INITIAL_ERROR_COUNT and not self._has_rows:
                raise ValueError(self._first_error)
            events.row_count += 1
            events.dropped_counts[f"unreadable (the first: {self._first_error})"] += 1
        return None
