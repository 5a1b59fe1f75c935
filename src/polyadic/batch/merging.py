"""Merging of the components of a Poisson model, each a distribution over the cells."""

import numpy as np
from numpy.random import Generator

from polyadic.batch.problem import Iterate
from polyadic.kernels.arrays import HostArray

#: The cells drawn from each component, and the pairs per component whose cost they estimate.
SAMPLE_COUNT, CANDIDATE_RATIO = 96, 3
#: `smooth_components` mixes in this fraction, which lets EM revive entries that were near zero.
SMOOTHING = 0.003


def merge_closest_components(iterate: Iterate, rng: Generator) -> Iterate:
    """Merge the two components whose merger changes the model least.

    The change is the Kullback-Leibler divergence, estimated on cells drawn from the components.
    Candidates are the pairs of low mass that overlap in all modes but one.
    """
    masses, factors = _to_distributions(iterate)
    first, second = np.triu_indices(rank := len(masses), 1)
    distances = np.array([1 - (root.T @ root)[first, second] for root in map(np.sqrt, factors)])
    reduced_masses = 1 / (1 / masses[first] + 1 / masses[second])
    order = (reduced_masses * (distances.sum(axis=0) - distances.max(axis=0))).argsort()
    first, second = first[order[: CANDIDATE_RATIO * rank]], second[order[: CANDIDATE_RATIO * rank]]
    pair_masses = (np.eye(rank)[first] + np.eye(rank)[second]) * masses
    mixing = pair_masses / pair_masses.sum(axis=1, keepdims=True)
    terms = np.ones((rank, rank * SAMPLE_COUNT))
    ratios, scratch = np.ones((2, len(first), rank * SAMPLE_COUNT))
    for factor in factors:
        # Each column sums to 1, so a draw in [r, r + 1) selects a row of column r.
        draws = (np.arange(rank * SAMPLE_COUNT) + rng.random()) / SAMPLE_COUNT
        indices = factor.T.cumsum().searchsorted(draws).reshape(rank, -1) % len(factor)
        rows = factor.T.take(rng.permuted(indices, axis=1).ravel(), axis=1) * len(factor)
        terms *= rows
        ratios *= np.matmul(mixing, rows, out=scratch)
    model = masses @ terms
    ratios *= pair_masses.sum(axis=1, keepdims=True)
    ratios += np.matmul(masses - pair_masses, terms, out=scratch)
    ratios /= model
    ratios -= np.log(np.maximum(ratios, 1e-30, out=scratch), out=scratch)
    best = (ratios @ (model / terms.sum(axis=0))).argmin()
    kept, dropped = first[best], second[best]
    for factor in factors:
        factor[:, kept] = factor @ mixing[best]
    masses[kept] += masses[dropped]
    return Iterate(np.delete(masses, dropped), [np.delete(f, dropped, axis=1) for f in factors])


def add_random_components(iterate: Iterate, count: int, share: float, rng: Generator) -> Iterate:
    """Append ``count`` random perturbations of the model's marginals, each with this ``share``."""
    masses, factors = _to_distributions(iterate)
    columns = [(f @ masses)[:, None] * rng.exponential(size=(len(f), count)) ** 2 for f in factors]
    return Iterate(
        np.append(masses, np.full(count, share * masses.sum())),
        [np.hstack([f, c / c.sum(axis=0)]) for f, c in zip(factors, columns, strict=True)],
    )


def smooth_components(iterate: Iterate) -> Iterate:
    """Mix a little of the model's marginal and of the uniform distribution into each column."""
    masses, factors = _to_distributions(iterate)
    marginals = [f @ (masses / masses.sum()) + SMOOTHING / len(f) for f in factors]
    return Iterate(
        masses, [f + SMOOTHING * (m[:, None] - f) for f, m in zip(factors, marginals, strict=True)]
    )


def _to_distributions(iterate: Iterate) -> tuple[HostArray, list[HostArray]]:
    """Return each component's total count, and copies of the factors whose columns sum to 1."""
    factors = [np.asfortranarray(abs(factor)) + 1e-30 for factor in iterate.factors]
    sums = [factor.sum(axis=0) for factor in factors]
    masses = abs(iterate.weights) * np.prod(sums, axis=0)
    return masses + 1e-12 * masses.max() + 1e-100, list(map(np.divide, factors, sums, strict=True))
