"""The classic method: one CP model of the whole cube."""

import warnings
from collections.abc import Iterator
from math import ceil, prod

import numpy as np

from polyadic.batch.api import cp
from polyadic.checks import MAX_RANK
from polyadic.denoising.subspace import compute_smooth_modes, estimate_smooth_subspace
from polyadic.denoising.whitening import WhitenedTile
from polyadic.kernels.arrays import HostArray
from polyadic.model.cp_model import CPModel
from polyadic.model.report import FitWarning

_MAX_SWEEPS = 50  # Later sweeps fit mostly noise; tuned on Jasper Ridge and the Urban crop.


def fit_global_model(tile: WhitenedTile, rank: int | None, seed: int) -> tuple[CPModel, int]:
    """Return a model of the usable bands in the data's units, and the spectral dimension.

    It is fitted to the whitened cube, compressed along the bands. The automatic rank minimises
    the squared residual plus, for each component, the most that one can explain of pure noise.
    """
    modes = compute_smooth_modes(tile.sigma)
    basis = estimate_smooth_subspace(tile.cube, tile.is_valid, tile.observed_fraction, modes)[0]
    dimension, mean = basis.shape[1], tile.mean / tile.sigma
    basis = np.linalg.qr(np.column_stack([basis, mean]))[0]
    core = np.ascontiguousarray(np.moveaxis(tile.compute_score_images(basis), 0, 2) + mean @ basis)
    models, costs = [], []
    for candidate in [rank] if rank else _iterate_ranks(core):
        # Components that cancel, or have not converged, do not harm the reconstruction.
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            models.append(cp(core, candidate, max_sweeps=_MAX_SWEEPS, seed=seed))
        penalty = candidate * np.sqrt(core.shape).sum() ** 2
        costs.append(np.sum((core - models[-1].to_array()) ** 2) + penalty)
        if np.argmin(costs) < len(costs) - 2:
            break
    best = models[np.argmin(costs)]
    unit = tile.sigma.max()
    spectra = basis @ best.factors[2] * (tile.sigma / unit)[:, None]
    norms = np.linalg.norm(spectra, axis=0)
    order = np.argsort(-best.weights * norms)
    factors = [factor[:, order] for factor in (*best.factors[:2], spectra / norms)]
    return CPModel((best.weights * norms * unit)[order], factors), dimension


def _iterate_ranks(core: HostArray) -> Iterator[int]:
    """Yield increasing ranks, while a model has fewer parameters than half the cells."""
    rank = 1
    while rank == 1 or rank <= min(MAX_RANK, prod(core.shape) / sum(core.shape) / 2):
        yield rank
        rank = rank + 1 if rank < 6 else ceil(1.4 * rank)
