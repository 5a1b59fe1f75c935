"""The model file. Release 0.1.0 wrote the files in version_1/."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from planted import create_planted, hide_cells

import polyadic as pa

X = create_planted(noise=0.1, nonnegative=True)[0]
VERSION_1 = Path(__file__).parent / "version_1"
#: The sum of ``to_array()`` that release 0.1.0 computed for each file.
RELEASED_SUMS = {
    "labelled": 11.086290447955385,
    "constrained": 3.6467101650946434,
    "custom": 12.24388449289836,
    "sparse": 12.296018697661435,
}


@given(
    st.sampled_from([None, pa.NonNegative(), pa.Smooth(3), pa.Fixed(np.eye(12, 2))]),
    st.sampled_from(["f4", "f8"]),
    st.sampled_from([None, 0]),
    st.text(st.characters(exclude_categories=["Cs"], min_codepoint=1), max_size=5),
)
def test_save_and_load_round_trip(tmp_path_factory, constraint, dtype, center, text):
    days = np.datetime64("2024-01-01") + np.arange(10)
    labels = {"who": [f"{text}{k}" for k in range(11)], "day": days}
    data = xr.DataArray(hide_cells(X, 0.1).astype(dtype), labels, ("sample", "who", "day"))
    model = pa.cp(data, 2, constraints={0: constraint}, center=center, max_sweeps=3)
    path = tmp_path_factory.mktemp("saved") / "model.npz"
    model.save(path)
    loaded = pa.load(path)
    np.testing.assert_array_equal(loaded.to_array(), model.to_array(), strict=True)
    np.testing.assert_array_equal(loaded.transform(data), model.transform(data))
    np.testing.assert_equal(vars(loaded.labels), vars(model.labels))
    np.testing.assert_equal(vars(loaded.report), vars(model.report))
    assert repr(loaded.constraints) == repr(model.constraints)


def test_the_file_is_plain_arrays_and_json(tmp_path):
    model = pa.cp(X, 3, constraints={0: pa.Proximal(abs)})
    model.save(tmp_path / "m.npz")
    with np.load(tmp_path / "m.npz", allow_pickle=False) as file:
        np.testing.assert_array_equal(file["factor_2"], model.factors[2])
        assert json.loads(str(file["polyadic"]))["format_version"] == 1
    pa.load(tmp_path / "m.npz").save(tmp_path / "again.npz")
    with pytest.raises(ValueError, match="Proximal is code"):
        pa.load(tmp_path / "again.npz").transform(X)


def test_a_file_of_format_version_1_opens(tmp_path):
    report = {"relative_error": 0.5, "stop_reason": "slow", "degenerate": [[0, 1]]}
    meta = {"format_version": 1, "kind": "model", "dims": ["a", None], "report": report}
    meta["absent"] = "zero"
    meta["constraints"] = [[{"type": "Smooth", "strength": 2.0}], []]
    arrays = {"weights": [2.0, 1.0], "factor_0": np.eye(2), "factor_1": np.eye(2), "history": [0.5]}
    arrays |= {"labels_0": ["x", "y"], "offset": [[1.0, 0.0]], "spread": [[1.0], [10.0]]}
    np.savez(tmp_path / "m.npz", polyadic=json.dumps(meta), **arrays)
    model = pa.load(tmp_path / "m.npz")
    assert model.to_array().tolist() == [[3, 0], [10, 10]]
    assert (model.constraints, model.report.degenerate) == (((pa.Smooth(2),), ()), ((0, 1),))
    assert model.labels.get_row_label(model.labels.get_mode_index("a"), 1) == "y"


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"weights": [1.0]}, "not saved by polyadic"),
        ({"polyadic": '{"format_version": 99}'}, "upgrade polyadic"),
        ({"polyadic": '{"format_version": 1, "kind": "model"}'}, "damaged"),
        ({"polyadic": np.array([print], dtype=object)}, "not a readable"),
    ],
)
def test_other_files_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "m.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        pa.load(tmp_path / "m.npz")


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_a_corrupted_file_is_refused_or_loads_unchanged(tmp_path_factory, where, bit_mask):
    model, path = pa.CPModel(None, create_planted()[1]), tmp_path_factory.mktemp("saved") / "m.npz"
    model.save(path)
    stored = bytearray(path.read_bytes())
    stored[int(where * len(stored))] ^= bit_mask
    path.write_bytes(stored)
    try:
        actual = pa.load(path)
    except ValueError:
        return
    np.testing.assert_array_equal(actual.to_array(), model.to_array())


@pytest.mark.parametrize("name", RELEASED_SUMS)
def test_released_file_loads_and_is_saved_again_without_loss(tmp_path, name):
    model = pa.load(VERSION_1 / f"{name}.npz")
    assert model.to_array().sum() == pytest.approx(RELEASED_SUMS[name])
    model.save(tmp_path / "m.npz")
    with np.load(VERSION_1 / f"{name}.npz") as released, np.load(tmp_path / "m.npz") as saved:
        for key in set(released) - {"polyadic"}:
            np.testing.assert_array_equal(saved[key], released[key], strict=True)
        expected, actual = (json.loads(str(file["polyadic"])) for file in (released, saved))
    assert expected.items() <= actual.items()


def test_released_files_give_their_labels_constraints_and_report():
    labelled, constrained, custom, sparse = (pa.load(VERSION_1 / f"{n}.npz") for n in RELEASED_SUMS)
    assert labelled.labels.dims == ("id", "time", "key")
    assert labelled.labels.coords[0].tolist() == ["007", "Köln", "=1", "x"]
    assert labelled.labels.coords[2].tolist() == [2**63 - 1, 2**62 + 1, -1]
    assert (labelled.report.unobserved, labelled.report.start_count) == (((0, 3),), 1)
    assert constrained.constraints[:2] == (
        (pa.NonNegative(), pa.L1(0.25), pa.Unimodal()),
        (pa.Smooth(2), pa.Orthogonal()),
    )
    np.testing.assert_array_equal(constrained.constraints[2][0].matrix, np.eye(3, 2))
    assert (custom.constraints[1][0].name, custom.weights.dtype) == ("Proximal", np.float32)
    assert sparse.absent == "missing"


def test_every_report_field_is_saved(tmp_path):
    report = pa.FitReport(
        0.5,
        "slow",
        np.ones(2),
        (1,),
        ((0, 1),),
        (0,),
        ((1, 2),),
        ("a",),
        8,
        3,
        (0.5, 0.25),
        7.0,
        0.75,
    )
    assert all(getattr(report, field.name) is not field.default for field in fields(report))
    pa.CPModel(None, create_planted()[1], report=report).save(tmp_path / "m.npz")
    np.testing.assert_equal(vars(pa.load(tmp_path / "m.npz").report), vars(report))
