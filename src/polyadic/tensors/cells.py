"""An array's cells as floats, with zeros at the missing ones, in NumPy, PyTorch or CuPy."""

import math
from typing import Any

import numpy as np

from polyadic.kernels.arrays import (
    Array,
    HostArray,
    cast_array,
    get_namespace,
    is_complex,
    move_to_device,
)
from polyadic.tensors.base import Tensor
from polyadic.tensors.dense import DenseTensor, get_storage_order
from polyadic.tensors.masked import DenseMaskedTensor


def create_dense_tensor(array: Array, mask: Array | None = None) -> Tensor:
    """Return an array as a dense tensor, which is masked if cells are missing."""
    if mask is None and not np.ma.isMaskedArray(array):
        array = to_floats(array)
        tensor = DenseTensor(array)
        if not math.isnan(tensor.norm):
            return tensor
    values, pattern = split_values_and_pattern(array, mask)
    return (
        DenseTensor(values)
        if pattern is None
        else DenseMaskedTensor(DenseTensor(values), DenseTensor(pattern))
    )


def to_floats(array: Array) -> Array:
    """Return the cells in the type of `get_compute_dtype`, in native byte order."""
    xp = get_namespace(array)
    if is_complex(array):
        return cast_array(array, xp.complex64 if array.dtype.itemsize == 8 else xp.complex128)
    is_float32 = array.dtype.itemsize == 4 and xp.isdtype(array.dtype, "real floating")
    return cast_array(array, xp.float32 if is_float32 else xp.float64)


def split_values_and_pattern(array: Array, mask: Array | None = None) -> tuple[Array, Array | None]:
    """Return the cells with zeros at the missing ones, and their 0/1 pattern if any is missing.

    The two have the same storage order, whatever that of ``mask`` is.
    """
    xp = get_namespace(array)
    missing_masks = [] if mask is None else [~move_to_device(mask, array)]
    if np.ma.isMaskedArray(array):
        array, missing_masks = array.data, [*missing_masks, np.ma.getmaskarray(array)]
    modes = get_storage_order(array)
    inverse_order = tuple(map(modes.index, range(array.ndim)))
    values = to_floats(xp.permute_dims(array, modes))
    observed = values == values
    for missing_mask in missing_masks:
        observed &= ~xp.permute_dims(missing_mask, modes)
    if observed.all():
        return xp.permute_dims(values, inverse_order), None
    values, pattern = (
        xp.permute_dims(part.reshape(-1).reshape(part.shape), inverse_order)
        for part in (xp.where(observed, values, 0.0), cast_array(observed, xp.float64))
    )
    return values, pattern


def to_booleans(mask: Any) -> Array:
    """Return a mask, or a part of one, as booleans; it must hold only zeros and ones."""
    xp = get_namespace(mask)
    if mask.dtype != xp.bool and not ((mask == 0) | (mask == 1)).all():
        raise ValueError("mask must hold only True (observed) and False (missing)")
    return cast_array(mask, xp.bool)


def apply_mask(array: HostArray, mask: Any) -> HostArray:
    """Return ``array`` as a masked array that hides the cells where ``mask`` is False."""
    return np.ma.MaskedArray(array, ~to_booleans(np.asarray(mask)))
