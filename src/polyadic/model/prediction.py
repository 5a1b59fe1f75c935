"""The values of a model at single cells."""

from typing import TYPE_CHECKING, Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import compute_hadamard

if TYPE_CHECKING:
    from polyadic.model.cp_model import CPModel

#: The cells times components that are evaluated at once.
_BATCH_SIZE = 1 << 20


def predict_cells(model: CPModel, coords: Any) -> HostArray:
    """Return the expected values of a host ``model`` at ``coords``, in the data's units."""
    merge = model.merge
    indices = _validate_coords(coords, merge.unmerge_shape(model.shape) if merge else model.shape)
    shape, indices = indices[0].shape, [rows.ravel() for rows in indices]
    indices = merge.merge_coords(indices) if merge else indices
    values = np.empty(len(indices[0]), np.result_type(model.weights, *model.factors))
    step = max(_BATCH_SIZE // model.rank, 1)
    for batch in (slice(start, start + step) for start in range(0, len(values), step)):
        terms = [factor[rows[batch]] for factor, rows in zip(model.factors, indices, strict=True)]
        values[batch] = compute_hadamard(terms) @ model.weights
    values = model.loss.compute_mean(values) if model.loss.has_link else values
    if preprocessing := model.preprocessing:
        offset, spread = (
            array[tuple(rows % size for rows, size in zip(indices, array.shape, strict=True))]
            for array in (preprocessing.offset, preprocessing.spread)
        )
        values = (values + offset) * spread
    if merge and merge.has_data is not None:
        values[~merge.has_data[indices[merge.mode]]] = np.nan
    return values.reshape(shape)


def _validate_coords(coords: Any, shape: tuple[int, ...]) -> list[HostArray]:
    if len(coords) != len(shape):
        raise ValueError(f"coords needs indices for each of {len(shape)} modes, not {len(coords)}")
    indices = list(np.broadcast_arrays(*coords))
    for mode, (rows, size) in enumerate(zip(indices, shape, strict=True)):
        if rows.size and (rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= size):
            raise ValueError(f"coords[{mode}] must hold whole numbers from 0 to {size - 1}")
    return [rows.astype(np.intp, copy=False) for rows in indices]
