"""Export of models to files and other libraries."""

import csv
import json
import sys
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
import tensorly
import xarray
from planted import create_planted, reconstruct_tensor
from scipy.io import loadmat

import polyadic as pa
from polyadic.model.labels import Labels

NAMES = ["=1+1", "+A1", "-A1", "@x", "\t=1", " =1", "-5", "é;=2"]
DAYS = np.array(["2024-01-01", "2024-01-02"], "M8[s]")
OSLO_TIMES = pd.date_range("2024-10-27 00:00", periods=2, freq="h", tz="UTC").tz_convert(
    "Europe/Oslo"
)
#: Row labels, and their text in a CSV or MATLAB file.
EXACT_LABELS = {
    "leading zeros": (["007", "07"], ["007", "07"]),
    "int64": ([2**62 + 1, -5], [str(2**62 + 1), "-5"]),
    "uint64": (np.array([2**64 - 1, 0], np.uint64), [str(2**64 - 1), "0"]),
    "bytes": ([b"Oslo", "Köln".encode()], ["Oslo", "Köln"]),
    "time zone": (OSLO_TIMES, ["2024-10-27T02:00:00+02:00", "2024-10-27T02:00:00+01:00"]),
    "nanoseconds": (
        np.array([1, 2], "M8[ns]"),
        ["1970-01-01T00:00:00.000000001", "1970-01-01T00:00:00.000000002"],
    ),
}
requires_h5py = pytest.mark.skipif(not find_spec("h5py"), reason="needs h5py")


def create_labelled_model(rows):
    return pa.CPModel(None, [pd.DataFrame([1.0, 2.0], pd.Index(rows, name="id")), [[1.0]]])


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.fixture
def model():
    rng = np.random.default_rng(0)
    labels = Labels(("=who", "day/night", None), (np.array(NAMES), DAYS, None))
    return pa.CPModel([3.0, 2.0], [rng.normal(size=(n, 2)) for n in (8, 2, 8)], labels=labels)


def test_csv_has_exact_numbers_and_no_formulas(tmp_path, model):
    model.export(tmp_path / "m.CSV")
    header, *rows = read_csv_rows(tmp_path / "m.CSV")
    assert header == ["mode", "label", "component_0", "component_1"]
    numbers = np.array([row[2:] for row in rows], float)
    np.testing.assert_array_equal(numbers, np.vstack([model.weights, *model.factors]))
    assert [row[1] for row in rows[1:9]] == ["'" + name for name in NAMES[:6]] + NAMES[6:]
    assert [rows[k][:2] for k in (1, 9, 11)] == [
        ["'=who", "'=1+1"],
        ["day/night", "2024-01-01"],
        ["mode 2", "0"],
    ]


def test_preprocessing_is_exported_with_the_factors():
    model = pa.cp(create_planted()[0] + 5, 3, center=0, scale=1)
    data = model.to_xarray()
    parts = xarray.dot(data.weights, data.factor_0, data.factor_1, data.factor_2, dim="component")
    np.testing.assert_allclose((parts + data.offset) * data.spread, model.to_array())
    with pytest.warns(UserWarning, match="centred or scaled"):
        model.to_tensorly()


def test_tensorly_and_pyttb_round_trip(model):
    converted = model.to_tensorly(), model.to_pyttb()
    np.testing.assert_allclose(tensorly.cp_to_tensor(converted[0]), model.to_array())
    np.testing.assert_allclose(converted[1].full().data, model.to_array())
    for peer in converted:
        np.testing.assert_allclose(pa.CPModel.of(peer).to_array(), model.to_array())
        assert not np.shares_memory(peer.weights, model.weights)


def test_export_command(tmp_path, model, cli):
    model.save(saved := tmp_path / "m.npz")
    before = saved.read_bytes()
    assert cli("export", saved, tmp_path / "m.csv")[0] == 0
    assert "component_1" in (tmp_path / "m.csv").read_text("utf-8")
    assert ".csv, .mat, .nc" in cli("export", saved, tmp_path / "m.doc")[2]
    (tmp_path / "link.csv").symlink_to(saved)
    assert "also the input" in cli("export", saved, tmp_path / "link.csv")[2]
    assert saved.read_bytes() == before


def test_durations_are_exported_without_truncation(tmp_path):
    durations = np.array([1, 10**6], "m8[h]").astype("m8[ns]")
    labels = Labels(("wait", None), (durations, None))
    pa.CPModel([1.0], [np.ones((2, 1))] * 2, labels=labels).export(tmp_path / "m.csv")
    assert '"wait","3600000000 seconds"' in (tmp_path / "m.csv").read_text("utf-8")


def test_matlab_file_reconstructs_the_model(tmp_path, model):
    model.export(tmp_path / "m.mat")
    saved = loadmat(tmp_path / "m.mat", simplify_cells=True)
    np.testing.assert_allclose(
        reconstruct_tensor(list(saved["factors"]), saved["weights"]), model.to_array()
    )
    assert saved["labels"][0].tolist() == NAMES


@pytest.mark.parametrize("via_file", [False, pytest.param(True, marks=requires_h5py)])
def test_dataset_reconstructs_the_model(tmp_path, model, via_file):
    dataset = model.to_xarray()
    if via_file:
        model.export(tmp_path / "m.nc")
        dataset = xarray.load_dataset(tmp_path / "m.nc")
    reconstruction = xarray.dot(*dataset.data_vars.values(), dim="component")
    np.testing.assert_allclose(reconstruction, model.to_array())
    assert dataset["=who"].values.tolist() == NAMES


@pytest.mark.parametrize(("rows", "text"), EXACT_LABELS.values(), ids=EXACT_LABELS)
def test_labels_survive_save_and_export(tmp_path, rows, text):
    create_labelled_model(rows).save(tmp_path / "m.npz")
    model = pa.load(tmp_path / "m.npz")
    assert list(map(str, model.to_xarray().indexes["id"])) == list(map(str, pd.Index(rows)))
    model.export(tmp_path / "m.csv")
    assert [row[1] for row in read_csv_rows(tmp_path / "m.csv")[2:4]] == text
    model.export(tmp_path / "m.mat")
    assert list(map(str, loadmat(tmp_path / "m.mat", simplify_cells=True)["labels"][0])) == text


@requires_h5py
@pytest.mark.parametrize("kind", EXACT_LABELS)
def test_labels_survive_netcdf(tmp_path, kind):
    rows = pd.Index(EXACT_LABELS[kind][0])
    create_labelled_model(rows).export(tmp_path / "m.nc")
    coordinate = xarray.load_dataset(tmp_path / "m.nc")["id"]
    actual = coordinate.to_index()
    if zone := coordinate.attrs.get("time_zone"):
        actual = actual.tz_localize("UTC").tz_convert(zone)
    assert list(map(str, actual)) == list(map(str, rows))


@requires_h5py
@pytest.mark.parametrize("dims", [(".", ".."), ("a/b", "a_b"), ("component", "x\n")])
def test_invalid_netcdf_names_are_escaped(tmp_path, dims):
    labels = Labels(dims, (np.arange(2), np.arange(3)))
    pa.CPModel(None, [np.eye(2), np.eye(3, 2)], labels=labels).export(tmp_path / "m.nc")
    dataset = xarray.load_dataset(tmp_path / "m.nc")
    np.testing.assert_array_equal(dataset["factor_1"], np.eye(3, 2))
    assert (dataset["factor_0"].mode_name, dataset["factor_1"].mode_name) == dims


def test_netcdf_3_is_written_without_h5py(tmp_path, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    model.export(tmp_path / "model.nc")
    assert (tmp_path / "model.nc").read_bytes().startswith(b"CDF")
    saved = xarray.load_dataset(tmp_path / "model.nc", engine="scipy")
    np.testing.assert_array_equal(saved["factor_0"], model.factors[0])
    assert saved["factor_0"].coords["=who"].values.tolist() == model.labels.coords[0].tolist()


@pytest.mark.parametrize("options", [{"center": 0}, {"scale": 2}, {"center": 1, "scale": 0}])
def test_csv_reconstructs_a_preprocessed_model(tmp_path, options):
    model = pa.cp(create_planted((4, 3, 5), 2)[0] + 5, 2, **options)
    model.export(tmp_path / "m.csv")
    groups = pd.read_csv(tmp_path / "m.csv", index_col=["mode", "label"])
    factors = [groups.loc[f"mode {mode}"].to_numpy() for mode in range(3)]
    array = reconstruct_tensor(factors, groups.loc["weights"].to_numpy()[0])
    for name, operation in (("offset", np.add), ("spread", np.multiply)):
        for label, value in groups.loc[name, "component_0"].items():
            cells = tuple(json.loads(label).get(f"mode {k}", slice(None)) for k in range(3))
            array[cells] = operation(array[cells], value)
    np.testing.assert_allclose(array, model.to_array())
