"""Sensor faults are removed, and the scene's own features are preserved."""

import numpy as np
import pytest

import polyadic as pa


def add_salt_and_pepper(cube, rng):
    mask = rng.random(cube.shape) < 0.05
    cube[mask] = rng.integers(0, 2, mask.sum())


def add_random_impulses(cube, rng):
    mask = rng.random(cube.shape) < 0.05
    cube[mask] = rng.random(mask.sum())


def add_hot_cells(cube, rng):
    cube[rng.random(cube.shape) < 0.001] = 65535


def add_dead_lines(cube, rng):
    for band in range(0, cube.shape[2], 5):
        cube[:, rng.choice(cube.shape[1], 5), band] = 0


def add_dead_rows_in_every_band(cube, rng):
    cube[20:22] = 0


def add_impulses_on_dead_lines(cube, rng):
    add_dead_lines(cube, rng)
    add_random_impulses(cube, rng)


def add_strong_stripes(cube, rng):
    cube[:, 3::7, ::5] += rng.uniform(-0.3, 0.3, cube[0, 3::7, ::5].shape)


def add_row_stripes(cube, rng):
    cube[:, :, 10:14] += rng.normal(0, 0.1, (len(cube), 1, 4))


def add_faulty_detectors(cube, rng):
    cube[:, 4::12] += rng.normal(0, 0.2, cube[0, 4::12].shape)


def add_erratic_detectors(cube, rng):
    for column, band in zip(range(2, 56, 4), range(3, 60, 4), strict=False):
        cube[:, column, band] += rng.normal(0, 0.5, len(cube))


def add_flat_stripes(cube, rng):
    cube[:, 3::7] += 0.2


@pytest.mark.parametrize(
    "fault",
    [
        add_salt_and_pepper,
        add_random_impulses,
        add_hot_cells,
        add_dead_lines,
        add_dead_rows_in_every_band,
        add_impulses_on_dead_lines,
        add_strong_stripes,
        add_row_stripes,
        add_faulty_detectors,
        add_erratic_detectors,
        add_flat_stripes,
    ],
)
def test_a_fault_costs_under_1_5_db(scene, result, fault):
    cube = scene.noisy.copy()
    fault(cube, np.random.default_rng(1))
    assert scene.psnr(pa.denoise(cube).signal) > scene.psnr(result.signal) - 1.5


def test_photon_noise_is_removed_from_bright_pixels_too(scene):
    light = np.where(np.arange(56) < 15, 1.0, 0.05)[:, None]
    clean = 400 * scene.clean * light
    counts = np.random.default_rng(1).poisson(clean)
    errors = [np.std((cube - clean)[:, :15]) for cube in (counts, pa.denoise(counts).signal)]
    assert errors[1] < 0.3 * errors[0]


@pytest.mark.parametrize("method", ["patches", "global"])
def test_a_column_of_nan_stays_local(scene, method):
    options = {"method": "global", "rank": 20} if method == "global" else {}
    cube = scene.noisy.copy()
    cube[:, 30] = np.nan
    actual = pa.denoise(cube, **options)
    np.testing.assert_array_equal(np.isnan(actual.signal), np.isnan(cube))
    np.testing.assert_array_equal(np.isnan(actual.noise), np.isnan(cube))
    adjacent, complete = np.s_[:, [29, 31]], pa.denoise(scene.noisy, **options)
    assert scene.psnr(actual.signal, adjacent) > scene.psnr(complete.signal, adjacent) - 1.5


def test_a_mask_is_nan_and_can_be_filled(scene, result):
    is_missing = np.random.default_rng(1).random(scene.noisy.shape) < 0.1
    is_missing[10:12, 10:12] = True
    masked = np.ma.array(np.where(is_missing, -9999, scene.noisy), mask=is_missing)
    filled = pa.denoise(masked, fill=True).signal
    assert np.isfinite(filled).all()
    assert scene.psnr(filled) > scene.psnr(result.signal) - 1
    kept = pa.denoise(masked.filled(np.nan)).signal
    np.testing.assert_array_equal(kept, np.where(is_missing, np.nan, filled))


def test_constant_and_empty_bands_and_a_blank_border_are_unchanged(scene, result):
    cube = scene.noisy.copy()
    cube[..., 3], cube[..., 4], cube[..., 5] = 0, 7, np.nan
    actual = pa.denoise(cube)
    np.testing.assert_array_equal(actual.signal[..., 3:6], cube[..., 3:6])
    assert np.flatnonzero(actual.band_sigma == 0).tolist() == [3, 4, 5]
    cube[:10] = -9999
    signal, others = pa.denoise(cube).signal, np.s_[10:, :, 6:]
    np.testing.assert_array_equal(signal[:10], cube[:10])
    np.testing.assert_allclose(signal[10:, :, 3:6], cube[10:, :, 3:6], atol=1e-3)
    assert scene.psnr(signal, others) > scene.psnr(result.signal, others) - 0.7


def test_bands_of_pure_noise_do_not_degrade_the_others(scene, result):
    cube, others = scene.noisy.copy(), np.s_[..., 4:]
    cube[..., :4] = np.random.default_rng(1).normal(0, 100, cube[..., :4].shape)
    assert scene.psnr(pa.denoise(cube).signal, others) > scene.psnr(result.signal, others) - 0.7


@pytest.mark.parametrize("smooth", [True, False])
def test_a_faint_three_pixel_target_survives(scene, smooth):
    bands = np.arange(len(scene.sigma))
    target = np.zeros_like(scene.clean)
    target[20, 30:33] = 0.07 * np.sin(bands / 2) if smooth else 0.06 * (-1) ** bands
    actual = pa.denoise(scene.noisy + target)
    assert np.sum((actual.signal - scene.clean) * target) / np.sum(target**2) > 0.7
    assert np.sum(actual.noise * target) / np.sum(target**2) < 0.3


@pytest.mark.parametrize("width", [1, 4])
def test_a_straight_road_is_not_a_stripe(scene, width):
    road, spectrum = np.s_[:, 20 : 20 + width], 0.5 + 0.3 * np.sin(np.arange(60) / 3)
    cube = scene.noisy.copy()
    cube[road] += spectrum - scene.clean[road]
    assert np.std(pa.denoise(cube).signal[road] - spectrum) < 0.015


@pytest.mark.parametrize("noise", [0, 0.05])
def test_a_chart_of_bars_is_not_stripes(noise):
    rng = np.random.default_rng(0)
    clean = np.ones((40, 1, 1)) * (rng.random((40, 4)) @ rng.random((4, 60)) / 3)
    signal = pa.denoise(clean + noise * rng.standard_normal(clean.shape)).signal
    assert np.std(signal - clean) < noise / 5 + 1e-6
