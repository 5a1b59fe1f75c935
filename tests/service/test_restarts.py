"""`polyadic track --checkpoint` and `--follow`: no slice is lost, and none is counted twice."""

import io
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planted import create_planted

import polyadic as pa
from polyadic.io.files import open_file
from polyadic.service.api import TrackingService
from polyadic.service.directory_source import DirectorySource

CHECKPOINT_FLAGS = ("--checkpoint", "state.npz")


def assert_checkpoint_contains(X, path="state.npz"):
    tracker = pa.StreamingCP(2)
    for x in X:
        tracker.update(x)
    np.testing.assert_array_equal(pa.load(path).model.to_array(), tracker.model.to_array())


def save_slices(X, start=0):
    Path("slices").mkdir(exist_ok=True)
    for t, x in enumerate(X, start):
        np.save(f"slices/{t}.npy", x)


@contextmanager
def start_process(*arguments, stdin=subprocess.PIPE):
    command = [
        sys.executable,
        "-m",
        "polyadic",
        "track",
        "-r",
        "2",
        "--json",
        *CHECKPOINT_FLAGS,
        *arguments,
    ]
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    with subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, env=buffered) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until_index(process, index):
    indices = [json.loads(process.stdout.readline())["index"]]
    while indices[-1] < index:
        indices.append(json.loads(process.stdout.readline())["index"])
    return indices


@pytest.mark.parametrize(
    ("source", "kills"), [("-", (7, 45)), ("long.npy", (33,)), ("slices", (33,))]
)
def test_kill_9_loses_no_slice_and_counts_none_twice(stream, run_track, write_stdin, source, kills):
    # These lines fill a pipe that is not read, so the process cannot finish before it is killed.
    X = create_planted((700, 8, 7), 2, noise=0.05)[0]
    np.save("long.npy", X)
    save_slices(X)
    printed = []
    for index in kills:
        write_stdin(X)
        with start_process(source, "--checkpoint-every", "0", stdin=sys.stdin) as process:
            printed += read_until_index(process, index)
            process.kill()  # It saves after every line, so this most often lands inside a save.
            printed += [json.loads(line)["index"] for line in process.stdout]
        assert index <= pa.load("state.npz").slices < len(X)
    write_stdin(X)
    printed += [line["index"] for line in run_track(source, *CHECKPOINT_FLAGS)[0]]
    assert set(printed) == set(range(len(X)))
    assert len(printed) <= len(X) + len(kills)
    assert_checkpoint_contains(X)
    assert not list(Path().glob(".*state.npz"))


def test_an_idle_pipe_is_saved_on_time_and_on_sigint(stream, write_stdin):
    with start_process("-", "--checkpoint-every", "0.3", "-o", "model.npz") as process:
        os.write(process.stdin.fileno(), write_stdin(stream[:30]))
        read_until_index(process, 29)
        deadline = time.monotonic() + 30
        while not Path("state.npz").exists() or pa.load("state.npz").slices < 30:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        os.write(process.stdin.fileno(), write_stdin(stream[30:]))
        read_until_index(process, 59)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
    assert_checkpoint_contains(stream)
    assert pa.load("model.npz").shape == stream.shape


def test_a_checkpoint_serves_one_run_at_a_time(stream, run_track, write_stdin, cli):
    Path("link.npz").symlink_to("state.npz")
    with start_process("-") as process:
        os.write(process.stdin.fileno(), write_stdin(stream[:1]))
        read_until_index(process, 0)
        for name in ("state.npz", "link.npz"):
            assert "in use" in cli("track", "stream.npy", "-r", 2, "--checkpoint", name)[2]
    run_track("stream.npy", *CHECKPOINT_FLAGS)
    assert_checkpoint_contains(stream)


def test_a_followed_directory_is_saved_on_sigterm(stream):
    save_slices(stream[:25])
    with start_process("slices", "--follow", "--checkpoint-every", "1000") as process:
        read_until_index(process, 24)
        save_slices(stream[25:], 25)
        read_until_index(process, 59)
        assert not Path("state.npz").exists()
        process.terminate()
        assert process.wait(30) == 0
    assert_checkpoint_contains(stream)


class FailingOutput(io.StringIO):
    def write(self, text):
        if '"index": 33' in text:
            raise OSError("No space left on device")
        return super().write(text)


def test_a_write_error_loses_no_slice_and_no_line(stream, run_track):
    output = FailingOutput()
    service = TrackingService(
        "stream.npy", pa.StreamingCP(2), checkpoint="state.npz", json_output=output
    )
    with pytest.raises(OSError, match="No space"):
        service.run()
    lines = [*map(json.loads, output.getvalue().splitlines())]
    lines += run_track("stream.npy", *CHECKPOINT_FLAGS)[0]
    assert [line["index"] for line in lines] == list(range(60))
    assert_checkpoint_contains(stream)


@pytest.mark.skipif(sys.platform != "linux", reason="reopens the output through /dev/fd")
@pytest.mark.parametrize("truncated_bytes", [0, 25])
def test_lines_written_after_the_last_save_are_not_repeated_in_a_file(stream, truncated_bytes):
    def kill_at_slice_40(record, step):
        if record["index"] == 40:
            raise SystemExit

    for on_slice in (kill_at_slice_40, None):
        with Path("steps.jsonl").open("a") as output, suppress(SystemExit):
            options = {"checkpoint": "state.npz", "json_output": output, "on_slice": on_slice}
            TrackingService("stream.npy", pa.StreamingCP(2), checkpoint_every=1e6, **options).run()
        if on_slice:
            assert pa.load("state.npz").slices < 10
            os.truncate("steps.jsonl", Path("steps.jsonl").stat().st_size - truncated_bytes)
    lines = Path("steps.jsonl").read_text().splitlines()
    assert [json.loads(line)["index"] for line in lines] == list(range(60))


def test_a_file_may_move_grow_and_be_followed_by_another(stream, run_track):
    parts = {"a": stream[:10], "longer": stream[:40], "next": stream[40:]}
    for name, part in parts.items():
        np.save(name, part)
    counts = [
        len(run_track(f"{name}.npy", *CHECKPOINT_FLAGS)[0])
        for name in ("a", "longer", "next", "a", "next")
    ]
    assert counts == [10, 30, 20, 0, 0]
    assert_checkpoint_contains(stream)


def test_a_file_whose_slices_have_shifted_is_refused(stream, run_track, cli):
    run_track("stream.npy", *CHECKPOINT_FLAGS)
    np.save("stream.npy", np.delete(np.concatenate([stream, stream]), 30, axis=0))
    status, _, err = cli("track", "stream.npy", "-r", 2, *CHECKPOINT_FLAGS)
    assert status == 1
    assert "slice 59 has changed" in err
    assert_checkpoint_contains(stream)


def track_pipe(arrays, checkpoint, **options):
    buffer = io.BytesIO()
    for array in arrays:
        np.save(buffer, array)
    buffer.seek(0)
    tracker = pa.StreamingCP(1, warmup=1000)
    return TrackingService(buffer, tracker, checkpoint=checkpoint, **options).run()


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 3)), max_size=6), st.integers(0, 8))
def test_a_pipe_may_replay_from_any_earlier_start_or_continue(tmp_path, runs, blank_count):
    X = np.concatenate([np.zeros((blank_count, 2)), np.arange(1.0, 199).reshape(-1, 2)])
    (checkpoint := tmp_path / "state.npz").unlink(missing_ok=True)
    tracked, starts = [], [0]
    for length, choice in [(blank_count + 1, 1), *runs]:
        start = starts[choice % len(starts)] if choice else len(tracked)
        starts += [start] * (length > 0 and start not in starts)
        arrays = X[start : len(tracked) + length]
        track_pipe(arrays, checkpoint, on_slice=lambda _, step: tracked.append(step.filled()))
    expected = X[: blank_count + 1 + sum(length for length, _ in runs)]
    np.testing.assert_array_equal(tracked, expected)


@pytest.mark.parametrize("value", [0, 1, np.nan])
def test_constant_slices_are_no_evidence_of_a_replay(stream, value):
    constant = np.full((8, 7), value, float)
    runs = [stream[:5], [constant], stream[5:6], [constant], [constant, stream[6]], [constant] * 2]
    counts = [track_pipe(arrays, "state.npz").slices for arrays in runs]
    assert counts == [5, 6, 7, 8, 10, 12]


def test_a_new_day_that_begins_and_ends_with_blanks_is_not_a_replay(stream, run_track):
    days = [
        np.concatenate([np.zeros((12, 8, 7)), part, np.zeros((3, 8, 7))])
        for part in np.split(stream, 2)
    ]
    for day in days:
        np.save("today.npy", day)
        run_track("today.npy", *CHECKPOINT_FLAGS)
    assert_checkpoint_contains(np.concatenate(days))


@pytest.mark.parametrize(
    "flags",
    [
        "--rank 3",
        "--method online",
        "--forgetting 0.9",
        "--nonnegative",
        "--missing 0",
        "--time-axis 1",
    ],
)
def test_options_that_differ_from_the_checkpoint_are_refused(stream, run_track, cli, flags):
    run_track("stream.npy", *CHECKPOINT_FLAGS)
    status, _, err = cli("track", "stream.npy", "-r", 2, *CHECKPOINT_FLAGS, *flags.split())
    assert status == 1
    assert f"was made with {flags.split()[0]}" in err


def test_a_file_that_is_no_checkpoint_is_not_overwritten(stream, cli):
    pa.cp(stream, 2).save("model.npz")
    Path("notes.txt").write_text("keep")
    for name in ("model.npz", "notes.txt"):
        before = Path(name).read_bytes()
        assert cli("track", "stream.npy", "-r", 2, "--checkpoint", name)[0] == 1
        assert Path(name).read_bytes() == before


def test_a_tracker_saved_from_python_can_be_resumed(stream, run_track, write_stdin):
    pa.StreamingCP(2).fit(stream[:20]).save("state.npz")
    write_stdin(stream[20:])
    assert [line["index"] for line in run_track("-", *CHECKPOINT_FLAGS)[0]] == list(range(20, 60))


def test_bad_files_are_reported_and_skipped(stream, run_track):
    save_slices(stream)
    Path("slices/30a.npy").write_bytes(b"not an array")
    np.save("slices/31a.npy", np.ones((3, 3)))
    np.save("slices/.32a.npy", stream[0])
    Path("slices/33a.npy.part").write_bytes(Path("slices/0.npy").read_bytes())
    inner_flags = ("--checkpoint", "slices/state.npz")
    lines, err = run_track("slices", *inner_flags)
    assert [line["file"] for line in lines] == [f"{t}.npy" for t in range(60)]
    assert [line.split("'")[1] for line in sorted(err.splitlines()) if "warning" in line] == [
        "30a.npy",
        "31a.npy",
    ]
    assert_checkpoint_contains(stream, "slices/state.npz")

    os.utime("slices/5.npy")
    lines, err = run_track("slices", *inner_flags)
    assert (lines, err.count("warning: skipped")) == ([], 2)
    np.save("slices/5.npy", stream[7])
    assert [line["file"] for line in run_track("slices", *inner_flags)[0]] == ["5.npy"]


def test_a_run_with_a_wrong_option_loses_no_file(stream, run_track):
    Path("slices").mkdir()
    for t, x in enumerate(stream):
        np.savez(f"slices/{t}.npz", good=x, other=np.ones((2, 2)))
        if t == 29:
            run_track("slices", *CHECKPOINT_FLAGS, "--variable", "good")
    for wrong in ("other", "absent"):
        assert (
            "skipped 30"
            in run_track("slices", *CHECKPOINT_FLAGS, "--variable", wrong, "--patience", 0)[1]
        )
    run_track("slices", *CHECKPOINT_FLAGS, "--variable", "good")
    assert_checkpoint_contains(stream)


FEED = ("-", "--modes", "src,dst", "--time", "t", "--value", "n", "--every", "1min")
EVENTS = [
    b"t,src,dst,n\n",
    *(b"%d,s%d,d%d,%d\n" % (20 * k, k % 3, k % 2, k + 1) for k in range(120)),
]


def test_stopping_a_feed_and_its_producer_does_not_close_a_bin(stream, run_track, write_stdin):
    with start_process(*FEED) as process:
        os.write(process.stdin.fileno(), b"".join(EVENTS[:92]))  # One of the rows of bin 30.
        read_until_index(process, 29)
        process.send_signal(signal.SIGINT)
        process.stdin.close()
        assert process.wait(30) == 0
    for name, count in (("state.npz", 10), ("unbroken.npz", 40)):
        write_stdin(b"".join(EVENTS))
        lines, err = run_track(*FEED, "--checkpoint", name)
        assert (len(lines), "skipped" in err) == (count, False)
    models = (pa.load(name).model.to_array() for name in ("state.npz", "unbroken.npz"))
    np.testing.assert_array_equal(*models)


def test_a_later_table_may_have_new_ids(stream, run_track):
    later = [row.replace(b"s2", b"new") for row in EVENTS[91:]]
    for rows in (EVENTS[:91], [EVENTS[0], *later]):
        Path("today.csv").write_bytes(b"".join(rows))
        run_track("today.csv", *FEED[1:], *CHECKPOINT_FLAGS)
    model = pa.load("state.npz").model
    assert model.shape[0] == 40
    assert model.labels.coords[1].tolist() == ["s0", "s1", "s2", "new"]


def test_growth_may_be_allowed_at_a_restart(stream, run_track, write_stdin):
    for slices, flags in ((stream[:30, :6], ()), (stream[30:], ("--grow",))):
        write_stdin(slices)
        run_track("-", *CHECKPOINT_FLAGS, *flags)
    assert pa.load("state.npz").model.shape == stream.shape


@pytest.mark.parametrize("start", [1, 47, 91, 92])
def test_rows_for_the_last_bin_revise_its_slice(stream, run_track, write_stdin, start):
    for rows, name in ((EVENTS[1:], "unbroken.npz"), (EVENTS[1:92], "state.npz")):
        write_stdin(b"".join([EVENTS[0], *rows]))
        run_track(*FEED, "--checkpoint", name)
    write_stdin(b"".join([EVENTS[0], *EVENTS[start:]]))
    lines, err = run_track(*FEED, *CHECKPOINT_FLAGS)
    assert [(line["index"], "revised" in line) for line in lines[:2]] == [(30, True), (31, False)]
    assert "dropped" not in err
    models = (pa.load(name).model.to_array() for name in ("state.npz", "unbroken.npz"))
    np.testing.assert_array_equal(*models)


def follow_directory(timeout):
    """Return the (name, content) of each file that the reader yields, and None while it waits."""
    source = DirectorySource(Path("slices"), open_file, {}, None, timeout, follow=True)
    return (item[::2] if item and item[0] else None for item in source.read_files({}, None))


def assert_nothing_is_read(files):
    assert list(islice(files, 10)) == [None] * 10


def get_next_names(files, count):
    return [name for name, _ in islice(filter(None, files), count)]


@pytest.mark.parametrize("size", [0, 3, 60, 300])
def test_a_half_written_file_delays_the_later_ones(stream, size):
    save_slices(stream[:2])
    content = Path("slices/0.npy").read_bytes()
    Path("slices/0.npy").write_bytes(content[:size])
    assert_nothing_is_read(files := follow_directory(60))
    Path("slices/0.npy").write_bytes(content)
    assert get_next_names(files, 2) == ["0.npy", "1.npy"]


def test_an_abandoned_file_is_skipped_until_it_is_finished(stream):
    save_slices(stream[:2])
    content = Path("slices/0.npy").read_bytes()
    Path("slices/0.npy").write_bytes(content[:300])
    name, error = next(filter(None, files := follow_directory(0.05)))
    assert (name, type(error)) == ("0.npy", ValueError)
    assert get_next_names(files, 1) == ["1.npy"]
    Path("slices/0.npy").write_bytes(content)
    assert get_next_names(files, 1) == ["0.npy"]


def test_text_is_complete_only_after_the_timeout(stream):
    Path("slices").mkdir()
    file = Path("slices/0.csv")
    file.write_text(",x,y\na,1,2\nb,3,4")
    assert_nothing_is_read(files := follow_directory(60))
    file.write_text(",x,y\na,1,2\nb,3,45\n")
    os.utime(file, (time.time() - 61,) * 2)
    _, (block, *_) = next(filter(None, files))
    assert block.data.tolist() == [[[1, 2], [3, 45]]]


def test_records_of_deleted_files_are_dropped(stream, run_track):
    save_slices(stream[:30])
    run_track("slices", *CHECKPOINT_FLAGS)
    for path in Path("slices").iterdir():
        path.unlink()
    save_slices(stream[30:], 30)
    run_track("slices", *CHECKPOINT_FLAGS)
    directories = pa.load("state.npz").metadata["track"]["directories"]
    assert sum(map(len, directories.values())) == 30
    assert_checkpoint_contains(stream)
