import numpy as np
import pytest

import polyadic as pa


@pytest.fixture(params=["StreamingCP", "OnlineCP", "SDT", "RLST"])
def tracker_class(request):
    return getattr(pa, request.param)


@pytest.fixture(params=["StreamingCP", "OnlineCP"])
def general_tracker_class(request):
    """The trackers that take any order, sparse slices, constraints and new rows."""
    return getattr(pa, request.param)


@pytest.fixture
def feed_slices():
    """Update a tracker slice by slice, and return one attribute of the steps, concatenated."""

    def feed(tracker, slices, name="relative_error"):
        return np.concatenate([getattr(tracker.update(x), name) for x in slices])

    return feed


@pytest.fixture
def assert_trackers_equal():
    """Check that two trackers have the same model and history, bit for bit."""

    def assert_equal(one, other):
        assert one.slices == other.slices
        arrays = (
            [t.model.weights, *t.model.factors, t.history.relative_error, t.history.anomaly]
            for t in (one, other)
        )
        for a, b in zip(*arrays, strict=True):
            np.testing.assert_array_equal(a, b)

    return assert_equal
