"""Arrays that are read from their file only when they are indexed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from polyadic.checks import require_memory
from polyadic.kernels.arrays import HostArray
from polyadic.tensors.conversion import get_storage_layout

#: One ascending slice per mode, each with an explicit start, stop and step.
type Box = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class LazyArray:
    """A read-only array that is indexed with integers and slices.

    Attributes
    ----------
    read_box
        Reads the cells in a `Box`.
    chunks, storage_order
        The chunk shape, and the modes from slowest to fastest; they set a fit's access pattern.
    reopen
        A picklable function that opens the array again; it is pickled instead of file handles.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read_box: Callable[[Box], HostArray]
    chunks: tuple[int, ...] | None = None
    storage_order: tuple[int, ...] | None = None
    reopen: Callable[[], Any] | None = None

    @property
    def ndim(self) -> int:
        """The number of modes."""
        return len(self.shape)

    def __getitem__(self, key: Any) -> HostArray:
        keys = list(key) if isinstance(key, tuple) else [key]
        ellipsis = next((i for i, item in enumerate(keys) if item is ...), len(keys))
        omitted_count = self.ndim - len(keys) + (ellipsis < len(keys))
        keys[ellipsis : ellipsis + 1] = [slice(None)] * omitted_count
        box, result_key = [], list[int | slice]()
        for item, size in zip(keys, self.shape, strict=True):
            rows = range(size)[item]
            if isinstance(rows, int):
                rows = range(rows, rows + 1)
                result_key.append(0)
            else:
                result_key.append(slice(None, None, -1 if rows.step < 0 else 1))
                rows = rows[result_key[-1]]
            box.append(slice(rows[0], rows[-1] + 1, rows.step) if rows else slice(0, 0, 1))
        shape = get_box_shape(tuple(box))
        byte_count = prod(shape) * self.dtype.itemsize
        require_memory(byte_count, f"an array of shape {shape}", "read it in slices")
        values = self.read_box(tuple(box)) if byte_count else np.empty(shape, self.dtype)
        return np.asarray(values)[tuple(result_key)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.array(self[...], dtype, copy=copy or None)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[HostArray]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> Any:
        return (self.reopen, ()) if self.reopen else (np.asarray, (self[...],))

    def __deepcopy__(self, memo: Any) -> LazyArray:
        return self


def get_box_shape(box: Box) -> tuple[int, ...]:
    """Return the shape of the cells in ``box``."""
    return tuple(len(range(side.start, side.stop, side.step)) for side in box)


def transpose_lazily(array: Any, axes: Sequence[int]) -> Any:
    """Return ``array.transpose(axes)`` without reading it."""
    if isinstance(array, np.ndarray):
        return array.transpose(axes)

    def read_box(box: Box) -> HostArray:
        return np.asarray(array[tuple(box[axis] for axis in np.argsort(axes))]).transpose(axes)

    chunks, order = get_storage_layout(array)
    return LazyArray(
        tuple(array.shape[axis] for axis in axes),
        array.dtype,
        read_box,
        chunks and tuple(chunks[axis] for axis in axes),
        tuple(map(list(axes).index, order)),
    )
