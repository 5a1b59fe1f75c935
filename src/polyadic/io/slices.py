"""Files and pipes as sequences of slices, read a few at a time."""

import io
import math
import mmap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from types import SimpleNamespace
from typing import Any

import numpy as np

from polyadic.checks import require_memory
from polyadic.io.contents import FileArray
from polyadic.io.encoding import Encoding
from polyadic.io.errors import translate_read_errors
from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels
from polyadic.tensors.coo import SparseTensor

#: The bytes that are read at once where the slices are contiguous, and where they are strided.
CONTIGUOUS_READ_BYTES, STRIDED_READ_BYTES = 2**21, 2**25
MAX_SPARSE_SLICE_COUNT = 10_000_000


def find_time_mode(labels: Labels, time_axis: int | str | None) -> int:
    """Return the mode ``time_axis``; by default one that is called time or holds dates, else 0."""
    if time_axis is None:
        return [*labels.find_time_modes(), 0][0]
    return labels.get_mode_index(time_axis)


def validate_sparse_shape(data: FileArray | SparseTensor, time_mode: int = -1) -> tuple[int, ...]:
    """Return the shape, unless one stray index has made a sparse tensor too large to track."""
    if isinstance(data, SparseTensor):
        advice = "correct any stray index, or number the rows consecutively"
        if time_mode >= 0 and data.shape[time_mode] > MAX_SPARSE_SLICE_COUNT:
            raise ValueError(
                f"the time mode has {data.shape[time_mode]:,} slices, but the limit is "
                f"{MAX_SPARSE_SLICE_COUNT:,}; {advice}"
            )
        # Even at rank 1 a tracker holds about 16 floats per row.
        require_memory(128 * sum(data.shape), f"tracking the shape {data.shape}", advice)
    return data.shape


def to_time_block(
    data: FileArray | SparseTensor, time_axis: int | str | None, name: str
) -> FileArray | SparseTensor:
    """Return a file's data with a time mode: its own, or a new one whose only label is ``name``."""
    labels = data.labels
    if labels.find_time_modes() or (isinstance(time_axis, str) and time_axis in labels.dims):
        return data
    mode, dim = (0, time_axis) if isinstance(time_axis, str) else (time_axis or 0, "file")
    mode = Labels.create_empty(data.ndim + 1).get_mode_index(mode)
    return _insert_mode(data, mode, labels.insert_mode(mode, dim, np.array([name])))


def select_slices(data: FileArray | SparseTensor, mode: int, span: slice) -> Any:
    """Return the block of the slices in ``span`` along ``mode``."""
    key, times = (*[slice(None)] * mode, span), data.labels.coords[mode]
    if isinstance(data, SparseTensor):
        return data[key]
    labels = data.labels if times is None else data.labels.replace_rows(mode, times[span])
    return FileArray(data.data[key], labels)


def iterate_file_slices(data: FileArray | SparseTensor, mode: int, start: int = 0) -> Iterator[Any]:
    """Yield the slices along ``mode`` from index ``start``; labelled ones as blocks of one."""
    labels, times = data.labels, data.labels.coords[mode]
    if isinstance(data, SparseTensor):
        parts: Iterator[Any] = islice(data.slices(mode), start, None)
    else:
        parts = _iterate_dense_slices(data.data, mode, start)
        if all(label is None for label in (*labels.dims, *labels.coords)):
            yield from parts
            return
    for index, part in enumerate(parts, start):
        if times is not None:
            labels = labels.replace_rows(mode, times[index : index + 1])
        yield _insert_mode(part, mode, labels)


def iterate_piped_input(stream: Any, missing: float | None = None, **options: Any) -> Iterator[Any]:
    """Yield the arrays of concatenated .npy files, or else as `iterate_table_blocks` does."""
    stream = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
    if np.lib.format.MAGIC_PREFIX.startswith(stream.peek(1)[:1]):
        for name in options:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to .npy slices on a pipe")
        yield from _iterate_piped_arrays(stream, missing)
        return
    from polyadic.io.formats.wide import iterate_table_blocks
    from polyadic.io.tables.text import iterate_stream_blocks

    blocks = iterate_stream_blocks(stream.read1, options.pop("encoding", None))
    try:
        for table in iterate_table_blocks(blocks, **options):
            if isinstance(table, FileArray) and missing is not None:
                table.data[table.data == missing] = np.nan
            yield table
    except ValueError as error:
        raise ValueError(
            f"standard input is not in .npy format, nor a time column and a column per sensor: "
            f"{error}; for a table of events, give --modes, --time and --every"
        ) from None


def _iterate_piped_arrays(stream: Any, missing: float | None) -> Iterator[HostArray]:
    """Yield the arrays of concatenated .npy files, each as soon as it is complete."""
    # NumPy would seek in any object that has a file descriptor.
    pipe: Any = SimpleNamespace(read=stream.read)
    encoding = Encoding().add_fill_value(missing)
    for index in count():
        if not (next_bytes := stream.peek(1)):
            return
        if not next_bytes.startswith(np.lib.format.MAGIC_PREFIX[:1]):
            raise ValueError(
                f"array {index} of standard input is not in .npy format; write each slice with "
                "numpy.save"
            )
        with translate_read_errors(f"array {index} of standard input"):
            array = np.lib.format.read_array(pipe, allow_pickle=False)
        is_masked = missing is not None and array.dtype.kind in "biuf"
        yield np.asarray(encoding.decode(array)) if is_masked else array


def _insert_mode(data: Any, mode: int, labels: Labels) -> FileArray | SparseTensor:
    """Return dense or sparse data with one more mode, of length one."""
    if not isinstance(data, SparseTensor):
        return FileArray(np.expand_dims(np.asarray(data), mode), labels)
    shape = (*data.shape[:mode], 1, *data.shape[mode:])
    coords = np.insert(data.coords, mode, 0, axis=0)
    return SparseTensor(coords, data.values, shape, labels, absent=data.absent)


def _iterate_dense_slices(data: Any, mode: int, start: int) -> Iterator[HostArray]:
    length = data.shape[mode]
    slice_bytes = math.prod(data.shape) // max(length, 1) * data.dtype.itemsize
    step = max(1, (STRIDED_READ_BYTES if mode else CONTIGUOUS_READ_BYTES) // max(slice_bytes, 1))

    def read_block(first: int) -> HostArray:
        part = data[(slice(None),) * mode + (slice(first, first + step),)]
        block = np.array(np.moveaxis(part, mode, 0), order="C")
        _release_pages(data)
        return block

    # Another thread decodes the next block while the caller tracks this one.
    with ThreadPoolExecutor(1, thread_name_prefix="polyadic-reader") as reader:
        pending = None
        for first in range(start, length, step):
            block = pending.result() if pending else read_block(first)
            pending = reader.submit(read_block, first + step) if first + step < length else None
            yield from block


def _release_pages(data: Any) -> None:
    """Keep the pages of a memory map from counting toward this process's resident memory."""
    while isinstance(data, np.ndarray):
        data = data.base
    if isinstance(data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        data.madvise(mmap.MADV_DONTNEED)
