"""The results and options of SDT and RLST."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from planted import add_noise, compute_min_congruence, create_planted, reconstruct_tensor

import polyadic as pa

BOTH_TRACKERS = pytest.mark.parametrize("tracker_name", ["SDT", "RLST"])
WINDOWS = pytest.mark.parametrize("window", [None, 10])


def start_tracker(tracker_name, X, factors, count=20, **options):
    start = (None, [factors[0][:count], *factors[1:]])
    return getattr(pa, tracker_name)(factors[0].shape[1], **options).fit(X[:count], model=start)


@BOTH_TRACKERS
@pytest.mark.parametrize("window", ["exp", "trunc"])
def test_published_form_gives_the_authors_outputs(shared, tracker_name, window):
    file = np.load(shared / "reference" / f"{tracker_name.lower()}_{window}_a.npz")
    X, first = file["X"], int(file["n_init"])
    expected = {
        key: file[key + "_inner1" * (tracker_name == "RLST")] for key in ("A", "B", "C", "residual")
    }
    tracker = getattr(pa, tracker_name)(
        int(file["rank"]),
        time_axis=2,
        forgetting=float(file["forgetting"]),
        window=int(file["window"]) or None,
        published=True,
    ).fit(X[..., :first], model=(None, [file["A0"], file["B0"], file["C0"]]))
    errors = [tracker.update(X[..., t]).relative_error[0] for t in range(first, X.shape[2])]

    np.testing.assert_allclose(errors, expected["residual"], rtol=0, atol=1e-9)
    for actual, reference in zip(
        tracker.model.factors, (expected[key] for key in "ABC"), strict=True
    ):
        np.testing.assert_allclose(actual, reference / np.linalg.norm(reference, axis=0), atol=1e-9)
    reconstruction = reconstruct_tensor([expected[key] for key in "ABC"])
    np.testing.assert_allclose(tracker.model.to_array(), reconstruction, rtol=0, atol=1e-9)


@BOTH_TRACKERS
def test_published_form_takes_tall_slices_as_it_takes_them_padded(tracker_name):
    X, (C, A, B) = create_planted((40, 30, 3), 2, noise=0.1)
    wide = np.pad(X, ((0, 0), (0, 0), (0, 20))), (C, A, np.pad(B, ((0, 20), (0, 0))))
    models = []
    for data, factors in ((X, (C, A, B)), wide):
        tracker = start_tracker(tracker_name, data, factors, forgetting=0.9, published=True)
        tracker.update(data[20:])
        models.append(tracker.model.to_array()[..., :3])
    np.testing.assert_allclose(*models, atol=1e-9)


def run_naive_stable_form(X, factors, count, forgetting, window, rescore):
    """The stable recursion with H formed in full, and P summed afresh."""
    C, A, B = factors
    rows = list(C[:count] * np.linalg.norm(A, axis=0) * np.linalg.norm(B, axis=0))
    A, B = (factor / np.linalg.norm(factor, axis=0) for factor in (A, B))
    for x in X[count:]:
        H = np.einsum("ir,jr->ijr", A, B).reshape(x.size, -1)
        rows.append(c := np.linalg.lstsq(H, x.ravel())[0])
        P = sum(forgetting**age * np.outer(r, r) for age, r in enumerate(rows[::-1][:window]))
        H += np.outer(x.ravel() - H @ c, np.linalg.solve(P + 0.5 * np.diag(P.diagonal()), c))
        H = H.reshape(*x.shape, -1)
        B = np.einsum("ijr,ir->jr", H, A)
        A = np.einsum("ijr,jr->ir", H, B)
        c = c * np.linalg.norm(B, axis=0)
        A, B = (factor / np.linalg.norm(factor, axis=0) for factor in (A, B))
        if rescore:
            c = np.linalg.lstsq(np.einsum("ir,jr->ijr", A, B).reshape(x.size, -1), x.ravel())[0]
    return A, B, c


@example(tracker_name="RLST", sides=(19, 3), rank=2, forgetting=0.8, window=7)
@given(
    tracker_name=st.sampled_from(["SDT", "RLST"]),
    sides=st.tuples(st.integers(3, 19), st.integers(3, 19)),
    rank=st.integers(1, 3),
    forgetting=st.sampled_from([0.8, 1.0]),
    window=st.sampled_from([None, 7, 26]),
)
def test_stable_form_follows_its_equations(tracker_name, sides, rank, forgetting, window):
    X, factors = create_planted((45, *sides), rank, noise=0.1)
    tracker = start_tracker(tracker_name, X, factors, forgetting=forgetting, window=window)
    step = tracker.update(X[20:])
    A, B, c = run_naive_stable_form(X, factors, 20, forgetting, window, tracker_name == "RLST")
    for actual, naive in zip((*tracker.model.factors[1:], step.scores[-1]), (A, B, c), strict=True):
        np.testing.assert_allclose(actual, naive, atol=1e-9)


@BOTH_TRACKERS
@WINDOWS
def test_a_long_noisy_stream_stays_at_the_noise_floor(tracker_name, window):
    X, factors = create_planted((20_000, 8, 7), 3, noise=0.1)
    tracker = start_tracker(tracker_name, X, factors, forgetting=0.9, window=window)
    tracker.update(X[20:-200])
    errors = np.array([tracker.update(x).relative_error[0] for x in X[-200:]])
    sizes = np.linalg.norm(X[-200:], axis=(1, 2))
    assert np.linalg.norm(errors * sizes) < 1.15 * np.linalg.norm(
        (X - reconstruct_tensor(factors))[-200:]
    )
    assert compute_min_congruence(tracker.model.factors[1:], factors[1:]) > 0.97


@BOTH_TRACKERS
@pytest.mark.parametrize("options", [{"forgetting": 0.9}, {"window": 12}])
def test_drifting_factors_are_followed(tracker_name, options):
    _, (C, A, B) = create_planted((600, 12, 11), 3)
    _, (_, other, _) = create_planted((600, 12, 11), 3, seed=1)
    angle = np.linspace(0, np.pi / 2, 600)[:, None, None]
    X = add_noise(
        np.einsum("tr,tir,jr->tij", C, np.cos(angle) * A + np.sin(angle) * other, B), 0.05
    )
    tracker = start_tracker(tracker_name, X, (C, A, B), **options)
    tracker.update(X[20:])
    assert compute_min_congruence(tracker.model.factors[1:], [other, B]) > 0.98


@BOTH_TRACKERS
@WINDOWS
@pytest.mark.parametrize("published", [False, True])
def test_blank_slices_change_nothing(tracker_name, window, published, tmp_path):
    X, factors = create_planted((60, 8, 7), 3, noise=0.05)
    options = {"forgetting": 0.9, "window": window, "published": published}
    plain, paused = (start_tracker(tracker_name, X, factors, **options) for _ in range(2))
    plain.update(X[20:])
    paused.update(X[20:33])
    assert not paused.update(np.zeros((10_000, 8, 7))).scores.any()
    paused.save(tmp_path / "state.npz")
    paused = pa.load(tmp_path / "state.npz")
    paused.update(X[33:])
    for mode in (1, 2):
        np.testing.assert_array_equal(paused.model.factors[mode], plain.model.factors[mode])


@BOTH_TRACKERS
@WINDOWS
@pytest.mark.parametrize("published", [False, True])
def test_an_excess_rank_still_fits_exactly(tracker_name, window, published):
    tracker = getattr(pa, tracker_name)(3, forgetting=0.9, window=window, published=published)
    X = np.ones((200, 4, 3)) * np.arange(1, 201)[:, None, None]
    errors = [tracker.update(x).relative_error[0] for x in X]
    assert max(errors[-50:]) < 1e-4


@BOTH_TRACKERS
def test_a_truncated_window_forgets_an_outlier_slice(tracker_name):
    X, factors = create_planted((600, 8, 7), 3, noise=0.02)
    X[50] *= 1e12
    tracker = start_tracker(tracker_name, X, factors, window=12)
    tracker.update(X[20:300])
    X, factors = create_planted((300, 8, 7), 3, noise=0.02, seed=1)
    tracker.update(X)
    assert compute_min_congruence(tracker.model.factors[1:], factors[1:]) > 0.99


@BOTH_TRACKERS
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 3}, "above the rank"),
        ({"window": 7.5}, "whole number"),
        ({"order": 4}, "streams of matrices"),
        ({"published": "yes"}, "True or False"),
    ],
)
def test_bad_options_are_refused(tracker_name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(pa, tracker_name)(3, **options)


def test_a_window_too_large_for_memory_is_refused():
    with pytest.raises(ValueError, match="shorter window"):
        pa.RLST(2, window=10**12, published=True).fit(create_planted()[0])
