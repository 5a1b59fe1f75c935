"""Every row or file counts once: in the model, in a saved open bin, or in a warning."""

import io
import json
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import polyadic as pa
from polyadic.service.api import TrackingService
from polyadic.service.offsets import load_state

BIN_WIDTH, MAX_BIN_ROW_COUNT = 100, 20
READ_OPTIONS = {"modes": "id", "time": "t", "every": BIN_WIDTH, "value": "n", "aggregate": "sum"}


def apply_lines(directory):
    """Return the record of each slice, as a reader of the JSON lines has it."""
    records = []
    for record in map(json.loads, (directory / "steps.jsonl").read_text().splitlines()):
        index, is_revised = record["index"], "revised" in record
        assert index < len(records) if is_revised or "inserted" in record else index == len(records)
        records[index : index + is_revised] = [record]
    return records


def create_interrupt(count, is_kill):
    """Return a callback that stops or kills the service at its slice number `count`."""
    remaining = iter(range(count - 1, -(10**9), -1))

    def interrupt(service):
        if next(remaining) == 0:
            sys.exit() if is_kill else service.stop()

    return interrupt


class EventLogMachine(RuleBasedStateMachine):
    """A log of (bin, position) rows with the value 2**position, so a bin's sum identifies its rows.

    None is an unreadable row. The model has rank 1 and one ID, so it reproduces each sum.
    """

    @initialize(
        source=st.sampled_from(["file", "replay", "continuation"]),
        lateness=st.integers(0, 2),
        method=st.sampled_from([pa.StreamingCP, pa.StreamingCP, pa.OnlineCP]),
        retained_count=st.sampled_from([10**6, 10**6, 8]),
    )
    def create_log(self, source, lateness, method, retained_count):
        self.method, self.retained_count = method, retained_count
        self.temporary_directory = tempfile.TemporaryDirectory()
        self.directory = Path(self.temporary_directory.name)
        self.source, self.lateness = source, lateness
        self.rows, self.row_counts, self.latest_bin, self.sent_count = [], Counter(), 50, 0
        self.rejected, self.accepted = set(), set()
        self.append_rows([0, 0, 0])

    def teardown(self):
        with suppress(AttributeError):
            self.temporary_directory.cleanup()

    def add_row(self, number):
        if self.row_counts[number] < MAX_BIN_ROW_COUNT:
            self.rows.append((number, self.row_counts[number]))
            self.row_counts[number] += 1

    @rule(steps=st.lists(st.sampled_from([0, 0, 0, 1, 1, 3]), min_size=1, max_size=30))
    def append_rows(self, steps):
        for step in steps:
            self.latest_bin += step
            self.add_row(self.latest_bin)

    @rule(length=st.sampled_from([15, 150]))
    def append_gap(self, length):
        self.append_rows([length, 0])

    @rule(shift=st.sampled_from([-40, -3, -1, 2, 8, 10**7]))
    def append_mistyped_row(self, shift):
        self.add_row(self.latest_bin + shift)
        self.append_rows([0])

    @rule()
    def append_unreadable_row(self):
        if self.source != "file":
            self.rows.append(None)
            self.append_rows([0])

    @rule(random=st.randoms(use_true_random=True))
    def reorder_unsent_rows(self, random):
        rows = self.rows[self.sent_count :]
        random.shuffle(rows)
        self.rows[self.sent_count :] = rows

    @precondition(lambda self: self.source == "file")
    @rule(random=st.randoms(use_true_random=True))
    def reorder_file(self, random):
        self.run_to_end()
        random.shuffle(self.rows)
        self.run_to_end()

    @rule(count=st.integers(1, 6), interval=st.sampled_from([0, 1000]), is_kill=st.booleans())
    def interrupt_and_rerun(self, count, interval, is_kill):
        self.run_to_end(self.run_service(create_interrupt(count, is_kill), interval))

    @rule()
    def run_to_end(self, earlier_report_count=0):
        report_count = self.run_service(lambda service: None, 1000)
        sent = self.rows[self.sent_count * (self.source == "continuation") :]
        self.sent_count, accepted = len(self.rows), self.read_checkpoint()
        assert accepted <= {*self.rows}
        assert self.accepted <= accepted
        if self.method is pa.OnlineCP:
            assert not accepted & self.rejected
        elif self.retained_count > len(self.rows):
            assert accepted == {*self.rows} - {None}
        absent = [row for row in sent if row not in accepted]
        new_count = sum(row not in self.rejected for row in absent)
        assert report_count <= len(absent)
        assert new_count <= report_count + earlier_report_count
        self.rejected |= {*absent} - {None}
        self.accepted = accepted

    @invariant()
    def check_no_row_is_lost(self):
        assert self.accepted | self.rejected == {*self.rows[: self.sent_count]} - {None}

    @invariant()
    def check_each_slice_has_one_line(self):
        if self.sent_count:
            assert len(apply_lines(self.directory)) == pa.load(self.directory / "state.npz").slices

    def run_service(self, on_slice, interval):
        """Return the number of rows that the run reports as rejected."""
        rows = self.rows[self.sent_count * (self.source == "continuation") :]
        lines = [f"{BIN_WIDTH * r[0] + r[1]},a,{2 ** r[1]}\n" if r else "?!,a,1\n" for r in rows]
        source = io.BytesIO("".join(["t,id,n\n", *lines]).encode())
        if self.source == "file":
            (path := self.directory / "log.csv").write_bytes(source.read())
        with (
            (self.directory / "steps.jsonl").open("a") as output,
            warnings.catch_warnings(record=True, action="always") as caught,
            suppress(SystemExit),
            patch("polyadic.service.row_store.MAX_RETAINED_ROW_COUNT", self.retained_count),
        ):
            service = TrackingService(
                path if self.source == "file" else source,
                self.method(1, warmup=10**4),
                read_options=READ_OPTIONS,
                checkpoint=self.directory / "state.npz",
                checkpoint_every=interval,
                lateness=self.lateness,
                json_output=output,
                on_slice=lambda *_: on_slice(service),
            )
            service.run()
        matches = (re.match(r"dropped (\d+)", str(warning.message)) for warning in caught)
        return max((int(match[1]) for match in matches if match), default=0)

    def read_checkpoint(self):
        """Return the rows in the model and in the open bins; a provisional slice is in both."""
        tracker = pa.load(self.directory / "state.npz")
        numbers = (tracker.model.labels.coords[0] // BIN_WIDTH).tolist()
        sums = dict(zip(numbers, np.rint(tracker.model.to_array()[:, 0]).tolist(), strict=True))
        assert len(sums) == len(numbers)
        events = load_state(tracker)["events"]
        values = iter([] if events["rows"] is None else events["rows"][:, 1].view(float))
        for key, count in events["row_counts"].items():
            total = sum(islice(values, count))
            assert sums.setdefault(int(key), total) == total
        assert all(total < 2 ** self.row_counts[number] for number, total in sums.items())
        positions = range(MAX_BIN_ROW_COUNT)
        return {(n, k) for n, total in sums.items() for k in positions if int(total) >> k & 1}


class DirectoryMachine(RuleBasedStateMachine):
    """Files that arrive in any order, and are rewritten. Each version of a slice has its own value.

    File k is one undated slice, or else a wide table of the days 3k to 3k + 2 at most.
    """

    @initialize(is_dated=st.booleans(), warmup=st.sampled_from([2, 1000]))
    def create_directory(self, is_dated, warmup):
        self.temporary_directory = tempfile.TemporaryDirectory()
        self.directory = Path(self.temporary_directory.name)
        (self.directory / "in").mkdir()
        self.is_dated, self.warmup, self.files, self.version = is_dated, warmup, {}, 10
        self.write_file(5, 0)

    def teardown(self):
        with suppress(AttributeError):
            self.temporary_directory.cleanup()

    @rule(number=st.integers(0, 11), position=st.integers(0, 2))
    def write_file(self, number, position):
        self.version += 1
        values = self.files.setdefault(number, {})
        values[position * self.is_dated] = self.version
        if self.is_dated:
            days = (20_000 + 3 * number + np.array([*values])).astype("datetime64[D]")
            rows = [f"{day},{v},{2 * v}\n" for day, v in zip(days, values.values(), strict=True)]
            (path := self.directory / f"in/{number}.csv").write_text("".join(["t,a,b\n", *rows]))
        else:
            np.save(path := self.directory / f"in/{number}.npy", [[self.version, 2 * self.version]])
        os.utime(path, (self.version, self.version))

    @rule(count=st.integers(1, 3), interval=st.sampled_from([0, 1000]), is_kill=st.booleans())
    def interrupt_and_rerun(self, count, interval, is_kill):
        self.run_service(create_interrupt(count, is_kill), interval)
        self.run_to_end()

    @rule()
    def run_to_end(self):
        self.run_service(lambda service: None, 1000)
        files = sorted(self.files.items())
        expected = [value for _, values in files for _, value in sorted(values.items())]
        model = pa.load(self.directory / "state.npz").model
        np.testing.assert_allclose(model.to_array()[..., 0].ravel(), expected)
        names = [int(record["file"].split(".")[0]) for record in apply_lines(self.directory)]
        assert names == [number for number, values in files for _ in values]

    def run_service(self, on_slice, interval):
        with (self.directory / "steps.jsonl").open("a") as output, suppress(SystemExit):
            service = TrackingService(
                self.directory / "in",
                pa.StreamingCP(1, warmup=self.warmup),
                checkpoint=self.directory / "state.npz",
                checkpoint_every=interval,
                json_output=output,
                on_slice=lambda *_: on_slice(service),
            )
            service.run()


pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reopens the output in /dev/fd"),
    pytest.mark.filterwarnings("ignore::polyadic.FitWarning"),
]
TestEventLog, TestDirectory = EventLogMachine.TestCase, DirectoryMachine.TestCase
TestEventLog.settings = settings(max_examples=25, stateful_step_count=15)
TestDirectory.settings = settings(max_examples=10, stateful_step_count=15)
