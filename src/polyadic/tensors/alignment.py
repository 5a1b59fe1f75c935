"""Reordering of data of any kind, so that its labels match those of another object."""

from typing import Any

import numpy as np

from polyadic.kernels.arrays import get_library_name
from polyadic.model.labels import LabelMatch, Labels
from polyadic.tensors.coo import SparseTensor, to_sparse_tensor
from polyadic.tensors.unwrapping import DEVICE_LIBRARIES, get_order, read_cells, unwrap_array


def reorder_data(data: Any, match: LabelMatch) -> Any:
    """Return ``data`` with its modes and rows permuted by ``match``, perhaps without labels."""
    if match.is_identity:
        return data
    if get_library_name(data) == "xarray":
        dims = [data.dims[mode] for mode in match.modes]
        rows = {dim: rows for dim, rows in zip(dims, match.rows, strict=True) if rows is not None}
        return data.transpose(*dims).isel(rows)
    if isinstance(data, SparseTensor):
        coords = [
            data.coords[mode] if rows is None else rows.argsort()[data.coords[mode]]
            for mode, rows in zip(match.modes, match.rows, strict=True)
        ]
        shape = [data.shape[mode] for mode in match.modes]
        return SparseTensor(coords, data.values, shape, absent=data.absent)
    array = unwrap_array(data)
    is_indexable = get_library_name(array) in (*DEVICE_LIBRARIES, "dask")
    return match.permute_array(array if is_indexable else read_cells(array, (...,)))


def align_mask(mask: Any, X: Any) -> Any:
    """Return ``mask`` as a plain array, in the order of the modes and rows of ``X``."""
    if mask is None:
        return None
    order = get_order(X)
    if get_order(mask) == order:
        match = Labels.from_data(X, order).match(Labels.from_data(mask, order), "mask")
        mask = reorder_data(mask, match)
    return unwrap_array(mask)


def insert_mode(X: Any, mode: int) -> Any:
    """Return data of any kind, or its mask, with a new mode of length one at ``mode``."""
    shape = list(X.shape if hasattr(X, "shape") else np.shape(X))
    shape.insert(mode, 1)
    if (
        get_library_name(X) in ("xarray", "sparse")
        and get_library_name(unwrap_array(X)) == "sparse"
    ):
        return unwrap_array(X).asformat("coo").reshape(tuple(shape))  # This keeps the fill value.
    if sparse := to_sparse_tensor(X):
        coords = np.insert(sparse.coords, mode, 0, axis=0)
        return SparseTensor(coords, sparse.values, shape, absent=sparse.absent)
    array = unwrap_array(X)
    return (array if hasattr(array, "reshape") else np.asarray(array)).reshape(tuple(shape))
