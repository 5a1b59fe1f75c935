"""Merging of modes in data of any kind, without a copy where the storage order allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from polyadic.kernels.arrays import HostArray, get_library_name
from polyadic.model.labels import Labels
from polyadic.model.mode_merge import ModeMerge, get_json_attributes
from polyadic.tensors import conversion
from polyadic.tensors.alignment import align_mask
from polyadic.tensors.cell_weights import align_cell_weights
from polyadic.tensors.coo import SparseTensor, to_sparse_tensor
from polyadic.tensors.hdf5 import map_hdf5_dataset
from polyadic.tensors.unwrapping import DEVICE_LIBRARIES, get_order, read_cells, unwrap_array


@dataclass(frozen=True, eq=False)
class MergedData:
    """A dense array of any library after a merge, with its labels."""

    data: Any
    labels: Labels

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each mode."""
        return tuple(self.data.shape)


def merge_inputs(
    X: Any,
    mask: Any,
    cell_weights: Any,
    merge_modes: Any,
    absent: str = "zero",
    *,
    may_reorder: bool = False,
) -> tuple[Any, Any, Any]:
    """Return ``X``, ``mask`` and ``cell_weights`` with ``merge_modes`` as one mode.

    The merged ``X`` has ``labels``. If ``may_reorder``, its rows follow the storage order, and
    their labels are their indices in C order.
    """
    if merge_modes is None:
        return X, mask, cell_weights
    original, sparse = Labels.from_data(X, get_order(X)), to_sparse_tensor(X, absent)
    array = sparse or unwrap_array(X)
    shape = tuple(array.shape)
    labels = original.merge_modes(merge_modes, shape, get_json_attributes(X))
    merge = labels.merge
    assert merge is not None
    modes = merge.modes
    if may_reorder and not sparse and get_library_name(array) not in (*DEVICE_LIBRARIES, "dask"):
        modes = tuple(k for k in conversion.get_storage_layout(array)[1] if k in merge.modes)
    if modes != merge.modes:
        indices = np.arange(merge.row_count).reshape(merge.shape)
        rows = indices.transpose([merge.modes.index(k) for k in modes]).ravel()
        labels = labels.replace_rows(merge.mode, rows)
    if (mask := align_mask(mask, X)) is not None:
        if tuple(mask.shape) != shape:
            raise ValueError(f"mask must have the data's shape {shape}, not {tuple(mask.shape)}")
        mask = _merge_dense(mask, merge, modes)
    if cell_weights is not None:
        weights = align_cell_weights(cell_weights, original, shape)
        if any(weights.shape[k] > 1 for k in modes):
            sizes = [shape[k] if k in modes else size for k, size in enumerate(weights.shape)]
            weights = np.broadcast_to(weights, sizes)
        cell_weights = _merge_array(weights, merge, modes)
    if sparse:
        return merge_sparse(sparse, labels), mask, cell_weights
    return MergedData(_merge_dense(array, merge, modes), labels), mask, cell_weights


def merge_like(
    expected: Labels, X: Any, mask: Any, cell_weights: Any, absent: str, new_mode: int | None = None
) -> tuple[Any, Any, Any]:
    """Return `merge_inputs` for the modes that ``expected`` has merged, unless they already are.

    The name of ``new_mode``, if that is not the merged mode, may differ.
    """
    merge, original = expected.merge, expected.unmerge_modes()
    if merge is None or get_order(X) != len(original.dims):
        return X, mask, cell_weights
    skipped = None
    if new_mode is not None and new_mode != merge.mode:
        others = [k for k in range(len(original.dims)) if k not in merge.modes]
        skipped = others[new_mode - (new_mode > merge.mode)]
    modes = original.match_modes(Labels.from_data(X, get_order(X)), "the data", skip_mode=skipped)
    return merge_inputs(X, mask, cell_weights, [modes[k] for k in merge.modes], absent)


def merge_sparse(sparse: SparseTensor, labels: Labels) -> SparseTensor:
    """Return ``sparse`` merged, with ``labels``, which describe the merge."""
    merge = labels.merge
    assert merge is not None
    coords, shape = merge.merge_coords(sparse.coords), merge.merge_shape(sparse.shape)
    return SparseTensor(coords, sparse.values, shape, labels, absent=sparse.absent)


def _merge_array(array: Any, merge: ModeMerge, modes: Sequence[int]) -> Any:
    """Merge with the rows in the C order of ``modes``, a permutation of ``merge.modes``."""
    return merge.merge_array(_permute_merged_modes(array, merge, modes))


def _permute_merged_modes(array: Any, merge: ModeMerge, modes: Sequence[int]) -> Any:
    if tuple(modes) == merge.modes:
        return array
    sources = dict(zip(merge.modes, modes, strict=True))
    permutation = [sources.get(k, k) for k in range(array.ndim)]
    return array.permute(permutation) if hasattr(array, "permute") else array.transpose(permutation)


def _merge_dense(array: Any, merge: ModeMerge, modes: Sequence[int]) -> Any:
    """Return a view if there is one, a copy of an array in memory, or else a lazy array."""
    library, cell_count = get_library_name(array), math.prod(array.shape)
    if library in (*DEVICE_LIBRARIES, "dask"):
        return _merge_array(array, merge, modes)
    if cell_count <= conversion.MAX_LOADED_CELLS:
        return _merge_array(read_cells(array, (...,)), merge, modes)
    array = map_hdf5_dataset(array) if library == "h5py" else array
    if isinstance(array, np.ndarray):
        axes = [(array.shape[k], array.strides[k]) for k in modes if array.shape[k] > 1]
        is_view = all(a[1] == math.prod(b) for a, b in pairwise(axes))
        if is_view or conversion.is_loadable(array):
            return _merge_array(array, merge, modes)
    return _LazyMergedArray(array, merge, modes)


class _LazyMergedArray:
    """An array that only supports slicing, merged one block at a time."""

    def __init__(self, array: Any, merge: ModeMerge, modes: Sequence[int]) -> None:
        self._array, self._merge, self._modes = array, merge, modes
        self.shape, self.dtype = merge.merge_shape(array.shape), array.dtype
        self._stride = merge.row_count // array.shape[modes[0]]
        chunk_shape, order = conversion.get_storage_layout(array)
        others = [k for k in range(len(array.shape)) if k not in modes]
        sources = [*others[: merge.mode], modes[0], *others[merge.mode :]]
        self.storage_order = tuple(sources.index(k) for k in order if k in sources)
        self.chunks = chunk_shape and tuple(
            chunk_shape[k] * (self._stride if k in modes else 1) for k in sources
        )

    def __getitem__(self, index: tuple[Any, ...]) -> HostArray:
        """Read whole slices of the slowest merged mode, and discard the excess rows."""
        merge, stride = self._merge, self._stride
        slices = [slice(None)] * len(self.shape) if index[0] is ... else list(index)
        start, stop, _ = slices.pop(merge.mode).indices(merge.row_count)
        covering = slice(start // stride, -(-stop // stride))
        for mode in merge.modes:
            slices.insert(mode, covering if mode == self._modes[0] else slice(None))
        cells = _merge_array(read_cells(self._array, tuple(slices)), merge, self._modes)
        rows = slice(start % stride, start % stride + stop - start)
        return cells[(slice(None),) * merge.mode + (rows,)]  # type: ignore[no-any-return]
