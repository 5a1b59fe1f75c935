"""One small stream for every kind of tracker state that format version 1 could hold.

Run as a script with polyadic at commit af6e2bb, it writes each scenario's checkpoint, and in
``expected.npz`` the outputs of that release after resuming from each.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xarray as xr

import polyadic as pa

SLICE_COUNT = 70


@dataclass
class Scenario:
    """A tracker, its input, and how many slices precede the checkpoint."""

    tracker_name: str
    options: dict = field(default_factory=dict)
    traits: str = ""
    saved_count: int = 33
    shape: tuple = (5, 4)

    def create_tracker(self):
        return getattr(pa, self.tracker_name)(**{"rank": 2, **self.options})

    def create_slices(self):
        rng = np.random.RandomState(0)  # Unlike Generator, its sequence is frozen.
        factors = [rng.rand(size, 2) ** 2 for size in (SLICE_COUNT, *self.shape)]
        X = pa.CPModel(np.ones(2), factors).to_array()
        X += 0.002 * rng.rand(*X.shape)
        if "blank" in self.traits:
            X[[0, 3, 4, 28]] = 0
        if "missing" in self.traits:
            X[rng.rand(*X.shape) < 0.1] = np.nan
        if "unobserved" in self.traits:
            X[:40, 0] = np.nan
        X *= 1e100 if "scaled" in self.traits else 1
        slices = list(X.astype(np.float32) if "float32" in self.traits else X)
        if "growing" in self.traits:
            slices[:30] = [x[:-1] for x in slices[:30]]
        if "sparse" in self.traits:
            slices = [pa.SparseTensor(np.nonzero(x), x[x != 0], x.shape) for x in slices]
        if "labelled" in self.traits:
            days = np.datetime64("2024-01-01", "ns") + np.arange(len(X)) * np.timedelta64(1, "D")
            sensors, identifiers = np.array(["007", "07", "é", "b", "a"]), 2**62 + np.arange(4)
            slices = [
                xr.DataArray(x, [("sensor", sensors[: len(x)]), ("id", identifiers)]).assign_coords(
                    day=day
                )
                for x, day in zip(slices, days, strict=True)
            ]
        return slices


def collect_outputs(tracker, slices):
    """Return what a user can read from a resumed tracker, before and after ``slices``."""
    outputs = {"initial_model": tracker.model.to_array()} if tracker.slices else {}
    steps = [tracker.update(x) for x in slices]
    outputs |= {
        "scores": np.concatenate([step.scores for step in steps if step.ready]),
        "anomaly": tracker.history.anomaly,
        "index": tracker.history.index,
        "weights": tracker.model.weights,
    }
    outputs |= {f"factor_{mode}": factor for mode, factor in enumerate(tracker.model.factors)}
    labels = enumerate(tracker.model.labels.coords)
    outputs |= {f"labels_{mode}": rows for mode, rows in labels if rows is not None}
    if "initial_model" in outputs:
        outputs["initial_model"] = outputs["initial_model"].ravel()[::7][:500]
    return outputs


def write_files(directory):
    expected = {}
    for name, scenario in SCENARIOS.items():
        tracker, slices = scenario.create_tracker(), scenario.create_slices()
        for x in slices[: scenario.saved_count]:
            tracker.update(x)
        tracker.metadata = METADATA
        tracker.save(path := directory / f"{name}.npz")
        outputs = collect_outputs(pa.load(path), slices[scenario.saved_count :])
        expected |= {f"{name}/{key}": value for key, value in outputs.items()}
    np.savez_compressed(directory / "expected.npz", **expected)


METADATA = {"class": "Run", "array": [1, None, "é"], "track": {"offset": 2**63}}
FIXED_FACTOR = np.array([[1, 0], [0.5, 0.1], [0.2, 1], [0, 0.3]])
SCENARIOS = {
    "empty": Scenario("StreamingCP", {"window": 12, "seed": 3, "warmup": 9}, saved_count=0),
    "warmup": Scenario("StreamingCP", {"time_axis": "day"}, "labelled blank missing", 9),
    "warmup_auto_rank": Scenario("OnlineCP", {"rank": "auto"}, saved_count=9),
    "warmup_sparse": Scenario("OnlineCP", {"grow": True}, "sparse blank", 9),
    "streaming_window": Scenario("StreamingCP", {"window": 12}, "blank scaled"),
    "streaming_no_history": Scenario("StreamingCP", {"forgetting": 0.9, "keep_history": False}),
    "streaming_missing": Scenario("StreamingCP", {"window": 30}, "missing unobserved"),
    "streaming_growing": Scenario(
        "StreamingCP", {"grow": True, "window": 30, "time_axis": "day"}, "growing labelled"
    ),
    "streaming_sparse": Scenario("StreamingCP", {"grow": True}, "sparse growing", 35),
    "streaming_nonnegative": Scenario(
        "StreamingCP", {"constraints": pa.NonNegative(), "forgetting": 0.97}
    ),
    "streaming_vectors": Scenario("StreamingCP", {"window": 20}, "float32", shape=(9,)),
    "streaming_sketched": Scenario("StreamingCP", {"rank": 1, "window": 4}, shape=(40, 39)),
    "online_forgetting": Scenario(
        "OnlineCP", {"forgetting": 0.9, "time_axis": -1}, shape=(3, 4, 3)
    ),
    "online_growing": Scenario("OnlineCP", {"grow": True, "forgetting": 0.95}, "growing labelled"),
    "online_sparse": Scenario("OnlineCP", {"grow": True}, "sparse missing"),
    "online_absent_missing": Scenario("OnlineCP", {"absent": "missing"}, "sparse blank"),
    "online_constrained": Scenario(
        "OnlineCP",
        {"constraints": {1: [pa.NonNegative(), pa.Smooth(0.1)], 2: pa.Fixed(FIXED_FACTOR)}},
    ),
    "sdt_window": Scenario("SDT", {"window": 8, "forgetting": 0.95}, "missing blank"),
    "sdt_published": Scenario("SDT", {"published": True, "forgetting": 0.95}),
    "rlst_window": Scenario("RLST", {"window": 8}, "labelled"),
    "rlst_published": Scenario("RLST", {"published": True, "window": 8, "forgetting": 0.95}),
}

if __name__ == "__main__":
    write_files(Path(__file__).parent)
