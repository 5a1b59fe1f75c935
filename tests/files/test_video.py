"""Video files, written with PyAV."""

import pickle

import av
import numpy as np
import pytest

import polyadic as pa
from polyadic.io import files


def write_video(path, frames, codec, pixel_format, frame_format, options=None, orientation=None):
    with av.open(path, "w") as container:
        height, width = frames.shape[1:3]
        stream = container.add_stream(
            codec, 25, options, width=width, height=height, pix_fmt=pixel_format
        )
        if orientation:
            stream.set_display_rotation(*orientation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, frame_format)))
        container.mux(stream.encode())


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
def test_video_random_access_downscale_and_colour(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "LAZY_THRESHOLD_BYTES", 0)
    reds = np.arange(12) * 20
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream("mpeg4", 4, {"bf": "2"}, width=32, height=16)
        for red in reds:
            pixels = np.full((16, 32, 3), (red, 100, 30), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    colour = pa.read(tmp_path / name, colour=True, downscale=4)
    assert colour.shape == (12, 4, 8, 3)
    assert colour["time"].values.tolist() == [k / 4 for k in range(12)]
    for index in (5, 5, 11, 2):
        np.testing.assert_allclose(
            colour[index].mean(("row", "column")), (reds[index], 100, 30), atol=6
        )
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(colour[3])), colour[3])
    grey = pa.read(tmp_path / name).mean(("row", "column"))
    np.testing.assert_allclose(grey, 0.299 * reds + 0.587 * 100 + 0.114 * 30, atol=4)


@pytest.mark.parametrize(
    ("pixel_format", "bits"),
    [("gray10le", 10), ("gray12le", 12), ("gray16le", 16), ("gbrp12le", 12)],
)
def test_bit_depth_is_preserved(tmp_path, pixel_format, bits):
    colour = pixel_format.startswith("gbrp")
    frames = np.random.default_rng(0).integers(0, 2**bits, (3, 16, 32, 3)[: 3 + colour], "u2")
    write_video(tmp_path / "x.mkv", frames, "ffv1", pixel_format, pixel_format)
    actual = pa.read(tmp_path / "x.mkv", colour=colour).values
    np.testing.assert_array_equal(actual, frames, strict=True)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    frames = np.random.default_rng(0).integers(0, 256, (2, 16, 32), "u1")
    orientation = (degrees, is_mirrored)
    write_video(tmp_path / "x.mov", frames, "png", "gray", "gray", orientation=orientation)
    expected = np.rot90(frames, degrees // 90, (1, 2))[..., :: -1 if is_mirrored else 1]
    np.testing.assert_array_equal(pa.read(tmp_path / "x.mov"), expected)
    assert pa.read(tmp_path / "x.mov", downscale=4)[0].shape == expected[0, ::4, ::4].shape


@pytest.mark.parametrize("codec", ["libx264", "libvpx", "libvpx-vp9"])
def test_stream_cut_between_keyframes_starts_at_the_next_keyframe(tmp_path, codec):
    levels = 8 * np.arange(30, dtype="u1")
    frames = np.broadcast_to(levels[:, None, None], (30, 32, 48)).copy()
    options = {"g": "10", "keyint_min": "10"} | ({"sc_threshold": "0"} if "264" in codec else {})
    write_video(tmp_path / "full.mkv", frames, codec, "yuv420p", "gray", options)
    with av.open(tmp_path / "full.mkv") as source, av.open(tmp_path / "cut.mkv", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux(video=0) if packet.size][4:]:
            packet.stream = stream
            target.mux(packet)
    actual = pa.read(tmp_path / "cut.mkv")
    np.testing.assert_allclose(actual.mean(("row", "column")), levels[10:], atol=3)
    np.testing.assert_allclose(actual["time"], np.arange(20) / 25)
