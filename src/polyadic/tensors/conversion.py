"""Conversion of the caller's data to the Tensor implementation that suits it."""

import math
import mmap
from typing import Any

import numpy as np

from polyadic.checks import MAX_ORDER, get_memory_limit, require_memory, validate_choice
from polyadic.kernels.arrays import (
    Array,
    HostArray,
    get_compute_dtype,
    get_library_name,
)
from polyadic.tensors.alignment import align_mask
from polyadic.tensors.base import Tensor
from polyadic.tensors.cells import apply_mask, create_dense_tensor, to_booleans, to_floats
from polyadic.tensors.coo import SparseTensor, resolve_absent, to_sparse_tensor
from polyadic.tensors.dense import DenseTensor, get_storage_order
from polyadic.tensors.hdf5 import map_hdf5_dataset
from polyadic.tensors.masked import DenseMaskedTensor
from polyadic.tensors.unwrapping import DEVICE_LIBRARIES
from polyadic.tensors.unwrapping import read_cells as read_cells
from polyadic.tensors.unwrapping import unwrap_array as unwrap_array

#: An array on disk with up to this many cells is loaded into memory.
MAX_LOADED_CELLS = 1 << 25
_INFINITY_MESSAGE = "the data holds infinity; replace it, or use NaN to mark it as missing"


def to_tensor(X: Any, *, mask: Any = None, absent: str = "zero") -> Tensor:
    """Validate ``X`` and return it as a Tensor. ``mask`` is True at the observed cells."""
    if isinstance(X, Tensor):
        return X
    absent = resolve_absent(X, validate_choice("absent", absent, ("zero", "missing")))
    if stored := to_sparse_tensor(X, absent):
        tensor = _create_sparse_tensor(stored, mask, absent)
    elif absent == "missing":
        raise ValueError(
            "absent='missing' is for sparse data; mark the missing cells of an array with NaN"
        )
    else:
        tensor = _create_array_tensor(unwrap_array(X), align_mask(mask, X))
    if not math.isfinite(tensor.norm):
        raise ValueError(_INFINITY_MESSAGE)
    return tensor


def load_host_array(X: Any, mask: Any = None) -> HostArray:
    """Return data to centre or scale: floats in memory, with NaN at each missing cell.

    Sparse, GPU and cluster data is refused before it is read.
    """
    if to_sparse_tensor(X, "missing"):
        raise ValueError("center and scale need dense data; convert it to an array first")
    array, mask = unwrap_array(X), align_mask(mask, X)
    if get_library_name(array) in DEVICE_LIBRARIES or _find_dask_client(array):
        raise ValueError(
            "center and scale need dense data in this computer's memory; "
            "on a GPU or a cluster, centre and scale it yourself before the fit"
        )
    array = _validate_array(array, mask)
    require_memory(
        24 * math.prod(array.shape), "centring or scaling", "prepare the data in pieces first"
    )
    cells = read_cells(array, (...,))
    cells = cells if mask is None else apply_mask(cells, read_cells(mask, (...,)))
    filled: HostArray = np.ma.filled(to_floats(cells), np.nan)
    if np.isinf(filled).any():
        raise ValueError(_INFINITY_MESSAGE)
    return filled


def validate_shape_and_dtype(
    shape: tuple[int, ...], dtype: np.dtype[Any], *, allow_complex: bool = False
) -> None:
    """Raise an error unless the data is numeric, not empty, and of a supported order."""
    if dtype.kind not in ("biufc" if allow_complex else "biuf"):
        description = {"c": "complex", "U": "text", "S": "text", "T": "text"}.get(
            dtype.kind, str(dtype)
        )
        expected = "real or complex" if allow_complex else "real"
        raise TypeError(f"the data must be {expected} numbers, but its values are {description}")
    if not 2 <= len(shape) <= MAX_ORDER:
        raise ValueError(f"the data must have 2 to {MAX_ORDER} modes, but its shape is {shape}")
    if 0 in shape:
        raise ValueError(f"the data has no cells: its shape is {shape}")


def _create_sparse_tensor(stored: SparseTensor, mask: Any, absent: str) -> Tensor:
    from polyadic.tensors.sparse import create_coo_tensor

    validate_shape_and_dtype(stored.shape, stored.dtype, allow_complex=True)
    if mask is not None:
        raise ValueError(
            "sparse data takes no mask; store NaN at its missing cells, or store only the "
            "observed ones and pass absent='missing'"
        )
    return create_coo_tensor(stored, absent)


def _create_array_tensor(array: Any, mask: Any) -> Tensor:
    array = _validate_array(array, mask)
    if get_library_name(array) in DEVICE_LIBRARIES:
        return _create_device_tensor(array, mask)
    if client := _find_dask_client(array):
        return _create_cluster_tensor(client, array, mask)
    if not isinstance(array, np.ndarray) or _is_in_file(array):
        if math.prod(array.shape) > MAX_LOADED_CELLS:
            return _create_file_tensor(
                map_hdf5_dataset(array) if get_library_name(array) == "h5py" else array, mask
            )
    elif not is_loadable(array):
        return (_wrap_without_copy(array) if mask is None else None) or _create_file_tensor(
            array, mask
        )
    array = array if np.ma.isMaskedArray(array) else read_cells(array, (...,))
    tensor = create_dense_tensor(
        array, None if mask is None else to_booleans(read_cells(mask, (...,)))
    )
    return tensor.to_cheapest_layout() if isinstance(tensor, DenseMaskedTensor) else tensor


def _validate_array(array: Any, mask: Any) -> Any:
    """Return a dense array of a supported library, after the checks that read no cells."""
    library, shape = get_library_name(array), tuple(array.shape)
    if any(size != size for size in shape):
        raise ValueError("the chunks of this Dask array have unknown sizes; compute_chunk_sizes()")
    if mask is not None and tuple(mask.shape) != shape:
        raise ValueError(f"mask must have the data's shape {shape}, not {tuple(mask.shape)}")
    if library == "dask" and get_library_name(array._meta) != "numpy":
        raise TypeError(
            f"the chunks of a Dask array must be NumPy arrays, not {get_library_name(array._meta)} "
            "ones; pass X.compute() instead"
        )
    if library in DEVICE_LIBRARIES:
        validate_shape_and_dtype(shape, np.dtype(float))
        return array
    if library not in ("numpy", "dask", "h5py", "zarr", "polyadic") and not _is_in_file(array):
        array = np.asanyarray(array)
    validate_shape_and_dtype(shape, np.dtype(array.dtype), allow_complex=True)
    return array


def _wrap_without_copy(array: HostArray) -> Tensor | None:
    """Return an array as a Tensor if that needs no copy: contiguous floats with no missing cell."""
    if np.ma.isMaskedArray(array) or array.dtype != get_compute_dtype(array.dtype):
        return None
    tensor = (
        DenseTensor(array) if array.transpose(get_storage_order(array)).flags.c_contiguous else None
    )
    return None if tensor is None or math.isnan(tensor.norm) else tensor


def _create_device_tensor(array: Array, mask: Any) -> Tensor:
    if str(array.device).startswith("mps"):
        raise ValueError("factors need float64, which an MPS device lacks; pass X.cpu()")
    if mask is not None and get_library_name(mask) not in DEVICE_LIBRARIES:
        mask = read_cells(mask, (...,))
    return create_dense_tensor(array, None if mask is None else to_booleans(mask))


def _find_dask_client(array: Any) -> Any:
    """Return the ``distributed`` client that Dask would compute ``array`` with, or None."""
    if get_library_name(array) != "dask":
        return None
    from dask.base import get_scheduler

    owner = getattr(get_scheduler(collections=[array]), "__self__", None)
    return owner if hasattr(owner, "who_has") else None


def _create_cluster_tensor(client: Any, array: Any, mask: Any) -> Tensor:
    import dask.array

    from polyadic.tensors.blocked import create_blocked_tensor
    from polyadic.tensors.cluster import create_cluster_store

    if mask is not None:
        mask = dask.array.asarray(mask).rechunk(array.chunks)
        array = array.map_blocks(apply_mask, mask, meta=np.ma.empty((0,) * array.ndim, array.dtype))
    return create_blocked_tensor(
        create_cluster_store(client, array), get_compute_dtype(array.dtype)
    )


def is_loadable(array: Any) -> bool:
    """Return whether ``array`` is a NumPy array that a fit may copy."""
    if not isinstance(array, np.ndarray):
        return False
    is_small = array.size <= MAX_LOADED_CELLS
    return is_small or (not _is_in_file(array) and 8 * array.size <= get_memory_limit() / 4)


def _is_in_file(array: Any) -> bool:
    """Return whether ``array`` is a memory map, a view of one, or only supports slicing."""
    if not isinstance(array, np.ndarray):
        return not hasattr(array, "reshape") and not hasattr(array, "__dlpack__")
    while isinstance(array, np.ndarray):
        array = array.data if np.ma.isMaskedArray(array) else array.base
    return isinstance(array, mmap.mmap)


def _create_file_tensor(array: Any, mask: Any) -> Tensor:
    from polyadic.tensors.blocked import create_blocked_tensor
    from polyadic.tensors.stores import create_file_store

    def read_block(chunk: tuple[slice, ...]) -> HostArray:
        cells = read_cells(array, chunk)
        return cells if mask is None else apply_mask(cells, read_cells(mask, chunk))

    store = create_file_store(read_block, tuple(array.shape), *get_storage_layout(array))
    return create_blocked_tensor(store, get_compute_dtype(np.dtype(array.dtype)))


def get_storage_layout(array: Any) -> tuple[tuple[int, ...] | None, tuple[int, ...]]:
    """Return the shape of an array's chunks, if it has any, and its modes, slowest first."""
    if isinstance(array, np.ndarray):
        return None, get_storage_order(array)
    chunk = getattr(array, "chunksize", None) or getattr(array, "chunks", None)
    return chunk, getattr(array, "storage_order", None) or tuple(range(len(array.shape)))
