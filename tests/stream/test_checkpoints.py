"""Checkpoints: the migration from format version 1, the schema, and corrupt files."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from planted import create_planted

import polyadic as pa
from polyadic.io.archive import read_archive
from polyadic.io.migration import migrate_version_1
from polyadic.stream.dense_summary import generate_signs

VERSION_1 = Path(__file__).parent / "version_1"
_definitions = runpy.run_path(str(VERSION_1 / "scenarios.py"))
SCENARIOS, collect_outputs = _definitions["SCENARIOS"], _definitions["collect_outputs"]


def describe_options(tracker):
    """Return the constructor call, without the brackets in which constraints may differ."""
    return re.sub(r"[][(),]", "", repr(tracker).splitlines()[0])


@pytest.mark.parametrize("name", ["StreamingCP", "OnlineCP", "SDT", "RLST"])
def test_version_1_checkpoint_reproduces_the_scores_in_its_metadata(name):
    tracker = pa.load(VERSION_1 / f"{name}.npz")
    scores = np.concatenate([tracker.update(x).scores for x in tracker.metadata["slices"]])
    np.testing.assert_allclose(scores, tracker.metadata["scores"], rtol=1e-6)
    assert tracker.model.shape == (30, 4, 3)


@pytest.mark.parametrize("name", SCENARIOS)
def test_version_1_checkpoint_resumes_like_the_release_that_wrote_it(name):
    scenario, tracker = SCENARIOS[name], pa.load(VERSION_1 / f"{name}.npz")
    assert describe_options(tracker) == describe_options(scenario.create_tracker())
    assert tracker.slices == scenario.saved_count
    assert tracker.metadata == _definitions["METADATA"]
    has_model = tracker.ready
    outputs = collect_outputs(tracker, scenario.create_slices()[scenario.saved_count :])
    with np.load(VERSION_1 / "expected.npz") as file:
        expected = {key.split("/")[1]: file[key] for key in file if key.startswith(f"{name}/")}
    assert outputs.keys() == expected.keys()
    if name == "warmup_auto_rank":  # The release chose 3 for the planted 2, so only slices compare.
        assert (tracker.model.rank, tracker.model.shape) == (2, (70, 5, 4))
        outputs = {key: outputs[key] for key in ("index", "initial_model")}
    for key, actual in outputs.items():
        assert (actual.shape, actual.dtype) == (expected[key].shape, expected[key].dtype)
        if key.startswith(("labels", "index")):
            np.testing.assert_array_equal(actual, expected[key])
        elif key == "anomaly" and has_model:  # New slices are now also scored by their totals.
            count = scenario.saved_count * tracker.keep_history
            np.testing.assert_array_equal(actual[:count], expected[key][:count])
        elif has_model or key == "initial_model":
            # The batch solver may change between releases, and with it the result of a refit.
            uses_solver = scenario.tracker_name == "StreamingCP" or not has_model
            tolerance = 0.01 if uses_solver else 1e-9
            if name == "online_constrained":  # The release solved this constraint approximately.
                tolerance = 1e-4
            if name == "streaming_sparse":  # Its alerts end sooner, and with them its refits.
                tolerance = 0.1
            assert np.linalg.norm(actual - expected[key]) <= tolerance * np.linalg.norm(actual)


@pytest.mark.parametrize("name", SCENARIOS)
def test_version_2_checkpoint_resumes_bit_for_bit(name, tmp_path):
    scenario, tracker = SCENARIOS[name], pa.load(VERSION_1 / f"{name}.npz")
    tracker.save(tmp_path / "state.npz")
    resumed, slices = (
        pa.load(tmp_path / "state.npz"),
        scenario.create_slices()[scenario.saved_count :],
    )
    assert resumed.metadata == tracker.metadata
    np.testing.assert_equal(
        collect_outputs(resumed, slices[:25]), collect_outputs(tracker, slices[:25])
    )


def collect_keys(node, path=""):
    if isinstance(node, list):
        return {key for item in node for key in collect_keys(item, path)}
    if isinstance(node, dict) and "polyadic.array" not in node:
        return {
            k
            for key, item in node.items()
            for k in {f"{path}/{key}", *collect_keys(item, f"{path}/{key}")}
        }
    return set()


def test_saved_keys_are_those_of_the_migration(tmp_path):
    """The migration spells out version 2, so a changed key fails here."""
    for name in SCENARIOS:
        arrays, meta = read_archive(VERSION_1 / f"{name}.npz")
        pa.load(VERSION_1 / f"{name}.npz").save(tmp_path / "state.npz")
        saved = read_archive(tmp_path / "state.npz")[1]
        assert saved["format_version"] == 2
        del saved["state"]["threshold"]  # These keys have defaults, and no version-1 counterpart.
        for key in ("monitor", "sentinels"):
            saved["state"].get("tracker", {}).pop(key, None)
        for key in ("pending", "queue"):
            saved["state"].get("algorithm", {}).pop(key, None)
        assert collect_keys(saved["state"]) == collect_keys(
            migrate_version_1(meta["state"], arrays)
        )


def test_sketch_signs_are_those_of_saved_sketches():
    with np.load(VERSION_1 / "streaming_sketched.npz") as file:
        cells, sketch = file["run.state.memory.stack"][7], file["run.state.memory.sketches"][7]
    buckets = np.arange(len(cells)) % len(sketch)
    assert sketch.any()
    np.testing.assert_allclose(
        np.bincount(buckets, generate_signs(len(cells)) * cells), sketch, atol=1e-12
    )


def test_corrupt_checkpoint_raises_value_error_or_loads_unchanged(tmp_path):
    X, path = create_planted((25, 4, 3), 2)[0], tmp_path / "state.npz"
    tracker = pa.OnlineCP(2).fit(X)
    tracker.save(path)
    content, expected, error_count = path.read_bytes(), tracker.model.to_array(), 0
    directory_start, rng = content.index(b"PK\x01\x02"), np.random.default_rng(0)
    offsets = [*range(200), *range(directory_start, len(content)), *rng.choice(len(content), 100)]
    for offset in offsets:
        corrupt = bytearray(content)
        corrupt[offset] ^= 1 << int(rng.integers(8))
        path.write_bytes(corrupt)
        try:
            loaded = pa.load(path)
        except ValueError:
            error_count += 1
        else:
            np.testing.assert_array_equal(loaded.model.to_array(), expected)
    assert error_count > len(offsets) // 3


def test_metadata_may_hold_arrays_but_no_objects(tmp_path):
    tracker, path = pa.OnlineCP(2), tmp_path / "state.npz"
    tracker.metadata = {"rows": [{"ids": np.array([2**64 - 1], np.uint64)}], "array": "text"}
    tracker.save(path)
    np.testing.assert_equal(pa.load(path).metadata, tracker.metadata)
    tracker.metadata["ids"] = {1, 2}
    with pytest.raises(TypeError, match="metadata"):
        tracker.save(path)


@pytest.mark.parametrize("saved_count", [0, 25])
def test_fixed_factor_is_matched_by_label_after_a_restart(
    general_tracker_class, tmp_path, saved_count
):
    X, factors = create_planted((40, 4, 3), 2)
    data = xr.DataArray(X, {"sensor": list("abcd")}, ("time", "sensor", "band"))
    fixed = xr.DataArray(factors[1], {"sensor": list("abcd")}, ("sensor", "component"))
    tracker = general_tracker_class(2, constraints={"sensor": pa.Fixed(fixed[::-1])})
    for x in data[:saved_count]:
        tracker.update(x)
    tracker.save(tmp_path / "state.npz")
    resumed = pa.load(tmp_path / "state.npz")
    resumed.update(data[saved_count:])
    np.testing.assert_array_equal(resumed.model.factor("sensor"), factors[1])
    assert resumed.model.relative_error(data) < 1e-3
