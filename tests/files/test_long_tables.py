"""Long tables of measurements."""

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import polyadic as pa

FRAME = pandas.DataFrame(
    {
        "site": ["007", "7", "007", "10"],
        "day": pandas.to_datetime(["2024-02-01", "2024-01-13", "2024-01-13", "2024-01-13"]),
        "dose": [0.5, 10, 10, 0.5],
        "ph": [7.5, 0, 6, np.nan],
        "salt": [1, 2, np.nan, np.nan],
    }
)


@pytest.mark.parametrize("suffix", ["", "csv", "parquet", "xlsx"])
def test_every_source_gives_the_same_array(tmp_path, suffix):
    source = tmp_path / f"t.{suffix}" if suffix else FRAME.set_index("site")
    if suffix:
        getattr(FRAME, "to_" + suffix.replace("xlsx", "excel"))(source, index=False)
    X = pa.read_table(source, "site,day,dose", ["ph", "salt"])
    expected = FRAME.set_index(["site", "day", "dose"]).to_xarray().to_dataarray()
    assert X["site"].values.tolist() == ["007", "7", "10"]
    assert X.equals(expected.sel(site=X["site"]).transpose(..., "variable"))


def test_time_zone_and_large_ids_are_kept():
    times = pandas.date_range("2024-10-27 01:30", periods=4, freq="30min", tz="Europe/Oslo")
    X = pa.read_table(pandas.DataFrame({"t": times, "id": 2**63 - 1, "v": range(4)}), "t,id", "v")
    assert list(map(str, X.indexes["t"])) == list(map(str, times))
    assert (int(X["id"].item()), X.values.ravel().tolist()) == (2**63 - 1, [0, 1, 2, 3])


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(-2, 11), st.sampled_from("pq"), st.integers(-9, 9)), min_size=1),
    st.sampled_from(["sum", "mean", "min", "max"]),
)
def test_aggregates_match_pandas(rows, aggregate):
    frame = pandas.DataFrame(rows, columns=["a", "b", "v"])
    X = pa.read_table(frame, ["a", "b"], "v", aggregate=aggregate)
    np.testing.assert_allclose(X, frame.pivot_table("v", "a", "b", aggregate))


@pytest.mark.parametrize(
    ("frame", "modes", "message"),
    [
        (FRAME.assign(dose=1), "site,dose", r"2 rows measure the cell \(007, 1\).*aggregate"),
        (FRAME.assign(dose=[1, None, 2, None]), "site,dose", "1 rows have a value but no dose"),
        (FRAME, "site,week", "no column 'week'"),
        (FRAME, "site,ph", "each column once"),
        (FRAME[:0], "site,dose", "no measurements"),
    ],
)
def test_error_names_the_cause(frame, modes, message):
    with pytest.raises(ValueError, match=message):
        pa.read_table(frame, modes, "ph")


def test_durations_and_utc_offsets_are_kept(tmp_path):
    delays = pandas.to_timedelta([10, -2], "s")
    frame = pandas.DataFrame({"delay": delays, "site": "a", "ph": [7.0, 8.0]})
    X = pa.read_table(frame, ["delay", "site"], "ph")
    np.testing.assert_array_equal(X["delay"].values, delays.to_numpy()[::-1], strict=True)
    (tmp_path / "x.csv").write_text("time,site,ph\n2024-01-01 09:00+09:00,a,7\n")
    X = pa.read_table(tmp_path / "x.csv", ["time", "site"], "ph")
    assert X.indexes["time"][0].isoformat() == "2024-01-01T09:00:00+09:00"


@pytest.mark.parametrize("dtype", ["str", "category", "Int64", "float64"])
@pytest.mark.parametrize("is_file", [False, True])
def test_events_with_missing_ids_in_several_chunks(tmp_path, dtype, is_file):
    parts = [
        pandas.DataFrame({"site": pandas.array(sites, "Int64").astype(dtype), "kind": list("abb")})
        for sites in ([2, None, 10], [10, 10, None])
    ]
    source = pandas.concat(parts).astype({"site": dtype})
    if is_file:
        source.to_parquet(source := tmp_path / "events.parquet", row_group_size=3)
    with pytest.warns(UserWarning, match="2 of 6 rows: 2 with no site"):
        X = pa.read_events(source, ["site", "kind"])
    assert X.labels.coords[0].tolist() == ["2", "10"]
    assert X.to_array().tolist() == [[1, 0], [1, 2]]
