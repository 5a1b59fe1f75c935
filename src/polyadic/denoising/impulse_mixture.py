"""A Gaussian-uniform mixture model for random-valued impulses."""

from math import pi, sqrt

import numpy as np

from polyadic.denoising.subspace import estimate_subspace
from polyadic.kernels.arrays import HostArray

_EM_ITERATIONS = 6
_MAX_SCORE = 5  # In standard deviations; Gaussian noise stays below it.


def fit_impulse_mixture(
    measured: HostArray,
    signal: HostArray,
    sigma: HostArray,
    is_missing: HostArray,
    is_impulse: HostArray,
) -> tuple[HostArray, HostArray]:
    """Return ``pixels x bands`` spectra, and the fraction of each band's information that is left.

    Impulses within the noise cannot be detected, yet they bias the signal towards their mean.
    They are modelled as uniform over the range of the detected ones, and the mixture is fitted by
    expectation-maximisation. Each cell moves towards the signal by its posterior probability of
    being an impulse, which is 1 where it ``is_missing``.
    """
    is_clear = is_impulse & (np.abs(measured - signal) > 4.5 * sigma)
    low, high = np.percentile(measured[is_clear if is_clear.any() else is_impulse], [0.1, 99.9])
    is_in_range = (low <= measured) & (measured <= high) & ~is_missing
    cell_counts = np.maximum(np.sum(~is_missing, axis=0), 1)
    rate = is_impulse.mean(axis=0)
    rate = np.maximum(rate, np.median(rate))  # In a very noisy band, few are detected.
    for _ in range(_EM_ITERATIONS):
        error = np.where(is_missing, 0, measured - signal).astype(np.float32)
        squares = np.minimum(np.abs(error / sigma.astype(np.float32)), _MAX_SCORE) ** 2
        relative_sigma = sigma / np.maximum(high - low, sigma)
        odds = (rate.clip(1e-9, 0.5) / (1 - rate).clip(0.5) * relative_sigma).astype(np.float32)
        posterior = odds / (odds + np.exp(-squares / 2) / sqrt(2 * pi))
        # A large residual that was not flagged has supporting neighbours: it is a real feature.
        posterior = np.where(squares < _MAX_SCORE**2, posterior * is_in_range, is_impulse)
        rate = _pool_rates(posterior.sum(axis=0) / cell_counts, cell_counts, relative_sigma)
        weights = (1 - posterior) * ~is_missing
        squares *= weights
        variance_ratio = np.maximum(squares.sum(axis=0) / (weights.sum(axis=0) + 1), 0.25)
        sigma = sigma * np.sqrt(variance_ratio)
        observed_fraction = np.clip(np.mean(weights * squares, axis=0) / variance_ratio, 0.01, 1)
        spectra = signal + weights * error
        del error, squares, posterior, weights
        mean = spectra.mean(axis=0)
        centred = spectra - mean
        subspace = estimate_subspace(centred, len(centred) - 1, observed_fraction)
        signal = subspace.predict_signal(centred, np.zeros_like(is_missing)) + mean
    return spectra, observed_fraction


def _pool_rates(rate: HostArray, cell_counts: HostArray, relative_sigma: HostArray) -> HostArray:
    """Return empirical-Bayes estimates of the impulse rates of the affected bands.

    A rate is less certain where the noise is large relative to the impulses' range.
    """
    is_affected = rate > 0.01
    if not is_affected.any():
        return rate
    mean = rate[is_affected].mean()
    within_variance = mean / cell_counts * (1 + 75 * relative_sigma**2)
    between_variance = max(np.mean(((rate - mean) ** 2 - within_variance)[is_affected]), 0)
    gain = between_variance / (between_variance + within_variance)
    return np.where(is_affected, mean + (rate - mean) * gain, rate)
