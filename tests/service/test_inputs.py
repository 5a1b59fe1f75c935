"""`polyadic track` on inputs that overlap, move or hold invalid slices."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray

import polyadic as pa
from polyadic.service.api import TrackingService

CHECKPOINT_FLAGS = ("--checkpoint", "state.npz")
YEAR_FLAGS = ("--modes", "a,b", "--time", "year", "--every", 1)


def format_events(years):
    return "year,a,b\n" + "".join(f"{year},x,y\n" for year in years)


@pytest.mark.parametrize("method", ["streaming", "online"])
def test_bins_of_plain_numbers_resume_and_earlier_ones_are_inserted_or_reported(
    stream, run_track, write_stdin, cli, method
):
    flags = (*YEAR_FLAGS, *CHECKPOINT_FLAGS, "--method", method)
    Path("e.csv").write_text(format_events(range(8, 10)))
    assert [line["time"] for line in run_track("e.csv", *flags)[0]] == [8, 9]
    write_stdin(format_events(range(8, 12)).encode())
    lines, err = run_track("-", *flags)
    assert ([line["time"] for line in lines], "skipped" in err) == ([10, 11], False)
    Path("e.csv").write_text(format_events(range(3)))
    status, _, err = cli("track", "e.csv", "-r", 2, *flags)
    assert (status, "3 in closed time bins" in err) == (method == "online",) * 2
    expected = [1] * 4 if method == "online" else [1] * 3 + [0] * 5 + [1] * 4
    np.testing.assert_allclose(pa.load("state.npz").model.to_array().ravel(), expected, atol=1e-6)


def test_lateness_applies_only_to_events(stream, run_track, write_stdin, cli):
    write_stdin(format_events([1, 2, 1]).encode())
    assert "dropped" not in run_track("-", *YEAR_FLAGS, "--lateness", 1)[1]
    assert "needs a live feed" in cli("track", "stream.npy", "-r", 2, "--lateness", 1)[2]
    assert "--lateness" not in cli("fit", "--help")[1]


def test_dates_that_two_files_share_count_once(stream, run_track):
    dates = np.datetime64("2024-01-01", "ns") + np.arange(60) * np.timedelta64(1, "D")
    X = xarray.DataArray(stream, {"day": dates}, ("day", "a", "b"), "X")
    X[:40].to_netcdf("old.nc", engine="h5netcdf")
    X[30:].to_netcdf("new.nc", engine="h5netcdf")
    counts = [
        len(run_track(name, *CHECKPOINT_FLAGS)[0])
        for name in ("old.nc", "new.nc", "new.nc", "old.nc")
    ]
    assert counts == [40, 20, 0, 0]
    np.testing.assert_array_equal(pa.load("state.npz").model.labels.coords[0], dates)


def test_a_renamed_file_counts_once(stream, run_track):
    Path("slices").mkdir()
    for t in range(3):
        np.save(f"slices/{t}.npy", stream[t])
    assert len(run_track("slices", *CHECKPOINT_FLAGS)[0]) == 3
    Path("slices/1.npy").rename("slices/done-1.npy")
    np.save("slices/3.npy", stream[3])
    assert [line["file"] for line in run_track("slices", *CHECKPOINT_FLAGS)[0]] == ["3.npy"]


def test_a_missing_value_does_not_admit_a_complex_slice(stream, run_track, write_stdin):
    write_stdin([stream[0], stream[1] * 1j, np.full((8, 7), "a"), stream[2]])
    lines, err = run_track("-", "--missing", 0)
    assert len(lines) == 2
    assert "slice 1: the slice is complex128, but this stream began with real data" in err
    assert "must be real or complex numbers, but its values are text" in err


def make_dated_array(X):
    dates = np.datetime64("2024-01-01", "ns") + np.arange(len(X)) * np.timedelta64(1, "D")
    return xarray.DataArray(X, {"day": dates}, ("day", "a", "b"), "X")


@pytest.mark.parametrize("method", ["streaming", "online"])
def test_an_older_or_changed_dated_slice_is_corrected_or_rejected_once(
    stream, run_track, cli, method
):
    X, flags = make_dated_array(stream), (*CHECKPOINT_FLAGS, "--method", method)
    changed = X.copy()
    changed[45] *= -3
    for name, part in {"new": X[30:55], "old": X[:30], "changed": changed[40:]}.items():
        part.to_netcdf(f"{name}.nc", engine="scipy")
    run_track("new.nc", *flags)
    for name, message in (("old.nc", "30 new or changed"), ("changed.nc", "1 new or changed")):
        status, _, err = cli("track", name, "-r", 2, *flags)
        assert (status, message in err) == (method == "online",) * 2
        assert run_track(name, *flags)[0] == []
    expected, model = X[30:] if method == "online" else changed, pa.load("state.npz").model
    np.testing.assert_array_equal(model.labels.coords[0], expected["day"])
    assert np.linalg.norm(model.to_array() - expected.values) < 0.06 * np.linalg.norm(expected)


@pytest.mark.parametrize("indices", [[0, 1], [30], [59]])
def test_a_rewritten_array_file_corrects_its_slices(stream, run_track, indices):
    run_track("stream.npy", *CHECKPOINT_FLAGS)
    stream[indices] *= -3
    np.save("stream.npy", X := np.concatenate([stream, 2 * stream[:2]]))
    lines, _ = run_track("stream.npy", *CHECKPOINT_FLAGS)
    assert [line["index"] for line in lines] == [*indices, 60, 61]
    assert run_track("stream.npy", *CHECKPOINT_FLAGS)[0] == []
    assert np.linalg.norm(pa.load("state.npz").model.to_array() - X) < 0.1 * np.linalg.norm(X)


@pytest.mark.parametrize("has_dates", [True, False])
def test_a_block_that_grows_in_a_directory_counts_once(stream, run_track, has_dates):
    X = make_dated_array(stream) if has_dates else xarray.DataArray(stream, dims=("time", "a", "b"))
    Path("slices").mkdir()
    indices = []
    for count in (30, 31, 60):
        X[:count].to_netcdf("slices/day.nc", engine="scipy")
        indices += [line["index"] for line in run_track("slices", *CHECKPOINT_FLAGS)[0]]
    assert indices == list(range(60))


@pytest.mark.parametrize(("method", "status", "expected"), [("streaming", 0, 2), ("online", 1, 1)])
def test_a_table_that_grows_in_a_directory_is_corrected_or_reported(
    stream, cli, method, status, expected
):
    Path("slices").mkdir()
    flags = "-r", 1, "--modes", "a,b", "--patience", 0, "--method", method, *CHECKPOINT_FLAGS
    for text in ("a,b\nx,y\n", "a,b\nx,y\nx,z\n"):
        Path("slices/0.csv").write_text(text)
        result = cli("track", "slices", *flags)
    assert result[0] == status
    np.testing.assert_allclose(pa.load("state.npz").model.to_array(), np.ones((1, 1, expected)))


def test_names_without_a_common_pattern_stay_in_their_order_of_arrival(stream, run_track):
    Path("slices").mkdir()
    for index, name in enumerate(names := ["c4f1.npy", "9be0.npy", "a77d.npy"]):
        np.save(f"slices/{name}", stream[index])
        run_track("slices", *CHECKPOINT_FLAGS)
    assert pa.load("state.npz").model.labels.coords[0].tolist() == names


def test_a_checkpoint_remembers_every_directory(stream, run_track):
    for directory, X in (("first", stream[:3]), ("second", stream[3:6])):
        Path(directory).mkdir()
        for index, x in enumerate(X):
            np.save(f"{directory}/{index}.npy", x)
    counts = [len(run_track(name, *CHECKPOINT_FLAGS)[0]) for name in ("first", "second", "first")]
    Path("second").rename("moved")
    assert [*counts, len(run_track("moved", *CHECKPOINT_FLAGS)[0])] == [3, 3, 0, 0]


@pytest.mark.parametrize("source", ["-", "slices"])
@pytest.mark.parametrize("bad_indices", [[0], [0, 1], [1], [1, 2]])
def test_the_majority_of_the_first_slices_settles_the_shape(
    stream, run_track, write_stdin, source, bad_indices
):
    arrays = [np.ones((3, 3)) if t in bad_indices else x for t, x in enumerate(stream[:12])]
    write_stdin(arrays)
    Path("slices").mkdir()
    for index, x in enumerate(arrays):
        np.save(f"slices/{index}.npy", x)
    _, err = run_track(source, *CHECKPOINT_FLAGS)
    assert f"and skipped {len(bad_indices)}" in err
    assert run_track(source, *CHECKPOINT_FLAGS)[0] == []
    assert pa.load("state.npz").model.shape == (12 - len(bad_indices), 8, 7)


@pytest.mark.parametrize("base", [0, 1])
def test_sparse_text_files_share_one_index_base_and_shape(stream, run_track, base):
    Path("slices").mkdir()
    expected = np.zeros((4, 3, 3))
    for t, (i, j) in enumerate([(1, 1), (0, 1), (2, 2), (1, 1)]):
        expected[t, i, j] = t + 1
        Path(f"slices/{t}.tns").write_text(f"{i + base} {j + base} {t + 1}\n")
    run_track("slices", "--patience", 0, "--rank", 3, "-o", "model.npz")
    np.testing.assert_allclose(pa.load("model.npz").to_array(), expected, atol=1e-3)


@pytest.mark.parametrize("entry", ["2000000000 1 1 1", "1 2000000000000 1 1"])
def test_a_stray_index_in_sparse_text_is_refused(stream, cli, entry):
    Path("x.tns").write_text(f"1 1 1 1\n2 2 2 2\n{entry}\n")
    status, _, err = cli("track", "x.tns", "-r", 1)
    assert (status, "stray index" in err) == (1, True)


def make_wide_table(stream):
    times = pd.date_range("2024-01-01", periods=len(stream), freq="h", name="time")
    return pd.DataFrame(stream[:, 0].round(4), times, list("abcdefg"))


@pytest.mark.parametrize("has_dates", [True, False])
def test_a_wide_table_resumes_after_a_half_written_row(stream, run_track, has_dates):
    table = make_wide_table(stream)
    text = (table if has_dates else table.reset_index(drop=True).rename_axis("step")).to_csv()
    ends = [len("".join(text.splitlines(keepends=True)[: count + 1])) for count in (25, 40)]
    lines = []
    for size in (ends[0], ends[1] - 3, len(text), len(text)):
        Path("wide.csv").write_text(text[:size])
        lines += run_track("wide.csv", *CHECKPOINT_FLAGS)[0]
    assert [line["index"] for line in lines] == [*range(40), *range(39, 60)]
    assert [line["index"] for line in lines if "revised" in line] == [39]
    run_track("wide.csv", "-o", "unbroken.npz")
    expected = pa.load("unbroken.npz").to_array()
    np.testing.assert_array_equal(pa.load("state.npz").model.to_array(), expected)


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}])
def test_a_wide_table_on_a_pipe_equals_the_file_and_resumes(
    stream, run_track, write_stdin, options
):
    Path("wide.csv").write_text(text := "Sensors\n" + make_wide_table(stream).to_csv(**options))
    expected, rows, lines = run_track("wide.csv")[0], text.encode().splitlines(keepends=True), []
    for sent in (rows[:30], rows[:40], [*rows[:2], *rows[40:]]):
        write_stdin(b"".join(sent))
        lines += run_track("-", *CHECKPOINT_FLAGS)[0]
    assert lines == expected


def test_a_live_wide_table_survives_bad_late_and_repeated_rows(stream):
    table = make_wide_table(stream[:12])
    header, *rows = table.to_csv().encode().splitlines(keepends=True)
    stray, wrong = rows[5].replace(b"2024", b"2042", 1), rows[8].replace(b".", b"9.", 1)
    sent = [header, *rows[:5], stray, rows[7], b"oops\n", wrong, *rows[9:], *rows[5:9], b""]
    messages, pipe = [], SimpleNamespace(peek=lambda _: b"t", read1=lambda _: sent.pop(0))
    tracker = TrackingService(pipe, pa.StreamingCP(7), on_warning=messages.append).run()
    np.testing.assert_allclose(tracker.model.to_array(), table, atol=1e-3)
    assert ["2042" in messages[0], "oops" in messages[1], len(messages)] == [True, True, 2]


def test_a_mistyped_date_in_a_wide_table_does_not_reject_later_rows(stream, run_track):
    rows = make_wide_table(stream).to_csv().splitlines(keepends=True)
    rows[10] = rows[10].replace("2024", "2042", 1)
    for count in (30, None):
        Path("wide.csv").write_text("".join(rows[:count]))
        run_track("wide.csv", *CHECKPOINT_FLAGS)
    assert pa.load("state.npz").slices == 60


def test_a_directory_of_wide_tables_is_one_stream(stream, run_track):
    Path("slices").mkdir()
    for part, start in enumerate((0, 20, 35)):
        make_wide_table(stream)[start : start + 25].to_csv(f"slices/{part}.csv")
    lines, _ = run_track("slices", "--patience", 0)
    assert [line["time"][:13] for line in lines[::59]] == ["2024-01-01T00", "2024-01-03T11"]
    assert len(lines) == 60


def test_later_sparse_text_files_may_be_smaller_or_larger(stream, run_track):
    Path("slices").mkdir()
    for t, entry in enumerate(["2 2 1", "3 4 1", "1 1 1"]):
        Path(f"slices/{t}.tns").write_text(entry + "\n")
        assert len(run_track("slices", "--patience", 0, *CHECKPOINT_FLAGS)[0]) == 1
    assert pa.load("state.npz").model.shape == (3, 3, 4)


def test_updates_from_python_are_not_rolled_back(stream, run_track):
    Path("e.csv").write_text(format_events(range(3)))
    run_track("e.csv", *YEAR_FLAGS, *CHECKPOINT_FLAGS)
    tracker = pa.load("state.npz")
    tracker.update(np.ones((1, 1)))
    tracker.save("state.npz")
    Path("e.csv").write_text(format_events(range(5)))
    lines, _ = run_track("e.csv", *YEAR_FLAGS, *CHECKPOINT_FLAGS)
    assert [(line["index"], line["time"]) for line in lines] == [(4, 3), (5, 4)]
