"""Foreground masks against OpenCV's MOG2, and a Huber stream against a stream of clean data."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import polyadic as pa
from benchmarks import data
from benchmarks.harness import print_header, print_row
from benchmarks.service import VIDEO_SECONDS, measure_command
from polyadic.kernels.arrays import HostArray

FRAME_COUNT, WARMUP_LENGTH, NOISE = 300, 20, 2.0
#: The gain at time t of the pixel at (y, x), each from 0 to 1.
LIGHTS: dict[str, Callable[..., HostArray]] = {
    "waves": lambda t, y, x: 1 + 0.25 * np.sin(12 * t) + 0.3 * np.sin(7 * t + 1) * (x - 0.5),
    "late gradient": lambda t, y, x: 1 - 0.3 * t - np.maximum(t - 0.3, 0) * y * 0.6,
    "switch": lambda t, y, x: 1 - (t % 0.5 > 0.25) * (0.2 + 0.25 * x * y),
    "lamp": lambda t, y, x: 0.8 + 0.4 * np.sin(5 * t) ** 2 * np.exp(-8 * (x - 0.7) ** 2 - 8 * y**2),
    "flicker": lambda t, y, x: 1 + 0.1 * np.sin(900 * t) + 0.2 * np.cos(9 * t) * (y - 0.5),
}
#: The background, the kind of object, its speed in pixels per frame, and the light.
TUNING_SCENES = [
    ("vtest", "square", 2.0, "waves"),
    ("vtest", "square", 0.7, "waves"),
    ("vtest", "square", 0.25, "waves"),
    ("vtest", "square", 0.7, "late gradient"),
    ("vtest", "grey square", 0.5, "waves"),
]
HELD_OUT_SCENES = [
    ("Indian Pines", "disc", 1.5, "switch"),
    ("Indian Pines", "stopping disc", 1.0, "flicker"),
    ("Urban", "disc", 0.4, "lamp"),
    ("Urban", "stopping disc", 1.5, "switch"),
    ("Jasper Ridge", "disc", 0.8, "flicker"),
    ("Jasper Ridge", "square", 0.5, "lamp"),
]


def load_background(name: str) -> HostArray:
    """Return a real image with values from 50 to 190."""
    if name == "vtest":
        image = np.median(data.load_video(400), axis=0)
    elif name == "Jasper Ridge":
        image = np.asarray(pa.read(data.DATA / "jasperRidge2_R198.hdr"))[:, :, 50]
    else:
        image = (data.load_urban() if name == "Urban" else data.load_pines())[:, :, 30]
    return np.asarray(np.interp(image, np.quantile(image, [0, 1]), [50, 190]))


def create_scene(name: str, kind: str, speed: float, light: str) -> tuple[HostArray, HostArray]:
    """Return 8-bit frames in which three objects bounce off the borders, and their masks."""
    background, rng = load_background(name), np.random.default_rng(0)
    (y, x), size = np.indices(background.shape), np.array(background.shape)
    times = np.arange(FRAME_COUNT)
    gains = LIGHTS[light](times[:, None, None] / FRAME_COUNT, y / size[0], x / size[1])
    frames, truth = background * gains, np.zeros((FRAME_COUNT, *size), bool)
    for level in (70, 150, 110) if "grey" in kind else (10, 250, 15):
        steps = np.cumsum((times + rng.integers(100)) % 100 < 50) if "stopping" in kind else times
        angle, span = rng.uniform(0, 2 * np.pi), size - 14
        path = span * rng.random(2) + speed * np.outer(steps, [np.sin(angle), np.cos(angle)])
        centres = 7 + abs(path % (2 * span) - span)
        dy, dx = y - centres[:, 0, None, None], x - centres[:, 1, None, None]
        is_inside = np.maximum(abs(dy), abs(dx)) < 6 if "square" in kind else dy**2 + dx**2 < 49
        texture = 0 if "square" in kind else 12 * np.sin(dy) * np.cos(0.7 * dx)
        frames, truth = np.where(is_inside, level + texture, frames), truth | is_inside
    return rng.normal(frames, NOISE).round().clip(0, 255).astype(np.uint8), truth


def compute_f1(masks: HostArray, truth: HostArray) -> float:
    return 2 * np.count_nonzero(masks & truth) / (np.count_nonzero(masks) + np.count_nonzero(truth))


def run_mog2(frames: HostArray) -> list[HostArray]:
    """Return MOG2's masks without and with the pixels that it calls shadows."""
    import cv2

    subtractor = cv2.createBackgroundSubtractorMOG2()
    labels = np.array([subtractor.apply(frame) for frame in frames])
    return [labels == 255, labels > 0]


def benchmark_planted(scenes: list[tuple[str, str, float, str]]) -> None:
    """F1 after the warm-up at rank 3, against the better of MOG2's two masks."""
    print_header("background", "objects", "pixels per frame", "light", "F1", "MOG2")
    for scene in scenes:
        frames, truth = create_scene(*scene)
        tracker = pa.StreamingCP(3, loss="huber", merge_modes=(1, 2))
        masks = np.array([tracker.update(frame).outlier_mask for frame in frames])
        scores = [
            compute_f1(m[WARMUP_LENGTH:], truth[WARMUP_LENGTH:]) for m in (masks, *run_mog2(frames))
        ]
        print_row(*scene, scores[0], max(scores[1:]))


def benchmark_vtest() -> None:
    """The whole command at 576 x 768. The truth is the distance from the median frame."""
    source = data.DATA / "vtest.avi"
    print_header("output", "seconds", "times real time", "peak MB")
    with tempfile.TemporaryDirectory() as directory:
        for name in ("masks.npy", "masks.mp4"):
            options = "--rank", 3, "--foreground", Path(directory, name)
            seconds, peak_memory = min(measure_command(source, *options) for _ in range(2))
            print_row(name, seconds, VIDEO_SECONDS / seconds, peak_memory)
        masks = np.load(Path(directory, "masks.npy"))
    frames = np.asarray(pa.read(source))
    median, peers = np.median(frames[::4], axis=0).astype(np.int16), run_mog2(frames)
    print()
    print_header("frames", "truth: grey levels from the median", "F1", "MOG2")
    for name, span in (("20 to 399 (tuning)", slice(20, 400)), ("400 to 794", slice(400, None))):
        distances = abs(frames[span] - median)
        for threshold in (15, 25, 40):
            scores = [compute_f1(m[span], distances > threshold) for m in (masks, *peers)]
            print_row(name, threshold, scores[0], max(scores[1:]))


def benchmark_spikes() -> None:
    """5% of the cells are off by 10 to 20 times the data's standard deviation."""
    print_header("stream", "rank", "error of the clean stream", "Huber / clean", "Gaussian / clean")
    streams = {
        "planted, 500 x 20 x 15 (tuning)": (data.create_planted((500, 20, 15), 4), 4),
        "NYC taxis (tuning)": (np.moveaxis(data.load_nyc(), 2, 0)[:500], 5),
        "Hangzhou metro": (np.moveaxis(data.load_hangzhou(), 1, 0), 5),
        "sugar (tuning)": (data.load_sugar(), 4),
        "kinetic fluorescence": (data.load_kinetic_data(), 4),
        "Urban, by row": (data.load_urban()[:, :, ::4], 6),
        "Indian Pines, by row": (data.load_pines()[:, :, ::4], 6),
        "vtest.avi, 96 x 128": (data.load_video(200), 8),
    }
    for name, (X, rank) in streams.items():
        rng = np.random.default_rng(0)
        spiked = X + (rng.random(X.shape) < 0.05) * rng.uniform(10, 20, X.shape) * np.nanstd(X)
        errors = []
        for loss, slices in (("gaussian", X), ("huber", spiked), ("gaussian", spiked)):
            tracker = pa.StreamingCP(rank, loss=loss)
            for x in slices:
                tracker.update(x)
            errors.append(np.sqrt(np.nansum((tracker.model.to_array() - X) ** 2) / np.nansum(X**2)))
        print_row(name, rank, errors[0], errors[1] / errors[0], errors[2] / errors[0])


CASES: dict[str, Callable[[], None]] = {
    "planted-tuning": partial(benchmark_planted, TUNING_SCENES),
    "planted": partial(benchmark_planted, HELD_OUT_SCENES),
    "vtest": benchmark_vtest,
    "spikes": benchmark_spikes,
}
