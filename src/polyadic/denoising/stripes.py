"""Removing the offsets that single detectors add to whole rows or columns of a band."""

from dataclasses import replace
from math import sqrt

import numpy as np
from scipy import ndimage

from polyadic.denoising.faults import MIN_AREA_WIDTH, MIN_LINE_LENGTH
from polyadic.denoising.subspace import Subspace, estimate_subspace
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.statistics import MAD_TO_SIGMA

#: The separate stripes that are evidence of striping in one band, or in all bands together.
_BAND_EVIDENCE, _CUBE_EVIDENCE = 3, 4
#: The cosines along a line that describe how it varies; a stripe adds to none of them.
_HARMONICS = np.arange(1, 5)[:, None, None]


def count_degrees_of_freedom(is_valid: HostArray) -> int:
    """Return the number of valid pixels, less one for each row mean and column mean."""
    return int(is_valid.sum() - is_valid.any(axis=0).sum() - is_valid.any(axis=1).sum() + 1)


def remove_stripes(cube: HostArray, is_valid: HostArray, observed_fraction: HostArray) -> Subspace:
    """Remove stripes, in place, from a centred cube that is zero where not ``is_valid``.

    The subspace is estimated after subtracting every line's mean, so it holds no stripes. The
    residual of a line's mean is then a stripe. Returns that subspace.
    """
    interior = cube.copy()
    for image, is_seen in ((interior, is_valid), (interior.swapaxes(0, 1), is_valid.T)):
        image -= image.sum(axis=0) / np.maximum(is_seen.sum(axis=0), 1)[:, None]
        image[~is_seen] = 0
    dof = count_degrees_of_freedom(is_valid)
    subspace = estimate_subspace(interior.reshape(is_valid.size, -1), dof, observed_fraction)
    # A scene that is constant along its lines makes ``interior`` zero.
    sigma = np.maximum(subspace.sigma, 1e-8 * np.ptp(cube, axis=(0, 1)))
    for image, is_seen in ((cube, is_valid), (cube.swapaxes(0, 1), is_valid.T)):
        counts = is_seen.sum(axis=0)
        is_long = counts >= MIN_LINE_LENGTH
        if is_long.any():
            phase = np.pi * (is_seen.cumsum(axis=0) - 0.5) / np.maximum(counts, 1)
            weights = np.concatenate([is_seen[None], sqrt(2) * np.cos(_HARMONICS * phase)])
            sums = (weights.transpose(2, 0, 1) @ image.swapaxes(0, 1))[is_long].swapaxes(0, 1)
            offsets = np.zeros(image.shape[1:])
            offsets[is_long] = _estimate_offsets(sums, counts[is_long, None], subspace.basis, sigma)
            image -= offsets
            image[~is_seen] = 0
    return replace(subspace, sigma=sigma)


def _estimate_offsets(
    sums: HostArray, counts: HostArray, basis: HostArray, sigma: HostArray
) -> HostArray:
    """Return the stripes, ``lines x bands``, from each line's sum and cosine coefficients."""
    means, harmonics = sums[0] / counts / sigma, sums[1:] / counts / sigma
    sqrt_counts = np.sqrt(counts)
    flat_stripes = _estimate_flat_stripes(means, sqrt_counts, basis, sigma.min() / sigma)
    means -= flat_stripes / sqrt_counts
    score = (means - _estimate_scene_means(means, harmonics[0], counts, basis)) * sqrt_counts
    is_scene = _find_scene_bands(score)
    score -= _estimate_scene_residual(score, sigma, basis.shape[1])
    stripes = flat_stripes + _shrink_stripes(score) * ~is_scene
    # A target that covers a part of a line also shifts its mean, but not uniformly.
    variation = np.mean((harmonics - harmonics @ basis @ basis.T) ** 2, axis=0) * counts
    band_variation = np.maximum(np.median(variation, axis=0), 1)
    stripes[variation > stripes**2 / 16 + 7 * band_variation] = 0
    stripes *= _find_striped_bands(np.abs(stripes) / band_variation)
    return np.asarray(sigma * stripes / sqrt_counts)


def _find_scene_bands(score: HostArray) -> HostArray:
    """Flag the bands whose ``score`` is mostly wide or smooth, or repeats in the adjacent bands."""
    unit = score / (np.linalg.norm(score, axis=0) + 1e-100)
    correlation = np.vecdot(unit.T, _average_neighbours(unit.T))
    is_spread = _describe_rows(score.T)[0] > 0.4  # One faulty line can span several bands.
    return np.asarray(_is_wide_or_smooth(score) | (correlation > 0.85) & is_spread)


def _is_wide_or_smooth(score: HostArray) -> HostArray:
    # The second differences have 2 to 3 times the energy of the first for stripes of any width.
    first, second = (np.sum(np.diff(score, n, axis=0) ** 2, axis=0) for n in (1, 2))
    is_wide = np.sum(_extract_areas(score) ** 2, axis=0) > 0.5 * np.sum(score**2, axis=0)
    return np.asarray(is_wide | (second < 1.4 * first))


def _extract_areas(score: HostArray) -> HostArray:
    """Return what many adjacent lines share, such as a field that spans the scene."""
    return np.asarray(ndimage.median_filter(score, (2 * MIN_AREA_WIDTH + 1, 1), mode="mirror"))


def _find_striped_bands(sizes: HostArray) -> HostArray:
    """Flag the bands in which stripes of ``sizes``, lines x bands, are too many to be targets."""

    def count_runs(flags: HostArray) -> HostArray:
        return np.asarray(flags[0] + np.sum(flags[1:] & ~flags[:-1], axis=0))

    # One strong line leaves small residuals on the others, so the thresholds are also relative.
    peaks = sizes.max(axis=0)
    line_count = count_runs(np.any(sizes >= np.maximum(peaks, 5 + 0.05 * peaks.max()), axis=1))
    counts = count_runs(sizes > 1 + 0.15 * peaks + 0.01 * peaks.max())
    return np.asarray(counts >= (1 if line_count >= _CUBE_EVIDENCE else _BAND_EVIDENCE))


def _estimate_flat_stripes(
    means: HostArray, sqrt_counts: HostArray, basis: HostArray, flat: HostArray
) -> HostArray:
    """Return the stripes that have one offset in every band, whitened as ``flat``.

    Most of such a stripe lies in the subspace, so its size is estimated from the complement. The
    estimate is accepted only if it agrees with the other bands and with the adjacent lines.
    """
    complement = flat - basis @ (basis.T @ flat)
    length = np.linalg.norm(complement) + 1e-9
    residual = (means - means @ basis @ basis.T) * sqrt_counts
    score = residual @ complement / length
    residual -= np.outer(score, complement / length)
    energy, noise = score @ score, np.sum(_compute_robust_sigma(residual) ** 2)
    is_flat = np.sum((score @ residual) ** 2) < energy * (0.03 * energy + 1.5 * noise)
    # With a large residual outside the subspace, the complement holds the scene too.
    if not is_flat or noise > 100 * len(flat) or _is_wide_or_smooth(score[:, None]).item():
        return np.zeros_like(means)
    sizes = (_shrink_stripes(score[:, None]) / sqrt_counts)[:, 0] / length
    estimated_steps, observed_steps = np.diff(sizes), np.diff(means @ flat) / (flat @ flat)
    gain = estimated_steps @ observed_steps / (estimated_steps @ estimated_steps + 1e-100)
    return np.asarray(np.outer(sizes, flat) * sqrt_counts * (min(gain, 1) if gain > 0.5 else 0))


def _estimate_scene_residual(score: HostArray, sigma: HostArray, dimension: int) -> HostArray:
    """Return the part of ``score`` that is signal, such as a road or a bar that spans the image.

    That is any strong component with a smooth spectrum or in most bands, unless it has the
    signature of faulty detectors: a few isolated lines, with offsets uncorrelated between bands.
    """
    scale = np.maximum(_compute_robust_sigma(score), 1)
    lines, sizes, spectra = np.linalg.svd(score / scale, full_matrices=False)
    spectra *= scale
    is_isolated = np.maximum(*_describe_rows(lines.T)) < 0.4
    participation, autocorrelation = _describe_rows(spectra * sigma)
    is_scene = (participation > 0.4) & ~(is_isolated & (autocorrelation < 0.5))
    is_scene |= autocorrelation > 0.9
    # With few bands the median may be signal too; the smallest value then bounds that of noise.
    roots = np.sqrt(score.shape)
    smallest = sizes[max(min(len(score), len(sigma) - dimension) - 2, 0)]
    noise_size = min(np.median(sizes), smallest * roots.sum() / max(np.ptp(roots) - 1, 1e-9))
    return np.asarray(lines * (sizes * (is_scene & (sizes > 3 * noise_size))) @ spectra)


def _describe_rows(rows: HostArray) -> tuple[HostArray, HostArray]:
    """Return each row's participation ratio (0.64 for Gaussian noise) and lag-1 autocorrelation."""
    participation = np.abs(rows).mean(axis=1) ** 2 / np.mean(rows**2, axis=1)
    return participation, np.vecdot(rows[:, 1:], rows[:, :-1]) / np.vecdot(rows, rows)


def _shrink_stripes(score: HostArray) -> HostArray:
    """Return the stripes in residual means, ``lines x bands``, whose noise has variance 1."""
    shared = _extract_areas(score)
    scale = _compute_robust_sigma(score - shared)
    score = score - np.where(np.abs(shared) > 2 * np.maximum(scale, 1), shared, 0)
    # Shrink as for faint stripes on every line of the band, or for strong ones on a few.
    dense_gain = np.where(scale > 1 + 3 / sqrt(len(score)), 1 - 1 / np.maximum(scale, 1) ** 2, 0)
    sparse_gain = 1 - (3.5 / np.maximum(np.abs(score), 3.5)) ** 4
    return np.asarray(score * np.maximum(dense_gain, sparse_gain))


def _estimate_scene_means(
    means: HostArray, harmonic: HostArray, counts: HostArray, basis: HostArray
) -> HostArray:
    """Return the scene's part of each line's mean: in the subspace, and close to its neighbours.

    The prior variance comes from the first cosine ``harmonic`` of each line, in which
    stripes cancel. Iterative reweighting keeps one band's stripe out of the other bands.
    """
    projected, harmonic_scores = means @ basis, harmonic @ basis
    scores = projected.copy()
    residual = (means - scores @ basis.T) ** 2 * counts
    striped = np.flatnonzero((residual.max(axis=1) > 25) | (residual.mean(axis=1) > 2))
    band_variance = np.maximum(np.median(residual, axis=0) * MAD_TO_SIGMA**2, 1)
    roughness = np.mean((harmonic_scores - _average_neighbours(harmonic_scores)) ** 2, axis=0)
    prior_precision = 1 / (2 * roughness + 1 / counts.mean())
    # A stripe is never mostly inside the subspace; this bounds the correction.
    bound = np.linalg.norm(means - projected @ basis.T, axis=1, keepdims=True) + 1e-100
    for _ in range(10):
        neighbours, weights = _average_neighbours(scores), counts / (band_variance + residual / 4)
        for line in striped:
            weighted = basis.T * weights[line]
            rhs = weighted @ means[line] + prior_precision * neighbours[line]
            scores[line] = np.linalg.solve(weighted @ basis + np.diag(prior_precision), rhs)
        shift = scores - projected
        scores = projected + shift * bound / np.linalg.norm(shift, axis=1)[:, None].clip(bound)
        residual = (means - scores @ basis.T) ** 2 * counts
    return np.asarray(scores @ basis.T)


def _average_neighbours(scores: HostArray) -> HostArray:
    return np.asarray(ndimage.correlate1d(scores, [0.5, 0, 0.5], axis=0, mode="mirror"))


def _compute_robust_sigma(values: HostArray) -> HostArray:
    return np.asarray(MAD_TO_SIGMA * np.median(np.abs(values), axis=0))
