"""Invariances of a fit under a loss."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from planted import create_planted, hide_cells
from planted_losses import add_spikes, create_binary, create_counts

import polyadic as pa
from polyadic.batch import expected_counts, loss_plan, poisson_search

EXAMPLES = {
    "poisson": create_counts((10, 9, 8), 2, scale=10)[0],
    "bernoulli": create_binary((14, 18, 16))[0] * 1.0,
    "huber": add_spikes(create_planted(rank=2, noise=0.02)[0], 1),
    "gaussian": create_planted(rank=2, noise=0.02)[0],
}


def fit_example(X, loss, weights):
    return pa.cp(X, 2, loss=loss, cell_weights=weights, n_starts=2)


@pytest.mark.parametrize("loss", list(EXAMPLES))
@settings(max_examples=2)
@given(st.integers(0, 99))
def test_mode_order_does_not_matter_and_a_file_keeps_the_model(tmp_path_factory, loss, seed):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("model") / "model.npz"
    X, modes = hide_cells(EXAMPLES[loss], 0.1 * (seed % 2)), rng.permutation(3)
    weights = rng.uniform(0.5, 2, (1, *X.shape[1:]))
    model = fit_example(X, loss, weights)
    fit_example(X.transpose(modes), loss, weights.transpose(modes)).save(path)
    loaded, expected = pa.load(path), model.to_array().transpose(modes)
    assert np.linalg.norm(loaded.to_array() - expected) < 0.01 * np.linalg.norm(expected)
    deviance = loaded.compute_deviance(X.transpose(modes), cell_weights=weights.transpose(modes))
    assert deviance == pytest.approx(loaded.report.deviance)


@settings(max_examples=5)
@given(st.integers(-150, 150), st.sampled_from([-1, 1]))
def test_a_huber_fit_scales_with_the_data(exponent, sign):
    X, unit = EXAMPLES["huber"], 10.0**exponent
    model, scaled = pa.cp(X, 2, loss="huber"), pa.cp(sign * unit * X, 2, loss="huber")
    assert scaled.loss.threshold / unit == pytest.approx(model.loss.threshold, rel=0.02)
    assert_allclose(scaled.to_array() / (sign * unit), model.to_array(), atol=0.01 * X.std())


def test_weights_reach_the_statistical_optimum():
    truth, rng = create_planted((40, 35, 30))[0], np.random.default_rng(0)
    sigma = 0.05 * 10 ** rng.random(truth.shape)
    X = truth + sigma * rng.standard_normal(truth.shape)
    squared_error = ((pa.cp(X, 3, cell_weights=sigma**-2).to_array() - truth) ** 2).sum()
    parameter_count = 3 * (sum(truth.shape) - 2)
    assert squared_error == pytest.approx(parameter_count / np.mean(sigma**-2), rel=0.25)


def test_counts_that_cannot_be_listed_are_searched_on_a_sample(monkeypatch):
    X = create_counts(scale=20)[0]
    expected = pa.cp(X, 3, loss="poisson").report.deviance
    monkeypatch.setattr(expected_counts, "MAX_LISTED_CELLS", 0)
    monkeypatch.setattr(loss_plan, "MIN_SAMPLE_ENTRIES", 0)
    for module in (expected_counts, poisson_search):
        monkeypatch.setattr(module, "PROBED_CELLS", X.size // 2)
    report = pa.cp(X, 3, loss="poisson").report
    assert (report.start_count, report.deviance) == (8, pytest.approx(expected, rel=1e-3))
