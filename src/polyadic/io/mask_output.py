"""A sequence of Boolean masks, written one at a time as a .npy array or a lossless video."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np

from polyadic.io.atomic import replace_atomically, validate_output_path
from polyadic.io.optional_imports import import_extra
from polyadic.kernels.arrays import HostArray

#: A lossless codec and its options for each container. Grey frames may have any size.
_H264 = "libx264", {"qp": "0", "preset": "ultrafast"}
_CODECS = {".mp4": _H264, ".mkv": _H264, ".mov": _H264, ".avi": ("ffv1", dict[str, str]())}
_MAX_PENDING_MASKS = 32
type MaskWriter = Callable[[HostArray], None]


def validate_mask_output(path: Path, *inputs: Path | None) -> None:
    """Raise an error unless masks can be written to ``path``."""
    if path.suffix.lower() in _CODECS:
        import_extra("av", "writing video")
    elif path.suffix.lower() != ".npy":
        suffixes = ", ".join(_CODECS)
        raise ValueError(f"cannot write masks to {path}: end the name in {suffixes} or .npy")
    validate_output_path(path, *inputs)


@contextmanager
def open_mask_writer(path: Path, frame_rate: float) -> Iterator[MaskWriter]:
    """Yield a function that appends a mask, and replace ``path`` unless the block raises."""
    with replace_atomically(path) as temporary_path:
        codec = _CODECS.get(path.suffix.lower())
        writer = (
            _write_video(temporary_path, *codec, frame_rate)
            if codec
            else _write_array(temporary_path)
        )
        with writer as write_mask, ThreadPoolExecutor(1, "polyadic-writer") as pool:
            pending: deque[Future[None]] = deque()

            def submit_mask(mask: HostArray) -> None:
                """Encode on another thread; an error is raised a few masks later."""
                pending.append(pool.submit(write_mask, mask))
                if len(pending) > _MAX_PENDING_MASKS:
                    pending.popleft().result()

            yield submit_mask
            for future in pending:
                future.result()


@contextmanager
def _write_array(path: Path) -> Iterator[MaskWriter]:
    shape = [0]

    def write_header() -> None:  # NumPy pads it, so that the first axis can grow in place.
        header = {"descr": "|b1", "fortran_order": False, "shape": tuple(shape)}
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header)

    def write_mask(mask: HostArray) -> None:
        if not shape[0]:
            shape.extend(mask.shape)
            write_header()
        _validate_shape(mask, tuple(shape[1:]))
        file.write(np.ascontiguousarray(mask).data)
        shape[0] += 1

    with path.open("wb") as file:
        yield write_mask
        write_header()


@contextmanager
def _write_video(
    path: Path, codec: str, options: dict[str, str], frame_rate: float
) -> Iterator[MaskWriter]:
    av = import_extra("av", "writing video")

    def write_mask(mask: HostArray) -> None:
        if mask.ndim != 2:
            raise ValueError(f"a mask of shape {mask.shape} is not an image; write a .npy file")
        if not context.is_open:
            context.height, context.width = mask.shape
        _validate_shape(mask, (context.height, context.width))
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(mask) * np.uint8(255), "gray")
        container.mux(stream.encode(frame))

    with path.open("wb") as file, av.open(file, "w") as container:
        stream = container.add_stream(codec, Fraction(frame_rate).limit_denominator(1001), options)
        context = stream.cctx
        context.pix_fmt, context.thread_type = "gray", "AUTO"
        context.color_range = av.video.reformatter.ColorRange.JPEG
        yield write_mask
        container.mux(stream.encode(None))


def _validate_shape(mask: HostArray, expected: tuple[int, ...]) -> None:
    if mask.shape != expected:
        raise ValueError(f"a mask has shape {mask.shape}, but the earlier ones have {expected}")
