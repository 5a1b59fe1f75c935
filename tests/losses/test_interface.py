"""What follows a model's loss, and what is refused."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import xarray as xr
from numpy.testing import assert_allclose
from planted import create_planted, hide_cells
from planted_losses import Gamma, add_spikes, create_binary, create_counts

import polyadic as pa
from polyadic.selection import deviance_scan

COUNTS = create_counts((12, 10, 8), 2, scale=5)[0]
EXAMPLES = {
    "poisson": COUNTS,
    "bernoulli": create_binary((14, 18, 16))[0],
    "huber": add_spikes(create_planted(rank=2, noise=0.02)[0], 1),
}


class LogLinkPoisson(pa.Loss):
    def compute_value(self, data, model):
        return np.exp(model) - data * model

    def compute_gradient(self, data, model):
        return np.exp(model) - data

    def compute_mean(self, model):
        return np.exp(model)


class SummedLoss(Gamma):
    def compute_value(self, data, model):
        return super().compute_value(data, model).sum()


class ReversedLoss(Gamma):
    def compute_gradient(self, data, model):
        return -super().compute_gradient(data, model)


@pytest.fixture(scope="module", params=list(EXAMPLES))
def fitted(request):
    X = EXAMPLES[request.param]
    return X, pa.cp(X, 2, loss=request.param, n_starts=2, tol=1e-9)


def test_transform_reproduces_the_training_scores(fitted):
    X, model = fitted
    assert_allclose(model.transform(X), model.factors[0], atol=2e-3)
    assert_allclose(model.transform(X[:, 3], mode=1), model.factors[1][3], atol=1e-2)
    assert np.isnan(model.transform(np.where(np.arange(2)[:, None, None], X[:2], np.nan))[0]).all()


def test_transform_with_weights_is_weighted_least_squares():
    X, factors = create_planted(noise=0.3)
    weights = np.random.default_rng(0).random(X.shape[1:])
    design = np.einsum("jr,kr,jk->jkr", *factors[1:], weights**0.5).reshape(-1, 3)
    expected = np.linalg.lstsq(design, (X[0] * weights**0.5).ravel())[0]
    assert_allclose(pa.CPModel(None, factors).transform(X[0], cell_weights=weights), expected)


def test_a_saved_model_keeps_its_loss(fitted, tmp_path):
    X, model = fitted
    model.save(tmp_path / "model.npz")
    loaded = pa.load(tmp_path / "model.npz")
    assert loaded.loss == model.loss != "gaussian"
    assert repr(loaded) == repr(model)
    assert loaded.compute_deviance(X) == pytest.approx(model.report.deviance)
    assert loaded.to_xarray().attrs["loss"] == model.loss


def test_a_user_defined_loss_must_be_put_back_after_loading(tmp_path):
    X = COUNTS + 1
    model = pa.cp(X, 1, loss=Gamma(), n_starts=1)
    model.save(tmp_path / "model.npz")
    loaded = pa.load(tmp_path / "model.npz")
    assert_allclose(loaded.to_array(), model.to_array())
    with pytest.raises(ValueError, match="Gamma is code"):
        loaded.compute_deviance(X)
    loaded.loss = Gamma()
    assert loaded.compute_deviance(X) == pytest.approx(model.report.deviance)


def test_a_user_loss_with_a_link_needs_no_normalisation():
    model = pa.cp(COUNTS, 2, loss=LogLinkPoisson(), n_starts=1)
    expected = 2 * scipy.special.kl_div(COUNTS, model.to_array()).sum()
    assert model.report.deviance == pytest.approx(expected)
    null_deviance = 2 * scipy.special.kl_div(COUNTS, COUNTS.mean()).sum()
    assert model.report.explained_deviance == pytest.approx(1 - expected / null_deviance)


def test_outliers_use_the_deviance():
    X = create_counts((20, 12, 12), 2, scale=20)[0]
    X[5] = np.random.default_rng(0).poisson(1.0, X[5].shape) * 5
    model = pa.cp(X, 2, loss="poisson")
    result = pa.outliers(X, model)
    assert result.residual.argmax() == 5 in result.flagged
    rates = model.to_array()
    draws = np.random.default_rng(1).poisson(rates, (200, *X.shape))
    found, expected = (scipy.special.kl_div(x, rates).mean(axis=(-1, -2)) for x in (X, draws))
    assert_allclose(result.residual**2, found / expected.mean(axis=0), rtol=0.05)


@pytest.mark.parametrize("loss", list(EXAMPLES))
def test_select_rank_finds_the_planted_rank(loss):
    scan = pa.select_rank(EXAMPLES[loss], range(1, 4), loss=loss, n_starts=2)
    assert (scan.rank, scan.clear, scan.model.loss) == (2, True, loss)
    assert "held-out deviance" in repr(scan)


@pytest.mark.parametrize("max_marked_cells", [10, 400, 10_000])
def test_automatic_rank_of_sparse_counts(max_marked_cells, monkeypatch):
    monkeypatch.setattr(deviance_scan, "MAX_MARKED_CELLS", max_marked_cells)
    X = scipy.sparse.coo_array(create_counts((20, 20, 20), 2, scale=2)[0])
    assert pa.cp(X, "auto", loss="poisson").rank == 2


def test_command_line(cli, tmp_path):
    np.save(data := tmp_path / "counts.npy", COUNTS)
    saved = tmp_path / "model.npz"
    status, output, _ = cli("fit", data, "--rank", 2, "--loss", "poisson", "-o", saved)
    assert (status, pa.load(saved).loss) == (0, "poisson")
    assert f"deviance {pa.load(saved).compute_deviance(COUNTS):.6g}" in output
    assert cli("report", saved, "--data", data)[0] == 0
    assert "poisson" in saved.with_suffix(".html").read_text("utf-8")
    figure = tmp_path / "scan.png"
    assert "Rank 2" in cli("rank", data, "--loss", "poisson", "--figure", figure)[1]
    status, _, error = cli("fit", data, "--rank", 2, "--loss", "bernoulli")
    assert (bool(status), error.count("\n"), "zeros and ones" in error) == (True, 1, True)


def test_least_squares_on_sparse_counts_mentions_poisson():
    X = create_counts((12, 10, 8), 2, scale=0.5)[0]
    for data in (X, scipy.sparse.coo_array(X)):
        assert "Poisson" in repr(pa.cp(data, 1))
    for data in (X * 0.3, -X, X + 1):
        assert "Poisson" not in repr(pa.cp(data, 1))


def test_labelled_weights_are_matched_by_name_and_label():
    X = xr.DataArray(COUNTS, dims=["a", "b", "c"], coords={"a": np.arange(12) * 2})
    weights = xr.DataArray(np.arange(1.0, 13), dims="a", coords={"a": X.a})
    model = pa.cp(X, 1, loss="poisson", cell_weights=weights[::-1])
    expected = model.compute_deviance(COUNTS, cell_weights=weights.values[:, None, None])
    assert model.report.deviance == pytest.approx(expected)
    shuffled = X[::-1].transpose("c", "a", "b")
    assert model.compute_deviance(shuffled, cell_weights=weights) == pytest.approx(expected)


def test_cells_of_zero_or_undefined_weight_are_ignored():
    X = hide_cells(COUNTS, 0.1)
    expected = pa.cp(X, 1, loss="poisson", cell_weights=1 / (1 + X)).to_array()
    weights = np.nan_to_num(1 / (1 + X))
    model = pa.cp(np.nan_to_num(X, nan=-999), 1, loss="poisson", cell_weights=weights)
    assert_allclose(model.to_array(), expected)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (COUNTS - 1, {"loss": "poisson"}, "holds -1"),
        (scipy.sparse.coo_array(-COUNTS), {"loss": "poisson"}, "counts of 0 or more"),
        (COUNTS, {"loss": "bernoulli"}, "zeros and ones"),
        (COUNTS > 9, {"loss": "bernoulli", "constraints": pa.NonNegative()}, "at least 0.5"),
        (COUNTS, {"loss": "gamma"}, "loss must be one of"),
        (COUNTS, {"loss": Gamma}, r"write Gamma\(\)"),
        (COUNTS + 1, {"loss": SummedLoss()}, "one number per cell"),
        (COUNTS + 1, {"loss": ReversedLoss()}, "wrong sign"),
        (COUNTS, {"loss": "poisson", "center": 0}, "center and scale"),
        (COUNTS, {"loss": "poisson", "constraints": {0: pa.Orthogonal()}}, "non-negative"),
        (COUNTS, {"loss": "poisson", "constraints": {2: pa.Fixed(-np.ones((8, 2)))}}, "negative"),
        (COUNTS, {"cell_weights": -np.ones(8)}, "at least 0"),
        (COUNTS, {"cell_weights": np.full(8, np.inf)}, "finite"),
        (COUNTS, {"cell_weights": np.append(np.ones(7), np.nan)}, "NaN at an observed cell"),
        (COUNTS, {"cell_weights": np.zeros(8)}, "no positive value"),
        (COUNTS, {"cell_weights": np.ones(12)}, "does not broadcast"),
        (COUNTS, {"cell_weights": "1"}, "real numbers"),
    ],
)
def test_refusals(X, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pa.cp(X, 2, callback=lambda *_: pytest.fail("a sweep ran"), **options)


def test_a_scrambled_sample_stands_out_among_counts_of_unequal_totals():
    rng = np.random.default_rng(0)
    factors = [rng.gamma(0.7, size=(size, 3)) for size in (40, 25, 20)]
    truth = pa.CPModel(np.full(3, 0.7), factors)
    X = rng.poisson(truth.to_array()).astype(float)
    model = pa.cp(X, 3, loss="poisson")
    assert np.median(pa.outliers(X, model).residual) == pytest.approx(1, abs=0.05)
    row = np.argsort(X.sum(axis=(1, 2)))[15]
    X[row] = X[row, ::-1]
    result = pa.outliers(X, model)
    assert np.flatnonzero(result.residual > result.residual_limit).tolist() == [row]


def test_a_table_with_one_column_of_weights_is_matched_by_label(tmp_path):
    X = xr.DataArray(create_planted((6, 3, 3), 2, 0.3)[0], {"b": list("xyz")}, ("a", "b", "c"))
    (tmp_path / "weights.csv").write_text("b,weight\nz,9\nx,1\ny,4\n")
    model = pa.cp(X, 2, cell_weights=pa.read(tmp_path / "weights.csv"))
    expected = pa.cp(X, 2, cell_weights=[[1], [4], [9]])
    assert_allclose(model.to_array(), expected.to_array())


def test_the_command_takes_cell_weights(tmp_path, cli):
    rng = np.random.default_rng(0)
    X, weights = rng.random((6, 5, 4)), rng.random((5, 1))
    data, weight_path, saved = (tmp_path / name for name in ("X.npy", "W.npy", "model.npz"))
    np.save(data, X)
    np.save(weight_path, weights)
    assert cli("fit", data, "-r", 1, "--cell-weights", weight_path, "-o", saved)[0] == 0
    expected = pa.cp(X, 1, cell_weights=weights).to_array()
    np.testing.assert_allclose(pa.load(saved).to_array(), expected, rtol=1e-6)
    np.save(weight_path, weights[:3])
    assert "does not broadcast" in cli("fit", data, "-r", 1, "--cell-weights", weight_path)[2]


@pytest.mark.parametrize("unit", [1e-25, 1e50])
def test_a_poisson_fit_takes_rates_beyond_the_range_of_float32(unit):
    X = np.random.default_rng(0).poisson(3, (9, 8, 7)).astype(float)
    marginals = X.sum(axis=(1, 2)), X.sum(axis=(0, 2)), X.sum(axis=(0, 1))
    expected = np.einsum("i,j,k->ijk", *marginals) / X.sum() ** 2 * unit
    model, plain = (pa.cp(counts, 1, loss="poisson") for counts in (X * unit, X))
    np.testing.assert_allclose(model.to_array(), expected, rtol=1e-5)
    assert model.report.deviance / unit == pytest.approx(plain.report.deviance)
