"""PARAFAC2 against planted models, NumPy's SVD and TensorLy."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import polyadic as pa
from polyadic.parafac2.kernels.polar import compute_polar_factors


def create_peaks(noise=0.01, is_ragged=True, seed=0):
    """Return shifted chromatograms, and their true factors with the profiles stacked."""
    rng = np.random.default_rng(seed)
    scores, spectra = rng.uniform(0.2, 1.5, (12, 3)), rng.random((24, 3)) ** 3
    times = [np.arange(48 + k * is_ragged)[:, None] + rng.uniform(-6, 6) for k in range(12)]
    profiles = [np.exp(-(((time - [19, 24, 29]) / 3) ** 2)) for time in times]
    clean = [b * a @ spectra.T for a, b in zip(scores, profiles, strict=True)]
    matrices = [x + noise * x.std() * rng.standard_normal(x.shape) for x in clean]
    return matrices, (None, [scores, np.vstack(profiles), spectra])


def compute_error(matrices, fitted):
    data = np.vstack(matrices)
    return np.sqrt(np.nansum((data - np.vstack(fitted)) ** 2) / np.nansum(data**2))


def assert_valid(model, matrices):
    assert np.ptp([b.T @ b for b in model.factors[1]], axis=0).max() < 1e-12
    assert_allclose(model.report.relative_error, compute_error(matrices, model.to_arrays()), 1e-6)


def create_frames(matrices):
    columns = pd.Index([f"m{k:02}" for k in range(24)], name="mass")
    return {
        f"run{k:02}": pd.DataFrame(x, pd.Index(np.arange(len(x)) / 2, name="time"), columns)
        for k, x in enumerate(matrices)
    }


@given(st.integers(1, 10), st.integers(1, 40))
def test_polar_factors_equal_those_of_the_svd(rank, sample_count):
    rng = np.random.default_rng(rank)
    offsets = np.cumsum([0, *rng.integers(rank + 3, rank + 9, sample_count)])
    products, scores = rng.standard_normal((offsets[-1], rank)), rng.random((sample_count, rank))
    coordinates = np.eye(rank) + 0.3 * rng.random((rank, rank))
    bases = compute_polar_factors(products, offsets, scores + 0.1, coordinates)
    for k, rows in enumerate(map(slice, offsets, offsets[1:], strict=False)):
        left, _, right = np.linalg.svd(products[rows] * (scores[k] + 0.1) @ coordinates, False)
        assert_allclose(bases[rows], left @ right, atol=1e-9)


def test_shifted_peaks_are_recovered_where_cp_fails():
    matrices, truth = create_peaks(is_ragged=False)
    model = pa.fit_parafac2(np.array(matrices), 3)
    assert_valid(model, matrices)
    assert pa.factor_match_score(model.stacked, truth) > 0.99
    assert (model.factors[0] > 0).all()
    shared_truth = (None, [truth[1][0], np.ones((48, 3)), truth[1][2]])
    assert pa.factor_match_score(pa.cp(np.array(matrices), 3), shared_truth, skip_mode=1) < 0.9


def test_independent_drifts_do_not_give_negative_scores():
    rng, time = np.random.default_rng(1), np.arange(100)[:, None]
    scores, spectra = rng.uniform(0.2, 1.5, (20, 3)), rng.random((40, 3)) ** 3
    profiles = [np.exp(-(((time - [35, 50, 65] - rng.uniform(-4, 4, 3)) / 4) ** 2)) for _ in scores]
    X = np.array(profiles) * scores[:, None] @ spectra.T
    model = pa.fit_parafac2(X + 0.01 * X.std() * rng.standard_normal(X.shape), 3)
    truth = (None, [scores, np.vstack(profiles), spectra])
    assert pa.factor_match_score(model.stacked, truth) > 0.99


def test_scores_of_both_signs_are_fitted():
    rng = np.random.default_rng(3)
    scores, loadings = rng.standard_normal((20, 3)), rng.standard_normal((15, 3))
    coordinates = np.linalg.cholesky(0.6 * np.eye(3) + 0.4).T
    bases = [np.linalg.qr(rng.standard_normal((20 + k, 3)))[0] for k in range(20)]
    matrices = [p @ coordinates * a @ loadings.T for p, a in zip(bases, scores, strict=True)]
    model = pa.fit_parafac2(matrices, 3)
    assert compute_error(matrices, model.to_arrays()) < 1e-7
    assert_allclose(model.transform(matrices), model.factors[0], atol=1e-4)


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize(
    "constraints",
    [None, pa.NonNegative(), {1: pa.NonNegative()}, {0: pa.NonNegative(), 2: pa.L1(0.01)}],
)
def test_constraints_and_missing_cells(constraints, missing_fraction):
    matrices, truth = create_peaks()
    rng = np.random.default_rng(1)
    matrices = [np.where(rng.random(x.shape) < missing_fraction, np.nan, x) for x in matrices]
    model = pa.fit_parafac2(matrices, 3, constraints=constraints)
    assert_valid(model, matrices)
    assert pa.factor_match_score(model.stacked, truth) > 0.99
    for factor, several in zip(model.stacked.factors, model.stacked.constraints, strict=True):
        assert pa.NonNegative() not in several or factor.min() >= 0
    assert_allclose(model.transform(matrices[2:5]), model.factors[0][2:5], atol=0.01)


def test_fixed_loadings_give_the_scores():
    matrices, (_, (scores, _, spectra)) = create_peaks()
    model = pa.fit_parafac2(matrices, 3, constraints={2: pa.Fixed(spectra)})
    assert_valid(model, matrices)
    assert_array_equal(model.factors[2], spectra)
    assert_allclose(model.factors[0], scores / np.linalg.norm(scores, axis=0), atol=0.01)
    assert_allclose(model.transform(matrices), model.factors[0], atol=1e-3)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_exact_data_is_fitted_in_any_units(unit):
    matrices = create_peaks(noise=0)[0]
    fitted = pa.fit_parafac2([x * unit for x in matrices], 3).to_arrays()
    assert compute_error(matrices, [x / unit for x in fitted]) < 1e-7


def test_error_on_vowels_is_no_worse_than_tensorly(shared):
    from tensorly.decomposition import parafac2
    from tensorly.parafac2_tensor import parafac2_to_slices

    lines = (shared / "data/JapaneseVowels_TRAIN.ts").read_text().split("@data\n")[1].split()
    matrices = [np.array([d.split(",") for d in x.split(":")[:-1]], float).T for x in lines[::15]]
    model = pa.fit_parafac2(matrices, 3)
    assert_valid(model, matrices)
    peer = parafac2_to_slices(parafac2(matrices, 3, init="svd", n_iter_max=300, random_state=0))
    assert model.report.relative_error <= 1.001 * compute_error(matrices, peer)


def test_every_kind_of_input_gives_the_same_model(tmp_path):
    matrices = create_peaks()[0]
    frames, expected = create_frames(matrices), pa.fit_parafac2(matrices, 3)
    table = pd.concat(frames, names=["run"]).stack().rename("count")
    array = table.to_xarray().transpose("run", "mass", "time")
    frames["run03"] = frames["run03"].iloc[:, ::-1]
    for name, frame in frames.items():
        frame.rename(columns=str.upper if name == "run05" else str).to_csv(tmp_path / f"{name}.csv")
    for model in (
        pa.fit_parafac2(frames, 3),
        pa.fit_parafac2(tmp_path, 3),
        pa.fit_parafac2(table.reset_index(), 3, modes=["run", "time", "mass"], value="count"),
        pa.fit_parafac2(array, 3, varying_mode="time"),
    ):
        for actual, factor in zip(model.stacked.factors, expected.stacked.factors, strict=True):
            assert_allclose(actual, factor, atol=1e-6)
        assert model.to_dataframe(0).index[3] == "run03"
        assert model.to_dataframe(2).index[1] == "m01"
        rows = model.to_dataframe(1)
        assert (rows.index[49], rows["row_sample"].iloc[49]) == (0.5, "run01")
    assert model.to_arrays()[1].shape == (24, 49)
    new = array.transpose("mass", "time", "run").isel(mass=slice(None, None, -1), run=[4])
    assert_allclose(model.transform(new), model.factors[0][[4]], atol=1e-3)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x: x.iloc[:2], {}, "rank 3 exceeds the 2 observed rows of sample 'run04'"),
        (lambda x: x * np.nan, {}, "0 observed rows of sample 'run04'"),
        (lambda x: x.iloc[:, 1:], {}, "sample 'run04' has different labels in mass.*m00"),
        (lambda x: x.to_numpy()[:, 1:], {}, "sample 'run04' has 23 columns"),
        (lambda x: x * np.inf, {}, "sample 'run04' contains infinity"),
        (lambda x: x.assign(m00="a"), {}, "'m00' of sample 'run04' is not numeric"),
        (lambda x: x, {"constraints": pa.Smooth()}, "takes only NonNegative, not Smooth"),
        (lambda x: x, {"varying_mode": 0}, "must be 1 or 2"),
    ],
)
def test_bad_input_is_refused(change, options, message):
    frames = create_frames(create_peaks()[0])
    with pytest.raises(ValueError, match=message):
        pa.fit_parafac2(frames | {"run04": change(frames["run04"])}, 3, **options)


def test_unobserved_rows_of_a_matrix_are_reported():
    matrices = create_peaks()[0]
    matrices[2][5] = np.nan
    with pytest.warns(pa.FitWarning, match="samples 2 have rows with no observed cell"):
        assert_valid(pa.fit_parafac2(matrices, 3), matrices)


def test_rank_diagnostics_find_three_components():
    matrices = create_peaks(noise=0.05)[0]
    scan = pa.select_rank(matrices)
    assert (scan.rank, scan.clear) == (3, True)
    assert pa.corcondia(matrices, scan.model) > 95 > pa.corcondia(matrices, scan.models[5])
    assert pa.split_half(matrices, 3).scores.min() > 0.99
    assert pa.split_half(matrices, 4).scores.min() < 0.9
    with pytest.raises(ValueError, match="center does not apply"):
        pa.select_rank(matrices, center=0)


def test_model_is_saved_exported_and_plotted(tmp_path):
    frames = create_frames(create_peaks()[0])
    model = pa.fit_parafac2(frames, 3, constraints=pa.NonNegative())
    model.save(tmp_path / "model.npz")
    loaded = pa.load(tmp_path / "model.npz")
    assert repr(loaded) == repr(model)
    assert_array_equal(loaded.transform([frames["run01"]]), model.transform([frames["run01"]]))
    for suffix in ("csv", "mat", "nc"):
        loaded.export(tmp_path / f"model.{suffix}")
    dataset = xr.load_dataset(tmp_path / "model.nc")
    assert_array_equal(dataset["factor_1"][dataset["row_sample"] == "run02"], model.factors[1][2])
    assert_array_equal(loaded.plot().axes[1].lines[3].get_ydata(), model.factors[1][2][:, 0])


def test_commands_fit_transform_export_and_report(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matrices, truth = create_peaks()
    frames = create_frames(matrices)
    (tmp_path / "runs").mkdir()
    for name, frame in frames.items():
        frame.to_csv(f"runs/{name}.csv")
    pd.concat(frames, names=["run"]).stack().rename("count").to_csv("long.csv")
    pd.DataFrame({"sample": list(frames), "dose": range(12)}).to_csv("sheet.csv", index=False)
    for command in (
        "fit long.csv --modes run,time,mass --value count --model parafac2 -r 3 -o long.npz",
        "fit runs --model parafac2 --nonnegative --metadata sheet.csv -o model.npz",
        "transform model.npz runs -o new.csv",
        "export model.npz scores.csv --scores sample",
        "report model.npz --data runs",
    ):
        status, _, error = cli(*command.split())
        assert not status, error
    for name in ("long.npz", "model.npz"):
        assert pa.factor_match_score(pa.load(name).stacked, truth) > 0.99
    scores, new = (pd.read_csv(name, index_col=0) for name in ("scores.csv", "new.csv"))
    assert_allclose(new.iloc[:, :3], scores.iloc[:, :3], atol=0.01)
    assert scores["dose"]["run04"] == 4
    assert "CORCONDIA" in (tmp_path / "model.html").read_text("utf-8")
    status, _, error = cli("fit", "runs", "--model", "parafac2", "--center", "0")
    assert status
    assert "--center does not apply to a PARAFAC2 model" in error


def test_one_file_or_matrix_is_one_new_sample(cli, tmp_path):
    frames = create_frames(create_peaks()[0])
    model, frame = pa.fit_parafac2(frames, 3), next(iter(frames.values()))
    expected = model.transform([frame])
    np.testing.assert_array_equal(model.transform(frame), expected)
    frame.to_csv(tmp_path / "run.csv")
    model.save(tmp_path / "m.npz")
    status, _, error = cli("transform", *(tmp_path / n for n in ("m.npz", "run.csv")))
    assert status == 0, error
