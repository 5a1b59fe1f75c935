"""Tiles, the compiled loops and the quality measures, each against a plain computation."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import polyadic as pa
from polyadic.denoising import scene as scenes
from polyadic.denoising import tiles
from polyadic.denoising.kernels.patches import add_patch_distances, filter_groups
from polyadic.denoising.quality import compute_quality
from polyadic.denoising.scene import Scene


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_PIXELS", (40**2, 40**2))


@given(height=st.integers(1, 150), width=st.integers(1, 150))
def test_tiles_cover_each_cell_once(small_tiles, height, width):
    cube = np.random.default_rng(0).random((height, width, 2))
    out = np.full_like(cube, np.nan)
    tiles.map_tiles(Scene(cube, 2), Scene(out, 2), lambda tile: (2 * tile, None), progress=False)
    np.testing.assert_array_equal(out, 2 * cube)


def test_tiles_leave_no_seams(planted, monkeypatch, capsys):
    scene = planted(96, 96, 30)
    untiled = pa.denoise(scene.noisy)
    monkeypatch.setattr(tiles, "TILE_PIXELS", (54**2, 54**2))
    monkeypatch.setenv("FORCE_COLOR", "1")
    tiled = pa.denoise(scene.noisy, progress=True)
    assert "4/4" in capsys.readouterr().err
    assert scene.psnr(tiled.signal) > scene.psnr(untiled.signal) - 0.5
    np.testing.assert_allclose(tiled.band_sigma, scene.sigma, rtol=0.05)
    for axis in (0, 1):
        steps = np.std(np.diff(tiled.signal - scene.clean, axis=axis), axis=(1 - axis, 2))
        assert steps[40:56].max() < 1.2 * np.median(steps)


def test_a_tile_without_data_is_passed_through(planted, small_tiles):
    scene = planted(70, 70, 20)
    cube = scene.noisy.copy()
    cube[:45, :45] = np.nan
    signal = pa.denoise(cube).signal
    np.testing.assert_array_equal(np.isnan(signal), np.isnan(cube))
    assert scene.psnr(signal) > scene.psnr(cube) + 8


def test_memory_does_not_grow_with_a_scene_on_disk(planted, small_tiles, tmp_path):
    peaks = []
    for height in (10, 100, 300):  # The first run pays for imports.
        cube = planted(height, 40, 40).noisy
        out = np.memmap(tmp_path / str(len(peaks)), float, "w+", shape=cube.shape)
        tracemalloc.start()
        pa.denoise(cube, out=out)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_patch_distances_match_numpy():
    image = np.random.default_rng(0).random((2, 12, 13), np.float32)
    out = np.zeros((1, 5, 6), np.float32)
    add_patch_distances(image, np.array([[4, 5]]), np.array([[2, 3]]), 3, out)
    patches = np.lib.stride_tricks.sliding_window_view(image, (3, 3), axis=(1, 2))
    differences = patches[:, 2:7, 3:9] - patches[:, 4:5, 5:6]
    np.testing.assert_allclose(out[0], np.sum(differences**2, axis=(0, 3, 4)), rtol=1e-5)


def test_a_group_gets_one_sweep_of_ridge_als_and_a_wiener_filter():
    rng, ridge, sigma = np.random.default_rng(0), 0.5, 2.0
    pilot = np.einsum("mr,kr,pr->mkp", *(rng.normal(0, 2, (n, 2)) for n in (20, 5, 9)))
    noisy = pilot + rng.standard_normal(pilot.shape)
    start = rng.standard_normal((4, 14), np.float32)
    X, Y = ((cube - pilot.mean(axis=0)) / sigma for cube in (pilot, noisy))
    factors = [None, start[:, :5].T, start[:, 5:].T]
    for step, mode in enumerate((0, 1, 2, 0)):
        if step == 3:
            norms = np.array([np.linalg.norm(factor, axis=0) for factor in factors])
            factors = [f / n * np.cbrt(norms.prod(0)) for f, n in zip(factors, norms, strict=True)]
        design = np.einsum("ir,jr->ijr", *factors[:mode], *factors[mode + 1 :]).reshape(-1, 4)
        unfolded = np.moveaxis(X, mode, 0).reshape(X.shape[mode], -1)
        factors[mode] = unfolded @ design @ np.linalg.inv(design.T @ design + ridge * np.eye(4))
    model = np.einsum("mr,kr,pr->mkp", *factors).reshape(20, -1)
    prior = model.T @ model / 20
    estimate = Y.reshape(20, -1) @ np.linalg.solve(prior + np.eye(45), prior)
    expected = sigma * estimate.reshape(pilot.shape) + pilot.mean(axis=0)

    images = [np.hstack(cube).astype(np.float32, order="C") for cube in (noisy, pilot)]
    offsets, total = np.arange(9, dtype=np.uint32), np.zeros_like(images[0])
    groups, sigmas = 9 * np.arange(20, dtype=np.uint32)[None], np.float32([sigma])
    filter_groups(*images, groups, sigmas, offsets, start[None], ridge, 1, True, total)
    np.testing.assert_allclose(total, np.hstack(expected), rtol=1e-3, atol=0.02)


def test_quality_agrees_with_scikit_image(scene, monkeypatch):
    metrics = pytest.importorskip("skimage.metrics")
    monkeypatch.setattr(scenes, "_STRIP_CELLS", 10 * 56 * 60)
    x, y, peak = scene.noisy, scene.clean, np.ptp(scene.clean)
    psnr = [
        metrics.peak_signal_noise_ratio(y[..., b], x[..., b], data_range=peak) for b in range(60)
    ]
    ssim = metrics.structural_similarity(y, x, data_range=peak, channel_axis=2)
    cosine = (x * y).sum(axis=2) / np.linalg.norm(x, axis=2) / np.linalg.norm(y, axis=2)
    expected = np.mean(psnr), ssim, np.degrees(np.arccos(cosine)).mean()
    np.testing.assert_allclose(compute_quality(Scene(x, 2), Scene(y, 2)), expected)
