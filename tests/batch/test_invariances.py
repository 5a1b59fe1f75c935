"""Losses, imputation and PARAFAC2 under changes of units and mode order, and when saved."""

from functools import cache

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from planted import add_noise, create_planted, hide_cells

import polyadic as pa

SCALES = st.sampled_from([1e-120, 3e-7, 7.0, 1e120])
ORDERS = st.permutations(range(3))
few_examples = settings(max_examples=10)


def compute_distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@cache
def fit_loss(loss):
    """Return data with missing cells that suits ``loss``, its cell weights and its model."""
    rng = np.random.default_rng(0)
    signal = create_planted((16, 15, 14), 2, nonnegative=loss == "poisson")[0]
    X = {
        "poisson": lambda: rng.poisson(5 * signal),
        "bernoulli": lambda: rng.logistic(size=signal.shape) < signal,
    }.get(loss, lambda: signal + 0.1 * rng.standard_t(2, signal.shape))()
    X, weights = hide_cells(X.astype(float), 0.1), rng.uniform(0.5, 2, (16, 1, 14))
    return X, weights, pa.cp(X, 2, loss=loss, cell_weights=weights)


@given(st.sampled_from(["gaussian", "poisson", "bernoulli", "huber"]), ORDERS, SCALES)
def test_loss_fit_is_invariant_and_is_saved_whole(tmp_path_factory, loss, order, scale):
    X, weights, expected = fit_loss(loss)
    unit = scale if loss in ("gaussian", "huber") else 1
    X, weights = (unit * X).transpose(order), (weights / scale).transpose(order)
    model = pa.cp(X, 2, loss=loss, cell_weights=weights)
    assert compute_distance(model.to_array() / unit, expected.to_array().transpose(order)) < 0.01
    assert_allclose(model.report.deviance / unit / unit * scale, expected.report.deviance, 0.01)
    model.save(path := tmp_path_factory.mktemp("loss") / "model.npz")
    loaded = pa.load(path)
    assert (repr(loaded), loaded.loss) == (repr(model), model.loss)
    assert_allclose(loaded.compute_deviance(X, cell_weights=weights), model.report.deviance)
    assert_allclose(loaded.predict_cells(np.indices(X.shape)), model.to_array())


@cache
def impute_planted():
    X = hide_cells(create_planted((12, 11, 10), 2, 0.05)[0], 0.3)
    return X, pa.impute_missing(X, 3)


@few_examples
@given(ORDERS, SCALES)
def test_imputation_is_invariant_and_its_model_is_saved_whole(tmp_path_factory, order, scale):
    X, expected = impute_planted()
    result = pa.impute_missing((scale * X).transpose(order), 3)
    # Another mode order draws other starts and folds. The bound is a fifth of the noise.
    assert compute_distance(result.filled / scale, expected.filled.transpose(order)) < 0.01
    errors = result.standard_error / scale, expected.standard_error.transpose(order)
    assert compute_distance(*errors) < 0.3
    result.model.save(path := tmp_path_factory.mktemp("imputation") / "model.npz")
    assert_array_equal(pa.load(path).to_array(), result.model.to_array())


def test_imputation_ignores_a_start_in_a_poor_minimum():
    for seed in range(4):
        X = create_planted((30, 7, 6), 3, 0.02, seed)[0]
        filled = pa.impute_missing(hide_cells(X, 0.1), 3).filled
        assert compute_distance(filled, X) < 0.012


@cache
def fit_shifted_samples():
    """Return a PARAFAC2 tensor of samples x rows x columns, and its model."""
    rng = np.random.default_rng(0)
    bases = np.linalg.qr(rng.standard_normal((8, 9, 2)))[0] @ [[1, 0.4], [0, 1]]
    X = np.einsum("kr,kir,jr->kij", rng.uniform(0.2, 2, (8, 2)), bases, rng.normal(size=(6, 2)))
    return (X := add_noise(X, 0.03)), pa.fit_parafac2(X, 2)


@few_examples
@given(st.sampled_from([(0, 1, 2), (1, 0, 2), (0, 2, 1)]), st.permutations(range(8)), SCALES)
def test_parafac2_is_invariant_and_is_saved_whole(tmp_path_factory, order, samples, scale):
    X, expected = fit_shifted_samples()
    data = (scale * X[samples]).transpose(order)
    model = pa.fit_parafac2(data, 2, varying_mode=order.index(1))
    assert_allclose(model.report.relative_error, expected.report.relative_error, 1e-3)
    assert_allclose(model.weights / scale, expected.weights, 0.02)
    model.save(path := tmp_path_factory.mktemp("parafac2") / "model.npz")
    loaded = pa.load(path)
    assert repr(loaded) == repr(model)
    assert_array_equal(loaded.to_arrays(), model.to_arrays())
    assert_allclose(loaded.transform(data), model.factors[0], atol=0.01)


def test_parafac2_matches_text_columns_to_numbers():
    X, _ = fit_shifted_samples()
    frames = [pd.DataFrame(matrix, columns=250 + 2.5 * np.arange(6)) for matrix in X]
    as_text = [frame.rename(columns="{:g}".format).iloc[:, ::-1] for frame in frames]
    model = pa.fit_parafac2(frames, 2)
    assert_allclose(model.transform(as_text), model.transform(frames))
    mixed = pa.fit_parafac2(frames[:4] + as_text[4:], 2)
    assert_allclose(mixed.to_arrays(), model.to_arrays())
    assert_allclose(pa.fit_parafac2(as_text, 2).transform(frames), model.factors[0], atol=0.01)
