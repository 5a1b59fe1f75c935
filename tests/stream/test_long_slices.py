"""The optimised kernels for slices that are long, narrow or large."""

import numpy as np
import pytest

import polyadic as pa
from polyadic.kernels.compiled.thin import compute_thin_product
from polyadic.kernels.threads import bind_thread_count
from polyadic.stream.kernels.sketch import copy_and_sketch


def create_stream(shape, rank, noise=0.1, late=0.0):
    """Return slices and factors. The last component starts halfway at the scale ``late``."""
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(size, rank)) for size in shape]
    if late:
        factors[0][:, -1] *= late * (np.arange(shape[0]) >= shape[0] // 2)
    X = np.einsum("tr,ir,jr->tij", *factors, optimize=True)
    return X + noise * rng.normal(size=shape), factors


def test_a_sketch_adds_up_signed_cells_and_copies_them():
    rng = np.random.default_rng(0)
    cells, signs = rng.normal(size=100), rng.choice(np.array([-1, 1], np.int8), 100)
    copy, sketch = np.zeros(100), np.ones(23)
    for first, last in ((0, 11), (11, 23)):
        copy_and_sketch(cells, copy, signs, sketch, first, last)
    np.testing.assert_array_equal(copy, cells)
    np.testing.assert_allclose(sketch, np.bincount(np.arange(100) % 23, signs * cells))


@pytest.mark.parametrize("shape", [(5, 1), (70, 3000), (20, 40_000), (3000, 100)])
def test_a_product_may_overwrite_rows_of_its_array(shape):
    rng = np.random.default_rng(0)
    stack, rotation = rng.normal(size=shape), rng.normal(size=(3, shape[0]))
    expected = rotation @ stack
    actual = bind_thread_count(
        2, compute_thin_product, rotation, stack[None], stack[1:4].reshape(-1)
    )()
    np.testing.assert_allclose(actual, expected, atol=1e-10)


def test_narrow_slices_give_what_their_transposes_do(general_tracker_class, feed_slices):
    X, (time, tall, short) = create_stream((60, 101, 3), 2)
    one = general_tracker_class(2).fit(X[:20], (None, [time[:20], tall, short]))
    other = general_tracker_class(2).fit(X[:20].swapaxes(1, 2), (None, [time[:20], short, tall]))
    errors = feed_slices(one, X[20:]), feed_slices(other, X[20:].swapaxes(1, 2))
    np.testing.assert_allclose(
        *errors, rtol=1e-2 if general_tracker_class is pa.StreamingCP else 1e-9
    )
    np.testing.assert_allclose(one.history.anomaly[:21], other.history.anomaly[:21], atol=1e-7)


@pytest.mark.parametrize("late", [0.05, 1.0])
def test_a_pattern_that_follows_white_noise_is_learned(late, feed_slices):
    X, factors = create_stream((600, 50, 60), 3, 0.2, late)
    tracker = pa.StreamingCP(3).fit(X[:100])
    feed_slices(tracker, X[100:])
    assert tracker.model.relative_error(X) < 1.002 * pa.CPModel(np.ones(3), factors).relative_error(
        X
    )


def test_long_slices_resume_bit_for_bit(tmp_path, feed_slices, assert_trackers_equal):
    X, _ = create_stream((120, 50, 60), 3)
    X[70, 3, 4] = np.nan
    tracker = pa.StreamingCP(3).fit(X[:20])
    feed_slices(tracker, X[20:50])
    tracker.save(tmp_path / "state.npz")
    resumed = pa.load(tmp_path / "state.npz")
    for one in (tracker, resumed):
        feed_slices(one, X[50:])
    assert_trackers_equal(tracker, resumed)


def test_steps_own_their_copies_of_large_slices(monkeypatch, assert_trackers_equal):
    X, _ = create_stream((90, 50, 60), 3)
    X[30], X[41, 3, 4] = 0, np.nan
    monkeypatch.setattr("polyadic.stream.kernels.slices.WORK_PER_THREAD", 1000)
    tracker, copying = (pa.StreamingCP(3).fit(X[:20]) for _ in range(2))
    reused, steps = np.empty(X.shape[1:]), []
    for x in X[20:]:
        reused[:] = x
        steps.append(tracker.update(reused))
        copying.update(np.asfortranarray(x))
    filled = np.array([step.filled() for step in steps])
    np.testing.assert_array_equal(np.where(np.isnan(X[20:]), np.nan, filled), X[20:])
    assert_trackers_equal(tracker, copying)
