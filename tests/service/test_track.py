"""`polyadic track` on files and pipes."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import xarray
import zarr
from planted import create_planted, hide_cells

import polyadic as pa
from polyadic.io import slices

WRITERS = {
    "npy": np.save,
    "npz": np.savez,
    "mat": lambda path, x: scipy.io.savemat(path, {"x": x}),
    "csv": lambda path, x: pd.DataFrame(x).to_csv(path),
}


def track_slices(X, method="StreamingCP", **options):
    tracker = getattr(pa, method)(2, **options)
    for x in X:
        tracker.update(x)
    return tracker


def assert_models_equal(model, other):
    np.testing.assert_array_equal(model.to_array(), other.to_array())


@pytest.mark.parametrize(
    ("flags", "method", "options"),
    [
        ("", "StreamingCP", {}),
        ("--window 25 --warmup 9 --seed 3", "StreamingCP", {"window": 25, "warmup": 9, "seed": 3}),
        ("--method OnlineCP --forgetting 0.9", "OnlineCP", {"forgetting": 0.9}),
        ("--method online --nonnegative", "OnlineCP", {"constraints": pa.NonNegative()}),
        ("--method sdt --window 9 --published", "SDT", {"window": 9, "published": True}),
        ("--method rlst --no-history", "RLST", {"keep_history": False}),
    ],
)
def test_a_file_gives_what_the_library_gives(stream, run_track, flags, method, options):
    lines, _ = run_track("stream.npy", "-o", "model.npz", *flags.split())
    tracker = track_slices(stream[:-1], method, **options)
    last = tracker.update(stream[-1])
    assert_models_equal(pa.load("model.npz"), tracker.model)
    assert [line["index"] for line in lines] == list(range(60))
    assert (lines[0]["ready"], lines[0]["scores"], lines[0]["anomaly"]) == (False, None, None)
    for key in ("relative_error", "anomaly", "scores"):
        assert lines[-1][key] == getattr(last, key)[0].tolist()


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_large_file_is_read_in_chunks_along_any_axis(stream, cli, monkeypatch, axis):
    for name in (
        "polyadic.io.files.LAZY_THRESHOLD_BYTES",
        "polyadic.io.slices.CONTIGUOUS_READ_BYTES",
        "polyadic.io.slices.STRIDED_READ_BYTES",
    ):
        monkeypatch.setattr(name, 7 * stream[0].nbytes)
    np.save("moved.npy", np.moveaxis(stream, 0, axis).astype(">f8"))
    _, out, _ = cli("track", "moved.npy", "-r", 2, f"--time-axis={axis}", "-o", "model.npz")
    assert "60 slices of 8 x 7" in out
    assert f"time axis: axis {axis % 3}" in out
    assert_models_equal(pa.load("model.npz"), track_slices(stream, time_axis=axis).model)


def test_only_the_slices_asked_for_are_read():
    from polyadic.io.contents import FileArray
    from polyadic.io.lazy import LazyArray, get_box_shape
    from polyadic.model.labels import Labels

    huge_array = LazyArray(
        (10**9, 100, 100), np.dtype(float), lambda box: np.ones(get_box_shape(box))
    )
    first = next(
        slices.iterate_file_slices(FileArray(huge_array, Labels.create_empty(3)), 0, 10**8)
    )
    assert first.shape == (100, 100)


def test_labels_choose_the_time_axis_and_name_an_alert(stream, run_track):
    days = np.datetime64("2024-01-01") + np.arange(60)
    stream[50, 3] += 3
    coords = {"site": [*"abc", "\x1b[31md", *"efgh"], "day": days}
    X = xarray.DataArray(stream.transpose(1, 0, 2), coords, ("site", "day", "band"))
    X.to_netcdf("sites.nc", engine="scipy")
    lines, summary = run_track("sites.nc", "-o", "model.npz")
    alert = max(lines[30:], key=lambda line: line["anomaly"])
    assert alert["alert"]
    assert alert["time"].startswith("2024-02-20")
    assert (alert["top_rows"][0]["mode"], alert["top_rows"][0]["row"]) == ("site", "\x1b[31md")
    assert "time axis: day (axis 1)" in summary
    assert "  2024-02-20: up, 1 alert" in summary
    assert "\x1b" not in summary
    np.testing.assert_array_equal(pa.load("model.npz").labels.coords[1], days)


def test_a_short_file_ends_in_a_batch_fit(stream, cli):
    np.save("short.npy", stream[:6])
    _, out, _ = cli("track", "short.npy", "-r", 2, "-o", "model.npz")
    assert "still warming up" in out
    assert pa.load("model.npz").relative_error(stream[:6]) < 0.1


def test_a_terminal_gets_a_progress_bar(stream, cli, monkeypatch):
    assert cli("track", "stream.npy", "-r", 2)[2] == ""
    monkeypatch.setattr("polyadic.cli.track.is_interactive", lambda: True)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "60/60" in cli("track", "stream.npy", "-r", 2)[2]


def test_a_pipe_with_a_missing_value(stream, run_track, write_stdin):
    X = hide_cells(stream, 0.1)
    write_stdin(np.nan_to_num(X, nan=-9999))
    run_track("-", "--missing", -9999, "-o", "model.npz")
    assert_models_equal(pa.load("model.npz"), track_slices(X).model)


def test_a_pipe_skips_a_bad_slice(stream, run_track, write_stdin):
    write_stdin([*stream[:30], *np.ones((2, 3, 3)), np.full((8, 7), np.inf), *stream[30:]])
    _, err = run_track("-", "-o", "model.npz")
    assert err.count("warning: skipped slice 30") == 3
    assert "and skipped 3" in err
    assert_models_equal(pa.load("model.npz"), track_slices(stream).model)


def test_a_live_input_prints_each_alert_immediately(stream, cli, write_stdin):
    stream[[30, 40, 45, 50], 3] += 3
    write_stdin(stream)
    _, out, err = cli("track", "-", "-r", 2, "--threshold", 10)
    assert [line.split(": ")[1] for line in err.splitlines()] == [
        f"slice {t}" for t in (30, 40, 45, 50)
    ]
    assert err.count("most in row 3 of axis 1") == 4
    assert out.count("axis 1: 3 (") == 4


@pytest.mark.parametrize("kind", ["npy", "npz", "mat", "csv"])
@pytest.mark.parametrize("axis", [0, -1])
def test_file_names_label_the_time_mode(stream, run_track, kind, axis):
    Path("slices").mkdir()
    names = [f"run{t}.{kind}" for t in range(30)]
    for name, x in zip(names, stream, strict=False):
        WRITERS[kind](Path("slices", name), x)
    lines, _ = run_track("slices", f"--time-axis={axis}", "--patience", 0, "-o", "model.npz")
    model = pa.load("model.npz")
    assert [line["file"] for line in lines] == model.labels.coords[axis].tolist() == names
    expected = track_slices(stream[:30], time_axis=axis).model
    np.testing.assert_allclose(model.to_array(), expected.to_array(), atol=1e-9)


def test_a_file_with_its_own_time_mode_is_a_block(stream, run_track):
    days = np.datetime64("2024-01-01") + np.arange(60)
    X = xarray.DataArray(stream.transpose(1, 0, 2), {"day": days}, ("site", "day", "band"))
    Path("slices").mkdir()
    for part in range(3):
        X[:, 20 * part : 20 * part + 20].to_netcdf(f"slices/{part}.nc", engine="scipy")
        lines, _ = run_track("slices", "--checkpoint", "state.npz")
        assert [line["time"][:10] for line in lines] == list(map(str, days[20 * part :][:20]))
    assert pa.load("state.npz").model.relative_error(X) < 0.06


def test_a_zarr_store_is_a_file_and_not_a_directory(stream, run_track):
    zarr.save("store", stream)
    run_track("store", "-o", "model.npz")
    assert_models_equal(pa.load("model.npz"), track_slices(stream).model)


def test_a_directory_of_event_tables_takes_new_ids(stream, run_track):
    Path("slices").mkdir()
    for t in range(30):
        rows = ["a,x"] * (t + 1) + ["b,y"] * (t > 24) * 9
        Path(f"slices/{t}.csv").write_text("\n".join(["src,dst", *rows]))
    run_track("slices", "--modes", "src,dst", "--patience", 0, "-o", "model.npz")
    np.testing.assert_allclose(pa.load("model.npz").to_array()[-1], [[30, 0], [0, 9]], atol=0.1)


def test_a_pipe_may_grow(stream, run_track, write_stdin):
    write_stdin([*stream[:30, :6], *stream[30:]])
    run_track("-", "--grow", "-o", "model.npz")
    assert pa.load("model.npz").shape == (60, 8, 7)


def test_a_pipe_that_is_truncated_fails_but_loses_nothing(stream, cli, write_stdin):
    write_stdin(write_stdin(stream)[:-10])
    status, _, err = cli("track", "-", "-r", 2, "-o", "model.npz", "--checkpoint", "state.npz")
    assert status == 1
    assert "array 59 of standard input" in err
    assert pa.load("model.npz").shape[0] == pa.load("state.npz").slices == 59


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no slices"),
        (b"time,host\n1,a\n", "--modes"),
        (pickle.dumps([1.0]), "not in .npy format"),
        ([np.array([[{}]])], "allow_pickle=False"),
    ],
)
def test_a_pipe_of_something_else_is_refused(cli, write_stdin, content, message):
    write_stdin(content)
    status, _, err = cli("track", "-", "-r", 2)
    assert (status, err.count("\n")) == (1, 1)
    assert message in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("stream.npy --method best", "--method must be one of"),
        ("stream.npy --method online --window 9", "--window does not apply to OnlineCP"),
        ("stream.npy --method online --window 0", "--window does not apply to OnlineCP"),
        ("stream.npy --published", "--published does not apply to StreamingCP"),
        ("stream.npy --method sdt --grow", "--grow does not apply to SDT"),
        ("stream.npy --method sdt --nonnegative", "constraint does not apply to SDT"),
        ("stream.npy --time-axis 3", "from -3 to 2"),
        ("stream.npy --follow", "needs a directory"),
        ("stream.npy --threshold nan", "--threshold must be"),
        ("stream.npy --patience 1", "needs a directory"),
        ("- --time-axis day", "no mode 'day'"),
        ("stream.npy -o stream.npy", "also the input"),
        (". -o model.npz", "somewhere else"),
        ("stream.npy --checkpoint stream.npy", "also the input"),
        ("stream.npy -o a.npz --checkpoint ./a.npz", "different files"),
        ("stream.npy -o nowhere/a.npz", "does not exist"),
        ("stream.npy --checkpoint-every 1", "needs --checkpoint"),
        ("- --smooth 0", "time mode takes no constraint"),
        ("- --downscale 2", "--downscale does not apply"),
        ("- --modes a,b --time t --every 1h --method sdt", "new IDs"),
    ],
)
def test_bad_options_are_refused_before_any_work(stream, cli, write_stdin, flags, message):
    before = Path("stream.npy").read_bytes()
    write_stdin(stream)
    status, out, err = cli("track", "-r", 2, "--json", *flags.split())
    assert (status, out) == (1, "")
    assert message in err
    assert Path("stream.npy").read_bytes() == before


def test_a_log_on_standard_input_is_not_overwritten(tmp_path):
    (log := tmp_path / "log.csv").write_text(text := "t,a\n0,x\n")
    flags = ["-r", "1", "--modes", "a", "--time", "t", "--every", "1h", "-o", log]
    with log.open() as file:
        command = [sys.executable, "-m", "polyadic", "track", "-", *flags]
        process = subprocess.run(command, stdin=file, capture_output=True, text=True)
    assert "also the input" in process.stderr
    assert log.read_text() == text


def test_an_infinity_in_a_file_names_its_slice(stream, cli):
    stream[41, 0, 0] = np.inf
    np.save("stream.npy", stream)
    status, _, err = cli("track", "stream.npy", "-r", 2)
    assert status == 1
    assert "slice 41" in err


def test_a_live_feed_takes_new_ids_and_resumes_by_time(stream, run_track, write_stdin):
    counts = np.rint(3 * create_planted((50, 5, 4), 2, nonnegative=True)[0]).astype(int)
    counts[:30, 4], counts[35] = 0, 0
    rows = [f"{60 * t},s{i},d{j},{n}\n" for (t, i, j), n in np.ndenumerate(counts) if n]
    flags = [
        "-",
        "--modes",
        "src,dst",
        "--time",
        "t",
        "--value",
        "n",
        "--every",
        "1min",
        "--checkpoint",
        "state.npz",
    ]
    early = [row for row in rows if int(row.split(",")[0]) < 60 * 25]
    indices = []
    for part in (early, rows):
        write_stdin("".join(["t,src,dst,n\n", *part]).encode())
        indices += [line["index"] for line in run_track(*flags)[0]]
    assert indices == list(range(50))
    model = pa.load("state.npz").model
    order = [np.argsort(model.labels.coords[mode]) for mode in (1, 2)]
    fitted = model.to_array()[:, order[0]][:, :, order[1]]
    assert model.labels.dims == ("t", "src", "dst")
    assert np.linalg.norm(fitted - counts) < 0.2 * np.linalg.norm(counts)
    write_stdin("".join(["t,src,dst,n\n", *rows]).encode())
    run_track(*flags[:-1], "unbroken.npz")
    assert_models_equal(pa.load("unbroken.npz").model, model)


def test_the_flights_table(shared, cli, tmp_path):
    file, output = shared / "data" / "flights.csv.zip", tmp_path / "model.npz"
    flags = ["--modes", "origin,dest", "--time", "time_hour", "--every", "1d", "--rank", "4"]
    _, out, _ = cli("track", file, *flags, "-o", output)
    assert "3 (origin) x 105 (dest)" in out
    assert "time axis: time_hour" in out
    X = pa.read_events(file, modes=["origin", "dest"], time="time_hour", every="1d")
    assert pa.load(output).relative_error(X) < 1.1 * pa.cp(X.to_array(), 4).report.relative_error


def test_the_demo(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, _ = cli("demo")
    assert status == 0
    assert "First alert: slice 375." in out
    streamed, batch = ([float(n) for n in line.split()[-2:]] for line in out.splitlines()[4:6])
    assert streamed[0] < 1.01 * batch[0]
    assert streamed[1] > 0.99
    assert Path("polyadic-demo.png").read_bytes().startswith(b"\x89PNG")
