"""Sample metadata through saving, exports, figures and tests."""

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import io, stats

import polyadic as pa
from polyadic.plot.components import plot_components

NAMES = [f"p{k}" for k in range(12)]
STATUS = np.array(["well", "=ill"] * 5 + [None, "well"], object)


@pytest.fixture(scope="module")
def X():
    rng = np.random.default_rng(0)
    factors = [rng.random((size, 2)) for size in (12, 6, 5)]
    factors[0][:, 0] += 3 * (STATUS == "=ill")
    coords = {"sample": NAMES, "dose": [0, 0.1, 1, 10, 100, 1000], "week": np.arange(5)}
    X = xr.DataArray(pa.CPModel(None, factors).to_array(), coords)
    days = np.datetime64("2024-01-01", "s") + rng.permutation(12).astype("m8[D]")
    return X.assign_coords(
        status=("sample", STATUS), age=("sample", rng.random(12)), day=("sample", days)
    )


@pytest.fixture(scope="module")
def model(X):
    return pa.cp(X, 2)


def test_metadata_survives_saving_and_exports(X, model, tmp_path):
    table = model.to_dataframe("sample")
    np.testing.assert_array_equal(table[["component_0", "component_1"]], model.factors[0])
    assert table["status"].isna().tolist() == [status is None for status in STATUS]
    model.save(tmp_path / "m.npz")
    pd.testing.assert_frame_equal(pa.load(tmp_path / "m.npz").to_dataframe("sample"), table)
    for suffix in ("csv", "mat"):
        model.export(tmp_path / f"m.{suffix}")
    rows = pd.read_csv(tmp_path / "m.csv").query("mode == 'sample'")
    assert rows["status"].tolist()[:2] == ["well", "'=ill"]
    np.testing.assert_allclose(rows["age"], X["age"])
    cells = io.loadmat(tmp_path / "m.mat", squeeze_me=True)["metadata"][0]
    np.testing.assert_array_equal(dict(cells)["age"], X["age"])
    np.testing.assert_array_equal(model.to_xarray()["day"], X["day"])
    X.drop_vars("status").to_netcdf(tmp_path / "x.nc", engine="scipy")
    np.testing.assert_array_equal(pa.read(tmp_path / "x.nc")["day"], X["day"])


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_sheet_is_joined_by_label(X, tmp_path, delimiter):
    sheet = pd.DataFrame({"site": "north, deep", "id": [f"P{k}.csv" for k in range(1, 14)]})
    sheet["ph"] = np.arange(1, 14) / 4
    text = sheet[::-1].to_csv(sep=delimiter, decimal="," if delimiter == ";" else ".", index=False)
    (tmp_path / "sheet.csv").write_text("Field notes\n\n" + text)
    with pytest.warns(UserWarning, match="has no row for p0$"):
        joined = pa.add_metadata(X, tmp_path / "sheet.csv")
    np.testing.assert_array_equal(joined["ph"], [np.nan, *np.arange(1, 12) / 4])
    assert joined["site"].values.tolist() == ["", *["north, deep"] * 11]


def test_stray_text_among_numbers_is_missing_and_named(X, tmp_path):
    sheet = pd.DataFrame(
        {"id": NAMES, "doc": ["<0.5", *range(11)], "site": ["Lake"] + ["lake"] * 11}
    )
    (tmp_path / "sheet.csv").write_text("Field,,\n" + sheet.to_csv(index=False))
    with pytest.warns(UserWarning, match="doc: '<0.5'|site: .*letter case") as records:
        joined = pa.add_metadata(X, tmp_path / "sheet.csv")
    assert len(records) == 2
    np.testing.assert_array_equal(joined["doc"], [np.nan, *range(11)])


@pytest.mark.parametrize(
    ("names", "message"), [([*NAMES, "p1"], "several rows for p1"), (["x", "y"], "none of its")]
)
def test_unmatched_sheet_is_refused(X, tmp_path, names, message):
    pd.DataFrame({"id": names, "ph": 7}).to_csv(tmp_path / "sheet.csv", index=False)
    with pytest.raises(ValueError, match=message):
        pa.add_metadata(X, tmp_path / "sheet.csv")


def test_long_table_is_its_own_sheet(X, tmp_path, cli):
    table = (
        X.drop_vars("status").to_dataframe("signal").reset_index().sample(frac=0.9, random_state=0)
    )
    table["phase"] = np.where(table["week"] < 2, "early", "late")
    table["note"] = ["repeated", *[""] * (len(table) - 1)]
    path, modes = tmp_path / "long.csv", ["sample", "dose", "week"]
    table.to_csv(path, index=False)
    joined = pa.add_metadata(pa.read_table(path, modes, "signal"), path)
    assert {*joined.coords} == {*modes, "age", "day", "phase"}
    np.testing.assert_allclose(joined["age"], X["age"])
    np.testing.assert_array_equal(joined["day"], X["day"])
    assert joined["phase"].values.tolist() == ["early"] * 2 + ["late"] * 3

    options = "--modes", ",".join(modes), "--value", "signal", "--measurements", "--rank", 1
    assert cli("fit", path, *options, "--metadata", path, "-o", tmp_path / "m.npz")[0] == 0
    np.testing.assert_allclose(pa.load(tmp_path / "m.npz").to_dataframe("sample")["age"], X["age"])

    table[[*modes, "signal"]].to_csv(path, index=False)
    with pytest.raises(ValueError, match="one value per label of sample, dose, week"):
        pa.add_metadata(X, path)


def test_associations_match_scipy(X, model):
    tests = pa.compute_associations(model).set_index(["variable", "component"])
    scores = model.factors[0][:, 0]
    expected = stats.kruskal(scores[STATUS == "well"], scores[STATUS == "=ill"]).pvalue
    assert tests.loc[("status", 0), "p_value"] == pytest.approx(expected)
    assert tests.loc[("age", 0), "effect"] == pytest.approx(stats.spearmanr(X["age"], scores)[0])
    assert tests.index[tests["adjusted_p_value"] < 0.05].tolist() == [("status", 0)]
    assert tests.loc[("status", 0), "adjusted_p_value"] == pytest.approx(6 * expected)


def test_plot_groups_scores_and_follows_rcparams(model):
    with mpl.rc_context({"font.size": 14, "axes.prop_cycle": mpl.cycler(color=["red", "blue"])}):
        figure = plot_components(model, color_by="status", figsize=(9, 5), figure=Figure())
    scores, doses, weeks = figure.axes[3:]
    assert tuple(figure.get_size_inches()) == (9, 5)
    assert [text.get_text() for text in scores.get_xticklabels()] == ["well", "=ill", "missing"]
    np.testing.assert_array_equal(scores.collections[0].get_offsets()[:, 1], model.factors[0][:, 1])
    assert (doses.get_xscale(), weeks.get_xscale()) == ("symlog", "linear")
    assert (doses.lines[1].get_color(), doses.xaxis.label.get_size()) == ("blue", 14)
    with pytest.raises(ValueError, match="the variables are 'status', 'age', 'day'"):
        model.plot(color_by="sex")


def test_commands_take_a_long_table_and_a_sheet(X, cli, tmp_path):
    table, sheet, saved = (tmp_path / name for name in ("long.csv", "sheet.csv", "m.npz"))
    frame = X.reset_coords(drop=True).to_dataframe("a").assign(b=lambda f: 2 * f["a"])[1:]
    frame.to_csv(table)
    X["age"].to_pandas().rename("age").to_csv(sheet)
    options = ["--modes", "sample,dose,week", "--rank", 2, "-o", saved, "--metadata", sheet]
    assert (
        cli("fit", table, *options, "--value", "a,b", "--measurements", "--scale", "variable")[0]
        == 0
    )
    model = pa.load(saved)
    assert model.shape == (12, 6, 5, 2)
    assert model.report.relative_error < 1e-3
    np.testing.assert_allclose(model.to_dataframe()["age"], X["age"])
    pd.concat([frame, frame[:1]]).to_csv(table)
    assert (
        "2 rows measure the cell"
        in cli("fit", table, *options, "--value", "a", "--absent", "missing")[2]
    )


def test_exported_times_are_read_back_in_their_zone(tmp_path):
    pytest.importorskip("h5py")
    times = pd.date_range("2024-03-30", periods=3, tz="Europe/Oslo", name="time")
    factors = [pd.DataFrame(np.ones((3, 2)), times), np.ones((4, 2))]
    pa.CPModel(None, factors).export(tmp_path / "m.nc")
    assert pa.read(tmp_path / "m.nc", "factor_0").indexes["time"].equals(times)
    with pytest.raises(ValueError, match="an export"):
        pa.load(tmp_path / "m.nc")
