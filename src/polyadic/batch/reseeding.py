"""Starts that differ from a local minimum in one component."""

import numpy as np
from numpy.random import Generator

from polyadic.batch.initialization import draw_gaussian
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.kernels.arrays import HostArray, to_host
from polyadic.kernels.contract import compute_hadamard
from polyadic.kernels.solve import compute_gram, normalize_columns

#: The sweeps of the power method on the residual.
POWER_SWEEPS = 2


def create_reseeded_starts(
    problem: FitProblem, iterate: Iterate, count: int, rng: Generator
) -> list[Iterate]:
    """Return ``count`` copies of ``iterate``, each with one component taken from the residual.

    Components are replaced in turn, beginning with the one whose removal costs least.
    """
    residual = _fit_residual_components(problem, iterate, max(count, 4), rng)
    targets = np.resize(_compute_removal_costs(iterate).argsort(), count)
    starts = []
    for target, source in zip(targets, (-residual.weights).argsort(), strict=False):
        weights, factors = iterate.weights.copy(), [factor.copy() for factor in iterate.factors]
        for array, columns in zip((weights, *factors), (residual[0], *residual[1]), strict=True):
            array[..., target] = columns[..., source]
        starts.append(Iterate(weights, factors))
    return starts


def _compute_removal_costs(iterate: Iterate) -> HostArray:
    """Return the rise of the squared error without each component, once one mode is refitted."""
    grams = list(map(compute_gram, iterate.factors))
    systems = np.array([compute_hadamard(grams, skip=mode) for mode in range(len(grams))])
    inverses = np.linalg.inv(systems + 1e-10 * np.eye(len(iterate.weights)))
    return np.asarray(iterate.weights**2 / inverses.diagonal(0, 1, 2).real.max(axis=0))


def _fit_residual_components(
    problem: FitProblem, iterate: Iterate, count: int, rng: Generator
) -> Iterate:
    """Return ``count`` separate rank-1 fits of the residual, by the higher-order power method."""
    tensor = problem.tensor
    columns = [draw_gaussian(rng, size, count, tensor.is_complex) for size in tensor.shape]
    on_device = list(map(tensor.to_device, columns))
    overlaps = [factor.T @ c.conj() for factor, c in zip(iterate.factors, columns, strict=True)]
    for mode in POWER_SWEEPS * list(range(len(columns))):
        modelled = (iterate.factors[mode] * iterate.weights) @ compute_hadamard(overlaps, skip=mode)
        product = to_host(tensor.mttkrp(mode, on_device)) / tensor.observed_fraction - modelled
        is_signed = problem.constraints[mode].sign_free or tensor.is_complex
        columns[mode], weights = normalize_columns(product if is_signed else product.clip(0))
        on_device[mode] = tensor.to_device(columns[mode])
        overlaps[mode] = iterate.factors[mode].T @ columns[mode].conj()
    return Iterate(weights, columns)
