"""Complex data in every tracker, against planted models and naive equations."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import polyadic as pa


def draw_complex(rng, *shape):
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)) / 2**0.5


def create_stream(shape=(120, 9, 7), noise=0.02, seed=0, scores=None):
    """Return noisy slices of rank 3, and their factors."""
    rng = np.random.default_rng(seed)
    factors = [draw_complex(rng, size, 3) for size in shape]
    factors[0] = factors[0] if scores is None else scores
    return pa.CPModel(np.ones(3), factors).to_array() + noise * draw_complex(rng, *shape), factors


def assert_near_planted(tracker, X, factors, ratio=1.1):
    planted = pa.CPModel(np.ones(3), factors)
    assert tracker.model.relative_error(X) < ratio * planted.relative_error(X)
    assert pa.factor_match_score(tracker.model, planted) > 0.99


@pytest.mark.parametrize("options", [{}, {"forgetting": 0.97}])
@pytest.mark.parametrize("shape", [(120, 9, 7), (120, 40, 3)])
def test_planted_factors_are_recovered(tracker_class, options, shape):
    X, factors = create_stream(shape)
    tracker = tracker_class(3, **options)
    for x in X[:100]:
        tracker.update(x)
    step = tracker.update(X[100:])
    assert_near_planted(tracker, X, factors, 1.2)
    np.testing.assert_allclose(step.reconstruction + step.residual, X[100:])
    errors = np.linalg.norm(step.residual, axis=(1, 2)) / np.linalg.norm(X[100:], axis=(1, 2))
    np.testing.assert_allclose(step.relative_error, errors)
    assert step.relative_error.dtype == step.anomaly.dtype == tracker.model.weights.dtype == float


@pytest.mark.parametrize("shape", [(300, 12), (200, 4, 5, 3, 6), (100, 140, 120)])
def test_other_orders_and_long_slices(general_tracker_class, shape):
    X, factors = create_stream(shape)
    tracker = general_tracker_class(3).fit(X[:20])
    tracker.update(X[20:])
    assert tracker.model.relative_error(X) < 1.05 * pa.CPModel(None, factors).relative_error(X)


@pytest.mark.parametrize("name", ["SDT", "RLST"])
@pytest.mark.parametrize("options", [{"published": True}, {"published": True, "window": 30}])
def test_published_forms_correct_a_perturbed_start(name, options):
    X, factors = create_stream()
    tracker = getattr(pa, name)(3, **options).fit(X[:20], (None, [factors[0][:20], *factors[1:]]))
    assert np.median(tracker.update(X[20:]).relative_error) < 0.02


def test_online_cp_follows_its_equations():
    X, (C, A, B) = create_stream((11, 5, 4), noise=0.3)
    step = pa.OnlineCP(3).fit(X[:10], (None, [C[:10], A, B])).update(X[10])
    khatri_rao = np.einsum("ir,jr->ijr", A, B).reshape(-1, 3)
    C[10] = np.linalg.lstsq(khatri_rao, X[10].ravel())[0]
    new_a, new_b = (
        np.linalg.lstsq(np.einsum("tr,kr->tkr", C, F).reshape(-1, 3), Y.reshape(-1, Y.shape[2]))[0]
        for F, Y in ((B, X.transpose(0, 2, 1)), (A, X))
    )
    np.testing.assert_allclose(step.reconstruction, np.einsum("r,ri,rj->ij", C[10], new_a, new_b))


@pytest.mark.parametrize("name", ["OnlineCP", "SDT", "RLST"])
@settings(max_examples=5)
@given(seed=st.integers(0, 100), exponent=st.sampled_from([-80, 0, 80]), published=st.booleans())
def test_phases_of_rows_and_units_do_not_matter(name, seed, exponent, published):
    """Real data times unit phasors in every mode gives the real result times the same phasors."""
    rng = np.random.default_rng(seed)
    X, factors = rng.normal(size=(30, 6, 5)), [rng.normal(size=(n, 2)) for n in (10, 6, 5)]
    t, i, j = (np.exp(2j * np.pi * rng.random((n, 1))) for n in X.shape)
    gains = np.einsum("ta,ia,ja->tij", t := t * 10.0**exponent, i, j)
    options = {} if name == "OnlineCP" else {"published": published, "window": 8}
    real, rotated = (getattr(pa, name)(2, forgetting=0.9, **options) for _ in range(2))
    real.fit(X[:10], (None, factors))
    factors = [f * g[: len(f)] for f, g in zip(factors, (t, i, j), strict=True)]
    rotated.fit((X * gains)[:10], (None, factors))
    expected, actual = real.update(X[10:]), rotated.update((X * gains)[10:])
    np.testing.assert_allclose(
        actual.reconstruction / gains[10:], expected.reconstruction, rtol=1e-5, atol=1e-6
    )


def test_missing_cells_are_imputed(tracker_class):
    X = create_stream()[0]
    is_missing = (
        np.random.default_rng(1).random(X.shape) < np.linspace(0.1, 0.6, 120)[:, None, None]
    )
    tracker = tracker_class(3)
    filled = np.array([tracker.update(x).filled() for x in np.where(is_missing, np.nan, X)])
    assert np.sqrt(np.mean(abs(filled - X)[20:][is_missing[20:]] ** 2)) < 0.03


@pytest.mark.parametrize("count", [10, 60])
def test_checkpoint_resumes_bit_for_bit(tracker_class, count, tmp_path, assert_trackers_equal):
    X, tracker = create_stream()[0].astype(np.complex64), tracker_class(3, order=3)
    tracker.update(X[:count])
    tracker.save(tmp_path / "state.npz")
    resumed = pa.load(tmp_path / "state.npz")
    np.testing.assert_array_equal(
        resumed.update(X[count:]).scores, tracker.update(X[count:]).scores
    )
    np.testing.assert_array_equal(resumed.forecast(3), tracker.forecast(3))
    assert_trackers_equal(resumed, tracker)
    assert resumed.forecast(1).dtype == resumed.model.factors[0].dtype == np.complex64


def test_alerts_see_a_change_of_phase_and_an_outage(tracker_class):
    scores = np.exp(2j * np.pi * np.random.default_rng(2).random((300, 3)))
    X = create_stream((300, 9, 7), scores=scores)[0]
    X[200, 4], X[250] = 1j * X[200, 4], 0
    tracker = tracker_class(3)
    steps = [tracker.update(x) for x in X]
    assert np.flatnonzero(tracker.history.anomaly > 5).tolist() == [200, 250]
    assert steps[200].top_rows(1)[0][:2] == (1, 4)
    cell = steps[200].get_top_cells(1)[0]
    assert cell.observed == X[200][cell.labels]
    assert tracker.incidents[-1].direction == "down"


@pytest.mark.parametrize("pattern", ["doppler", "periodic", "random"])
def test_forecast_follows_the_phase(tracker_class, pattern):
    rng = np.random.default_rng(3)
    scores = {
        "doppler": np.exp(1j * np.outer(np.arange(212), [0, 0.31, -1.7])),
        "periodic": np.resize(draw_complex(rng, 12, 3), (212, 3)),
        "random": draw_complex(rng, 212, 3),
    }[pattern]
    X = create_stream((212, 9, 7), scores=scores)[0]
    tracker = tracker_class(3).fit(X[:100])
    step = tracker.update(X[100:200])
    for actual, expected in ((tracker.forecast(12), X[200:]), (step.expected, X[100:200])):
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert error < (1.05 if pattern == "random" else 0.06)


def test_new_rows_and_sparse_slices(general_tracker_class):
    X, factors = create_stream()
    tracker = general_tracker_class(3, grow=True).fit(scipy.sparse.coo_array(X[:30, :8]))
    for x in X[30:]:
        tracker.update(scipy.sparse.coo_array(x))
    assert_near_planted(tracker, X, factors, 2.5 if general_tracker_class is pa.OnlineCP else 1.1)


def test_corrections_and_merged_modes():
    X, factors = create_stream()
    damaged = np.concatenate([X, X[:, :1].conj() / 10], axis=1)
    tracker = pa.StreamingCP(2, window=200).fit(damaged[:30])
    tracker.update(damaged[30:])
    tracker.drop_rows(1, [9])
    tracker.set_rank(3)
    tracker.replace_slice(5, X[5])
    assert_near_planted(tracker, X, factors)
    for tracker_class in (pa.StreamingCP, pa.SDT):
        merged = tracker_class(3, merge_modes=(1, 2)).fit(X[:30])
        merged.update(X[30:])
        assert merged.model.relative_error(X) < 1.1 * tracker.model.relative_error(X)


def test_an_imaginary_part_is_never_dropped(tracker_class):
    X, factors = create_stream()
    for count in (5, 30):
        tracker = tracker_class(3, order=3)
        tracker.update(X[:count].real)
        for x in (X[30], scipy.sparse.coo_array(X[30])):
            with pytest.raises(ValueError, match="began with real data"):
                tracker.update(x)
        assert tracker.slices == count
    with pytest.raises(ValueError, match="model is complex"):
        tracker_class(3).fit(X.real, (None, factors))
    assert tracker_class(3).fit(X).update(X[0].real).filled().dtype == complex


@pytest.mark.parametrize(
    "options", [{"loss": "huber"}, {"loss": "poisson"}, {"constraints": pa.NonNegative()}]
)
def test_options_for_real_data_are_refused_at_the_first_slice(options):
    with pytest.raises(ValueError, match="complex"):
        pa.StreamingCP(3, **options).update(np.ones((4, 5), complex))


def test_a_fixed_complex_factor_stays(general_tracker_class):
    X, factors = create_stream()
    tracker = general_tracker_class(3, constraints={1: pa.Fixed(factors[1])}).fit(X[:20])
    tracker.update(X[20:])
    np.testing.assert_array_equal(tracker.model.factors[1], factors[1])
    assert_near_planted(tracker, X, factors)


def test_a_long_block_follows_drift(tracker_class):
    rng = np.random.default_rng(0)
    phase_steps = np.linspace([-2, 0, 1.5], [-1, 1, 2.5], 600)[:, None]
    A, B = (np.exp(1j * np.arange(size)[:, None] * phase_steps) for size in (10, 12))
    X = np.einsum("tr,tir,tjr->tij", draw_complex(rng, 600, 3), A, B)
    X[300] = np.nan
    tracker = tracker_class(3, forgetting=0.8).fit(X[:20])
    step = tracker.update(X[20:])
    for factor, expected in zip(tracker.model.factors[1:], (A[-1], B[-1]), strict=True):
        assert abs(factor.T.conj() @ expected).max(axis=0).min() > 0.99 * len(factor) ** 0.5
    assert step.relative_error[-1] < 0.15
