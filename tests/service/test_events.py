"""Events in time bins: unreadable rows, mistyped times, gaps, late rows and absent cells."""

import io
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import polyadic as pa
from polyadic.service.api import TrackingService

VALID_ROWS = [f'2024-01-{10 + k // 2} 0{k}:30,"a\nb",{k}.5\n' for k in range(8)]
INVALID_ROWS = [
    "2024-01-1x 03:30,c,1\n",
    "2024-13-45 03:30,c,1\n",
    "2924-01-11 03:30,c,1\n",
    "2024-01-11 03:30,c,lots\n",
    "2024-01-11 03:30,c,1e999\n",
    '2024-01-11 03:30,c,"1,5"\n',
    "2024-01-11 03:30,c,d,1\n",
    "Traceback (most recent call last):\n",
]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def track_rows(
    rows,
    chunk_size=10**6,
    header="t,id,n\n",
    encoding="utf-8",
    service=(),
    method=pa.StreamingCP,
    **options,
):
    """Return the cells of each slice by time and ID, and the last warning.

    The text comes through a pipe in chunks, or from a file if `chunk_size` is None.
    """
    content = io.BytesIO("".join([header, *rows]).encode(encoding))
    source = SimpleNamespace(read1=lambda size: content.read(min(size, chunk_size)))
    if chunk_size is None:
        (source := Path("events.csv")).write_bytes(content.read())
    slices = {}

    def record_slice(record, step):
        slices[record["time"]] = {}
        if len(step.times) == 1:
            x = step.filled()
            values = x.to_array() if isinstance(x, pa.SparseTensor) else x.values
            ids = x.labels.coords[1] if isinstance(x, pa.SparseTensor) else x["id"].values
            slices[record["time"]] = {i: v for i, v in zip(ids, values[0], strict=True) if v}

    defaults = {"modes": "id", "time": "t", "every": "1d", "value": "n", "aggregate": "sum"}
    options = {"read_options": defaults | options, "on_slice": record_slice, **dict(service)}
    with warnings.catch_warnings(record=True, action="always") as caught:
        TrackingService(source, method(1, warmup=10**4), **options).run()
    return dict(sorted(slices.items())), str(caught[-1].message) if caught else ""


def get_totals(slices):
    return [sum(cells.values()) for cells in slices.values()]


def make_rows(bins, count=5):
    return [f"{60 * number + k},a,1\n" for number in bins for k in range(count)]


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(st.integers(1, 8), st.sampled_from(INVALID_ROWS)),
        min_size=1,
        max_size=6,
        unique_by=lambda insertion: insertion[1],
    )
)
@example([(1, row) for row in INVALID_ROWS])
def test_invalid_rows_are_dropped_and_counted_in_any_batching(insertions):
    rows = VALID_ROWS.copy()
    for index, row in insertions:
        rows.insert(index, row)
    for chunk_size in (1, 70, 10_000):
        slices, report = track_rows(rows, chunk_size)
        assert get_totals(slices) == [2, 6, 10, 14]
        assert report.startswith(f"dropped {len(rows) - 8} of {len(rows)} rows")


def test_the_report_quotes_an_unreadable_first_row():
    slices, report = track_rows([INVALID_ROWS[3], *VALID_ROWS[:2]])
    assert get_totals(slices) == [2]
    assert "1 unreadable (the first: in column 'n', 'lots' is not a number" in report


@pytest.mark.parametrize("chunk_size", [7, 10_000])
@pytest.mark.parametrize("indices", [[3], [3, 9], [195]])
def test_an_unclosed_quote_drops_only_its_row(chunk_size, indices):
    rows = make_rows(range(40))
    for index in indices:
        rows[index] = rows[index].replace("a", '"a')
    slices, report = track_rows(rows, chunk_size, every=60)
    assert sum(get_totals(slices)) == 200 - len(indices)
    assert report.startswith(f"dropped {len(indices)} of 200")


@pytest.mark.parametrize("chunk_size", [1, 10_000])
def test_a_decimal_mark_applies_from_the_row_that_shows_it(chunk_size):
    rows = [f"2024-01-10;a;{number}\n" for number in ("1", "2.5", "1.125", "3,5")]
    slices, report = track_rows(rows, chunk_size, "t;id;n\n")
    assert get_totals(slices) == [4.625]
    assert report.startswith("dropped 1 of 4")


def test_a_date_order_applies_from_the_row_that_shows_it():
    slices, _ = track_rows(["31/01/2024,a,1\n", "01/02/2024,a,1\n"], 1)
    assert [time[:10] for time in slices] == ["2024-01-31", "2024-02-01"]


@pytest.mark.parametrize("chunk_size", [1, 10_000])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["noon,a,1\n"], "'noon' is not a date"),
        (["noon,a,1\n"] * 100 + VALID_ROWS, "'noon' is not a date"),
        (["01/02/2024,a,1\n", "13/02/2024,a,1\n"], "day first or month first"),
    ],
)
def test_a_wrong_or_absent_option_ends_the_feed(rows, message, chunk_size):
    with pytest.raises(ValueError, match=message):
        track_rows(rows, chunk_size)


@pytest.mark.parametrize(("encoding", "chunk_size"), [("utf-8", 1), ("cp1252", 1), ("utf-16", 10)])
def test_a_feed_is_decoded_like_a_file(encoding, chunk_size):
    slices, _ = track_rows(["0,a,1\n", "1,Zürich €,1\n"], chunk_size, encoding=encoding, every=1)
    assert slices == {0: {"a": 1}, 1: {"Zürich €": 1}}


@given(
    st.lists(st.tuples(st.integers(0, 600), st.sampled_from("abc")), min_size=1, max_size=40),
    st.integers(1, 90),
    st.integers(0, 3),
)
def test_the_result_does_not_depend_on_the_chunk_size(events, chunk_size, lateness):
    rows = [f"{time},{name},1\n" for time, name in events]
    options = {"every": 60, "service": {"lateness": lateness}}
    slices, report = track_rows(rows, chunk_size, **options)
    assert (slices, report) == track_rows(rows, **options)
    counts = Counter((time // 60 * 60, name) for time, name in events)
    assert all(v <= counts[time, i] for time, cells in slices.items() for i, v in cells.items())
    assert sum(get_totals(slices)) + int(report.split()[1] if report else 0) == len(rows)
    assert "late" not in report


def test_a_late_row_corrects_its_slice_or_is_reported():
    rows = [f"{time},{name},1\n" for time, name in zip((0, 9, 10, 3, 25), "aabca", strict=True)]
    slices, report = track_rows(rows, 1, every=10, method=pa.OnlineCP)
    assert (slices, "1 late" in report) == ({0: {"a": 2}, 10: {"b": 1}, 20: {"a": 1}}, True)
    assert track_rows(rows, 1, every=10) == (slices | {0: {"a": 2, "c": 1}}, "")


@pytest.mark.parametrize(("aggregate", "expected"), [("mean", 4), ("min", 1), ("max", 8)])
def test_a_late_row_is_aggregated_with_the_rows_of_an_earlier_run(aggregate, expected):
    options = {"every": 60, "aggregate": aggregate, "service": {"checkpoint": "state.npz"}}
    track_rows(["0,a,1\n", "1,a,3\n", *make_rows(range(1, 9))], **options)
    assert track_rows(["2,a,8\n"], **options) == ({0: {"a": expected}}, "")


def test_only_a_file_corrects_a_bin_whose_rows_were_evicted(monkeypatch):
    monkeypatch.setattr("polyadic.service.row_store.MAX_RETAINED_ROW_COUNT", 20)
    rows, options = make_rows(range(30)), {"every": 60, "service": {"checkpoint": "state.npz"}}
    track_rows(rows, None, **options)
    assert track_rows([*rows, "130,b,1\n"], None, **options) == ({120: {"a": 5, "b": 1}}, "")
    slices, report = track_rows(["190,b,1\n"], **options)
    assert (slices, "1 in closed time bins" in report) == ({}, True)


@pytest.mark.parametrize("chunk_size", [None, 20, 10**6])
@pytest.mark.parametrize("indices", [[0], [1], [250], [250, 251, 252], [499]])
@pytest.mark.parametrize("shift", [-(10**6), 10**6])
def test_mistyped_times_are_rejected_and_close_no_bin(chunk_size, indices, shift):
    rows = make_rows(range(100))
    for index in indices[: 2 if shift < 0 else None]:
        rows[index] = f"{60 * shift},a,1\n"
    count = sum(row.startswith(str(60 * shift)) for row in rows)
    slices, report = track_rows(rows, chunk_size, every=60)
    assert (len(slices), sum(get_totals(slices))) == (100, 500 - count)
    assert report.startswith(f"dropped {count} of 500")


def test_a_row_that_is_a_few_bins_early_is_counted_in_its_own_bin():
    rows = make_rows(range(10))
    rows[12] = "420,a,1\n"
    slices, report = track_rows(rows, every=60)
    assert (get_totals(slices), report) == ([5, 5, 4, 5, 5, 5, 5, 6, 5, 5], "")


@pytest.mark.parametrize("chunk_size", [None, 10**6])
@pytest.mark.parametrize(("gap", "slice_count"), [(3000, 3012), (10**8, 12)])
def test_a_real_gap_does_not_end_the_input(chunk_size, gap, slice_count):
    rows = make_rows([*range(6), *range(gap + 6, gap + 12)])
    totals = get_totals(track_rows(rows, chunk_size, every=60)[0])
    assert (len(totals), totals[:6], totals[-6:]) == (slice_count, [5] * 6, [5] * 6)


@pytest.mark.parametrize(
    ("zone", "start"), [("Europe/Berlin", "2024-10-27"), ("America/Chicago", "2023-11-05")]
)
def test_the_hour_that_local_time_repeats_is_kept(zone, start):
    times = pd.date_range(start, periods=300, freq="min", tz=zone).tz_localize(None)
    slices, report = track_rows([f"{time},a,1\n" for time in times], 100, every="10min")
    assert (Counter(get_totals(slices)), report) == ({10: 18, 20: 6}, "")


@pytest.mark.parametrize("chunk_size", [None, 10**6])
def test_an_absent_measurement_is_missing_or_needs_the_option(chunk_size):
    rows = ["0,a,1.5\n", "0,b,2.5\n", "1,a,3.5\n", "3,a,4.5\n", "3,b,5.5\n"]
    with pytest.raises(ValueError, match="--absent"):
        track_rows(rows, chunk_size, every=1, aggregate=None)
    for options in ({"aggregate": "mean"}, {"aggregate": None, "absent": "missing"}):
        totals = get_totals(track_rows(rows, chunk_size, every=1, **options)[0])
        np.testing.assert_array_equal(totals, [4, np.nan, np.nan, 10])
    slices, _ = track_rows(rows, chunk_size, every=1, aggregate=None, absent="zero")
    assert get_totals(slices) == [4, 3.5, 0, 10]


def test_identical_rows_of_a_continued_feed_are_separate_events():
    options = {"every": 1, "service": {"checkpoint": "state.npz"}}
    track_rows(["0,a,1\n", "1,a,1\n", "1,b,1\n"], **options)
    assert track_rows(["1,b,1\n", "1,a,1\n", "1,a,1\n"], **options) == ({1: {"a": 3, "b": 2}}, "")


def test_a_half_written_last_line_is_replaced():
    rows, options = make_rows(range(30)), {"every": 60, "service": {"checkpoint": "state.npz"}}
    track_rows([*rows, "1745,a,1"], None, **options)
    assert track_rows([*rows, "1745,a,12\n"], None, **options) == ({1740: {"a": 17}}, "")


@pytest.mark.parametrize("index", [12, 150])
def test_a_late_row_in_a_grown_file_is_counted_or_reported_once(index):
    for method in (pa.StreamingCP, pa.OnlineCP):
        rows, service = make_rows(range(30)), {"checkpoint": f"{method.__name__}.npz"}
        options = {"every": 60, "method": method, "service": service}
        track_rows(rows, None, **options)
        rows.insert(index, "121,b,1\n")
        slices, report = track_rows(rows, None, **options)
        expected = (
            ({}, "dropped 1 of 151") if method is pa.OnlineCP else ({120: {"a": 5, "b": 1}}, "")
        )
        assert (slices, report[:16]) == expected
        assert track_rows(rows, None, **options) == ({}, "")


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda rows: [*rows[:12], "122,a,7\n", *rows[13:]], {120: 11}),
        (lambda rows: ["0,a,7\n", *rows[1:]], {0: 11}),
        (lambda rows: [*rows[:12], *rows[13:]], {120: 4}),
        (lambda rows: [*rows[:10], *rows[15:]], {120: 0}),
        (lambda rows: [*rows[:12], "310,a,1\n", *rows[13:]], {120: 4, 300: 6}),
        (lambda rows: [r.replace(",1", ",2") for r in rows], dict.fromkeys(range(0, 600, 60), 10)),
        (lambda rows: rows[12:], {}),  # A log whose head was cut off.
        (lambda rows: ["70,a,1\n", "130,a,1\n", "190,a,1\n"], {60: 6, 120: 6, 180: 6}),
    ],
)
def test_a_rewritten_table_replaces_its_rows_and_another_one_adds_to_them(edit, expected):
    rows, options = make_rows(range(10)), {"every": 60, "service": {"checkpoint": "state.npz"}}
    track_rows(rows, None, **options)
    slices, report = track_rows(edit(rows), None, **options)
    assert (dict(zip(slices, get_totals(slices), strict=True)), report) == (expected, "")
    assert track_rows(edit(rows), None, **options) == ({}, "")


def test_rows_older_than_the_checksums_are_reported(monkeypatch):
    monkeypatch.setattr("polyadic.service.row_store._MAX_BOUNDARY_COUNT", 10)
    options = {"every": 60, "service": {"checkpoint": "state.npz"}}
    track_rows(make_rows(range(21)), **options)
    slices, report = track_rows(make_rows(range(22)), **options)
    assert (slices, report[:15]) == ({1260: {"a": 5}}, "ignored 50 rows")


@pytest.mark.parametrize("is_file", [True, False])
@pytest.mark.parametrize("kill_index", [3, 70, 340])
def test_a_killed_run_resumes_bit_for_bit(is_file, kill_index):
    rng = np.random.default_rng(0)
    times = np.repeat([*range(40), *range(290, 341)], 12)
    rows = [f"{t},u{rng.integers(2 + t // 15)},p{rng.integers(3)}\n" for t in times]
    Path("events.csv").write_text("".join(["t,a,b\n", *rows]))

    def kill(record, step):
        if record["index"] == kill_index:
            raise SystemExit

    def track_events(**options):
        source = "events.csv" if is_file else io.BytesIO(Path("events.csv").read_bytes())
        options["read_options"] = {"modes": "a,b", "time": "t", "every": 1}
        return TrackingService(source, pa.StreamingCP(2), **options).run().model.to_array()

    with pytest.raises(SystemExit):
        track_events(checkpoint="state.npz", checkpoint_every=0, on_slice=kill)
    np.testing.assert_array_equal(track_events(checkpoint="state.npz"), track_events())
