"""Removal of components that the observed cells do not determine."""

from collections.abc import Sequence

import numpy as np

from polyadic.batch.options import FitOptions
from polyadic.batch.problem import FitProblem, Iterate, compute_component_gram
from polyadic.batch.search import FitResult, refine_iterate
from polyadic.kernels.arrays import HostArray, square_magnitudes, to_host
from polyadic.kernels.contract import compute_hadamard
from polyadic.tensors.base import Tensor

#: A component is hidden if its observed fraction is below this multiple of the data's.
MIN_VISIBILITY = 0.1


def compute_observed_gram(tensor: Tensor, factors: Sequence[HostArray]) -> HostArray:
    """Return the inner products of the unweighted components over the observed cells."""
    mode = int(np.argmin(tensor.shape))
    grams = to_host(tensor.compute_row_grams(mode, list(map(tensor.to_device, factors))))
    return compute_component_gram(grams, factors[mode])


def compute_visibility(tensor: Tensor, iterate: Iterate, observed_gram: HostArray) -> HostArray:
    """Return the observed fraction of each component's squared norm, relative to the data's."""
    total = compute_hadamard([square_magnitudes(f).sum(axis=0) for f in iterate.factors])
    visibility = observed_gram.diagonal() / tensor.observed_fraction / np.maximum(total, 1e-300)
    return np.where((total > 0) & (iterate.weights != 0), visibility, 1.0)


def prune_components(problem: FitProblem, result: FitResult, options: FitOptions) -> FitResult:
    """Remove the least visible components of an exact fit, for as long as it stays exact.

    Priors remove surplus components from noisy data, but they vanish with the noise.
    """
    tensor, floor = problem.tensor, problem.epsilon**0.4
    is_prunable = problem.is_columnwise and result.state.evaluation.error <= floor
    while is_prunable and len(result.iterate.weights) > 1:
        gram = compute_observed_gram(tensor, result.iterate.factors)
        index = compute_visibility(tensor, result.iterate, gram).argmin()
        arrays = result.iterate.weights, *result.iterate.factors
        weights, *factors = (np.delete(array, index, -1) for array in arrays)
        trial = refine_iterate(problem, Iterate(weights, factors), options)
        limit = max(2 * result.state.evaluation.error, 1000 * problem.epsilon)
        if trial.state.evaluation.error > limit:
            break
        result = result._replace(iterate=trial.iterate, state=trial.state)
    return result
