"""Tables with a time column and a column per sensor."""

import gzip
import subprocess
import sys

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import polyadic as pa

TIMES = pandas.date_range("2024-01-13", periods=6, freq="12h", name="date")
FRAME = pandas.DataFrame(np.arange(18).reshape(6, 3) / 4 - 1, TIMES, ["north", "south", "east"])
FRAME.iloc[0, 2] = FRAME.iloc[3, 0] = FRAME.iloc[5] = np.nan
VARIANTS = {
    "clean": FRAME.to_csv(),
    "decimal commas": FRAME.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y %H:%M"),
    "tabs in utf-16": FRAME.to_csv(sep="\t", na_rep="NA").encode("utf-16"),
    "spaces": FRAME.to_csv(sep=" ", na_rep="NA", date_format="%Y-%m-%dT%H:%M"),
    "gzip": gzip.compress(FRAME.to_csv().encode(), mtime=0),
    "titles": "Station 7\nHeight,2.5\n\n" + FRAME.to_csv(),
    "units": FRAME.to_csv().replace("\n", "\n,m/s,m/s,m/s\n", 1),
    "blank rows": FRAME.to_csv().replace("\n", ",\n,,,\n\n"),
    "newest first": FRAME[::-1].to_csv(),
    "concatenated": FRAME[:2].to_csv() + FRAME[2:].to_csv(),
    "row numbers": FRAME.reset_index().to_csv(),
    "time last": FRAME.assign(date=TIMES).to_csv(index=False),
    "date and clock": FRAME.to_csv().replace("date", "date,clock").replace(" ", ","),
    "utc offsets": FRAME.tz_localize("UTC").to_csv(),
}


def read_text(directory, content, **options):
    (directory / "w.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return pa.read(directory / "w.csv", **options)


def assert_expected(X):
    np.testing.assert_array_equal(X, FRAME)
    np.testing.assert_array_equal(X["date"], TIMES)
    assert X["column"].values.tolist() == list(FRAME.columns)


@pytest.mark.parametrize("name", VARIANTS)
def test_text_variants_give_the_same_matrix(tmp_path, name):
    assert_expected(read_text(tmp_path, VARIANTS[name]))


def test_parquet_and_spreadsheet_give_the_same_matrix(tmp_path):
    FRAME.to_parquet(tmp_path / "index.parquet")
    FRAME.reset_index().convert_dtypes().to_parquet(tmp_path / "column.parquet")
    FRAME.to_excel(tmp_path / "w.xlsx", startrow=2)
    for path in tmp_path.iterdir():
        assert_expected(pa.read(path))


def test_parquet_time_zone_is_kept(tmp_path):
    frame = FRAME.tz_localize("Europe/Oslo")
    frame.to_parquet(path := tmp_path / "w.parquet")
    assert list(map(str, pa.read(path).indexes["date"])) == list(map(str, frame.index))


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (["09:00+05:30", "10:00:00 +0530"], ["09:00:00+05:30", "10:00:00+05:30"]),
        (["09:00:00-08", "10:00:00-08"], ["09:00:00-08:00", "10:00:00-08:00"]),
        (["02:30+02:00", "02:30+01:00"], ["00:30:00+00:00", "01:30:00+00:00"]),
    ],
)
def test_utc_offset_in_text_is_kept(tmp_path, times, expected):
    X = read_text(tmp_path, "t,a,b\n" + "".join(f"2024-10-27 {time},1,2\n" for time in times))
    model = pa.CPModel(None, [X.to_pandas(), np.eye(2)])
    model.export(tmp_path / "m.csv")
    labels = pandas.read_csv(tmp_path / "m.csv")["label"]
    assert labels[1:3].tolist() == [f"2024-10-27T{time}" for time in expected]


def test_labels_other_than_dates_are_kept(tmp_path):
    X = read_text(tmp_path, "step,01,02\n0.5,1,2\n1,3,4\n")
    assert (X["step"].values.tolist(), X["column"].values.tolist()) == ([0.5, 1], ["01", "02"])
    X = read_text(tmp_path, "site,a,b\nz,NA,NA\ny,3,4\n")
    assert X["site"].values.tolist() == ["z", "y"]


@pytest.mark.parametrize("names", [[1001, 1002], [0.5, 2.0], ["1.1", "1.10"], ["1E2", "1E3"]])
def test_column_names_keep_their_value_and_type(tmp_path, names):
    X = read_text(tmp_path, f"step,{names[0]},{names[1]}\n10,1,2\n20,3,4\n")
    np.testing.assert_array_equal(X["column"].values, np.array(names), strict=True)
    np.testing.assert_array_equal(X["step"].values, np.array([10, 20]), strict=True)


NANOSECONDS = pandas.date_range("2024-01-13 00:00:00.000000001", periods=6, freq="100ns")


@pytest.mark.parametrize(
    "index",
    [
        NANOSECONDS,
        NANOSECONDS.tz_localize("Europe/Oslo"),
        pandas.to_timedelta(np.arange(6), "s"),
        pandas.RangeIndex(100, 160, 10),
        pandas.Index(["12", "5", "7", "30", "1", "2"]),
    ],
)
def test_parquet_index_is_kept_exactly(tmp_path, index):
    FRAME.set_axis(index.rename("key")).to_parquet(path := tmp_path / "w.parquet")
    X = pa.read(path)
    assert list(map(str, X.indexes["key"])) == list(map(str, index))
    np.testing.assert_array_equal(X, FRAME)


def test_nanoseconds_in_text_are_kept(tmp_path):
    X = read_text(tmp_path, FRAME.set_axis(NANOSECONDS.rename("date")).to_csv())
    np.testing.assert_array_equal(X["date"], NANOSECONDS)


def test_parquet_string_column_is_not_a_sensor(tmp_path):
    FRAME.assign(station="007").to_parquet(path := tmp_path / "w.parquet")
    with pytest.raises(ValueError, match="'007' in column 'station' is text"):
        pa.read(path)


@pytest.mark.parametrize("command", ["fit", "track"])
def test_commands_take_a_wide_table(tmp_path, command):
    times = pandas.date_range("2024-01-01", periods=40, freq="h", name="date")
    frame = pandas.DataFrame(np.outer(np.arange(1, 41), [1, 2, 3]), times, ["a", "b", "c"])
    frame.to_csv(tmp_path / "w.csv")
    arguments = [command, "w.csv", "--rank", "1", "-o", "m.npz"]
    subprocess.run([sys.executable, "-m", "polyadic", *arguments], cwd=tmp_path, check=True)
    model = pa.load(tmp_path / "m.npz")
    np.testing.assert_allclose(model.to_array(), frame, rtol=0.02)
    np.testing.assert_array_equal(model.labels.coords[0], times)


def test_ambiguous_dates_need_date_order(tmp_path):
    content = "day,a,b\n01/02/2024,1,2\n02/02/2024,3,4\n"
    with pytest.raises(ValueError, match="--date-order"):
        read_text(tmp_path, content)
    assert read_text(tmp_path, content, date_order="dmy")["day"][0] == np.datetime64("2024-02-01")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FRAME[1:].to_csv(header=False), "no header"),
        ("x,1.5,2.5,0.2\ny,3,4,1\nz,3,5,2\n", "no header above the row 'x'"),
        (FRAME.to_csv() + "Total,1,2,3\n", "'Total' is not a date"),
        (FRAME.to_csv() + ",1,2,3\n", "has no time"),
        (FRAME.to_csv() + "2024-01-13,1,2,3\n", "2 rows have the time"),
        (FRAME.to_csv() + "2024-02-01,1,ERR,3\n", "'err' is not a number"),
        (FRAME.to_csv().replace("east", "north"), "a name of its own"),
        (FRAME.stack().to_csv(), "'north' in column .* not a number.*--modes"),
        ("a,b,c\n3,1,2\n1,3,4\n2,5,6\n", "nor numbers in order .sort the rows"),
    ],
)
def test_error_names_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path, content)


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*',,,; "\n\n\r123.-a', "NA", ",1,2\n", "\n2024-01-02,4,5"])))
def test_fuzzed_input_gives_a_matrix_or_a_value_error(tmp_path, get_error_message, pieces):
    assert "reading failed with" not in get_error_message(
        read_text, tmp_path, "t,a,b\n" + "".join(pieces)
    )
