"""Construction, scoring of new samples and preprocessing of a CPModel."""

import numpy as np
import pytest
import xarray as xr
from planted import create_planted, hide_cells, reconstruct_tensor
from scipy.linalg import khatri_rao
from scipy.optimize import nnls

import polyadic as pa

X = create_planted(noise=0.1, nonnegative=True)[0]


@pytest.mark.parametrize("mode", [0, 1, 2])
@pytest.mark.parametrize("non_negative", [False, True])
def test_new_samples_get_their_best_scores(mode, non_negative):
    model = pa.cp(X, 3, constraints=pa.NonNegative() if non_negative else None)
    design = khatri_rao(*(f for k, f in enumerate(model.factors) if k != mode)) * model.weights
    new = np.random.default_rng(0).standard_normal(X.shape).take(range(4), mode)
    solve = nnls if non_negative else np.linalg.lstsq
    expected = [solve(design, sample.ravel())[0] for sample in np.moveaxis(new, mode, 0)]
    np.testing.assert_allclose(model.transform(new, mode), expected, atol=1e-9)
    np.testing.assert_allclose(model.transform(new.take(1, mode), mode), expected[1], atol=1e-9)


@pytest.mark.parametrize("constraint", [None, pa.NonNegative(), pa.L1(), pa.Smooth(0.01)])
@pytest.mark.parametrize("hidden", [0, 0.3])
def test_the_fitted_data_gives_its_factor_back(constraint, hidden):
    model = pa.cp(hide_cells(X, hidden), 3, constraints={0: constraint}, tol=1e-10)
    # The fit's L1 thresholds precede the refit of the weights, and the priors of missing cells.
    tolerance = 1e-2 if hidden and constraint == pa.L1() else 3e-3
    np.testing.assert_allclose(
        model.transform(hide_cells(X, hidden)), model.factors[0], 0, tolerance
    )


def test_samples_with_missing_cells_are_scored_on_their_observed_cells():
    truth = create_planted()[1]
    new = hide_cells(reconstruct_tensor(truth), 0.6)
    new[3] = np.nan
    expected = np.where(np.arange(12)[:, None] == 3, np.nan, truth[0])
    np.testing.assert_allclose(pa.CPModel(None, truth).transform(new), expected, atol=1e-9)


def test_data_that_does_not_match_the_model_is_refused():
    data = xr.DataArray(X[:, :10], {"nm": np.arange(10)}, ("sample", "nm", "day"))
    model = pa.cp(data, 2)
    for other, message in (
        (X, "shape"),
        (data.rename(day="week"), "rename 'week'"),
        (data.assign_coords(nm=data.nm + 1), "different labels in nm"),
    ):
        with pytest.raises(ValueError, match=message):
            model.transform(other)
        with pytest.raises(ValueError, match=message):
            model.relative_error(other)


def test_a_model_remembers_that_absent_cells_were_missing(tmp_path):
    incomplete = hide_cells(X, 0.5)
    coords = np.argwhere(~np.isnan(incomplete)).T
    stored = pa.SparseTensor(coords, X[tuple(coords)], X.shape)
    pa.cp(stored, 3, absent="missing").save(tmp_path / "m.npz")
    model = pa.load(tmp_path / "m.npz")
    assert model.relative_error(stored) == pytest.approx(model.relative_error(incomplete))
    np.testing.assert_allclose(model.transform(stored), model.transform(incomplete))
    as_zeros = model.relative_error(np.nan_to_num(incomplete))
    assert model.relative_error(stored, absent="zero") == pytest.approx(as_zeros)


@pytest.mark.parametrize("center", [None, 0])
def test_a_labelled_mask_is_matched_by_name(center):
    data = xr.DataArray(X[:10, :10], {"b": np.arange(10)}, ("a", "b", "c"))
    mask = data.copy(data=hide_cells(data.values, 0.3)).notnull()
    model = pa.cp(data, 2, mask=mask.transpose("c", "a", "b"), center=center)
    np.testing.assert_allclose(model.weights, pa.cp(data.where(mask), 2, center=center).weights)
    scores = model.transform(data[0], mask=mask[0].T)
    np.testing.assert_allclose(scores, model.transform(data.where(mask)[0]))
    with pytest.raises(ValueError, match="mask has different labels"):
        pa.cp(data, 2, mask=mask.assign_coords(b=mask.b + 1), center=center)


def test_any_model_names_its_cancelling_components():
    factors = [np.c_[f, f[:, 1] + 0.05 * f[:, 0]] for f in create_planted(rank=2)[1]]
    assert pa.CPModel([1, 9, 9], factors).degenerate == ()
    assert "(1, 2) are degenerate" in repr(pa.CPModel([1, 9, -9], factors))


def test_a_missing_date_matches_itself():
    days = np.array(["NaT", *["2024-01-01"] * 11], "M8[ns]")
    data = xr.DataArray(X, {"day": days}, ("day", "a", "b"))
    model = pa.cp(data, 2)
    assert model.relative_error(data) == model.relative_error(X)


@pytest.mark.parametrize(
    "factors", [[np.ones((3, 0))] * 2, [np.ones((3, 2))], [[[1, 2]], [[1]]], [[[np.nan]], [[1]]]]
)
def test_factors_that_make_no_model_are_refused(factors):
    with pytest.raises(ValueError, match="a model"):
        pa.CPModel(None, factors)


def test_a_centred_matrix_gives_pca():
    from sklearn.decomposition import PCA

    data = X[:, :, 0] + 5
    model, pca = pa.cp(data, 3, center=0), PCA(3).fit(data)
    np.testing.assert_allclose(model.weights, pca.singular_values_)
    np.testing.assert_allclose(model.to_array(), pca.inverse_transform(pca.transform(data)))


@pytest.mark.parametrize("hidden", [0, 0.2])
def test_scaling_makes_the_units_of_each_slab_irrelevant(hidden):
    data, units = hide_cells(X, hidden), 10.0 ** np.arange(-5, 6)[:, None]
    found, plain = (pa.cp(a, 3, center=0, scale=1) for a in (data * units, data))
    np.testing.assert_allclose(found.to_array() / units, plain.to_array(), atol=1e-6)
    assert np.linalg.norm(plain.to_array() - X) < 0.2 * np.linalg.norm(X)
    np.testing.assert_allclose(found.transform(data[:2] * units), plain.factors[0][:2], atol=1e-2)
    with pytest.raises(ValueError, match="numbers of its own"):
        found.transform(data, 1)


def test_nested_lists_can_be_centred():
    np.testing.assert_array_equal(*(pa.cp(a, 2, center=0).weights for a in (X, X.tolist())))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int64"])
@pytest.mark.parametrize("weights", [None, [1, 1]])
def test_torch_factors_make_a_torch_model(dtype, weights):
    torch = pytest.importorskip("torch")
    factor = torch.tensor([[1, 2], [3, 4]], dtype=getattr(torch, dtype))
    model = pa.CPModel(weights, [factor.requires_grad_(factor.is_floating_point())] * 2)
    assert isinstance(model.weights, torch.Tensor)
    assert model.to_array().tolist() == model.to_host().to_array().tolist() == [[5, 11], [11, 25]]
