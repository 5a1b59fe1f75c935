"""The results of OnlineCP and StreamingCP, against references."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planted import (
    add_noise,
    compute_min_congruence,
    compute_naive_mttkrp,
    create_planted,
    hide_cells,
    reconstruct_tensor,
)
from scipy.io import loadmat

import polyadic as pa
from polyadic.kernels.threads import bind_thread_count
from polyadic.stream.kernels.panels import compute_row_dots, multiply_by_panels


@given(st.integers(1, 11), st.integers(1, 11), st.integers(1, 19))
def test_panel_products_match_numpy(rank, rows, columns):
    rng = np.random.default_rng(0)
    matrix, left, right = (
        rng.normal(size=s) for s in ((rows, columns), (rank, rows), (rank, columns))
    )
    np.testing.assert_allclose(multiply_by_panels(left, matrix), left @ matrix, atol=1e-13)
    np.testing.assert_allclose(compute_row_dots(right, matrix), right @ matrix.T, atol=1e-13)


@pytest.mark.parametrize("order", [3, 4])
@pytest.mark.parametrize("size", [1, 5])
def test_online_cp_gives_the_authors_outputs(shared, order, size):
    file = np.load(shared / "reference" / f"onlinecp_order{order}_batch{size}_a.npz")
    X, first, names = file["X"], int(file["n_init"]), "ABCD"[:order]
    start = None, [file[f"{name}0"] for name in names]
    tracker = pa.OnlineCP(3, time_axis=-1).fit(X[..., :first], model=start)
    for k, t in enumerate(range(first, X.shape[-1], size)):
        block = X[..., t : t + size]
        step = tracker.update(block[..., 0] if size == 1 else block)
        squares = np.square(block).reshape(-1, size).sum(axis=0)
        residual = np.sqrt(step.relative_error**2 @ squares / squares.sum())
        assert residual == pytest.approx(file["residual"][k], abs=1e-9)
        fitness = 1 - tracker.model.relative_error(X[..., : t + size])
        assert fitness == pytest.approx(file["fitness"][k], abs=1e-9)
    norms = [np.linalg.norm(file[name], axis=0) for name in names]
    np.testing.assert_allclose(tracker.model.weights, np.prod(norms, axis=0), rtol=1e-9)
    for factor, name, norm in zip(tracker.model.factors, names, norms, strict=True):
        np.testing.assert_allclose(factor, file[name] / norm, atol=1e-9, rtol=0)


def run_naive_online_cp(X, factors, size, forgetting):
    """The equations of the paper, with each slice's terms weighted by its age."""
    factors, first, modes = list(factors), len(factors[0]), range(1, X.ndim)

    def compute_gram(matrices, skip):
        return np.prod([f.T @ f for k, f in enumerate(matrices) if k != skip], axis=0)

    P, Q, rows = dict.fromkeys(modes, 0), dict.fromkeys(modes, 0), []
    for block in np.split(X, range(first, len(X), size)):
        if rows:
            factors[0] = compute_naive_mttkrp(block, factors, 0) @ np.linalg.inv(
                compute_gram(factors, 0)
            )
        for x, row in zip(block, factors[0], strict=True):
            for n in modes:
                P[n] = forgetting * P[n] + compute_naive_mttkrp(
                    x[None], [row[None], *factors[1:]], n
                )
                Q[n] = forgetting * Q[n] + compute_gram([row[None], *factors[1:]], n)
        if rows:
            factors[1:] = [P[n] @ np.linalg.inv(Q[n]) for n in modes]
        rows.append(factors[0])
    return factors


@given(
    shape=st.lists(st.integers(4, 7), min_size=1, max_size=4),
    rank=st.integers(1, 10),
    size=st.sampled_from([1, 3]),
    forgetting=st.sampled_from([1.0, 0.8]),
)
def test_online_cp_follows_its_equations_at_any_order(shape, rank, size, forgetting):
    rank = min(rank, np.prod(shape) // 2)
    X, truth = create_planted((16, *shape), rank, noise=0.05)
    start = [truth[0][:10], *truth[1:]]
    tracker = pa.OnlineCP(rank, forgetting=forgetting).fit(X[:10], model=(None, start))
    for t in range(10, 16, size):
        tracker.update(X[t : t + size])
    expected = reconstruct_tensor(run_naive_online_cp(X, start, size, forgetting))
    np.testing.assert_allclose(tracker.model.to_array()[-size:], expected, atol=1e-8)


def test_online_cp_follows_its_equations_on_threads():
    X, truth = create_planted((14, 701, 603), 10, noise=0.05)
    start = [truth[0][:12], *truth[1:]]
    tracker = pa.OnlineCP(10).fit(X[:12], model=(None, start))
    with pytest.raises(ValueError, match="infinity"):
        tracker.update(np.where(X[0] == X[0, -1, -1], np.inf, X[0]))
    for x in X[12:]:
        step = bind_thread_count(2, tracker.update, x)()
    expected = reconstruct_tensor(run_naive_online_cp(X, start, 1, 1.0))[0]
    np.testing.assert_allclose(
        reconstruct_tensor([step.scores, *tracker.model.factors[1:]])[0], expected, atol=1e-8
    )
    np.testing.assert_array_equal(step.filled(), X[-1])


def test_streaming_cp_is_near_batch_on_real_data(shared, feed_slices):
    X = loadmat(shared / "data" / "Hangzhou_tensor.mat")["tensor"]
    tracker = pa.StreamingCP(10, time_axis=1).fit(X[:, :5])
    feed_slices(tracker, np.moveaxis(X, 1, 0)[5:])
    assert tracker.model.relative_error(X) < 1.03 * 0.12251


def test_streaming_cp_predicts_hidden_cells_like_batch(shared, feed_slices):
    X = np.moveaxis(loadmat(shared / "data" / "NYC_tensor.mat")["tensor"], 2, 0)[:400]
    observed = hide_cells(X, 0.3)
    tracker = pa.StreamingCP(5).fit(observed[:80])
    feed_slices(tracker, observed[80:])
    actual, batch = (
        m.relative_error(X, mask=np.isnan(observed)) for m in (tracker.model, pa.cp(observed, 5))
    )
    assert actual < 1.05 * batch


@pytest.mark.parametrize("shape", [(12, 13), (5, 6, 7), (130, 130)])
def test_streaming_cp_learns_components_that_appear_late(feed_slices, shape):
    truth = create_planted((300, *shape), 4)[1]
    truth[0][:150, 2:] = 0
    X = add_noise(reconstruct_tensor(truth), 0.1)
    tracker = pa.StreamingCP(4).fit(X[:60])
    anomalies = feed_slices(tracker, X[60:], "anomaly")
    assert anomalies[90:95].max() > 5
    assert np.median(anomalies[130:]) < 1
    assert tracker.model.relative_error(X) < 0.1
    assert compute_min_congruence(tracker.model.factors, truth) > 0.99


@pytest.mark.parametrize("size", [1e2, 1e8])
@pytest.mark.parametrize("onset", [5, 30, 100])
def test_streaming_cp_is_robust_to_an_outlier_slice(feed_slices, size, onset):
    X, truth = create_planted((200, 11, 10), 3, noise=0.05)
    X[onset] = size * np.random.default_rng(1).standard_normal((11, 10))
    tracker = pa.StreamingCP(3)
    assert np.median(feed_slices(tracker, X)[-50:]) < 0.07
    assert compute_min_congruence(tracker.model.factors[1:], truth[1:]) > 0.98
    assert tracker.history.anomaly.argmax() == onset


@pytest.mark.parametrize("options", [{"window": 40}, {"forgetting": 0.9}])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_streaming_cp_forgets_old_slices(feed_slices, options, scale):
    old, _ = create_planted((100, 11, 10), 3, noise=0.05)
    new, truth = create_planted((250, 11, 10), 3, noise=0.05, seed=1)
    tracker = pa.StreamingCP(3, **options).fit(old)
    assert np.median(feed_slices(tracker, scale * new)[-30:]) < 0.07
    assert compute_min_congruence(tracker.model.factors[1:], truth[1:]) > 0.99


def test_a_stream_of_vectors_gives_pca(feed_slices):
    X = create_planted((400, 30), 6)[0]
    tracker = pa.StreamingCP(3)
    feed_slices(tracker, X)
    left, values, right = np.linalg.svd(X, full_matrices=False)
    np.testing.assert_allclose(np.sort(tracker.model.weights)[::-1], values[:3], rtol=1e-8)
    expected = left[:, :3] * values[:3] @ right[:3]
    np.testing.assert_allclose(tracker.model.to_array(), expected, atol=1e-7)
