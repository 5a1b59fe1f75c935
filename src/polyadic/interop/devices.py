"""Placement of a file's array on a PyTorch or CuPy device, or on a Dask cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from polyadic.io.optional_imports import import_extra
from polyadic.kernels.arrays import Array, get_compute_dtype

#: The cells in one chunk of a file that the workers of a cluster read.
CHUNK_CELLS = 1 << 24
#: The cells in one chunk of an in-memory array that is sent to the workers.
_TRANSFER_CELLS = 1 << 20


@contextmanager
def open_on_device(
    open_file: Callable[[], Any], device: str | None, scheduler: str | None
) -> Iterator[Any]:
    """Yield ``open_file()`` with its data on ``device``, or on the cluster at ``scheduler``.

    The cluster's workers call ``open_file`` too, so it must be picklable.
    """
    if device is not None and scheduler is not None:
        raise ValueError("--device and --scheduler cannot be used together; choose one")
    if device is not None:
        _copy_to_device(np.zeros(1), device)  # Refuse an unusable device before reading the file.
    contents = open_file()
    if device is None and scheduler is None:
        yield contents
    elif hasattr(contents, "nnz"):
        raise ValueError("sparse data is fitted on this CPU; drop --device and --scheduler")
    elif device is not None:
        yield replace(contents, data=_copy_to_device(contents.data, device))
    else:
        with import_extra("distributed", "--scheduler").Client(scheduler) as client:
            if not client.nthreads():
                raise ValueError(
                    f"the cluster at {scheduler} has no workers; start one with `dask worker`"
                )
            yield replace(contents, data=_to_dask_array(contents.data, open_file))


def _copy_to_device(array: Any, device: str) -> Array:
    library = next((name for name in ("torch", "cupy") if find_spec(name)), None)
    if library is None:
        raise ImportError("--device needs PyTorch or CuPy; install the build for your GPU")
    xp = import_module(f"array_api_compat.{library}")
    array = np.require(array, get_compute_dtype(array.dtype), ["C", "W"])
    try:
        if library == "torch":
            return xp.asarray(array, device=device)
        device_type, _, index = device.partition(":")
        if device_type != "cuda":
            raise RuntimeError("CuPy's devices are cuda and cuda:N")
        xp.cuda.Device(int(index or 0)).use()
        return xp.asarray(array)
    except (RuntimeError, AssertionError) as error:  # PyTorch asserts if it has no CUDA.
        raise ValueError(f"cannot put the data on --device {device}: {error}") from None


def _to_dask_array(array: Any, open_file: Callable[[], Any]) -> Any:
    """Return a Dask array. The workers read the file themselves, unless ``array`` is in memory."""
    import dask.array

    from polyadic.tensors.conversion import get_storage_layout
    from polyadic.tensors.stores import choose_block_shape

    chunk_shape, modes = get_storage_layout(array)
    if type(array) is np.ndarray:
        block_shape = choose_block_shape(array.shape, None, modes, _TRANSFER_CELLS)
        return dask.array.from_array(array, tuple(block_shape))
    block_shape = choose_block_shape(array.shape, chunk_shape, modes, CHUNK_CELLS)
    chunks = dask.array.core.normalize_chunks(tuple(block_shape), array.shape)
    meta = np.empty((0,) * len(chunks), array.dtype)
    return dask.array.map_blocks(partial(_read_block, open_file), chunks=chunks, meta=meta)


def _read_block(open_file: Callable[[], Any], block_info: Any = None) -> Any:
    index = tuple(slice(*bounds) for bounds in block_info[None]["array-location"])
    return np.array(open_file().data[index])
