"""The deviance that Poisson noise alone gives each sample, which grows with its rates."""

from collections.abc import Sequence

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import compute_hadamard

#: Each sample's expectation is estimated on this many cells, for this many samples at a time.
SAMPLED_CELL_COUNT, _BATCH_ROWS = 4096, 256
#: The expected deviance of a cell is tabulated up to this rate; beyond it, it is 1 within 0.4%.
_MAX_RATE = 50


def compute_expected_deviances(
    weights: HostArray, factors: Sequence[HostArray], mode: int
) -> HostArray:
    """Return the expected mean deviance in each row of ``mode``, if counts follow the model.

    Half of the cells are drawn uniformly, and half from the components, for sparse data.
    """
    rng, others = np.random.default_rng(0), [f for k, f in enumerate(factors) if k != mode]
    sums = [factor.sum(axis=0) for factor in others]
    totals = weights * compute_hadamard(sums)
    padded = (np.hstack([factor + 1e-300, np.ones_like(factor)]) for factor in others)
    profiles = [factor / factor.sum(axis=0) for factor in padded]
    per_component = -(-SAMPLED_CELL_COUNT // (2 * len(weights)))
    draws = (
        np.concatenate([rng.choice(len(profile), per_component, p=p) for p in profile.T])
        for profile in profiles
    )
    shares = compute_hadamard([p[rows] for p, rows in zip(profiles, draws, strict=True)])
    cell_count = np.prod([len(factor) for factor in others], dtype=float)
    cell_weights = 1 / (shares.mean(axis=1) * len(shares) * cell_count)
    log_rates, ratios = _tabulate_deviances()
    expected = np.empty(len(factors[mode]))
    for rows in (slice(k, k + _BATCH_ROWS) for k in range(0, len(expected), _BATCH_ROWS)):
        rates = np.maximum((factors[mode][rows] * totals) @ shares.T[: len(totals)], 1e-300)
        deviances = np.minimum(rates, _MAX_RATE) * np.interp(np.log(rates), log_rates, ratios)
        expected[rows] = deviances @ cell_weights
    return expected


def _tabulate_deviances() -> tuple[HostArray, HostArray]:
    """Return log rates ``m``, and the expectation of ``2 x log(x / m) / m`` for Poisson ``x``."""
    log_rates, counts = np.linspace(-40, np.log(_MAX_RATE), 400), np.arange(1, 3 * _MAX_RATE)
    log_ratios = np.log(counts) - log_rates[:, None]
    log_terms = -np.exp(log_rates)[:, None] - log_ratios.cumsum(axis=1) + log_ratios
    return log_rates, 2 * (np.exp(log_terms) * log_ratios).sum(axis=1)
