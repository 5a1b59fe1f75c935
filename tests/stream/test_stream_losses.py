"""`StreamingCP(loss=...)`, against planted models and batch fits under the same loss."""

import numpy as np
import pytest
from planted import create_planted, hide_cells

import polyadic as pa
from polyadic.stream import huber

LOSSES = ["poisson", "huber"]


def create_counts(seed=0, length=300):
    """Return Poisson counts of rank 3, and their rates."""
    rng = np.random.default_rng(seed)
    factors = [rng.gamma(0.7, size=(size, 3)) + 0.02 for size in (length, 12, 10)]
    rates = 2 * np.einsum("tr,ir,jr->tij", *factors)
    return rng.poisson(rates).astype(float), rates


def track_slices(X, loss, **options):
    tracker = pa.StreamingCP(3, loss=loss, **options)
    for x in X:
        tracker.update(x)
    return tracker


def compute_error(model, X):
    return np.linalg.norm(model - X) / np.linalg.norm(X)


def to_sparse(x):
    return pa.SparseTensor(np.nonzero(x), x[x != 0], x.shape)


@pytest.mark.parametrize("missing_share", [0, 0.3])
def test_a_poisson_stream_is_near_the_batch_deviance(missing_share):
    X = hide_cells(create_counts()[0], missing_share)
    model = track_slices(X, "poisson").model
    assert (model.loss, min(factor.min() for factor in model.factors) >= 0) == ("poisson", True)
    assert model.compute_deviance(X) < 1.03 * pa.cp(X, 3, loss="poisson").compute_deviance(X)


def test_sparse_and_dense_counts_give_the_same_model():
    X = create_counts(length=60)[0]
    start = pa.cp(X[:20], 3, loss="poisson")
    dense = pa.StreamingCP(3, loss="poisson").fit(X[:20], start)
    sparse = pa.StreamingCP(3, loss="poisson", grow=True).fit(to_sparse(X[:20]), start)
    dense.update(X[20:])
    sparse.update(to_sparse(X[20:]))
    assert sparse.layout.sparse
    np.testing.assert_allclose(sparse.model.to_array(), dense.model.to_array(), rtol=1e-6)


@pytest.mark.parametrize("missing_share", [0, 0.2])
@pytest.mark.parametrize("spike", [20, 1000])
def test_a_huber_stream_ignores_spikes(missing_share, spike):
    truth = create_planted((200, 15, 12), 3)[0]
    rng = np.random.default_rng(1)
    clean = hide_cells(truth + 0.1 * rng.standard_normal(truth.shape), missing_share)
    X = clean + spike * 0.1 * (rng.random(truth.shape) < 0.05)
    model = track_slices(X, "huber").model
    reference = compute_error(track_slices(clean, "gaussian").model.to_array(), truth)
    assert compute_error(model.to_array(), truth) < 1.2 * reference
    assert model.loss.threshold == pytest.approx(0.1345, rel=0.25)


def create_local_pattern():
    """Return a stream whose third component is late, brief and in one row, and its truth."""
    rng = np.random.default_rng(0)
    time, rows, columns = (rng.random((size, 3)) for size in (160, 8, 15))
    time[:, 2], rows[:, 2] = 5 * time[:, 2] * (abs(np.arange(160) - 95) < 25), np.arange(8) == 3
    truth = np.einsum("tr,ir,jr->tij", time, rows, columns)
    noise = 0.01 * rng.standard_normal(truth.shape)
    return truth + noise + 5 * (rng.random(truth.shape) < 0.05), truth


@pytest.mark.parametrize("raw_count", [130, 1000])
def test_a_huber_stream_learns_a_late_local_pattern(monkeypatch, tmp_path, raw_count):
    X, truth = create_local_pattern()
    monkeypatch.setattr(huber, "_MAX_RAW_CELLS", raw_count * X[0].size)
    X[50], truth[50] = 0, 0
    track_slices(X[:125], "huber").save(tmp_path / "state.npz")
    tracker = pa.load(tmp_path / "state.npz")
    tracker.update(X[125:])
    assert compute_error(tracker.model.to_array(), truth) < 0.02


def test_a_huber_stream_rejects_a_spike_in_a_dominant_cell():
    rng = np.random.default_rng(0)
    time, rows, columns = (1 + rng.random((size, 3)) for size in (60, 12, 10))
    rows[:, 0], columns[:, 0] = 0.3, 0.3
    rows[2, 0], columns[4, 0] = 6, 6
    truth = np.einsum("tr,ir,jr->tij", time, rows, columns)
    X = truth + 0.1 * rng.standard_normal(truth.shape)
    X[-1, 2, 4] += 500
    step = track_slices(X[:-1], "huber").update(X[-1])
    assert step.outlier_mask[2, 4]
    assert step.reconstruction[2, 4] == pytest.approx(truth[-1, 2, 4], rel=0.05)


def test_the_raw_slices_of_a_huber_stream_follow_corrections():
    X, truth = create_local_pattern()
    tracker = track_slices([*X[:30, :7], X[0], *X[31:]], "huber", grow=True)
    tracker.replace_slice(30, X[30])
    tracker.drop_rows(0, [5])
    tracker.drop_rows(2, [0])
    assert compute_error(tracker.model.to_array(), np.delete(truth, 5, 0)[..., 1:]) < 0.02


@pytest.mark.parametrize("loss", LOSSES)
def test_forgetting_follows_a_change(loss):
    (before, _), (after, rates) = create_counts(length=100), create_counts(seed=1)
    tracker = track_slices([*before, *after], loss, forgetting=0.9)
    assert compute_error(tracker.model.to_array()[-50:], rates[-50:]) < 0.15


@pytest.mark.parametrize("loss", LOSSES)
def test_a_new_row_is_learned(loss):
    X, rates = create_counts(length=200)
    tracker = track_slices([*X[:120, :10], *X[120:]], loss, grow=True)
    assert compute_error(tracker.model.to_array()[-40:, 10:], rates[-40:, 10:]) < 0.2


@pytest.mark.parametrize("loss", LOSSES)
def test_a_burst_raises_an_alert(loss):
    X = create_counts()[0]
    X[250, 3, :4] += 100
    anomalies = track_slices(X, loss).history.anomaly
    assert (anomalies.argmax(), anomalies[250] > 5) == (250, True)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("count", [10, 40])
def test_a_checkpoint_resumes_bit_for_bit(tmp_path, loss, count):
    X = create_counts(length=70)[0]
    X[45], X[46] = 0, np.nan
    track_slices(X[:count], loss).save(tmp_path / "state.npz")
    tracker = pa.load(tmp_path / "state.npz")
    for x in X[count:]:
        tracker.update(x)
    np.testing.assert_array_equal(tracker.model.to_array(), track_slices(X, loss).model.to_array())


@pytest.mark.parametrize("count", [5, 30])
def test_a_negative_count_is_refused_on_arrival(count):
    X = create_counts(length=count)[0]
    tracker = track_slices(X, "poisson")
    with pytest.raises(ValueError, match="counts of 0 or more"):
        tracker.update(hide_cells(X[0] - 0.5, 0.1))
    assert tracker.slices == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "bernoulli"}, "loss must be"),
        ({"loss": pa.Huber(1.0)}, "loss must be"),
        ({"loss": "poisson", "constraints": {1: pa.Smooth()}}, "no constraint but NonNegative"),
    ],
)
def test_unsupported_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pa.StreamingCP(2, **options).update(np.ones((4, 4)))


@pytest.mark.parametrize("tracker_class", [pa.OnlineCP, pa.SDT, pa.RLST])
def test_an_option_of_another_class_names_that_class(tracker_class):
    with pytest.raises(TypeError, match=r"no option 'loss'.*use StreamingCP"):
        tracker_class(2, loss="poisson")
    with pytest.raises(TypeError, match=r"no option 'cell_weights'.*with cp\("):
        tracker_class(2, cell_weights=np.ones(3))


def test_only_the_huber_loss_allows_corrections():
    X, rates = create_counts(length=60)
    tracker = track_slices([0 * X[0], *X[1:]], "huber")
    tracker.replace_slice(0, X[0])
    assert compute_error(tracker.model.to_array()[0], rates[0]) < 0.3
    with pytest.raises(ValueError, match="loss='poisson'"):
        track_slices(X[:3], "poisson").replace_slice(0, X[0])


def test_the_command_takes_a_loss(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    np.save("counts.npy", X := create_counts(length=40)[0])
    assert cli("track", "counts.npy", "-r", 3, "--loss", "poisson", "-o", "model.npz")[0] == 0
    expected = track_slices(X, "poisson").model.to_array()
    np.testing.assert_array_equal(pa.load("model.npz").to_array(), expected)
    error = cli("track", "counts.npy", "-r", 3, "--loss", "huber", "--method", "sdt")[2]
    assert "--loss does not apply to SDT" in error
