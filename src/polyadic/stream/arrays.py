"""Growable arrays, and operations on a batch of slices that is either dense or sparse."""

from typing import Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.stream.kernels.slices import MAX_SQUARED_NORM
from polyadic.tensors.coo import SparseTensor
from polyadic.tensors.dense import compute_frobenius_norm

#: Slices along axis 0: a b x cells array, or a sparse tensor with all of its modes.
type Slices = HostArray | SparseTensor


class GrowableArray:
    """An array that grows along axis 0 in amortised constant time per row."""

    def __init__(self, rows: HostArray) -> None:
        self._buffer, self.length = rows, len(rows)

    @property
    def array(self) -> HostArray:
        """A view of the rows."""
        return self._buffer[: self.length]

    def append(self, rows: HostArray) -> None:
        """Copy ``rows`` to the end."""
        start, stop = self.length, self.length + len(rows)
        if stop > len(self._buffer):
            buffer = np.empty((2 * stop, *rows.shape[1:]), self._buffer.dtype)
            buffer[:start], self._buffer = self.array, buffer  # The spare pages stay untouched.
        self._buffer[start:stop], self.length = rows, stop


def get_values(data: Slices) -> HostArray:
    """Return the cells of dense slices, or the stored values of sparse ones."""
    return data.values if isinstance(data, SparseTensor) else data


def replace_values(data: Slices, values: HostArray) -> Slices:
    """Return slices like ``data`` for which `get_values` gives ``values``."""
    is_sparse = isinstance(data, SparseTensor)
    return SparseTensor(data.coords, values, data.shape) if is_sparse else values  # type: ignore[union-attr]


def has_missing_cells(data: Slices) -> bool:
    """Return whether any cell or stored value is NaN."""
    return bool(np.count_nonzero(np.isnan(get_values(data))))


def get_slice(data: Slices, index: int) -> Slices:
    """Return slice ``index`` as a batch of length 1."""
    return data if data.shape[0] == 1 else data[index : index + 1]


def select_slices(data: Slices, mask: HostArray) -> Slices:
    """Return the slices at which ``mask`` is True."""
    if not isinstance(data, SparseTensor):
        return data if mask.all() else data[mask]
    entries = mask[data.coords[0]]
    time, *others = data.coords[:, entries]
    coords = [np.cumsum(mask)[time] - 1, *others]
    return SparseTensor(coords, data.values[entries], (int(mask.sum()), *data.shape[1:]))


def select_cells(data: Slices, shape: tuple[int, ...], mode: int, rows: HostArray) -> Any:
    """Return slices of ``shape`` with only the ascending ``rows`` of their mode ``mode``."""
    if not isinstance(data, SparseTensor):
        return data.reshape(-1, *shape).take(rows, mode + 1).reshape(len(data), -1)
    is_kept = np.isin(data.coords[mode + 1], rows)
    coords, new_shape = data.coords[:, is_kept], [data.shape[0], *shape]
    coords[mode + 1], new_shape[mode + 1] = rows.searchsorted(coords[mode + 1]), len(rows)
    return SparseTensor(coords, data.values[is_kept], new_shape)


def concatenate_slices(batches: list[Slices], shape: tuple[int, ...]) -> Slices:
    """Join ``batches`` into one of slice ``shape``; a sparse batch may have fewer rows."""
    sparse = [batch for batch in batches if isinstance(batch, SparseTensor)]
    if not sparse:
        return batches[0] if len(batches) == 1 else np.concatenate([*map(get_values, batches)])
    starts = np.cumsum([0, *(batch.shape[0] for batch in sparse)])
    coords = np.concatenate([batch.coords for batch in sparse], axis=1, dtype=np.int64)
    coords[0] += np.repeat(starts[:-1], [batch.nnz for batch in sparse])
    values = np.concatenate([batch.values for batch in sparse])
    return SparseTensor(coords, values, (int(starts[-1]), *shape))


def scale_slices(data: Slices, weights: HostArray | float) -> Slices:
    """Return each slice times its weight."""
    weights = np.broadcast_to(weights, data.shape[0])
    per_value = weights[data.coords[0]] if isinstance(data, SparseTensor) else weights[:, None]
    return replace_values(data, get_values(data) * per_value)


def sum_by_slice(data: Slices, values: HostArray) -> HostArray:
    """Return each slice's sum of ``values``, which is shaped like ``get_values(data)``."""
    if isinstance(data, SparseTensor):
        return np.bincount(data.coords[0], values, data.shape[0]).astype(float)
    return np.asarray(values.sum(axis=1))


def compute_slice_norms(data: Slices) -> HostArray:
    """Return each slice's norm over its observed cells, without overflow; refuse infinity."""
    with np.errstate(all="ignore"):
        is_dense = isinstance(data, np.ndarray)
        values = get_values(data)
        squares = np.vecdot(values, values).real if is_dense else sum_by_slice(data, values**2)
    norms: HostArray = np.sqrt(squares)
    for t in np.flatnonzero(~((squares > 1 / MAX_SQUARED_NORM) & (squares < MAX_SQUARED_NORM))):
        values = get_values(get_slice(data, int(t)))
        norms[t] = compute_frobenius_norm(values[~np.isnan(values)])
    if np.isinf(norms.max()):
        raise ValueError("the data holds infinity; replace it, or use NaN to mark it as missing")
    return norms
