"""Validation of a loss, of cell weights, and of the constraints that go with them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polyadic.batch.loss_problem import contract_observed_weights, create_constant_factors
from polyadic.constraints.base import Constraint
from polyadic.constraints.composition import combine_constraints
from polyadic.constraints.sparsity import NonNegative
from polyadic.kernels.arrays import HostArray
from polyadic.losses.base import Loss
from polyadic.losses.builtin import BUILTIN_LOSSES
from polyadic.model.labels import Labels
from polyadic.tensors.alignment import align_mask
from polyadic.tensors.base import Tensor
from polyadic.tensors.cell_weights import align_cell_weights
from polyadic.tensors.cells import to_booleans
from polyadic.tensors.coo import to_sparse_tensor
from polyadic.tensors.unwrapping import get_order, read_cells

#: The cells of an array that are inspected to decide whether it holds sparse counts.
_INSPECTED_CELLS = 2000


class CellWeights(NamedTuple):
    """The weight of each observed cell: ``scale`` times ``array``, which is None if uniform."""

    array: HostArray | None = None
    scale: float = 1.0

    def resolve(self, tensor: Tensor) -> tuple[HostArray, ...]:
        """Return `LossQuery.weights` for ``tensor``. NaN is allowed only at its missing cells."""
        if self.array is None or not np.isnan(self.array.min()):
            return () if self.array is None else (self.array,)
        ones = create_constant_factors(tensor.shape)
        if contract_observed_weights(tensor, (np.isnan(self.array),), 0, ones).sum() > 0.5:
            raise ValueError("cell_weights holds NaN at an observed cell; use 0 to exclude a cell")
        return (np.nan_to_num(self.array),)


def prepare_cell_weights(cell_weights: Any, X: Any, mask: Any) -> tuple[CellWeights, Any]:
    """Return the weights in the order of ``X``, and ``mask`` without the cells of zero weight.

    So weights of 0 and 1 are exactly a mask. Sparse data has no mask, and keeps its zero weights.
    """
    if cell_weights is None or isinstance(cell_weights, CellWeights):
        return cell_weights or CellWeights(), mask
    shape = tuple(X.shape if hasattr(X, "shape") else np.shape(X))
    array = align_cell_weights(cell_weights, Labels.from_data(X, get_order(X)), shape)
    low, high = (float(reduce(array, None)) for reduce in (np.fmin.reduce, np.fmax.reduce))
    if not low and not to_sparse_tensor(X, "missing"):
        low = float(np.fmin.reduce(array, None, where=array > 0, initial=array.dtype.type(high)))
        mask, observed = align_mask(mask, X), np.broadcast_to(array != 0, shape)
        if mask is not None and tuple(mask.shape) == shape:
            mask = observed & to_booleans(read_cells(mask, (...,)))
        mask = observed if mask is None else mask
    if low == high and not np.isnan(array.min()):
        return CellWeights(None, high), mask
    return CellWeights(array) if 1e-6 < high < 1e6 else CellWeights(array / high, high), mask


def validate_preprocessing(loss: Loss, center: object, scale: object) -> None:
    """Raise ValueError if the data is to be centred or scaled, but ``loss`` forbids that."""
    if not loss.is_scale_free and (center is not None or scale is not None):
        raise ValueError(f"center and scale would take the data out of the {loss} loss's domain")


def validate_user_loss(loss: Loss, tensor: Tensor) -> None:
    """Raise ValueError unless ``loss`` is elementwise, with a gradient of the right sign."""
    if type(loss) in BUILTIN_LOSSES.values() or not len(data := tensor.sample_cells(16, 0)[1]):
        return
    loss.validate_data(data)
    model = np.linspace(0.1, 0.9, len(data)) * (1 if loss.has_link else abs(data).max() or 1)
    with np.errstate(all="ignore"):
        below, above = (loss.compute_value(data, model * (1 + step)) for step in (-1e-4, 1e-4))
        gradient = loss.compute_gradient(data, model)
        for name, result in [("compute_value", above), ("compute_gradient", gradient)]:
            if np.shape(result) != data.shape:
                raise ValueError(
                    f"{loss}.{name} must return one number per cell, but it gave shape "
                    f"{np.shape(result)} for data of shape {data.shape}"
                )
        if np.mean((above - below) * gradient < 0) > 0.5:
            raise ValueError(
                f"{loss}.compute_gradient has the wrong sign; it must be the derivative of "
                "compute_value with respect to model"
            )


def combine_under_loss(constraints: Sequence[Constraint], loss: Loss, mode_name: str) -> Constraint:
    """Return the update of one mode, which is non-negative if ``loss`` requires that."""
    combined = combine_constraints(constraints)
    if not loss.is_nonnegative:
        return combined
    if any(c.matrix.min() < 0 for c in constraints if hasattr(c, "matrix")):
        raise ValueError(
            f"{mode_name}: the {loss} loss needs a fixed matrix with no negative entry"
        )
    try:
        return combine_constraints([*constraints, NonNegative()])
    except ValueError:
        if not combined.sign_free:  # The result of the fit is validated.
            return combined
        names = " and ".join(type(constraint).__name__ for constraint in constraints)
        raise ValueError(
            f"{mode_name}: the {loss} loss needs non-negative factors, which {names} does not "
            "give; remove the constraint, or use another loss"
        ) from None


def suggest_count_loss(tensor: Tensor) -> tuple[str, ...]:
    """Return a note for a least-squares fit if the data is counts, most of which are zero."""
    if (array := tensor.get_host_array()) is not None:
        values = array.flat[:: array.size // _INSPECTED_CELLS | 1]
        zero_fraction = float((values == 0).mean())
    else:
        zero_fraction = 1 - tensor.stored_cell_count / (
            tensor.cell_count * tensor.observed_fraction
        )
        values = (
            tensor.sample_cells(_INSPECTED_CELLS, 0)[1] if zero_fraction >= 0.5 else np.zeros(1)
        )
    if zero_fraction < 0.5 or not values.any() or (values != abs(values).round()).any():
        return ()
    return (
        "The data looks like sparse counts, for which least squares is a poor model; try the "
        "Poisson loss: loss='poisson', or --loss poisson.",
    )
