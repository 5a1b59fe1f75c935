"""The refits and the bounded archive of `StreamingCP(loss="poisson")`, against batch fits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planted import hide_cells

import polyadic as pa
from polyadic.stream import poisson
from polyadic.stream.count_archive import PROBABILITY, CountArchive

RANK = 4


def create_late_patterns(length=400, onsets=(0, 0, 100, 300)):
    """Return counts whose components start at the slices ``onsets``, and their rates."""
    rng = np.random.default_rng(0)
    factors = [rng.gamma(0.7, size=(size, RANK)) + 0.02 for size in (length, 12, 10)]
    factors[0] *= np.arange(length)[:, None] >= onsets
    rates = 5 * np.einsum("tr,ir,jr->tij", *factors)
    return rng.poisson(rates).astype(float), rates


COUNTS, RATES = create_late_patterns()


def track_slices(slices, tracker=None, **options):
    tracker = tracker or pa.StreamingCP(RANK, loss="poisson", **options)
    for x in slices:
        tracker.update(x)
    return tracker


def compute_deviance(X, rates):
    return 2 * np.nansum(X * np.log((X + 1e-300) / (rates + 1e-300)) - X + rates)


def compute_batch_ratio(X, rates):
    batch = pa.cp(X, RANK, loss="poisson")
    return compute_deviance(X, rates) / compute_deviance(X, batch.to_array())


def to_sparse(x):
    return pa.SparseTensor(np.nonzero(x), x[x != 0], x.shape)


@pytest.fixture
def small_archive(monkeypatch):
    """Limit the archive to about 100 slices."""
    monkeypatch.setattr(poisson, "_ARCHIVE_ENTRIES", 1 << 14)


@pytest.mark.parametrize("missing_share", [0, 0.3])
@pytest.mark.parametrize("unit", [1, 1e-6])
def test_late_patterns_are_learned(missing_share, unit):
    X = hide_cells(COUNTS, missing_share) * unit
    assert compute_batch_ratio(X, track_slices(X).model.to_array()) < 1.005


@pytest.mark.parametrize("gain", [1e-100, 1e100])
def test_a_refit_follows_a_change_of_scale_beyond_float32(gain):
    X = np.concatenate([COUNTS[:100], gain * COUNTS[-60:]])
    rates = track_slices(X, window=40).model.to_array()[-40:] / gain
    np.testing.assert_allclose(rates.sum(axis=(1, 2)), COUNTS[-40:].sum(axis=(1, 2)), rtol=0.01)


def test_steps_use_a_late_pattern():
    X, rates = create_late_patterns(onsets=(300, 0, 0, 0))
    step = track_slices(X[:380]).update(X[380:])
    assert compute_deviance(X[380:], step.reconstruction) < compute_deviance(X[380:], rates[380:])


def test_refits_of_large_counts_keep_their_precision():
    rng = np.random.default_rng(0)
    rates = 1e5 * np.einsum("tr,ir,jr->tij", *(rng.random((n, RANK)) for n in (110, 90, 70)))
    X = rng.poisson(rates).astype(float)
    model = track_slices(X).model
    assert compute_deviance(X, model.to_array()) < 1.01 * compute_deviance(X, rates)


def test_the_unobserved_past_of_new_rows_is_bounded(shared):
    counts = np.asarray(pa.read(shared / "data/Hangzhou_tensor.mat"), float).transpose(2, 0, 1)
    tracker = pa.StreamingCP(5, loss="poisson", grow=True)
    model = track_slices([*counts[:60, :50], *counts[60:]], tracker).model
    assert model.to_array().max() < 10 * counts.max()


def test_a_warmup_shorter_than_the_period_reaches_the_batch_deviance(shared):
    counts = np.asarray(pa.read(shared / "data/Hangzhou_tensor.mat"), float)
    counts = counts.reshape(80, -1).T.reshape(-1, 8, 10)[:540]
    assert compute_batch_ratio(counts, track_slices(counts).model.to_array()) < 1.01


@pytest.mark.usefixtures("small_archive")
@pytest.mark.parametrize("missing_share", [0, 0.3])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_evicted_slices_follow_the_factors(missing_share, is_sparse):
    X = hide_cells(COUNTS, missing_share)
    X[[50, 200]] = 0
    tracker = track_slices(map(to_sparse, X) if is_sparse else X, grow=is_sparse)
    assert tracker.layout.sparse == is_sparse
    assert len(tracker._state.algorithm_state.archive) < 140
    assert compute_batch_ratio(X, tracker.model.to_array()) < 1.03


@pytest.mark.usefixtures("small_archive")
@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_past_of_new_rows_is_missing_or_zero(is_sparse):
    X = create_late_patterns(onsets=(0, 0, 0, 0))[0]
    slices = [*X[:250, :9], *X[250:]]
    model = track_slices(map(to_sparse, slices) if is_sparse else slices, grow=True).model
    X[:250, 9:] = 0 if is_sparse else np.nan
    assert compute_batch_ratio(X, model.to_array()) < (1.25 if is_sparse else 1.03)


@pytest.mark.usefixtures("small_archive")
def test_the_missing_past_of_many_new_rows_counts_toward_the_archive_size():
    X = create_late_patterns(onsets=(0, 0, 0, 0))[0]
    tracker = track_slices([*X[:200, :3], np.tile(X[200], (4, 1))], grow=True)
    assert len(tracker._state.algorithm_state.archive) < 40
    rates = tracker.model.to_array()[:200, :3]
    assert compute_batch_ratio(X[:200, :3], rates) < 1.3


@pytest.mark.usefixtures("small_archive")
def test_a_block_gives_the_model_of_its_slices():
    block = track_slices(COUNTS[:20])
    block.update(COUNTS[20:])
    np.testing.assert_array_equal(block.model.to_array(), track_slices(COUNTS).model.to_array())


@pytest.mark.usefixtures("small_archive")
@pytest.mark.parametrize("options", [{}, {"window": 60}, {"keep_history": False}])
def test_a_checkpoint_resumes_across_refits_and_evictions(tmp_path, options):
    tracker = track_slices(COUNTS[:290], **options)
    tracker.save(tmp_path / "state.npz")
    assert tracker.model.rank == RANK  # Reading it must not change the state.
    resumed = track_slices(COUNTS[290:], pa.load(tmp_path / "state.npz"))
    expected = track_slices(COUNTS[290:], tracker).model.to_array()
    np.testing.assert_array_equal(resumed.model.to_array(), expected)


@pytest.mark.usefixtures("small_archive")
def test_without_history_the_state_is_bounded(tmp_path):
    tracker, sizes = track_slices(COUNTS[:20], keep_history=False, period=None), []
    for _ in range(4):
        tracker.update(COUNTS)
        tracker.save(tmp_path / "state.npz")
        sizes.append((tmp_path / "state.npz").stat().st_size)
    assert max(sizes) < 1.25 * min(sizes)
    assert compute_batch_ratio(COUNTS, tracker.model.to_array()) < 1.05


def test_a_window_fits_only_the_latest_slices():
    X = np.concatenate([COUNTS[:100, ::-1], COUNTS[-80:]])
    assert compute_batch_ratio(X[-50:], track_slices(X, window=50).model.to_array()[-50:]) < 1.005


@pytest.mark.parametrize("options", [{}, {"window": 1}, {"forgetting": 0.01}])
@pytest.mark.parametrize(("rank", "shape"), [(1, (60, 1)), (3, (60, 2)), (2, (60, 1, 3, 1))])
def test_tiny_streams_end_with_their_last_slice(options, rank, shape):
    X = np.random.default_rng(0).poisson(9, len(np.empty(shape))) + 1.0
    X = np.multiply.outer(X, np.arange(np.prod(shape[1:])).reshape(shape[1:]) + 1)
    model = track_slices(X, pa.StreamingCP(rank, loss="poisson", **options)).model
    np.testing.assert_allclose(model.to_array()[-1], X[-1], rtol=0.02)


@given(st.floats(0.995, 1), st.integers(0, 100))
def test_nested_samples_estimate_weighted_sums(forgetting, seed):
    layout = track_slices([np.ones(3)]).layout
    rng, archive = np.random.default_rng(seed), CountArchive.create_empty(1)
    for index in range(1000):
        archive.append(np.zeros((1, 1), np.uint32), np.ones(1), index, rng.exponential(), layout)
    weights = forgetting ** np.arange(1000)[::-1]
    for count in (400, 200):
        probabilities = archive.draw_sample(weights[archive.indices], 0, count, layout)
        archive = archive.select_slices(probabilities)
    estimate = (weights[archive.indices] / archive.records.array[:, PROBABILITY]).sum()
    assert (len(archive), estimate) == (200, pytest.approx(weights.sum(), rel=0.15))
