"""Input types, constraints and new rows, which OnlineCP and StreamingCP both take."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from planted import (
    add_noise,
    compute_min_congruence,
    create_planted,
    hide_cells,
    reconstruct_tensor,
)

import polyadic as pa

X, TRUTH = create_planted((160, 11, 10), 3, noise=0.05)
POSITIVE, POSITIVE_TRUTH = create_planted((160, 11, 10), 3, noise=0.05, nonnegative=True)


def convert_array(kind, array, directory):
    if kind == "scipy":
        return scipy.sparse.coo_array(array)
    if kind == "memmap":
        np.save(path := directory / f"{len(list(directory.iterdir()))}.npy", array)
        return np.load(path, mmap_mode="r")
    library = pytest.importorskip(kind.split(":")[0])
    if kind == "h5py":
        file = library.File(directory / f"{len(list(directory.iterdir()))}.h5", "w")
        return file.create_dataset("X", data=array)
    return {
        "sparse": lambda: library.COO(array),
        "pyttb": lambda: library.tensor(array),
        "pyttb:sparse": lambda: library.tensor(array).to_sptensor(),
        "zarr": lambda: library.array(array),
        "dask.array": lambda: library.from_array(array, chunks=6),
        "torch": lambda: library.tensor(array, requires_grad=True),
        "xarray": lambda: library.DataArray(array),
    }[kind]()


@pytest.mark.parametrize(
    "kind",
    [
        "scipy",
        "sparse",
        "pyttb",
        "pyttb:sparse",
        "memmap",
        "h5py",
        "zarr",
        "dask.array",
        "torch",
        "xarray",
    ],
)
def test_every_kind_of_data_gives_the_dense_result(
    general_tracker_class, assert_trackers_equal, tmp_path, kind
):
    parts, dense, other = (
        [X[:20], X[20], X[21:50]],
        general_tracker_class(3),
        general_tracker_class(3),
    )
    for tracker, given in (
        (dense, parts),
        (other, [convert_array(kind, p, tmp_path) for p in parts]),
    ):
        tracker.fit(given[0]).update(given[1])
        tracker.update(given[2])
    assert_trackers_equal(dense, other)


def test_absent_cells_may_be_missing(general_tracker_class, feed_slices, assert_trackers_equal):
    observed = hide_cells(X[:60], 0.4)
    dense, sparse = general_tracker_class(3), general_tracker_class(3, absent="missing")
    feed_slices(dense, observed)
    feed_slices(sparse, map(scipy.sparse.coo_array, np.nan_to_num(observed)))
    assert_trackers_equal(dense, sparse)
    stored = scipy.sparse.coo_array(np.nan_to_num(observed))
    assert sparse.model.relative_error(stored) == pytest.approx(
        dense.model.relative_error(observed)
    )


def embed_sparsely(small, size):
    """Return sparse slices of size x size, and the rows at which they hold `small`."""
    rng = np.random.default_rng(0)
    indices = [rng.choice(size, n, replace=False) for n in small.shape[1:]]
    t, i, j = np.indices(small.shape).reshape(3, -1)
    coords = [t, indices[0][i], indices[1][j]]
    return pa.SparseTensor(coords, small.ravel(), (len(small), size, size)), indices


def test_huge_sparse_slices_are_never_made_dense(general_tracker_class, feed_slices):
    data, indices = embed_sparsely(X[:30], 100_000)
    tracker = general_tracker_class(3)
    tracemalloc.start()
    errors = feed_slices(tracker, data.slices())
    model, peak = tracker.model, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300e6
    assert np.median(errors[20:]) < 0.07
    assert model.relative_error(data) < 0.055
    rows = [
        factor[rows_of_mode]
        for factor, rows_of_mode in zip(model.factors[1:], indices, strict=True)
    ]
    assert compute_min_congruence(rows, TRUTH[1:]) > 0.99


def test_sparse_online_cp_equals_dense(feed_slices):
    data, indices = embed_sparsely(X[:60], 300)
    trackers = pa.OnlineCP(3, forgetting=0.9), pa.OnlineCP(3, forgetting=0.9)
    factors = [np.zeros((300, 3)), np.zeros((300, 3))]
    factors[0][indices[0]], factors[1][indices[1]] = TRUTH[1:]
    start = None, [TRUTH[0][:20], *factors]
    array, errors = data.to_array(), []
    for tracker, convert in zip(trackers, (np.asarray, scipy.sparse.coo_array), strict=True):
        errors.append(
            feed_slices(tracker.fit(convert(array[:20]), start), map(convert, array[20:]))
        )
    assert trackers[1].layout.sparse
    np.testing.assert_allclose(*errors, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"forgetting": 0.9, "constraints": pa.NonNegative()}])
def test_sparse_slices_with_gaps_alerts_and_a_restart(
    general_tracker_class, feed_slices, assert_trackers_equal, tmp_path, options
):
    small = hide_cells(POSITIVE[:100], 0.01)
    small[50], small[90, 4, 5] = 0, 20
    data, indices = embed_sparsely(small, 300)
    slices, tracker = list(data.slices()), general_tracker_class(3, **options)
    feed_slices(tracker, slices[:45])
    tracker.save(tmp_path / "state.npz")
    resumed = pa.load(tmp_path / "state.npz")
    for instance in (tracker, resumed):
        instance.update(scipy.sparse.coo_array((300, 300)))
        assert np.median(feed_slices(instance, slices[45:90])) < 0.07
        step = instance.update(slices[90])
    assert_trackers_equal(tracker, resumed)
    assert step.anomaly[0] > 10
    assert {row[:2] for row in step.top_rows(2)} == {(1, indices[0][4]), (2, indices[1][5])}


@pytest.mark.parametrize("fraction", [0, 0.2])
@pytest.mark.parametrize("forgetting", [1, 0.95])
def test_non_negative_on_every_mode(general_tracker_class, feed_slices, fraction, forgetting):
    data = hide_cells(POSITIVE, fraction)
    tracker = general_tracker_class(3, constraints=pa.NonNegative(), forgetting=forgetting).fit(
        data[:40]
    )
    assert feed_slices(tracker, data[40:], "scores").min() >= 0
    assert min(array.min() for array in (tracker.model.weights, *tracker.model.factors)) >= 0
    assert tracker.model.relative_error(POSITIVE) < 0.055
    assert compute_min_congruence(tracker.model.factors[1:], POSITIVE_TRUTH[1:]) > 0.98
    assert not tracker.update(-POSITIVE[0]).scores.any()


def test_constraints_by_mode_hold_through_a_restart(
    general_tracker_class, feed_slices, assert_trackers_equal, tmp_path
):
    spectra, axes = 3 * TRUTH[2], np.linalg.qr(TRUTH[1])[0]
    data = add_noise(reconstruct_tensor([TRUTH[0], axes, spectra]), 0.05)
    tracker = general_tracker_class(3, constraints={1: pa.Orthogonal(), 2: pa.Fixed(spectra)}).fit(
        data[:40]
    )
    tracker.save(tmp_path / "state.npz")
    resumed = pa.load(tmp_path / "state.npz")
    for instance in (tracker, resumed):
        feed_slices(instance, data[40:])
    assert_trackers_equal(tracker, resumed)
    _, (_, first, second) = tracker.model
    np.testing.assert_allclose(first.T @ first, np.eye(3), atol=1e-10)
    np.testing.assert_array_equal(second, spectra)
    assert tracker.model.relative_error(data) < 0.051


def test_shape_constraints(general_tracker_class, feed_slices):
    bumps = np.exp(-0.5 * ((np.arange(30)[:, None] - [7, 15, 22]) / 3) ** 2)
    data = add_noise(reconstruct_tensor([*POSITIVE_TRUTH[:2], bumps]), 0.2)
    constraints = {2: [pa.NonNegative(), pa.Unimodal(), pa.Smooth(0.1)], 1: pa.L1(0.01)}
    tracker = general_tracker_class(3, constraints=constraints).fit(data[:40])
    feed_slices(tracker, data[40:100])
    for column in tracker.model.factors[2].T:
        rises, peak = np.diff(column), column.argmax()
        assert min(column.min(), *rises[:peak], *-rises[peak:]) >= 0
    assert compute_min_congruence(tracker.model.factors[2:], [bumps]) > 0.98


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"constraints": pa.Smooth(0.1)}, "time mode"),
        ({"constraints": {1: pa.Fixed(TRUTH[1])}, "grow": True}, "Fixed"),
        ({"constraints": {2: pa.Fixed(TRUTH[1])}}, "Fixed needs shape"),
    ],
)
def test_a_constraint_that_cannot_hold_is_refused_at_the_first_slice(
    general_tracker_class, options, cause
):
    tracker = general_tracker_class(3, **options)
    with pytest.raises(ValueError, match=cause):
        tracker.update(X[0])
    assert tracker.slices == 0


@pytest.mark.parametrize("onset", [10, 60])
def test_new_rows_at_the_end(
    general_tracker_class, feed_slices, assert_trackers_equal, tmp_path, onset
):
    tracker = general_tracker_class(3, grow=True)
    feed_slices(tracker, X[:onset, :8, :9])
    feed_slices(tracker, X[onset : onset + 5, :, :9])
    tracker.save(tmp_path / "state.npz")
    resumed = pa.load(tmp_path / "state.npz")
    for instance in (tracker, resumed):
        feed_slices(instance, X[onset + 5 :])
    assert_trackers_equal(tracker, resumed)
    assert compute_min_congruence(tracker.model.factors, TRUTH) > 0.99
    # That includes the past of the new rows, which the tracker never saw.
    assert tracker.model.relative_error(X) < 0.06
    assert tracker.history.anomaly[onset] < 5


def test_new_rows_by_label(general_tracker_class, feed_slices):
    data = xr.DataArray(X, {"t": range(160), "sensor": list("abcdefghijk"), "band": range(10)})
    early = data.isel(t=slice(40), sensor=slice(2, None))
    tracker = general_tracker_class(3).fit(early)
    with pytest.raises(ValueError, match=r"sensor has the new label 'a'.*grow=True"):
        tracker.update(data[40])
    tracker.grow = True
    feed_slices(tracker, (data[t].drop_sel(sensor="abcdefghijk"[t % 11]) for t in range(40, 160)))
    order = tracker.model.labels.coords[1]
    assert "".join(order) == "cdefghijkab"
    assert tracker.model.relative_error(data.sel(sensor=order)) < 0.06


def test_sparse_slices_grow_with_zeros_in_the_past(general_tracker_class, feed_slices):
    data = reconstruct_tensor(TRUTH)
    data[:30, 9:] = 0
    tracker = general_tracker_class(3, grow=True, forgetting=0.9)
    slices = (x[: 9 if t < 30 else 11] for t, x in enumerate(data))
    assert feed_slices(tracker, map(scipy.sparse.coo_array, slices))[-10:].max() < 0.01
    assert tracker.model.shape == data.shape


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("row", [0, 1])
def test_streaming_cp_learns_a_component_on_new_rows(feed_slices, convert, row):
    data = np.zeros((45, row + 1, 2))
    data[:, 0, 0], data[25:, row, 1] = np.arange(1, 46), 9
    tracker = pa.StreamingCP(2, grow=True)
    feed_slices(tracker, (convert(x if t >= 25 else x[:1, :1]) for t, x in enumerate(data)))
    np.testing.assert_allclose(tracker.model.to_array()[25:], data[25:], atol=0.05)


def test_streaming_cp_learns_a_new_pattern_in_sparse_slices(feed_slices):
    factors = [TRUTH[0].copy(), TRUTH[1].copy(), TRUTH[2].copy()]
    factors[0][:80, 2] = 0
    for factor in factors[1:]:
        factor[:7, 2] = factor[7:, :2] = 0
    data = embed_sparsely(reconstruct_tensor(factors), 1000)[0]
    tracker = pa.StreamingCP(3)
    feed_slices(tracker, data.slices())
    assert tracker.model.relative_error(data) < 0.01


def test_a_first_block_of_one_labelled_slice_is_explained(general_tracker_class):
    data = xr.DataArray(np.ones((2, 4, 3)), {"run": ["a", "b"]}, ("run", "x", "y"))
    tracker = general_tracker_class(1)
    tracker.update(data[:1])
    with pytest.raises(ValueError, match=r"run has the new label 'b'; if the first.*set order"):
        tracker.update(data[1:])
