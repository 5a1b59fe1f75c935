"""Corrections of a stream that is kept sparse, compared with a batch fit of the corrected data."""

import numpy as np
import pytest
import scipy.sparse

import polyadic as pa

RNG = np.random.default_rng(0)
FACTORS = RNG.random((120, 4)), *(RNG.gamma(0.3, 2, (size, 4)) for size in (20, 15))
COUNTS = RNG.poisson(np.einsum("tr,ir,jr->tij", *FACTORS) * 3).astype(float)


def update_tracker(tracker, slices):
    for x in slices:
        tracker.update(scipy.sparse.coo_array(x))
    assert tracker.layout.sparse
    return tracker


def compute_error_ratio(tracker, X):
    errors = [np.linalg.norm(m.to_array() - X) for m in (tracker.model, pa.cp(X, 4, n_starts=2))]
    return errors[0] / errors[1]


@pytest.mark.parametrize("constraints", [None, pa.NonNegative()])
def test_a_higher_rank_refits_the_past(constraints, tmp_path):
    tracker = update_tracker(pa.StreamingCP(2, grow=True, constraints=constraints), COUNTS[:60])
    tracker.save(tmp_path / "state.npz")
    tracker = pa.load(tmp_path / "state.npz")
    tracker.set_rank(4)
    assert compute_error_ratio(update_tracker(tracker, COUNTS[60:]), COUNTS) < 1.05


def test_replaced_inserted_and_dropped_slices_leave_no_trace():
    counts = np.delete(COUNTS, 100, axis=0)
    counts[30:42] = 2 * counts[30:42, ::-1, ::-1]
    tracker = update_tracker(pa.StreamingCP(4, grow=True), counts)
    tracker.replace_range(30, 42, scipy.sparse.coo_array(COUNTS[30:42]))
    tracker.replace_range(100, 100, scipy.sparse.coo_array(COUNTS[100]))
    tracker.drop_rows(0, [3, 110])
    tracker.drop_rows(1, [0])
    assert compute_error_ratio(tracker, np.delete(COUNTS, [3, 110], axis=0)[:, 1:]) < 1.02


def test_a_full_archive_holds_the_latest_slices(monkeypatch):
    monkeypatch.setattr("polyadic.stream.sparse_archive._MAX_ENTRY_COUNT", 3000)
    monkeypatch.setattr("polyadic.stream.sparse_archive._MAX_BLOCK_COUNT", 2)
    tracker = update_tracker(pa.StreamingCP(4, grow=True), COUNTS)
    for time in (5, 115):
        tracker.replace_slice(time, scipy.sparse.coo_array(COUNTS[time]))
    archive = np.concatenate([b.to_array() for b in tracker._state.algorithm_state.summary.blocks])
    assert 2500 < np.count_nonzero(archive) <= 3000
    np.testing.assert_array_equal(archive, COUNTS[-len(archive) :])
    assert compute_error_ratio(tracker, COUNTS) < 1.05
