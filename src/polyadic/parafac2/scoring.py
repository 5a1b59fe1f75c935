"""A fitted PARAFAC2 model against data: scores of new samples, and core consistency."""

from dataclasses import replace
from typing import Any

import numpy as np

from polyadic.batch.options import FitOptions
from polyadic.batch.problem import Iterate
from polyadic.batch.solver import Solver
from polyadic.constraints.base import Fixed
from polyadic.constraints.composition import combine_constraints
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.threads import single_blas_thread
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.model.matching import normalize_model
from polyadic.parafac2.fitting import validate_rank
from polyadic.parafac2.model import Parafac2Model, compute_coordinates
from polyadic.parafac2.nonnegative import fit_nonnegative_profiles
from polyadic.parafac2.problem import ProjectedTensor, StackedData
from polyadic.parafac2.samples import Samples, prepare_samples, read_input, repeat_rows
from polyadic.parafac2.sweep import Parafac2Sweeper
from polyadic.selection.consistency import CoreConsistency, compute_core_consistency

#: A sample's local minima differ in the signs of its scores; this many training patterns are tried.
MAX_SIGN_PATTERNS = 16
_SCORING_OPTIONS = FitOptions(tol=1e-9)


def match_columns(model: Parafac2Model, X: Any, modes: Any = None, value: Any = None) -> Samples:
    """Return the samples of ``X`` with the model's columns, matched by name and by label."""
    X, labels = read_input(X, modes, value), model.labels
    X, input_modes = [X] if len(getattr(X, "shape", ())) == 2 else X, model.input_modes
    if len(getattr(X, "shape", ())) == 3:
        own = Labels.from_data(X, 3)
        input_labels = labels.select_modes(np.argsort(input_modes).tolist())
        order = input_labels.match_modes(own, "X", skip_mode=input_modes[0])
        input_modes = tuple(order[mode] for mode in input_modes)
    else:
        input_modes = (0, 1, 2) if input_modes[1] < input_modes[2] else (0, 2, 1)
    samples = prepare_samples(X, input_modes[1], is_reversed=input_modes[0] > input_modes[2])
    columns = labels.match_rows(2, samples.labels.coords[2], "X")
    if samples.values.shape[1] != model.stacked.shape[2]:
        raise ValueError(
            f"{samples.format_name(0)} has {samples.values.shape[1]} columns, but the model has "
            f"{model.stacked.shape[2]}"
        )
    validate_rank(samples, model.rank)
    if columns is None:
        return samples
    values, coords = samples.values.take(columns, axis=1), labels.coords[2]
    return replace(samples, values=values, labels=samples.labels.replace_rows(2, coords))


def transform_samples(model: Parafac2Model, samples: Samples) -> tuple[HostArray, HostArray]:
    """Return each sample's scores, and its relative error."""
    data, (weights, (scores, coordinates, loadings)) = (
        StackedData.from_samples(samples),
        _get_core(model),
    )
    rowwise = [c for c in model.stacked.constraints[0] if c.is_rowwise and c.applies_to_new_rows]
    constraints = [combine_constraints(rowwise), Fixed(coordinates), Fixed(loadings)]
    solver = Solver(Parafac2Sweeper(data, constraints, model.rank))
    patterns, counts = np.unique(np.where(scores < 0, -1.0, 1.0), axis=0, return_counts=True)
    typical = np.maximum(abs(weights) / (abs(weights).max() or 1), 1e-3)
    best, best_squares = np.zeros((len(samples), model.rank)), np.full(len(samples), np.inf)
    with single_blas_thread:
        for pattern in patterns[np.argsort(-counts, kind="stable")[:MAX_SIGN_PATTERNS]]:
            start = Iterate(typical, [np.tile(pattern, (len(samples), 1)), coordinates, loadings])
            state = solver.solve(start, _SCORING_OPTIONS)
            iterate, filled = solver.get_model(state), data.fill_missing(state.current[-1])
            if model.stacked.constraints[1]:
                iterate = fit_nonnegative_profiles(
                    filled, None, constraints, [iterate], FitOptions()
                )[0]
                profiles = iterate.factors[1]
            else:
                profiles = filled.compute_bases(iterate) @ coordinates
            scaled = iterate.factors[0] * iterate.weights
            rows = profiles * repeat_rows(scaled, data.offsets)
            squares = data.compute_squared_residuals(rows, loadings)
            is_better = squares < best_squares * (1 - 1e-6)
            best[is_better], best_squares[is_better] = scaled[is_better], squares[is_better]
    if constraints[0].is_unconstrained and not model.stacked.constraints[1]:
        best *= np.where(best.sum(axis=1) < 0, -1.0, 1.0)[:, None]
    scales = (
        np.linalg.norm(model.factors[0], axis=0) * data.unit / np.where(weights, weights, np.inf)
    )
    totals = data.compute_squared_residuals(np.zeros_like(rows), loadings)
    return best * scales, np.sqrt(best_squares / np.where(totals, totals, 1))


def evaluate_model(model: Parafac2Model, samples: Samples) -> tuple[float, CoreConsistency]:
    """Return the relative error on the model's own samples, and the CORCONDIA of ``P_k' X_k``.

    The ``P_k`` are fitted anew (Kamstrup-Nielsen, Johnsen and Bro, 2013).
    """
    order = model.labels.match_rows(0, samples.labels.coords[0], "X")
    samples = samples if order is None else samples.select_samples(order)
    if len(samples) != model.stacked.shape[0]:
        raise ValueError(
            f"X has {len(samples)} samples, but the model has {model.stacked.shape[0]}"
        )
    data, (weights, factors) = StackedData.from_samples(samples), _get_core(model)
    core = Iterate(weights / data.unit, factors)
    scores = repeat_rows(factors[0] * core.weights, data.offsets)
    if np.array_equal(data.offsets, model.offsets):
        profiles = normalize_model(model.stacked)[1][1] * np.sqrt(len(samples))
        data = data.fill_missing(data.estimate_missing(profiles * scores, factors[2]))
    elif not data.is_complete:
        raise ValueError("X has missing cells, so each sample needs the rows that it was fitted on")
    tensor = ProjectedTensor(data, data.compute_bases(core))
    error = tensor.compute_residual([factors[0] * core.weights, *factors[1:]]) / (tensor.norm or 1)
    return error, compute_core_consistency(tensor, CPModel(*core))


def _get_core(model: Parafac2Model) -> Iterate:
    """Return the weights, and ``A``, ``H`` and ``C`` with unit columns."""
    weights, (scores, profiles, loadings) = normalize_model(model.stacked)
    coordinates = compute_coordinates(profiles, 1)
    return Iterate(weights / np.sqrt(len(scores)), [scores, coordinates, loadings])
