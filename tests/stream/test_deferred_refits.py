"""StreamingCP with refits that run in stages."""

from copy import deepcopy

import numpy as np
import pytest

import polyadic as pa
from polyadic.stream import deferred


@pytest.fixture(autouse=True)
def defer_short_slices(monkeypatch):
    monkeypatch.setattr(deferred, "_MIN_CELL_COUNT", 1000)


@pytest.fixture(scope="module")
def stream():
    """Slices of rank 3, in which the third component appears gradually."""
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(n, 3)) for n in (860, 50, 48)]
    factors[0][:, 2] *= np.linspace(-2, 1, 860).clip(0)
    return np.einsum("tr,ir,jr->tij", *factors) + 0.2 * rng.normal(size=(860, 50, 48))


def feed_until_pending(tracker, stream):
    """Update until a refit is in progress and has queued slices; return the next index."""
    state = tracker._state.algorithm_state
    while not (state.pending and len(state.queue) > 1):
        tracker.update(stream[tracker.slices])
    return tracker.slices


def test_staged_refits_reach_the_same_error(stream, feed_slices, monkeypatch):
    staged, immediate = (pa.StreamingCP(3).fit(stream[:640]) for _ in range(2))
    feed_slices(staged, stream[feed_until_pending(staged, stream) :])
    monkeypatch.setattr(deferred, "_MIN_CELL_COUNT", np.inf)
    feed_slices(immediate, stream[640:])
    expected = immediate.model.relative_error(stream)
    assert staged.model.relative_error(stream) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("keep_history", [True, False])
def test_saving_and_reading_during_a_refit_change_nothing(
    stream, keep_history, tmp_path, feed_slices, assert_trackers_equal
):
    untouched, saved = (
        pa.StreamingCP(3, keep_history=keep_history).fit(stream[:640]) for _ in range(2)
    )
    feed_until_pending(untouched, stream)
    start = feed_until_pending(saved, stream)
    copied = deepcopy(saved)
    saved.save(tmp_path / "state.npz")
    assert saved.model.shape[0] == (start if keep_history else 1)
    expected = feed_slices(untouched, stream[start:830], "scores")
    untouched.update(stream[830:])
    for tracker in (saved, copied, pa.load(tmp_path / "state.npz")):
        np.testing.assert_array_equal(feed_slices(tracker, stream[start:830], "scores"), expected)
        tracker.update(stream[830:])
        assert_trackers_equal(tracker, untouched)
    assert untouched.model.relative_error(stream[-untouched.model.shape[0] :]) < 0.3


@pytest.mark.parametrize("operation", ["replace", "drop", "rank", "grow"])
def test_edits_during_a_refit_keep_the_queued_slices(stream, operation):
    X = stream[:, :49] if operation == "grow" else stream
    tracker = pa.StreamingCP(3, grow=True).fit(X[:640])
    expected = stream[: feed_until_pending(tracker, X)]
    if operation == "replace":
        tracker.replace_slice(len(expected) - 1, stream[0])
        expected = np.concatenate([expected[:-1], stream[:1]])
    elif operation == "drop":
        tracker.drop_rows(1, [0])
        expected = expected[:, 1:]
    elif operation == "rank":
        tracker.set_rank(4)
    else:
        tracker.update(stream[len(expected) :])
        expected = stream
    optimum = pa.cp(expected, 3, n_starts=1).relative_error(expected)
    assert tracker.model.relative_error(expected) < 1.02 * optimum
