"""A last line without a line break may be half written, or may be complete."""

import io
import warnings
from pathlib import Path

import numpy as np
import pytest

import polyadic as pa

ROWS = [(1000 + 20 * k, "ab"[k % 2], 1 + k % 3) for k in range(90)]
LAST_ROWS = [(2790, "xray", 125), (2795, "yankee", 1), (2900, "a", 4)]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def format_table(rows, columns):
    lines = [columns, *([dict(zip("tin", row, strict=True))[c] for c in columns] for row in rows)]
    return "".join(",".join(map(str, line)) + "\n" for line in lines)


def track_text(text, is_pipe, method=pa.StreamingCP, checkpoint="state.npz"):
    """Return the tracker, and the cells of the final slice of each time."""
    source, slices = io.BytesIO(text.encode()) if is_pipe else Path("events.csv"), {}
    Path("events.csv").write_text(text)
    options = {"modes": "i", "time": "t", "every": 60, "value": "n", "aggregate": "sum"}

    def record_slice(record, step):
        x = step.filled()
        is_sparse = isinstance(x, pa.SparseTensor)
        ids, values = (x.labels.coords[1], x.to_array()) if is_sparse else (x["i"].values, x.values)
        cells = zip(ids, values[0], strict=True)
        slices[record["time"]] = {name: value for name, value in cells if value > 0}

    service = pa.TrackingService(
        source, method(1), read_options=options, checkpoint=checkpoint, on_slice=record_slice
    )
    with warnings.catch_warnings(action="ignore"):
        return service.run(), slices


def get_ids(tracker):
    return sorted(tracker.layout.labels.coords[0].tolist())


@pytest.mark.parametrize("is_pipe", [False, True])
@pytest.mark.parametrize("method", [pa.StreamingCP, pa.OnlineCP])
@pytest.mark.parametrize(("columns", "cut"), [("tni", 3), ("tin", 2), ("int", 2), ("tni", 1)])
def test_a_completed_line_leaves_no_trace_of_its_beginning(is_pipe, method, columns, cut):
    slices = track_text(format_table(ROWS + LAST_ROWS[:1], columns)[:-cut], is_pipe, method)[1]
    tracker, later = track_text(format_table(ROWS + LAST_ROWS, columns), is_pipe, method)
    unbroken, expected = track_text(format_table(ROWS + LAST_ROWS, columns), is_pipe, method, None)
    assert get_ids(tracker) == ["a", "b", "xray", "yankee"]
    np.testing.assert_array_equal(tracker.history.times, unbroken.history.times)
    assert {time: (slices | later)[time] for time in expected} == expected


@pytest.mark.parametrize("is_pipe", [False, True])
@pytest.mark.parametrize("run_count", [1, 2])
def test_a_complete_line_is_counted_once_and_outlasts_its_input(is_pipe, run_count):
    for _ in range(run_count):
        tracker, slices = track_text(format_table(ROWS + LAST_ROWS[:1], "tni")[:-1], is_pipe)
        assert get_ids(tracker) == ["a", "b", "xray"]
    assert slices == {} if run_count == 2 else slices[2760]["xray"] == 125
    slices = track_text(format_table(LAST_ROWS[1:], "tni"), is_pipe)[1]
    assert slices[2760] == {"a": 2, "b": 3, "xray": 125, "yankee": 1}
    assert track_text(format_table(ROWS + LAST_ROWS, "tni"), is_pipe)[1] == {}


def test_an_unsorted_file_may_end_with_a_row_of_a_closed_bin():
    text = format_table([*ROWS, (1300, "xray", 9)], "tni")
    assert track_text(text[:-3], False)[1][1260]["xr"] == 9
    tracker, slices = track_text(text, False)
    assert (get_ids(tracker), slices[1260]["xray"]) == (["a", "b", "xray"], 9)
