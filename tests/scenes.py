"""A planted video: a square that moves over a smooth background in changing light."""

import numpy as np


def create_scene(frame_count, speed=1.5, size=7, shape=(31, 45)):
    """Return the 8-bit frames, the masks of the square, and the backgrounds."""
    t, y, x = np.ogrid[:frame_count, : shape[0], : shape[1]]
    light = 1 + 0.2 * np.sin(t / 25) + 0.2 * np.sin(t / 40) * (x / shape[1] - 0.5)
    backgrounds = (100 + 30 * np.sin(y / 4) * np.cos(x / 5)) * light
    top, left = (
        abs((5 + speed * rate * t) % (2 * (length - size)) - (length - size))
        for length, rate in zip(shape, (0.6, 1), strict=True)
    )
    truth = (y >= top) & (y < top + size) & (x >= left) & (x < left + size)
    frames = np.random.default_rng(0).normal(np.where(truth, 240, backgrounds), 1.5)
    return frames.round().astype(np.uint8), truth, backgrounds


def compute_f1(masks, truth):
    return 2 * (masks & truth).sum() / (masks.sum() + truth.sum())
