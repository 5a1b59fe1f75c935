"""``merge_modes``, against fits of data that was reshaped by hand."""

import tracemalloc
import warnings

import h5py
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from planted import add_noise, compute_min_congruence, hide_cells

import polyadic as pa
from polyadic.batch.inputs import prepare_input
from polyadic.tensors import conversion, stores


def create_data(shape=(5, 4, 7, 6), rank=2, noise=0.02, seed=0):
    """Return data whose first two modes hold a free image per component, and the images."""
    rng = np.random.default_rng(seed)
    maps = rng.standard_normal((*shape[:2], rank))
    factors = [rng.standard_normal((size, rank)) for size in shape[2:]]
    return add_noise(np.einsum("yxr,br,tr->yxbt", maps, *factors), noise, seed), maps


def label_data(X):
    dims = ("y", "x", "band", "time")[: X.ndim]
    coords = {dim: 10 * np.arange(size) for dim, size in zip(dims, X.shape, strict=True)}
    return xr.DataArray(X, coords, dims, attrs={"georeference": "EPSG:32610", "reader": print})


def test_planted_maps_are_recovered():
    X, maps = create_data()
    model = pa.cp(X, 2, merge_modes=(0, 1))
    assert model.shape == (20, 7, 6)
    assert_array_equal(model.to_maps().reshape(20, 2), model.factors[0])
    assert compute_min_congruence(model.factors[:1], [maps.reshape(20, 2)]) > 0.999
    assert_allclose(np.linalg.norm(model.to_array() - X) / np.linalg.norm(X), 0.02, rtol=0.1)
    assert "(5 x 4) x 7 x 6" in repr(model)


@given(st.permutations(range(4)), st.permutations(range(4)), st.sampled_from([1e-30, 1.0, 1e30]))
def test_fit_is_invariant_to_mode_order_storage_order_and_scale(order, storage, scale):
    X, _ = create_data()
    expected = pa.cp(X.reshape(20, 7, 6), 2, tol=1e-12).to_array().reshape(X.shape)
    permuted = (scale * X).transpose(order)
    stored = permuted.transpose(storage).copy().transpose(np.argsort(storage))
    model = pa.cp(stored, 2, merge_modes=(order.index(0), order.index(1)), tol=1e-12)
    assert_allclose(model.to_array() / scale, expected.transpose(order), atol=1e-4)
    assert_allclose(model.relative_error(permuted), model.report.relative_error)


@given(st.permutations(["y", "x", "band", "time"]), st.booleans())
def test_saved_model_is_whole(tmp_path_factory, order, has_gap):
    X = label_data(create_data()[0]).transpose(*order).copy()
    X.loc[{"y": 10, "x": 20}] = np.nan if has_gap else 1.0
    model = pa.cp(X, 2, merge_modes=("x", "y"), center="band")
    model.save(path := tmp_path_factory.mktemp("merge") / "model.npz")
    loaded = pa.load(path)
    assert_array_equal(loaded.to_array(), model.to_array())
    assert_array_equal(np.isnan(loaded.to_array()), np.isnan(X))
    assert_allclose(loaded.predict_cells(np.indices(X.shape)), model.to_array())
    assert loaded.merge.attrs == {"georeference": "EPSG:32610"}
    assert loaded.to_dataframe("y").equals(model.to_dataframe("y"))
    assert repr(loaded) == repr(model)


@pytest.mark.parametrize("storage", [(0, 1, 2), (2, 0, 1), (2, 1, 0), (1, 0, 2)])
def test_adjacent_storage_is_not_copied(storage):
    cube = np.random.default_rng(0).random((60, 50, 40))
    cube = cube.transpose(storage).copy().transpose(np.argsort(storage))
    tracemalloc.start()
    array = prepare_input(cube, merge_modes=(0, 1)).tensor.get_host_array()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.shares_memory(array, cube)
    assert peak < cube.nbytes / 4


@pytest.mark.parametrize("kind", ["nan", "mask", "masked_array", "weights", "fortran", "sparse"])
def test_pixels_without_data_are_left_out(kind):
    X, _ = create_data()
    has_data = np.random.default_rng(1).random((5, 4)) > 0.3
    mask = np.broadcast_to(has_data[:, :, None, None], X.shape)
    gaps = np.where(mask, X, np.nan)
    sparse = pa.SparseTensor(np.nonzero(mask), X[mask], X.shape, absent="missing")
    data, options = {
        "nan": (gaps, {}),
        "mask": (X, {"mask": mask}),
        "masked_array": (np.ma.MaskedArray(X, ~mask), {}),
        "weights": (X, {"cell_weights": has_data[:, :, None, None] * 1.0}),
        "fortran": (np.asfortranarray(gaps), {}),
        "sparse": (sparse, {}),
    }[kind]
    assert prepare_input(data, merge_modes=(0, 1), **options).tensor.is_complete
    model = pa.cp(data, 2, merge_modes=(0, 1), tol=1e-12, **options)
    assert_array_equal(np.isnan(model.to_maps()[..., 0]), ~has_data)
    assert_array_equal(np.isnan(model.to_array()), ~mask)
    assert_allclose(model.to_array()[has_data], pa.cp(X[has_data], 2).to_array(), atol=1e-3)
    assert model.to_dataframe()["component_0"].isna().sum() == (~has_data).sum()


@pytest.mark.parametrize("options", [{}, {"center": "y", "scale": "band"}, {"loss": "huber"}])
def test_bands_without_data_are_left_out(options):
    X = label_data(create_data()[0]).rename(y="row", x="column")
    X[1, 2] = X[:, :, 3] = np.nan
    options = options | {"merge_modes": ("y", "x")}
    with pytest.warns(pa.FitWarning, match="In band, row 30 has no observed cell"):
        model = pa.cp(X, 2, **options)
    expected = pa.cp(X.drop_sel(band=30), 2, **options)
    assert model.report.unobserved == ((1, 3),)
    assert not model.factor("band")[3].any()
    assert_allclose(np.delete(model.to_array(), 3, axis=2), expected.to_array())
    assert pa.factor_match_score(pa.cp(X, 2, init=model, **options), model) > 0.9999
    assert pa.select_rank(X, [1, 2], **options).models[2].shape == model.shape


def test_fractions_with_missing_cells_raise_no_false_alarm():
    rng = np.random.default_rng(0)
    X = rng.dirichlet(np.ones(3), (30, 40)) @ rng.random((3, 20))
    X = hide_cells(add_noise(X, 0.01), 0.02)
    for rank in (1, 3):
        constraints = {0: pa.Simplex(), 1: pa.NonNegative()}
        report = pa.cp(X, rank, merge_modes=(0, 1), constraints=constraints).report
        assert not report.spare
        assert report.matching_start_count > 1


@pytest.mark.parametrize("kind", ["bil", "bsq", "fortran", "hdf5", "dask"])
def test_data_on_disk_gives_the_same_model(kind, tmp_path, monkeypatch):
    X = create_data((9, 8, 7, 6))[0]
    X[2, 3] = X[8] = np.nan
    expected = pa.cp(X, 2, merge_modes=(0, 1), tol=1e-12).to_array()
    monkeypatch.setattr(conversion, "MAX_LOADED_CELLS", 100)
    monkeypatch.setattr(stores, "CELLS_IN_FLIGHT", 1000)
    with h5py.File(tmp_path / "cube.h5", "w") as file:
        data = file.create_dataset("cube", data=X, chunks=(2, 3, 7, 3))
        if kind == "dask":
            data = pytest.importorskip("dask.array").from_array(X, (2, 3, 7, 3))
        elif kind != "hdf5":
            storage = {"bil": (0, 2, 1, 3), "bsq": (2, 3, 0, 1), "fortran": (3, 2, 1, 0)}[kind]
            np.save(tmp_path / "cube.npy", X.transpose(storage).copy())
            data = np.load(tmp_path / "cube.npy", "r").transpose(np.argsort(storage))
        tensor = prepare_input(data, merge_modes=(0, 1)).tensor
        assert tensor.is_complete
        assert not tensor.is_resident
        model = pa.cp(data, 2, merge_modes=(0, 1), tol=1e-12)
        assert_allclose(model.to_array(), expected, atol=1e-4)
        assert_allclose(model.relative_error(data), model.report.relative_error)


@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
@pytest.mark.parametrize("weight_shape", [(5, 1, 1, 1), (7, 1), (5, 4, 7, 6)])
def test_losses_weights_and_missing_cells_follow_the_merge(loss, weight_shape):
    rng = np.random.default_rng(0)
    X = hide_cells(rng.poisson(5 * abs(create_data()[0])).astype(float), 0.1)
    weights = rng.uniform(0.5, 2, weight_shape)
    flat_weights = np.broadcast_to(weights, X.shape).reshape(20, 7, 6)
    expected = pa.cp(X.reshape(20, 7, 6), 1, loss=loss, cell_weights=flat_weights)
    model = pa.cp(np.asfortranarray(X), 1, loss=loss, cell_weights=weights, merge_modes=(0, 1))
    assert_allclose(model.compute_deviance(X, cell_weights=weights), expected.report.deviance, 1e-4)
    assert_allclose(model.transform(X, 0, cell_weights=weights), model.factors[0], rtol=0.01)


def test_functions_of_a_model_take_the_unmerged_data():
    X = label_data(create_data()[0])
    X[3, 1] += np.random.default_rng(0).standard_normal((7, 6)) / 3
    X[0, 0] = np.nan
    model = pa.cp(X, 2, merge_modes=("y", "x"), tol=1e-12)
    shuffled = X.transpose("time", "x", "band", "y").isel(y=slice(None, None, -1))
    assert_allclose(model.relative_error(shuffled), model.report.relative_error)
    assert pa.corcondia(shuffled, model) > 99
    result = pa.outliers(shuffled, model, "y")
    assert next(result.format_flagged_rows())[0] == (30, 10)
    assert_allclose(model.transform(shuffled, "time"), model.factor("time"), atol=1e-4)
    assert_allclose(model.transform(X[..., 2], "time"), model.factor("time")[2], atol=1e-4)
    assert_allclose(model.transform(X[1:3], "y"), model.factors[0][4:12], atol=1e-4)
    assert_allclose(model.transform(X[1, 1], "y"), model.factors[0][5], atol=1e-4)
    scores = pa.score_samples(X, model, "y")
    assert list(scores.index[scores.is_flagged]) == [(0, 0), (30, 10)]
    assert not pa.score_samples(X[..., 2], model, "time").is_flagged.any()
    other = pa.cp(shuffled, 2, merge_modes=("y", "x"), init=model, max_sweeps=3, tol=0)
    assert pa.factor_match_score(model, other) > 0.9999
    assert_allclose(pa.align(other, model).to_array(), other.to_array())
    with warnings.catch_warnings(action="ignore", category=pa.FitWarning):
        intervals = pa.bootstrap_factors(X, model, "band", resample_count=10)
    assert_array_equal(np.isnan(intervals.lower[0][:, 0]), np.arange(20) == 0)
    assert np.isfinite(pa.bootstrap_factors(X, model, "y", resample_count=10).lower[1]).all()
    with pytest.raises(ValueError, match=r"merged modes of the data have shape \(4, 5\)"):
        model.relative_error(X.values.transpose(1, 0, 2, 3))


def test_new_scene_gets_its_own_grid():
    X = label_data(create_data()[0])
    model = pa.cp(X, 2, merge_modes=("y", "x"), tol=1e-12)
    scene = X[1:3].copy().assign_attrs(georeference="other")
    scene[0, 2] = np.nan
    expected = np.where(np.isnan(scene[..., :1, 0]), np.nan, model.to_maps()[1:3])
    result = pa.fit_maps(scene.transpose("band", "y", "time", "x"), model)
    assert_allclose(result.to_maps(), expected, atol=1e-4)
    assert_allclose(result.to_array(), scene, atol=0.2)
    assert result.merge.attrs == {"georeference": "other"}
    assert result.to_dataframe().index[0] == (10, 0)
    with pytest.raises(ValueError, match="merge_modes"):
        pa.fit_maps(scene, pa.cp(X, 1))


def test_rank_selection_and_imputation():
    X, _ = create_data((6, 5, 7, 6), rank=3)
    gaps = hide_cells(X, 0.1)
    filled = pa.impute_missing(gaps, 3, merge_modes=(0, 1)).filled
    assert_allclose(filled.reshape(30, 7, 6), pa.impute_missing(gaps.reshape(30, 7, 6), 3).filled)
    X[4, 1] = np.nan
    scan = pa.select_rank(X, merge_modes=(0, 1))
    assert scan.rank == pa.cp(X, "auto", merge_modes=(0, 1)).rank == 3
    assert_allclose(scan.model.to_array(), X, atol=0.2)
    halves = pa.split_half(X, 3, merge_modes=(0, 1))
    assert halves.score > 0.99
    for model, rows in zip(halves.models, halves.rows, strict=True):
        assert_array_equal(np.flatnonzero(~np.isnan(model.to_maps()[..., 0])), rows)


def test_transformer_merges_the_modes_of_a_sample():
    pytest.importorskip("sklearn")
    X = create_data(noise=0)[0].transpose(3, 0, 1, 2)
    transformer = pa.CPTransformer(2, merge_modes=(1, 2)).fit(X[:4])
    assert_allclose(transformer.inverse_transform(transformer.transform(X[4:])), X[4:], atol=1e-6)
    with pytest.raises(ValueError, match="mode of samples"):
        pa.CPTransformer(2, merge_modes=(0, 1)).fit(X)


@pytest.mark.parametrize("modes", ["y,x", 0, (0,), (0, 0), (0, 3), ("y", "z"), (0, 1, 2), (0, 1.0)])
def test_invalid_modes_are_refused(modes):
    with pytest.raises((TypeError, ValueError), match="merge_modes"):
        pa.cp(label_data(np.ones((3, 4, 5))), 1, merge_modes=modes)


def test_note_needs_an_image():
    X = create_data((30, 30, 12, 1), rank=3)[0][..., 0]
    assert "merge_modes=('y', 'x')" in repr(pa.cp(label_data(X), 1))
    assert "merge_modes" not in repr(pa.cp(X, 1))  # Its adjacent rows are unrelated.


def test_jasper_ridge(shared):
    cube = np.asarray(pa.read(shared / "data" / "jasperRidge2_R198.hdr"))
    model = pa.cp(cube, 4, merge_modes=(0, 1), constraints=pa.NonNegative())
    assert model.report.relative_error < 0.04
    assert "merge_modes=(0, 1)" in repr(pa.cp(cube, 2))
