"""Evaluation of a fitted model on data: its error, and the scores of new samples."""

from itertools import zip_longest
from typing import Any

import numpy as np

from polyadic.batch.loss_inputs import CellWeights, combine_under_loss, prepare_cell_weights
from polyadic.batch.loss_problem import (
    LossProblem,
    absorb_weights,
    compute_data_totals,
    compute_mean_error,
)
from polyadic.batch.problem import (
    Iterate,
    add_ridge_prior,
    solve_weights,
    validate_complex_constraints,
    validate_complex_loss,
)
from polyadic.constraints.base import Constraint
from polyadic.kernels.arrays import Array, HostArray, to_double, to_host
from polyadic.kernels.solve import normalize_columns
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import LabelMatch, Labels
from polyadic.tensors.alignment import align_mask, insert_mode, reorder_data
from polyadic.tensors.base import Tensor, rescale_tensor
from polyadic.tensors.cell_weights import align_cell_weights
from polyadic.tensors.conversion import load_host_array, to_tensor
from polyadic.tensors.coo import to_sparse_tensor
from polyadic.tensors.merging import merge_like
from polyadic.tensors.unwrapping import get_order
from polyadic.tensors.weighted import WeightedTensor


def prepare_model_input(
    model: CPModel,
    X: Any,
    mask: Any = None,
    absent: str | None = None,
    *,
    new_mode: int | None = None,
) -> Tensor:
    """Return ``X`` in the mode and row order of ``model``, preprocessed as its data was.

    It may have any length along ``new_mode``. Without ``absent``, the model's own applies.
    """
    X, mask, _ = merge_like(model.labels, X, mask, None, absent or model.absent, new_mode)
    if get_order(X) == len(model.shape):
        X, mask = _match_labels(model.labels, X, mask, new_mode)
    if absent is None:
        sparse = to_sparse_tensor(X, "missing") if model.absent == "missing" else None
        X, absent = (sparse, "missing") if sparse else (X, "zero")
    preprocessing = model.preprocessing
    data: Any = (
        load_host_array(X, mask) if preprocessing else to_tensor(X, mask=mask, absent=absent)
    )
    new_name = None if new_mode is None else model.labels.get_mode_name(new_mode)
    pairs = enumerate(zip_longest(data.shape, model.shape))
    if any(size != expected and (k != new_mode or size is None) for k, (size, expected) in pairs):
        exception = f", apart from {new_name}" if new_name else ""
        raise ValueError(
            f"the data has shape {data.shape}, but the model has {model.shape}{exception}"
        )
    if preprocessing and new_mode is not None and preprocessing.varies_along(new_mode):
        raise ValueError(
            f"each row of {new_name} was centred or scaled by numbers of its own, which new "
            "rows lack; centre across that mode and scale within another"
        )
    tensor = to_tensor(preprocessing.apply(data) if preprocessing else data, absent=absent)
    if tensor.is_complex or model.is_complex:
        validate_complex_loss(model.loss)
    return tensor.scale_values(1 + 0j) if model.is_complex > tensor.is_complex else tensor


def compute_relative_error(model: CPModel, X: Any, mask: Any, absent: str | None) -> float:
    """Return ``|X - model| / |X|`` over the observed cells."""
    tensor, unit = rescale_tensor(prepare_model_input(model, X, mask, absent))
    weights, factors = _to_double(model)
    return compute_mean_error(tensor, model.loss, [factors[0] * (weights / unit), *factors[1:]])


def compute_deviance(
    model: CPModel, X: Any, mask: Any, absent: str | None, cell_weights: Any
) -> float:
    """Return twice the weighted loss of ``model`` over the observed cells."""
    tensor, weights = prepare_weighted_input(model, X, mask, absent, cell_weights)
    if tensor.is_complex:
        tensor, scale = _apply_weights(tensor, weights)
        factors = absorb_weights(Iterate(*_to_double(model)))
        residual = tensor.compute_residual(list(map(tensor.to_device, factors)))
        return scale * residual * residual
    arrays = weights.resolve(tensor)
    totals = compute_data_totals(tensor, model.loss, arrays)
    problem = LossProblem(tensor, (), loss=model.loss, cell_weights=arrays, totals=totals)
    return weights.scale * problem.compute_deviance(absorb_weights(Iterate(*_to_double(model))))


def prepare_weighted_input(
    model: CPModel,
    X: Any,
    mask: Any,
    absent: str | None,
    cell_weights: Any,
    *,
    new_mode: int | None = None,
) -> tuple[Tensor, CellWeights]:
    """Return what `prepare_model_input` does, and ``cell_weights`` in the same order."""
    inputs = X, mask, cell_weights
    X, mask, cell_weights = merge_like(model.labels, *inputs, absent or model.absent, new_mode)
    weights, mask = prepare_cell_weights(cell_weights, X, mask)
    tensor = prepare_model_input(model, X, mask, absent, new_mode=new_mode)
    return tensor, _match_cell_weights(model.labels, X, weights, new_mode)


def transform(
    model: CPModel, new: Any, mode: int, mask: Any, absent: str | None, cell_weights: Any = None
) -> Array:
    """Return the best rows of factor ``mode`` for ``new``, which may be one sample."""
    new, mask, cell_weights = merge_samples(model, new, mode, mask, absent, cell_weights)
    labels = Labels.from_data(new, get_order(new))
    if is_single := len(labels.dims) == len(model.shape) - 1:
        if cell_weights is not None:
            aligned = CellWeights(align_cell_weights(cell_weights, labels, np.shape(new)))
            aligned = _match_cell_weights(model.labels.remove_mode(mode), new, aligned, None)
            cell_weights = insert_mode(aligned.array, mode)
        new, mask = _match_labels(model.labels.remove_mode(mode), new, mask, None)
        new, mask = insert_mode(new, mode), None if mask is None else insert_mode(mask, mode)
    tensor, weighting = prepare_weighted_input(
        model, new, mask, absent, cell_weights, new_mode=mode
    )
    weights, factors = _to_double(model)
    for k in set(range(len(factors))) - {mode}:
        factors[k], norms = normalize_columns(factors[k])
        weights = weights * norms
    # A component of zero weight is not part of the model, so it must explain nothing.
    factors[mode - 1] = factors[mode - 1] * np.sign(weights)
    factors[mode] = np.zeros((tensor.shape[mode], model.rank), factors[mode].dtype)
    components = Iterate(abs(weights), factors)
    constraint = _create_row_constraint(model, mode, tensor.shape[mode], labels)
    if tensor.is_complex:
        validate_complex_constraints(model.constraints[mode], model.labels.get_mode_name(mode))
        tensor, weighting = _apply_weights(tensor, weighting)[0], CellWeights()
        components = Iterate(components.weights, [factor + 0j for factor in factors])
    if model.loss == "gaussian" and weighting.array is None:
        scores = _solve_scores(model, tensor, components, mode, constraint)
    else:
        from polyadic.batch.loss_scoring import fit_scores  # It loads Numba.

        scores = fit_scores(tensor, model.loss, weighting, components, mode, constraint)
    return tensor.to_device((scores[0] if is_single else scores).astype(tensor.dtype))


def merge_samples(
    model: CPModel, new: Any, mode: int, mask: Any, absent: str | None, cell_weights: Any = None
) -> tuple[Any, Any, Any]:
    """Return `merge_like` for new rows of ``mode``, or for one sample without that mode."""
    merge, expected, absent = model.merge, model.labels, absent or model.absent
    inputs = new, mask, cell_weights
    # Samples that are merged already can have the order of one sample that is not.
    if merge and mode != merge.mode and merge.row_count not in np.shape(new):
        inputs = merge_like(expected.remove_mode(mode), *inputs, absent)
    return merge_like(expected, *inputs, absent, mode)


def _solve_scores(
    model: CPModel, tensor: Tensor, components: Iterate, mode: int, constraint: Constraint
) -> HostArray:
    """Return the least-squares factor ``mode``, given the unit factors of ``components``."""
    (tensor, unit), (weights, factors) = rescale_tensor(tensor), components
    gram, rhs = map(
        to_host, tensor.compute_normal_equations(mode, list(map(tensor.to_device, factors)))
    )
    if not tensor.is_complete and tensor.observed_fraction and model.report:
        gram = add_ridge_prior(tensor, gram, model.report.relative_error)
    scales = np.where(weights == 0, 1, weights / unit)
    if constraint.scale_free:
        scores = constraint.solve(gram, rhs)
        if constraint.has_penalty:  # As in the fit, it shapes the columns but does not shrink them.
            scores = scores * solve_weights(gram, rhs, scores).clip(0)
        scores = scores / scales
    else:
        scores = constraint.solve(gram * np.outer(scales, scales), rhs * scales)
    if not tensor.is_complete:
        scores = np.where(tensor.count_observed(mode)[:, None], scores, np.nan)
    return np.asarray(scores)


def _match_cell_weights(
    expected: Labels, X: Any, weights: CellWeights, new_mode: int | None
) -> CellWeights:
    """Return ``weights``, which are in the order of ``X``, in that of ``expected``."""
    if weights.array is None:
        return weights
    match = expected.match(Labels.from_data(X, get_order(X)), "the data", skip_mode=new_mode)
    sizes = [weights.array.shape[mode] for mode in match.modes]
    rows = tuple(r if size > 1 else None for r, size in zip(match.rows, sizes, strict=True))
    return weights._replace(array=LabelMatch(match.modes, rows).permute_array(weights.array))


def _match_labels(expected: Labels, X: Any, mask: Any, new_mode: int | None) -> tuple[Any, Any]:
    """Return ``X`` and ``mask`` in the order of ``expected``."""
    match = expected.match(Labels.from_data(X, get_order(X)), "the data", skip_mode=new_mode)
    mask = align_mask(mask, X)
    if mask is not None and tuple(mask.shape) == tuple(np.shape(X)):
        mask = reorder_data(mask, match)
    return reorder_data(X, match), mask


def _create_row_constraint(model: CPModel, mode: int, row_count: int, labels: Labels) -> Constraint:
    """Combine those of the mode's constraints that apply to ``row_count`` new rows."""
    constraints = [c for c in model.constraints[mode] if c.applies_to_new_rows]
    if row_count < 3:
        constraints = [c for c in constraints if c.is_rowwise or not c.scale_free]
    else:
        source = model.labels.match_modes(labels, "the data", skip_mode=mode)[mode]
        constraints = [c.bind_labels(labels, source) for c in constraints]
    return combine_under_loss(constraints, model.loss, model.labels.get_mode_name(mode))


def _apply_weights(tensor: Tensor, weights: CellWeights) -> tuple[Tensor, float]:
    """Return complex data with its weights, and the multiplier of its squared residual."""
    if weights.array is None:
        return tensor, weights.scale
    weighted = WeightedTensor(tensor, weights.array)
    return weighted, weights.scale * weighted.mean_weight


def _to_double(model: CPModel) -> tuple[HostArray, list[HostArray]]:
    host = model.to_host()
    return to_double(host.weights), list(map(to_double, host.factors))
