"""Video files, decoded frame by frame."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from polyadic.checks import validate_integer
from polyadic.io.contents import FileArray
from polyadic.io.lazy import Box, LazyArray, get_box_shape
from polyadic.io.optional_imports import import_extra
from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels

SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ogv", ".webm", ".wmv")
#: For each bit depth, the dtype and FFmpeg's grey and RGB pixel formats that preserve it.
_PIXEL_FORMATS: dict[int, tuple[str, str, str]] = {
    8: ("u1", "gray", "rgb24"),
    **{bits: ("u2", f"gray{bits}le", f"gbrp{bits}le") for bits in (9, 10, 12, 14, 16)},
    32: ("f4", "grayf32le", "gbrpf32le"),
}


def read_video(path: Path, colour: bool = False, downscale: int = 1) -> FileArray:
    """Open a video as frames x rows x columns, with a last mode for RGB if ``colour``.

    Frames are oriented as they are displayed, keep their bit depth, and are labelled in seconds.
    ``downscale`` averages square blocks of that many pixels per side.
    """
    path = path.resolve()
    first_frame = next(_decode_frames(path), None)
    if first_frame is None:
        raise ValueError("the video has no frame that can be decoded")
    downscale = validate_integer(
        "downscale", downscale, 1, min(first_frame.height, first_frame.width)
    )
    seconds, frame_rate = _read_frame_times(path, first_frame)
    reader = _FrameReader(path, first_frame, colour, downscale)
    shape = (len(seconds), *reader.frame_shape)
    labels = Labels(
        ("time", "row", "column", "channel")[: len(shape)],
        (seconds, None, None, np.array(list("RGB")))[: len(shape)],
    )
    frames = LazyArray(shape, reader.dtype, reader.read_box)
    return FileArray(frames, labels, attrs={"frames_per_second": frame_rate})


class _FrameReader:
    """Decodes each frame once when read forwards, and restarts the stream to go backwards."""

    def __init__(self, path: Path, first_frame: Any, colour: bool, downscale: int) -> None:
        self.path, self.lock = path, threading.Lock()
        self.frames, self.frame, self.index = _decode_frames(path), first_frame, -1
        # One reformatter for all frames: creating it costs more than using it.
        self.reformatter = import_extra("av.video.reformatter", "reading video").VideoReformatter()
        depth = max(component.bits for component in first_frame.format.components)
        dtype, *formats = next(f for bits, f in _PIXEL_FORMATS.items() if bits >= depth)
        self.dtype, self.pixel_format = np.dtype(dtype), formats[bool(colour)]
        self.height, self.width = first_frame.height // downscale, first_frame.width // downscale
        # The display matrix maps (x, y) to (a x + c y, b x + d y); take the nearest right angle.
        matrix = first_frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(matrix, np.int32, 5).tolist() if matrix else (1, 0, 0, 0, 1)
        self.is_transposed = abs(b) > abs(a)
        signs = (b, c) if self.is_transposed else (d, a)
        self.flips = tuple(slice(None, None, -1 if sign < 0 else 1) for sign in signs)
        size = (self.width, self.height) if self.is_transposed else (self.height, self.width)
        self.frame_shape = (*size, 3) if colour else size

    def read_box(self, box: Box) -> HostArray:
        values = np.empty(get_box_shape(box), self.dtype)
        with self.lock:
            for row, index in enumerate(range(box[0].start, box[0].stop, box[0].step)):
                values[row] = self._read_frame(index)[box[1:]]
        return values

    def _read_frame(self, index: int) -> Any:
        if index < self.index:
            self.frames, self.index = _decode_frames(self.path), -1
        while self.index < index:
            self.frame = next(self.frames, None)
            self.index += 1
        if self.frame is None:
            raise ValueError(f"frame {index} cannot be decoded")
        pixels = self.reformatter.reformat(
            self.frame, self.width, self.height, self.pixel_format, interpolation="AREA"
        ).to_ndarray()
        return (pixels.swapaxes(0, 1) if self.is_transposed else pixels)[self.flips]


def _read_frame_times(path: Path, first_frame: Any) -> tuple[HostArray, float]:
    """Return the time of each frame in seconds, and the nominal frame rate."""
    with _open_container(path) as container:
        stream = container.streams.video[0]
        frame_rate, time_base = float(stream.guessed_rate or 25), float(stream.time_base)
        packets = [
            (packet.pts, packet.is_keyframe, packet.is_corrupt)
            for packet in container.demux(stream)
            if packet.size and not packet.is_discard
        ]
        codec = stream.cctx.codec.canonical_name
    timestamps, keyframe_flags, corrupt_flags = zip(*packets, strict=True)
    # Listing packets decodes nothing, but a packet is not one frame in a stream that was cut or
    # damaged, is coded as fields, or can hold hidden reference frames (VP8).
    is_cut = not keyframe_flags[0] or (
        None not in timestamps and min(timestamps) != first_frame.pts
    )
    if is_cut or any(corrupt_flags) or first_frame.interlaced_frame or codec == "vp8":
        timestamps = tuple(frame.pts for frame in _decode_frames(path))
    if None in timestamps:
        return np.round(np.arange(len(timestamps)) / frame_rate, 6), frame_rate
    return np.round((np.sort(timestamps) - min(timestamps)) * time_base, 6), frame_rate


def _decode_frames(path: Path) -> Iterator[Any]:
    with _open_container(path) as container:
        has_keyframe = False
        for packet in container.demux(video=0):
            has_keyframe |= packet.is_keyframe
            try:
                yield from packet.decode()
            except ValueError:
                if has_keyframe:  # Earlier packets refer to frames that were cut off.
                    raise


def _open_container(path: Path) -> Any:
    # A playlist with a video's suffix must not make FFmpeg access the network.
    options = {"protocol_whitelist": "file"}
    container = import_extra("av", "reading video").open(str(path), options=options)
    if not container.streams.video:
        container.close()
        raise ValueError("the file has no video stream")
    return container
