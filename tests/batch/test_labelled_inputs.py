"""Labelled masks, starts, fixed factors and new samples are matched by name and label."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from planted import create_planted, reconstruct_tensor

import polyadic as pa

VALUES, FACTORS = create_planted((6, 5, 4), rank=2, noise=0.05)
COORDS = {"sample": list("uvwxyz"), "site": ["007", "7", "b", "a", "10"], "nm": [5.0, 6, 7, 8]}
X = xr.DataArray(VALUES, COORDS, tuple(COORDS))
MODEL = pa.cp(X, 2)
seeds = st.integers(0, 1000)


def shuffle_array(array, seed, kept=()):
    rng = np.random.default_rng(seed)
    rows = {dim: rng.permutation(size) for dim, size in array.sizes.items() if dim not in kept}
    return array.isel(rows).transpose(*rng.permutation(array.dims).tolist())


@given(seeds)
def test_a_shuffled_mask_hides_the_same_cells(seed):
    mask = X.copy(data=np.random.default_rng(0).random(X.shape) > 0.2)
    expected = np.sqrt(((X - MODEL.to_array()).where(mask) ** 2).sum() / (X.where(mask) ** 2).sum())
    found = MODEL.relative_error(shuffle_array(X, seed), mask=shuffle_array(mask, seed + 1))
    assert found == pytest.approx(float(expected))


@given(seeds)
def test_shuffled_samples_have_the_same_scores(seed):
    assert_allclose(MODEL.transform(shuffle_array(X, seed, ["sample"])), MODEL.transform(VALUES))
    assert_allclose(MODEL.transform(shuffle_array(X[2], seed)), MODEL.transform(VALUES[2]))


@given(seeds)
def test_shuffled_sparse_data_has_the_same_error(seed):
    shuffled = shuffle_array(X, seed)
    labels = pa.cp(shuffled, 1).labels
    coords = np.indices(shuffled.shape).reshape(3, -1)
    sparse = pa.SparseTensor(coords, shuffled.values.ravel(), shuffled.shape, labels)
    assert MODEL.relative_error(sparse) == pytest.approx(MODEL.report.relative_error)


@given(seeds)
def test_a_start_follows_shuffled_data(seed):
    model = pa.cp(shuffle_array(X, seed), 2, init=MODEL, max_sweeps=1, tol=0)
    assert model.report.relative_error == pytest.approx(MODEL.report.relative_error, rel=1e-5)


@pytest.mark.parametrize("convert", [xr.DataArray.to_pandas, xr.DataArray.transpose])
def test_a_fixed_factor_follows_its_labels(convert):
    factor = xr.DataArray(FACTORS[1], {"site": COORDS["site"]}, ("site", "component"))
    model = pa.cp(X, 2, constraints={"site": pa.Fixed(convert(factor[::-1]))})
    np.testing.assert_array_equal(model.factor("site"), FACTORS[1])


@pytest.mark.parametrize(
    "call",
    [
        lambda other: pa.cp(other, 2, init=MODEL),
        lambda other: pa.cp(X, 2, mask=other > 0),
        lambda other: pa.cp(X, 2, constraints={"site": pa.Fixed(other[0, :, :2])}),
        MODEL.transform,
        MODEL.relative_error,
    ],
)
def test_unknown_labels_are_refused(call):
    with pytest.raises(ValueError, match="different labels in site"):
        call(X.assign_coords(site=list("abcde")))


def test_a_sample_without_observed_cells_has_no_scores():
    scores = MODEL.transform(np.where(np.arange(6)[:, None, None] == 1, np.nan, VALUES))
    assert np.isnan(scores).all(axis=1).tolist() == [False, True, False, False, False, False]


@pytest.mark.parametrize("kept_fraction", [1, 0.5])
def test_a_long_table_is_refused_but_a_wide_one_is_fitted(kept_fraction):
    table = xr.DataArray(VALUES).to_dataframe("value").reset_index()
    with pytest.raises(ValueError, match="read_table"):
        pa.cp(table.sample(frac=kept_fraction, random_state=0), 2)
    counts = pd.DataFrame(np.random.default_rng(0).poisson(3, (200, 4)), columns=list("abcd"))
    assert_allclose(pa.cp(counts.convert_dtypes(), 2).weights, np.linalg.svdvals(counts)[:2])


def test_a_pyttb_model_is_refused_by_name():
    import pyttb

    with pytest.raises(TypeError, match="ktensor"):
        pa.cp(pyttb.ktensor([np.asfortranarray(factor) for factor in FACTORS]), 2)


@pytest.mark.parametrize("others", [[], [pa.NonNegative()]])
def test_smooth_does_not_bend_a_line_across_a_gap_in_the_labels(others):
    wavelengths = np.r_[400:420, 480:500].astype(float)
    values = reconstruct_tensor([np.ones((3, 1)), wavelengths[:, None] - 390, np.ones((2, 1))])
    data = xr.DataArray(values, {"nm": wavelengths}, ("a", "nm", "b"))
    model = pa.cp(data, 1, constraints={"nm": [pa.Smooth(100), *others]})
    assert model.report.relative_error < 1e-4
