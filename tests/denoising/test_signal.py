"""The result of `denoise` for each kind of cube and each option."""

from concurrent.futures import ThreadPoolExecutor

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import polyadic as pa
from polyadic.kernels.threads import bind_thread_count


def test_finds_the_noise_and_the_dimension(scene, result):
    np.testing.assert_allclose(result.band_sigma, scene.sigma, rtol=0.07)
    assert result.dimension in (3, 4)  # Four materials whose shares add up to 1.
    np.testing.assert_allclose(result.signal + result.noise, scene.noisy, atol=1e-14)
    assert result.model is None


def test_beats_projection_on_the_true_subspace(scene, result):
    mean = scene.clean.mean(axis=(0, 1))
    whitened = ((scene.clean - mean) / scene.sigma).reshape(-1, len(mean))
    basis = np.linalg.svd(whitened, full_matrices=False)[2][:3]
    oracle = (scene.noisy - mean) / scene.sigma @ basis.T @ basis * scene.sigma + mean
    assert scene.psnr(result.signal) > scene.psnr(oracle) + 2


def test_a_clean_cube_is_unchanged(scene):
    np.testing.assert_allclose(pa.denoise(scene.clean).signal, scene.clean, atol=1e-5)


def test_pure_noise_gives_a_near_zero_signal():
    assert pa.denoise(np.random.default_rng(0).standard_normal((40, 40, 30))).signal.std() < 0.1


@pytest.mark.parametrize("unit", [1e-200, 1e-12, 1e200])
def test_units_do_not_matter(scene, result, unit):
    scaled = pa.denoise(scene.noisy * unit)
    np.testing.assert_allclose(scaled.signal / unit, result.signal, atol=1e-4)
    np.testing.assert_allclose(scaled.band_sigma / unit, result.band_sigma)


def test_layouts_and_labels_give_one_result(scene, result):
    first = np.moveaxis(scene.noisy, 2, 0)
    for cube, axis in [
        (first, 0),
        (np.asfortranarray(first).astype(">f8"), -3),
        (xr.DataArray(first, dims=("wavelength", "a", "b")), None),
        (xr.DataArray(first, dims=("nm", "y", "x")), None),
        (xr.DataArray(first, dims=("nm", "a", "b")), "nm"),
    ]:
        signal = pa.denoise(cube, band_axis=axis).signal
        np.testing.assert_array_equal(signal, np.moveaxis(result.signal, 2, 0))


@pytest.mark.parametrize(("given", "returned"), [("f4", "f4"), ("u1", "f8"), ("i2", "f8")])
def test_types(scene, result, given, returned):
    signal = pa.denoise((scene.noisy * 180 + 40.5).astype(given)).signal
    assert signal.dtype == returned
    offset = 40.5 if given == "f4" else 40
    assert scene.psnr((signal - offset) / 180) > scene.psnr(result.signal) - 0.2


def test_a_torch_tensor_may_require_gradients(scene, result):
    cube = pytest.importorskip("torch").tensor(scene.noisy, requires_grad=True)
    np.testing.assert_array_equal(pa.denoise(cube).signal, result.signal)


def test_randomised_eigenvectors_of_many_bands_match_the_dense_solver(planted, monkeypatch):
    scene = planted(40, 40, 300)
    expected = scene.psnr(pa.denoise(scene.noisy).signal)
    monkeypatch.setattr("polyadic.denoising.subspace.MAX_DENSE_BANDS", 100)
    actual = pa.denoise(scene.noisy)
    np.testing.assert_allclose(actual.band_sigma, scene.sigma, rtol=0.15)
    assert scene.psnr(actual.signal) > expected - 0.2


def test_threads_do_not_change_the_result(scene, result):
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(bind_thread_count(n, pa.denoise, scene.noisy)) for n in (1, 3)]
    for job in jobs:
        np.testing.assert_array_equal(job.result().signal, result.signal)


@pytest.mark.parametrize("shape", [(40, 40, 8), (9, 9, 200), (2, 90, 30), (90, 3, 30)])
def test_few_bands_or_few_pixels(planted, shape):
    small = planted(*shape)
    assert small.psnr(pa.denoise(small.noisy).signal) > small.psnr(small.noisy) + 6


@given(
    shape=st.tuples(st.integers(8, 22), st.integers(8, 22), st.integers(9, 30)),
    missing_fraction=st.sampled_from([0, 0.02, 0.4]),
    levels=st.sampled_from([4, 50, 10_000]),
    noise=st.sampled_from([0, 1]),
)
def test_missing_cells_stay_and_the_rest_is_finite(planted, shape, missing_fraction, levels, noise):
    small = planted(*shape)
    cube = np.round((small.noisy if noise else small.clean) * levels)
    cube[np.random.default_rng(1).random(shape) < missing_fraction] = np.nan
    before = cube.copy()
    try:
        signal = pa.denoise(cube).signal
    except ValueError:
        assert levels == 4  # So coarse that most bands or pixels are constant.
        return
    np.testing.assert_array_equal(cube, before)
    np.testing.assert_array_equal(np.isfinite(signal), np.isfinite(cube))
    assert np.nanmax(np.abs(signal - cube)) <= levels


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda c: c[..., :3], {}, "right band axis"),
        (lambda c: c[:4, :4], {}, "too little data"),
        (lambda c: c[:4, :4], {"method": "global"}, "too little data"),
        (np.ones_like, {}, "too little data"),
        (lambda c: c * np.nan, {}, "too little data"),
        (lambda c: c[0], {}, "rows, columns and bands"),
        (lambda c: c[:0], {}, "no cells|empty"),
        (lambda c: c + 1j, {}, "complex"),
        (lambda c: np.where(c > 0.9, np.inf, c), {}, "infinity"),
        (np.array, {"method": "pca"}, "method must be"),
        (np.array, {"rank": 5}, "global method"),
        (np.array, {"method": "global", "rank": 2.5}, "whole number"),
        (np.array, {"band_axis": 3}, "mode"),
        (np.array, {"out": np.empty((2, 2, 2))}, "cube's shape"),
        (lambda c: np.broadcast_to(c[0, 0], (10**6, 10**6, 60)), {}, "GB of memory"),
    ],
)
def test_bad_input_is_refused(scene, change, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pa.denoise(change(scene.noisy), **options)


def test_the_cube_cannot_be_its_own_output(scene):
    cube = scene.noisy.copy()
    with pytest.raises(ValueError, match="cube itself"):
        pa.denoise(cube, out=cube[::-1])
    np.testing.assert_array_equal(cube, scene.noisy)


@pytest.mark.parametrize("rank", [3, "auto"])
def test_the_global_method_returns_a_planted_model(rank):
    rng = np.random.default_rng(0)
    factors = [rng.standard_normal((size, 3)) for size in (30, 32, 34)]
    clean = np.einsum("ir,jr,kr->ijk", *factors)
    cube = xr.DataArray(clean + 0.1 * rng.standard_normal(clean.shape), dims=("band", "y", "x"))
    actual = pa.denoise(cube, method="global", rank=rank)
    assert actual.model.rank == 3
    assert actual.model.labels.dims == cube.dims
    np.testing.assert_allclose(actual.model.to_array(), actual.signal, atol=1e-10)
    assert np.std(actual.signal - clean) < 0.02


def test_the_figure_shows_the_requested_band(scene, result):
    figure = result.plot(band=7)
    shown = {axes.get_title("left"): axes for axes in figure.axes}
    for title, cube in (("Before, band 7", scene.noisy), ("After, band 7", result.signal)):
        grey = shown[title].images[0].get_array()[..., 0]
        assert np.corrcoef(grey.ravel(), cube[..., 7].ravel())[0, 1] > 0.95
    noise = shown["Noise per band (standard deviation)"].lines[0].get_ydata()
    np.testing.assert_array_equal(noise, result.band_sigma)
    plt.close(figure)
    with pytest.raises(ValueError, match="band must be"):
        result.plot(band=60)
