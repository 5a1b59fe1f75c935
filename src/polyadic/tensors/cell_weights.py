"""Cell weights: arrays that broadcast against the data, and are never expanded to its shape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from polyadic.checks import require_memory
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import compute_hadamard
from polyadic.kernels.tree import DimensionTree
from polyadic.model.labels import Labels
from polyadic.tensors.coo import to_sparse_tensor
from polyadic.tensors.unwrapping import get_order, read_cells, unwrap_array


def align_cell_weights(cell_weights: Any, labels: Labels, shape: Sequence[int]) -> HostArray:
    """Return validated weights with the modes and rows of ``labels``, of length 1 where constant.

    Named modes are matched by name, and others by NumPy's rule: from the last mode.
    """
    if to_sparse_tensor(cell_weights, "missing"):
        raise ValueError("cell_weights must be a dense array that broadcasts against the data")
    own, array = Labels.from_data(cell_weights, get_order(cell_weights)), unwrap_array(cell_weights)
    if not isinstance(array, np.ndarray):
        require_memory(8 * math.prod(array.shape), "cell_weights", "pass a np.memmap instead")
    weights = read_cells(array, (...,))
    if weights.dtype.kind not in "biuf":
        raise TypeError(f"cell_weights must be real numbers, but its dtype is {weights.dtype}")
    weights, order = np.ma.filled(weights, 0), len(shape)
    modes = list(range(order - weights.ndim, order))
    if all(own.dims) and all(labels.dims):
        # A table with one column of weights has a second mode, of length 1.
        pairs = enumerate(zip(own.dims, weights.shape, strict=True))
        axes = [axis for axis, (dim, size) in pairs if size > 1 or dim in labels.dims]
        own, weights = own.select_modes(axes), weights.reshape([weights.shape[k] for k in axes])
        if unknown := [dim for dim in own.dims if dim not in labels.dims]:
            raise ValueError(f"cell_weights has the mode {unknown[0]!r}, but X has {labels.dims}")
        modes = [labels.dims.index(dim) for dim in own.dims]
    sizes = zip(modes, weights.shape, strict=True)
    if weights.ndim > order or any(size not in (1, shape[mode]) for mode, size in sizes):
        raise ValueError(
            f"cell_weights of shape {weights.shape} does not broadcast against the data's shape "
            f"{tuple(shape)}; give it length 1 along each mode that it does not vary in"
        )
    for axis, mode in enumerate(modes):
        if weights.shape[axis] > 1:
            rows = labels.match_rows(mode, own.coords[axis], "cell_weights")
            weights = weights if rows is None else weights.take(rows, axis)
    weights = np.expand_dims(
        weights.transpose(np.argsort(modes)), tuple({*range(order)} - {*modes})
    )
    weights = weights[tuple(slice(None if stride else 1) for stride in weights.strides)]
    low, high = (reduce(weights, None) for reduce in (np.fmin.reduce, np.fmax.reduce))
    if low < 0 or high == np.inf:
        raise ValueError(
            f"cell_weights must be finite and at least 0, but it holds {low if low < 0 else high:g}"
        )
    if not high > 0:
        raise ValueError("cell_weights has no positive value, so no cell is left to fit")
    return np.asarray(weights)


def get_weight_values(
    weights: Sequence[HostArray], coords: HostArray, scales: HostArray | None = None
) -> HostArray | None:
    """Return ``scales`` times the product of ``weights`` at ``coords``; None if there is none."""
    for array in weights:
        values = array[tuple(c if n > 1 else 0 for c, n in zip(coords, array.shape, strict=True))]
        scales = np.asarray(values) if scales is None else scales * values
    return scales


def contract_weights(
    weights: Sequence[HostArray], factors: Sequence[HostArray], mode: int
) -> HostArray:
    """Return the MTTKRP of the product of ``weights``, broadcast to the shape of ``factors``."""
    if not weights:
        sums = compute_hadamard([f.sum(axis=0) for k, f in enumerate(factors) if k != mode])
    else:
        array = np.ascontiguousarray(compute_hadamard(weights), np.float64)
        pairs = zip(factors, array.shape, strict=True)
        reduced = [factor if size > 1 else factor.sum(axis=0)[None] for factor, size in pairs]
        sums = DimensionTree(array.shape, range(array.ndim)).mttkrp(lambda: array, mode, reduced)
    return np.broadcast_to(sums, factors[mode].shape)
