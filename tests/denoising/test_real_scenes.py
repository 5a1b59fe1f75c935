"""Jasper Ridge and the Urban crop, scaled to [0, 1], with added noise."""

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

import polyadic as pa

FILES = {"jasper": "jasperRidge2_R198.hdr", "urban": "HYDICE-urban.mat"}


def load_noisy_scene(shared, name, equal):
    clean = np.array(pa.read(shared / "data" / FILES[name]), float)
    clean = (clean - clean.min()) / np.ptp(clean)
    rng = np.random.default_rng(7)
    sigma = 0.1 if equal else rng.uniform(0.02, 0.2, clean.shape[2])
    return clean, clean + sigma * rng.standard_normal(clean.shape)


def compute_psnr(cube, clean):
    return np.mean(-10 * np.log10(np.mean((cube - clean) ** 2, axis=(0, 1))))


# The peer's scores are those of `python -m benchmarks denoising peers`.
@pytest.mark.parametrize(
    ("name", "equal", "peer"),
    [
        ("jasper", True, 39.09),
        ("jasper", False, 40.69),
        ("urban", True, 37.62),
        ("urban", False, 39.06),
    ],
)
def test_half_a_decibel_above_pca_with_bm3d(shared, name, equal, peer):
    clean, noisy = load_noisy_scene(shared, name, equal)
    assert compute_psnr(pa.denoise(noisy).signal, clean) > peer + 0.5


def test_impulses_and_dead_lines_cost_little(shared):
    clean, noisy = load_noisy_scene(shared, "urban", False)
    rng, cube = np.random.default_rng(0), noisy.copy()
    for band in rng.choice(175, 35, replace=False):
        cube[:, rng.choice(100, 6), band] = 0
    mask = rng.random(cube.shape) < 0.05
    cube[mask] = rng.random(mask.sum())
    assert (
        compute_psnr(pa.denoise(cube).signal, clean)
        > compute_psnr(pa.denoise(noisy).signal, clean) - 1.5
    )


@pytest.mark.parametrize("equal", [True, False])
def test_an_rx_detector_finds_the_vehicles_better(shared, equal):
    noisy = load_noisy_scene(shared, "urban", equal)[1]
    vehicle = np.asarray(pa.read(shared / "data" / FILES["urban"], "map")).ravel() > 0

    def compute_auc(cube):
        centred = (cube - cube.mean(axis=(0, 1))).reshape(len(vehicle), -1)
        distance = np.vecdot(centred @ np.linalg.pinv(np.cov(centred.T)), centred)
        wins = mannwhitneyu(distance[vehicle], distance[~vehicle]).statistic
        return wins / vehicle.sum() / (~vehicle).sum()

    assert compute_auc(pa.denoise(noisy).signal) > compute_auc(noisy)


def test_anomaly_scores_find_the_vehicles(shared):
    path = shared / "data" / FILES["urban"]
    is_vehicle = np.asarray(pa.read(path, "map")).ravel() > 0
    scores = pa.denoise(pa.read(path)).compute_anomaly_scores().ravel()
    wins = mannwhitneyu(scores[is_vehicle], scores[~is_vehicle]).statistic
    assert wins / is_vehicle.sum() / (~is_vehicle).sum() > 0.995
    assert is_vehicle[np.argsort(-scores)[:21]].sum() >= 12


def test_no_checkerboard_is_added_to_indian_pines():
    cube = pytest.importorskip("tensorly.datasets").load_indian_pines().tensor[20:90, 60:130]
    added = (pa.denoise(cube).signal - cube)[..., [60, 74]]
    alternation = added[1:, 1:] - added[1:, :-1] - added[:-1, 1:] + added[:-1, :-1]
    assert np.median(np.abs(alternation)) < 30  # The step within these bands is about 500.
