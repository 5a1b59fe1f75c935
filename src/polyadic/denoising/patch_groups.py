"""Spatial denoising of a few images at once, by CP models of groups of similar patches."""

from dataclasses import dataclass
from math import ceil, sqrt

import numpy as np

from polyadic.denoising.kernels.patches import MAX_GROUP_SIZE, add_patch_distances, filter_groups
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.threads import map_parallel

_MAX_CHANNELS = 12  # Images that one model takes; more would need a higher rank.
_GUIDE_CHANNELS = 6  # Images that patches are compared on.
_SEARCH_WINDOW = 32  # Positions searched in each direction.
_START_COUNT = 16  # Per part. Different starts decorrelate the groups' errors.
_PART_COUNT = 8  # Fixed, so that sums do not depend on the number of threads.


@dataclass(frozen=True)
class _Stage:
    side: int
    rank: int
    sweeps: int
    #: The weakest component that survives, as a fraction of the strongest that noise can make.
    threshold: float
    is_wiener: bool


# Tuned on Jasper Ridge, the Urban crop and two synthetic scenes.
_PILOT_STAGE = _Stage(side=4, rank=24, sweeps=3, threshold=0.6, is_wiener=False)
_WIENER_STAGE = _Stage(side=3, rank=32, sweeps=2, threshold=0.02, is_wiener=True)


def denoise_images(
    images: HostArray, variance: HostArray, gains: HostArray, seed: int
) -> HostArray:
    """Denoise ``channels x rows x columns`` images, strongest first.

    ``variance`` is that of each pixel's noise, about 1, and ``gains`` shrinks each channel. As in
    BM3D, the first stage gives a pilot estimate, here from ridge-penalised CP models. The second
    regroups on the pilot, and uses its CP models as the prior of a Wiener filter.
    """
    rng = np.random.default_rng(seed)
    noisy = np.ascontiguousarray(images, np.float32)
    gains = gains.astype(np.float32)[:, None, None]
    shrunk = noisy * gains
    power = np.maximum(noisy.var(axis=(1, 2), keepdims=True), 1)
    pilot = _run_stage(shrunk, shrunk, noisy * (1 - 1 / power), variance, _PILOT_STAGE, rng)
    removed = noisy - _run_stage(noisy, pilot, pilot, variance, _WIENER_STAGE, rng)
    return np.asarray((images - removed) * np.sqrt(gains))


def _run_stage(
    noisy: HostArray,
    pilot: HostArray,
    guide: HostArray,
    variance: HostArray,
    stage: _Stage,
    rng: np.random.Generator,
) -> HostArray:
    """Return the average, at each pixel, of the estimates of all the groups that cover it."""
    channels, height, width = noisy.shape
    side = min(stage.side, height, width)
    groups = _match_patches(guide[:_GUIDE_CHANNELS], side)
    offsets = (np.arange(side)[:, None] * width + np.arange(side)).ravel().astype(np.uint32)
    covered = (groups[:, :, None] + offsets).reshape(len(groups), -1)
    count = np.bincount(covered.ravel(), minlength=height * width)
    sigmas = np.sqrt(variance.take(covered).mean(axis=1), dtype=np.float32)
    noisy, pilot = noisy.reshape(channels, -1), pilot.reshape(channels, -1)
    totals = [
        _sum_group_estimates(noisy[batch], pilot[batch], groups, sigmas, offsets, stage, rng)
        for batch in np.array_split(range(channels), ceil(channels / _MAX_CHANNELS))
    ]
    mean = np.where(count, np.concatenate(totals) / np.maximum(count, 1), pilot)
    return mean.astype(np.float32).reshape(channels, height, width)


def _sum_group_estimates(
    noisy: HostArray,
    pilot: HostArray,
    groups: HostArray,
    sigmas: HostArray,
    offsets: HostArray,
    stage: _Stage,
    rng: np.random.Generator,
) -> HostArray:
    sizes = groups.shape[1], len(noisy), len(offsets)
    # Under this ridge an isolated component survives if its weight is above 4 (ridge / 3)^(3/4).
    ridge = 3 * (stage.threshold * sum(map(sqrt, sizes)) / 4) ** (4 / 3)
    starts = rng.standard_normal((_PART_COUNT, _START_COUNT, stage.rank, sum(sizes[1:])), "f4")

    def filter_part(part: int) -> HostArray:
        total = np.zeros_like(noisy)
        inputs = groups[part::_PART_COUNT].copy(), sigmas[part::_PART_COUNT].copy(), offsets
        filter_groups(
            noisy, pilot, *inputs, starts[part], ridge, stage.sweeps, stage.is_wiener, total
        )
        return total

    return np.asarray(sum(map_parallel(filter_part, range(_PART_COUNT))))


def _match_patches(guide: HostArray, side: int) -> HostArray:
    """Cover the image with patches; return for each the flat corners of the most similar ones."""
    spans = np.array(guide.shape[1:]) - side + 1
    window = np.minimum(spans, _SEARCH_WINDOW)
    # Reference patches are one pixel apart; the other members cover most of those pixels.
    axes = [np.unique([*range(0, span, side + 1), span - 1]) for span in spans]
    corners = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)
    member_count = min(MAX_GROUP_SIZE, window.prod())

    def match_part(corners: HostArray) -> HostArray:
        origins = np.clip(corners - window // 2, 0, spans - window)
        distances = np.zeros((len(corners), *window), np.float32)
        add_patch_distances(guide, corners, origins, side, distances)
        distances[np.arange(len(corners)), *(corners - origins).T] = -1  # Always its own member.
        flat = distances.reshape(len(corners), window.prod())
        nearest = np.argpartition(flat, member_count - 1)[:, :member_count]
        rows, columns = origins.T[..., None] + np.divmod(nearest, window[1])
        return np.asarray(rows * guide.shape[2] + columns, np.uint32)

    return np.concatenate(map_parallel(match_part, np.array_split(corners, _PART_COUNT)))
