"""`polyadic track --foreground`, `--merge-modes` and complex slices."""

from pathlib import Path

import av
import numpy as np
import pytest
from scenes import compute_f1, create_scene

import polyadic as pa


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def track_masks(cli):
    def run_command(source, *options, output="masks.npy"):
        status, _, error = cli("track", source, "-r", 3, "--foreground", output, *options)
        assert status == 0, error
        return np.load(output) if output.endswith(".npy") else pa.read(output).values

    return run_command


def write_video(name, frames):
    source, stored = ("rgb24", "bgr0") if frames.ndim == 4 else ("gray", "gray")
    with av.open(name, "w") as container:
        stream = container.add_stream("ffv1", 12)
        stream.cctx.height, stream.cctx.width, stream.cctx.pix_fmt = *frames.shape[1:3], stored
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, source)))
        container.mux(stream.encode(None))


@pytest.mark.parametrize("suffix", [".mp4", ".MKV", ".mov", ".avi"])
def test_a_video_of_odd_size_has_the_masks_of_the_array(track_masks, suffix):
    frames, truth, _ = create_scene(40)
    write_video("scene.avi", frames)
    masks = track_masks("scene.avi")
    assert (masks.dtype, masks.shape) == (bool, truth.shape)
    assert min(compute_f1(*pair) for pair in zip(masks, truth, strict=True)) > 0.95
    np.testing.assert_array_equal(track_masks("scene.avi", output="m" + suffix), 255 * masks)
    assert pa.read("m" + suffix).attrs["frames_per_second"] == 12


def test_an_object_in_one_channel_is_foreground(track_masks):
    frames, truth, _ = create_scene(40)
    empty = create_scene(40, size=0)[0]
    write_video("scene.avi", np.stack([empty, empty // 2, frames], axis=-1))
    assert compute_f1(track_masks("scene.avi", "--colour"), truth) > 0.98


@pytest.mark.parametrize(("frame_count", "blank_count"), [(8, 0), (8, 30), (40, 5)])
def test_short_videos_and_black_first_frames_get_masks(track_masks, frame_count, blank_count):
    frames, truth, _ = create_scene(frame_count, speed=4)
    np.save("scene.npy", np.pad(frames, [(blank_count, 0), (0, 0), (0, 0)]))
    masks = track_masks("scene.npy")
    assert not masks[:blank_count].any()
    assert compute_f1(masks[blank_count:], truth) > 0.98


def test_the_time_axis_may_be_last(track_masks):
    frames, truth, _ = create_scene(30)
    np.save("scene.npy", np.moveaxis(frames, 0, 2))
    assert compute_f1(track_masks("scene.npy", "--time-axis", 2, "--no-history"), truth) > 0.98


def test_a_checkpoint_continues_with_another_file_and_refuses_the_same(track_masks, cli):
    frames = create_scene(60)[0]
    for name, part in (("all", frames), ("first", frames[:30]), ("second", frames[30:])):
        np.save(name, part)
    expected = track_masks("all.npy")
    parts = [track_masks("first.npy", "--checkpoint", "state.npz")]
    parts.append(track_masks("second.npy", "--checkpoint", "state.npz", output="later.npy"))
    np.testing.assert_array_equal(np.concatenate(parts), expected)
    saved = Path("state.npz").read_bytes()
    options = "track", "all.npy", "-r", 3, "--checkpoint", "state.npz", "--foreground"
    assert "give --foreground a new name" in cli(*options, "masks.npy")[2]
    assert "already contains frames" in cli(*options, "again.npy")[2]
    np.testing.assert_array_equal(np.load("masks.npy"), parts[0])
    assert not Path("again.npy").exists()
    assert Path("state.npz").read_bytes() == saved


def test_an_interrupted_file_changes_neither_output():
    np.save("scene.npy", create_scene(40)[0])
    Path("masks.mp4").write_text("earlier")
    service = pa.TrackingService(
        "scene.npy",
        pa.StreamingCP(3, loss="huber"),
        foreground="masks.mp4",
        checkpoint="state.npz",
        on_slice=lambda record, step: record["index"] == 30 and service.stop(),
    )
    assert (service.run().slices, service.mask_count) == (31, 0)
    names = {path.name for path in Path().iterdir() if path.suffix != ".lock"}
    assert (names, Path("masks.mp4").read_text()) == ({"scene.npy", "masks.mp4"}, "earlier")


def test_a_pipe_keeps_its_masks_after_an_error_and_on_resuming(track_masks, write_stdin, cli):
    frames, truth, _ = create_scene(45)
    options = "-r", 3, "--foreground", "masks.npy", "--checkpoint", "state.npz"
    write_stdin(write_stdin(frames[:31])[:-5])
    assert cli("track", "-", *options)[0] == 1
    write_stdin(frames)
    assert "give --foreground a new name" in cli("track", "-", *options)[2]
    later = track_masks("-", "--checkpoint", "state.npz", output="later.npy")
    assert compute_f1(np.concatenate([np.load("masks.npy"), later]), truth) > 0.98


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["masks.gif"], "end the name in .mp4"),
        (["stream.npy"], "is also the input"),
        (["masks.npy", "--loss", "poisson"], "--loss huber"),
        (["masks.npy", "--method", "online"], "--method streaming"),
        (["masks.npy", "--checkpoint", "masks.npy"], "different files"),
        (["masks.npy", "--checkpoint", "s.npz", "--checkpoint-every", 1], "no --foreground"),
    ],
)
def test_unusable_options_are_refused(stream, cli, options, message):
    assert message in cli("track", "stream.npy", "-r", 2, "--foreground", *options)[2]
    assert [path.name for path in Path().iterdir()] == ["stream.npy"]


def test_merged_modes_take_constraints_and_resume(stream, run_track):
    options = "--merge-modes", "1,2", "--nonnegative", "--checkpoint", "state.npz"
    for count in (30, 60):
        np.save("stream.npy", abs(stream[:count]))
        run_track("stream.npy", *options)
    tracker = pa.StreamingCP(2, merge_modes=(1, 2), constraints=pa.NonNegative())
    for x in abs(stream):
        tracker.update(x)
    np.testing.assert_allclose(pa.load("state.npz").model.to_array(), tracker.model.to_array())


def test_y_and_x_name_the_pixel_modes_of_a_video(run_track, cli):
    write_video("scene.avi", create_scene(25)[0])
    run_track("scene.avi", "--merge-modes", "y,x", "--checkpoint", "state.npz")
    assert pa.load("state.npz").model.to_maps().shape == (31, 45, 2)
    error = cli("track", "scene.avi", "-r", 2, "--checkpoint", "state.npz")[2]
    assert "was made with --merge-modes y,x" in error


@pytest.mark.parametrize("source", ["stream.npy", "-", "frames"])
def test_complex_slices_keep_their_phases_and_resume(stream, run_track, write_stdin, source):
    Z, lines = stream * np.exp(1j * np.add.outer(np.arange(60), np.arange(8)))[:, :, None], []
    Path("frames").mkdir()
    for count in (30, 60):
        np.save("stream.npy", Z[:count])
        write_stdin(Z[:count])
        for index in range(count - 30, count):
            np.save(f"frames/{index}.npy", Z[index])
        lines += run_track(source, "--checkpoint", "state.npz")[0]
    tracker = pa.StreamingCP(2)
    scores = [tracker.update(z).scores[0] for z in Z][-1]
    assert [line["index"] for line in lines] == [*range(60)]
    np.testing.assert_allclose([complex(*pair) for pair in lines[-1]["scores"]], scores)
    np.testing.assert_allclose(pa.load("state.npz").model.to_array(), tracker.model.to_array())
