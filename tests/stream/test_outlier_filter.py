"""The Huber stream as a background model: masks, slow objects, ghosts and lasting changes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenes import compute_f1, create_scene

import polyadic as pa
from polyadic.stream.outlier_filter import threshold_z_scores


def create_tracker(rank=3, order=3, **options):
    return pa.StreamingCP(rank, loss="huber", merge_modes=range(1, order), **options)


def collect_masks(tracker, frames):
    return np.array([tracker.update(frame).outlier_mask for frame in frames])


@pytest.mark.parametrize("speed", [0.2, 1.5])
def test_moving_objects_stay_out_of_the_background(speed):
    frames, truth, backgrounds = create_scene(160, speed=speed)
    masks = collect_masks(tracker := create_tracker(), frames)
    assert compute_f1(masks[80:], truth[80:]) > 0.98
    assert abs(tracker.model.to_array() - backgrounds)[80:].max() < 12


def test_the_reconstruction_is_the_background_also_after_a_refit():
    frames, _, backgrounds = create_scene(70)
    tracker = create_tracker().fit(frames[:20])
    steps = [tracker.update(frame) for frame in frames[20:]]
    errors = np.array([step.reconstruction for step in steps]) - backgrounds[20:]
    assert np.sqrt((errors**2).mean(axis=(1, 2))).max() < 1.5


def test_a_block_has_the_masks_of_its_frames():
    frames, truth, _ = create_scene(120)
    step = create_tracker(keep_history=False).fit(frames[:20]).update(frames[20:])
    assert compute_f1(step.outlier_mask, truth[20:]) > 0.98


@pytest.mark.parametrize("channel_count", [0, 3])
def test_the_ghost_of_an_object_that_leaves_is_removed(channel_count):
    frames = create_scene(70, size=0)[0].astype(float)
    frames[:30, 5:15, 10:22] *= 2
    frames = frames[..., None] * [1, 0.8, 0.5] if channel_count else frames
    masks = collect_masks(create_tracker(order=frames.ndim), frames)
    assert masks[31, 5:15, 10:22].all()
    assert masks[50:].mean() < 0.001


def test_an_object_that_stops_is_foreground_until_the_memory_ends():
    frames = create_scene(130, size=0)[0]
    frames[30:, 5:15, 10:22] = 250
    masks = collect_masks(create_tracker(window=60), frames)[:, 5:15, 10:22]
    assert (masks[30:85].all(), masks[110:].mean() < 0.01) == (True, True)


@pytest.mark.parametrize("width", [30, 45])
def test_a_sudden_shadow_neither_hides_an_object_nor_is_one(width):
    frames, truth, _ = create_scene(100, shape=(64, 90))
    frames[50:, :, :width] = frames[50:, :, :width] * 0.6
    masks = collect_masks(create_tracker(rank=4), frames)
    assert compute_f1(masks[50:], truth[50:]) > 0.95


def test_a_large_object_is_not_a_change_of_light():
    frames = create_scene(60, size=0, shape=(64, 90))[0]
    frames[30:, :, :30] = 200
    assert collect_masks(create_tracker(), frames)[30:, :, :30].mean() > 0.95


def test_a_lasting_change_of_one_sensor_is_learned():
    rng = np.random.default_rng(0)
    X = np.outer(rng.uniform(1, 2, 150), rng.uniform(1, 2, 30)) + rng.normal(0, 0.02, (150, 30))
    X[50:, 3] *= 2
    masks = collect_masks(tracker := pa.StreamingCP(1, loss="huber", forgetting=0.9), X)
    assert masks[50:58, 3].all()
    np.testing.assert_allclose(tracker.model.to_array()[-5:, 3], X[-5:, 3], rtol=0.03)


@pytest.mark.parametrize("level", [0, 90])
def test_a_plain_background_without_noise(level):
    truth = create_scene(50)[1]
    masks = collect_masks(create_tracker(), np.where(truth, 255, level))
    assert compute_f1(masks[20:], truth[20:]) > 0.99


def test_black_borders_and_missing_pixels_are_not_foreground():
    frames, truth, _ = create_scene(50)
    frames, truth = (np.pad(a, [(0, 0), (0, 0), (50, 50)]) for a in (frames * 1.0, truth))
    is_missing = np.random.default_rng(0).random(frames.shape) < 0.05
    masks = collect_masks(create_tracker(), np.where(is_missing, np.nan, frames))
    assert compute_f1(masks[20:], (truth & ~is_missing)[20:]) > 0.97


def test_a_checkpoint_continues_with_the_same_masks(tmp_path):
    frames = create_scene(70, speed=0.3)[0]
    collect_masks(tracker := create_tracker(), frames[:33])
    tracker.save(tmp_path / "state.npz")
    resumed = collect_masks(pa.load(tmp_path / "state.npz"), frames[33:])
    np.testing.assert_array_equal(resumed, collect_masks(tracker, frames[33:]))


def test_dropped_rows_leave_the_masks_of_the_others():
    frames, truth, _ = create_scene(50)
    collect_masks(tracker := create_tracker(), frames[:30])
    tracker.drop_rows(2, [0, 1, 2])
    assert compute_f1(collect_masks(tracker, frames[30:, :, 3:]), truth[30:, :, 3:]) > 0.98


@settings(max_examples=4)
@given(st.integers(-300, 300))
def test_the_units_do_not_change_the_masks(exponent):
    frames = create_scene(30)[0]
    masks = [collect_masks(create_tracker(), frames * gain) for gain in (1.0, 2.0**exponent)]
    assert (masks[0] != masks[1]).mean() < 1e-4


def test_the_threshold_passes_a_long_tail_but_not_a_faint_object():
    rng = np.random.default_rng(0)
    bright = rng.normal(60, 1, 1000)
    tail = threshold_z_scores(np.r_[bright, rng.laplace(0, 1.5, 100_000)] ** 2)
    faint = threshold_z_scores(np.r_[bright, rng.normal(8, 1, 500), rng.normal(size=100_000)] ** 2)
    assert (tail[:1000].all(), tail[1000:].sum() < 30, faint[:1500].all()) == (True, True, True)


@pytest.mark.parametrize("seed", range(3))
def test_the_initial_fit_tells_spikes_from_a_long_tailed_signal(seed):
    rng = np.random.default_rng(seed)
    truth = np.einsum("tr,ir,jr->tij", *(rng.gamma(0.7, size=(n, 3)) for n in (140, 20, 15)))
    clean = rng.normal(truth, 0.05)[:40]
    X = clean + 30 * (rng.random(clean.shape) < 0.05)
    model = pa.StreamingCP(3, loss="huber").fit(X).model
    assert np.linalg.norm(model.to_array() - clean) < 1.1 * np.linalg.norm(truth[:40] - clean)
