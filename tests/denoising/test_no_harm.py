"""Real features are retained, and the error never exceeds the input's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import polyadic as pa

SHAPE = HEIGHT, WIDTH, BAND_COUNT = 40, 44, 30


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


def create_scene(layout, rng):
    """Return a mixture of four spectra in [0, 1], with abundances of the given layout."""
    draws = rng.standard_normal((HEIGHT, WIDTH, 4))
    if layout == "independent bands":
        cube = ndimage.gaussian_filter(rng.standard_normal(SHAPE), (3, 3, 0))
        return (cube - cube.min()) / np.ptp(cube)
    blocks = np.arange(WIDTH) // rng.integers(5, 10)
    abundances = {
        "smooth": ndimage.gaussian_filter(draws, (3, 3, 0)),
        "rough": draws,
        "columns": ndimage.gaussian_filter1d(draws[:1], 4, axis=1),
        "rows": ndimage.gaussian_filter1d(draws[:, :1], 2, axis=0),
        "bars": draws[:1, blocks],
        "chessboard": draws[0, (blocks[:HEIGHT, None] + blocks) % 2],
        "points": draws * (draws > 2.3),
    }[layout]
    peaks = np.exp(-((np.linspace(0, 1, BAND_COUNT) - rng.random((4, 1))) ** 2) / 0.05)
    cube = np.broadcast_to(abundances @ peaks, SHAPE)
    return (cube - cube.min()) / np.ptp(cube)


def create_noise(kind, clean, rng):
    gaussian = rng.standard_normal(SHAPE)
    return {
        "gaussian": gaussian,
        "by band": gaussian * rng.uniform(0.3, 3, BAND_COUNT),
        "photon": gaussian * np.sqrt(2 * clean + 0.01),
        "laplace": rng.laplace(size=SHAPE),
        "resampled": ndimage.uniform_filter(gaussian, (2, 2, 1)),
    }[kind]


@pytest.mark.parametrize(
    "layout",
    ["smooth", "rough", "columns", "rows", "bars", "chessboard", "points", "independent bands"],
)
@settings(max_examples=8)
@given(
    noise_kind=st.sampled_from(["gaussian", "by band", "photon", "laplace", "resampled"]),
    sigma=st.sampled_from([0.003, 0.02, 0.1]),
    seed=st.integers(0, 1000),
)
def test_the_error_never_exceeds_that_of_the_input(layout, noise_kind, sigma, seed):
    rng = np.random.default_rng(seed)
    clean = create_scene(layout, rng)
    noise = sigma * create_noise(noise_kind, clean, rng)
    assert compute_rms(pa.denoise(clean + noise).signal - clean) < compute_rms(noise)


@pytest.mark.parametrize("amplitude", [-10, 1000])
@pytest.mark.parametrize("bands", [np.s_[7:8], np.s_[7:9], np.s_[:]], ids=["1", "2", "all"])
@pytest.mark.parametrize(
    "pixels",
    [np.s_[9, 9], np.s_[9, 5:7], np.s_[9, 5:30], np.s_[:, 9], np.s_[9:29, 5:30], np.s_[9:15, :]],
    ids=["pixel", "pair", "segment", "column", "block", "rows"],
)
def test_a_target_is_retained_and_does_not_spread(planted, pixels, bands, amplitude):
    scene, target = planted(*SHAPE), np.zeros(SHAPE)
    target[*pixels, bands] = amplitude
    estimate = (pa.denoise(scene.noisy + target * scene.sigma).signal - scene.clean) / scene.sigma
    assert estimate[target != 0].mean() / amplitude > 0.7
    assert compute_rms(estimate - target) < 0.6


def test_a_diagonal_line_and_a_few_single_cells_are_not_impulses(scene):
    target = np.zeros_like(scene.clean)
    target[range(48), range(48), 20] = target[[3, 9, 30, 41], [20, 50, 7, 11], 40] = 15
    estimate = (pa.denoise(scene.noisy + target * scene.sigma).signal - scene.clean) / scene.sigma
    assert estimate[target != 0].min() > 10


def test_a_faint_diagonal_line_does_not_count_as_noise(planted):
    scene, line = planted(30, 30, 10), (range(30), range(30), 4)
    cube = scene.noisy.copy()
    cube[line] += 10 * scene.sigma[4]
    result = pa.denoise(cube)
    assert result.band_sigma[4] == pytest.approx(scene.sigma[4], rel=0.15)
    assert (result.signal - scene.clean)[line].mean() > 8 * scene.sigma[4]


def test_impulses_in_one_band_do_not_erase_a_target_in_another(scene):
    cube = scene.noisy.copy()
    cube[np.random.default_rng(1).random(cube.shape[:2]) < 0.03, 10] += 2
    cube[20, 20, 40] += 2
    error = pa.denoise(cube).signal - scene.clean
    assert np.abs(error[..., 10]).max() < 0.2
    assert error[20, 20, 40] > 1.5


@pytest.mark.parametrize("region", [np.s_[:, 8:20], np.s_[30, :], np.s_[5:25, 5:25]])
def test_saturated_cells_keep_their_value(scene, region):
    clean = scene.clean.copy()
    clean[region] = np.linspace(0.4, 2.2, clean.shape[2])
    cube = np.minimum(scene.noisy - scene.clean + clean, 1.5)
    signal = pa.denoise(cube).signal
    np.testing.assert_allclose(signal[cube == 1.5], 1.5, atol=0.15)
    assert compute_rms(signal - np.minimum(clean, 1.5)) < 0.4 * scene.sigma.mean()


def test_noise_of_a_resampled_image_is_still_removed(scene):
    noise = ndimage.gaussian_filter(scene.noisy - scene.clean, (0.7, 0.7, 0))
    signal = pa.denoise(scene.clean + noise).signal
    assert compute_rms(signal - scene.clean) < 0.5 * compute_rms(noise)


def test_noise_that_the_bands_share_is_reported(scene, result):
    with pytest.warns(pa.FitWarning, match="Almost nothing was removed.*before such processing"):
        smoothed = pa.denoise(ndimage.gaussian_filter1d(scene.noisy, 1.5, axis=2))
    assert "Almost nothing" in str(smoothed)
    assert "Almost nothing" not in str(result)
