"""Sources of events in time bins: a table in a file, and a live feed on a pipe."""

import warnings
from collections import Counter
from collections.abc import Iterator
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np

from polyadic.io.contents import DroppedRowsWarning, format_option
from polyadic.io.errors import translate_read_errors
from polyadic.io.events import read_event_rows
from polyadic.io.files import PARQUET_SUFFIXES, SPREADSHEET_SUFFIXES, validate_input_path
from polyadic.io.tables.arrow import create_text_column
from polyadic.io.tables.bins import NO_BIN, TimeBins
from polyadic.io.tables.dates import DateParser
from polyadic.io.tables.delimited import find_table
from polyadic.io.tables.event_rows import EventParser, EventRows
from polyadic.io.tables.numbers import NumberParser, get_default_decimal
from polyadic.io.tables.text import iterate_stream_blocks
from polyadic.service.loop import TrackingLoop
from polyadic.service.open_bins import CLOSED, OpenBins
from polyadic.service.row_reader import TolerantRowReader
from polyadic.service.row_store import BinState
from polyadic.service.watermark import CONFIRMATION_COUNT, OUTLIER_CONFIRMATION_COUNT, Watermark

#: Tables that cannot be read at all while they are half written.
_BINARY_SUFFIXES = (*PARQUET_SUFFIXES, *SPREADSHEET_SUFFIXES, ".gz", ".bz2", ".xz", ".zst", ".zip")


class EventSource:
    """Tracks one slice per time bin. ``options`` are those of `read_events`."""

    def __init__(self, options: dict[str, Any], absent: str | None, lateness: int) -> None:
        self.options, self.absent, self.lateness = options, absent, lateness
        names = ("modes", "value", "time", "every", "aggregate", "date_order", "decimal")
        arguments: list[Any] = [options.get(name) for name in names]
        self.events = EventParser(*arguments)
        self.events.keep_times = True
        #: The reader's row count and dropped rows, as of the rows that the loop has received.
        self._counts: tuple[int, Counter[str]] = 0, Counter()
        self._reported_count, self._report = 0, ""
        #: Whether the text that was read last ends without a line break.
        self._is_unterminated = False

    def read_table(self, path: Path) -> EventRows:
        """Return the rows of a table file."""
        options, file = self.options, validate_input_path(path)
        with translate_read_errors(path):
            size = file.stat().st_size
            rows = read_event_rows(
                file, self.events, options.get("variable"), options.get("encoding")
            )
            if file.suffix.lower() not in _BINARY_SUFFIXES:
                tail = np.fromfile(file, np.uint8, offset=max(size - 2, 0)).tobytes()
                # A file that has grown in the meantime may have been read up to any byte.
                self._is_unterminated = len(tail) > 2 or not _ends_line(tail)
        return rows

    def track_table(self, loop: TrackingLoop, path: Path, rows: EventRows) -> None:
        """Track the ``rows`` of a file, which may come in any order."""
        assert rows.bins is not None
        bins, numbers = self._restore_bins(loop, include_pending=False), rows.bins
        self._counts, last_row = (self.events.row_count, self.events.dropped_counts), None
        # Neither a few mistyped times nor the order of the rows may decide which bins close.
        rank = min(len(numbers), max(OUTLIER_CONFIRMATION_COUNT, len(numbers) // 100))
        stop = np.partition(numbers, -rank)[-rank]
        stop = max(stop, numbers[-OUTLIER_CONFIRMATION_COUNT:].min())
        may_defer, open_bin = self._is_unterminated and len(numbers) > 1, int(stop) - self.lateness
        if may_defer and bins.can_defer(numbers[-1], open_bin, numbers[:-1].min()):
            is_last = np.arange(len(numbers)) == len(numbers) - 1
            rows, last_row = rows.select_rows(~is_last), rows.select_rows(is_last)
            stop = min(stop, numbers[:-1].max())
        try:
            bins.add_rows(rows, str(path.resolve()))
            bins.close_bins(int(stop) - self.lateness)
            bins.finish(int(max(stop, numbers[-CONFIRMATION_COUNT:].min())), last_row)
        finally:
            self._report_rows(bins, is_final=True)

    def track_feed(self, loop: TrackingLoop, stream: Any) -> None:
        """Track delimited text from ``stream.read1``, each bin as soon as it closes."""
        bins = self._restore_bins(loop, include_pending=True)
        watermark, last_row = Watermark(bins.bins, self.lateness), None
        try:
            for rows, counts, is_unterminated in loop.prefetch(self._read_feed(stream), drain=True):
                self._counts = counts
                numbers = np.zeros(0, int) if rows is None or rows.bins is None else rows.bins
                is_last = is_unterminated and len(numbers) == 1 and not last_row
                if is_last and bins.can_defer(numbers[0], watermark.first_open_bin):
                    last_row = rows
                elif rows and rows.bins is not None and len(rows.bins):
                    is_on_time = watermark.advance(rows.bins)
                    bins.add_rows(rows if is_on_time.all() else rows.select_rows(is_on_time))
                    if late_count := int(np.count_nonzero(~is_on_time)):
                        self._add_late_rows(
                            bins, rows.select_rows(~is_on_time), late_count, watermark
                        )
                    bins.close_bins(watermark.first_open_bin)
                self._report_rows(bins, growth=10)
            last_bins = watermark.unconfirmed_bins[-CONFIRMATION_COUNT:]
            confirmed_bin = min(last_bins) if len(last_bins) == CONFIRMATION_COUNT else NO_BIN
            bins.finish(max(confirmed_bin, watermark.latest_bin), last_row)
        finally:
            self._report_rows(bins, is_final=True)

    @staticmethod
    def _add_late_rows(bins: OpenBins, rows: EventRows, count: int, watermark: Watermark) -> None:
        if not bins.can_correct:
            bins.rejected["late (sort the feed, or raise --lateness)"] += count
            return
        if bins.state.next_bin == NO_BIN:  # A late row must not become the first bin.
            bins.close_bins(watermark.first_open_bin)
        bins.add_rows(rows)

    def _read_feed(
        self, stream: Any
    ) -> Iterator[tuple[EventRows | None, tuple[int, Counter[str]], bool]]:
        events = self.events
        with translate_read_errors("the feed"):
            blocks = iterate_stream_blocks(stream.read1, self.options.get("encoding"))
            layout, blocks = find_table(blocks, events.names, len(events.modes), join_quoted=False)
            events.numbers.default_decimal = get_default_decimal(layout.delimiter)
            for rows in TolerantRowReader(events, layout).read_rows(self._watch_ends(blocks)):
                yield rows, (events.row_count, events.dropped_counts.copy()), self._is_unterminated

    def _watch_ends(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self._is_unterminated = not _ends_line(block)
            yield block

    def _restore_bins(self, loop: TrackingLoop, *, include_pending: bool) -> OpenBins:
        """Return the open bins of the checkpoint, without their provisional slices."""
        saved = loop.state["events"].copy()
        if times := saved.pop("unchecked_times", None):  # Version 1 has only this range.
            iso = TimeBins(self.options["every"], DateParser(), NumberParser("."))
            first, last = iso.convert_to_indices(
                iso.parse_times(create_text_column(times))
            ).tolist()
            saved |= {"next_bin": last + 1, "unchecked_range": [first, last]}
        state = BinState(**saved)
        if self.absent and state.absent not in (None, self.absent):
            raise ValueError(
                f"{loop.checkpoint} was made with {format_option('absent')} {state.absent}, not "
                f"{self.absent}; give the same options, or name a new checkpoint"
            )
        is_ambiguous = "value" in self.options and "aggregate" not in self.options
        state.absent = state.absent or self.absent or (None if is_ambiguous else self.events.absent)
        loop.roll_back()
        bins = OpenBins(loop, self.events, state)

        def before_save() -> None:
            self._report_rows(bins)
            bins.save_state(include_pending=include_pending)

        loop.before_save = before_save
        return bins

    def _report_rows(self, bins: OpenBins, *, growth: int = 1, is_final: bool = False) -> None:
        """Warn of the rejected rows, if their number has grown more than ``growth`` times."""
        totals = copy(self.events)
        totals.row_count, totals.dropped_counts = self._counts[0], self._counts[1] + bins.rejected
        count, report = totals.dropped_counts.total(), totals.format_dropped_rows()
        if count > growth * self._reported_count or (count and is_final and report != self._report):
            self._reported_count, self._report = count, report
            warnings.warn(report, DroppedRowsWarning, stacklevel=1)
        bins.loop.late_count = bins.rejected[CLOSED]
        if is_final and bins.unchecked_count:
            bins.loop.warn(
                f"ignored {bins.unchecked_count:,} rows of closed time bins as a replay; "
                "the checkpoint has no checksums that old to confirm it"
            )


def _ends_line(text: bytes) -> bool:
    return text.rstrip(b"\0").endswith((b"\n", b"\r"))  # UTF-16 pads a line break.
