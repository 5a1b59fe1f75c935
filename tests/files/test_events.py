"""Event tables."""

import csv
import gzip
import io
import lzma
import os
import uuid
import warnings
import zipfile
from datetime import datetime, timedelta
from functools import partial

import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import polyadic as pa
from polyadic.io.events import DroppedRowsWarning
from polyadic.io.tables import text

pytestmark = pytest.mark.filterwarnings("ignore:.*cells have no row")

ROWS = [
    (datetime(2024, 1, 13, 10, 15), "007", "Zürich", 1.5),
    (datetime(2024, 1, 10, 0, 0), "NA", "Oslo", 1200.25),
    (datetime(2024, 1, 13, 23, 59), "007", "Zürich", -3.0),
    (datetime(2024, 1, 11, 12, 30), "7", "Oslo", 4.0),
]
HEADER = ("time", "src", "dst", "amount")
EXPECTED = np.zeros((4, 3, 2))
EXPECTED[3, 0, 1], EXPECTED[0, 2, 0], EXPECTED[1, 1, 0] = -1.5, 1200.25, 4
OPTIONS = {"modes": ["src", "dst"], "value": "amount", "time": "time", "every": "1d"}
TWO_MODES = {"modes": "a,b", "value": None, "time": None, "every": None}


def format_table(date="%Y-%m-%d %H:%M:%S", number=str, header=HEADER, **dialect):
    format_date = date if callable(date) else lambda timestamp: timestamp.strftime(date)
    rows = [
        (format_date(timestamp), src, dst, number(amount)) for timestamp, src, dst, amount in ROWS
    ]
    csv.writer(out := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(
        [header, *rows]
    )
    return out.getvalue()


def to_unix_seconds(timestamp):
    return int((timestamp - datetime(1970, 1, 1)).total_seconds())


def read_text(directory, content, **options):
    (directory / "e.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return pa.read_events(directory / "e.csv", **OPTIONS | options)


def assert_expected(X):
    np.testing.assert_array_equal(X.to_array(), EXPECTED)
    days, sources, targets = X.labels.coords
    np.testing.assert_array_equal(days, np.arange("2024-01-10", "2024-01-14", dtype="M8[D]"))
    assert ([*sources], [*targets]) == (["007", "7", "NA"], ["Oslo", "Zürich"])


def format_decimal_comma(number):
    return str(number).replace(".", ",")


VARIANTS = {
    "clean": format_table(),
    "semicolons": format_table(delimiter=";"),
    "decimal commas": format_table(number=format_decimal_comma, delimiter=";"),
    "quoted decimal commas": format_table(number=format_decimal_comma),
    "thousands": format_table(number="{:,}".format),
    "thousands points": format_table(number=format_decimal_comma, delimiter=";").replace(
        "1200", "1.200"
    ),
    "typeset minus": format_table().replace("-3.0", "\N{MINUS SIGN}3"),
    "tabs": format_table(delimiter="\t"),
    "spaces": format_table(to_unix_seconds, delimiter=" "),
    "aligned": "# " + format_table(to_unix_seconds, delimiter=" ").replace(" ", "   "),
    "spaces under a title": "time and amount by src and dst\n"
    + format_table(to_unix_seconds, delimiter=" "),
    "all quoted": format_table(quoting=csv.QUOTE_ALL),
    "space after comma": format_table().replace(",", ", "),
    "byte-order mark": format_table().encode("utf-8-sig"),
    "utf-16": format_table(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "cp1252": format_table(lineterminator="\r\n").encode("cp1252"),
    "old mac": format_table(lineterminator="\r"),
    "decomposed accent": format_table().replace("ü", "u\N{COMBINING DIAERESIS}", 1),
    "titles": 'sep=,\nCalls by src, "dst\n\nExported,2024\n' + format_table(),
    "blank rows": format_table().replace("\n", "\n\n,,,\n  \n"),
    "comments": format_table() + "# src, dst, and, one, more\n#end\n",
    "trailing delimiter": format_table().replace("\n", ",\n"),
    "letter case": format_table(header=("Time", "SRC ", "Dst", "AMOUNT")),
    "concatenated": format_table().replace("\n2024-01-11", "\ntime,src,dst,amount\n2024-01-11"),
    "space before quotes": format_table(quoting=csv.QUOTE_ALL).replace('","O', '", "O'),
    "xz": lzma.compress(format_table().encode("cp1252")),
    "gzip": gzip.compress(format_table().encode()),
    **{
        pattern: format_table(pattern)
        for pattern in [
            *("%Y-%m-%dT%H:%M:%S.000000001Z", "%Y/%m/%d %H:%M", "%d/%m/%Y %H:%M", "%d.%m.%Y"),
            *("%m/%d/%Y %I:%M %p", "%m/%d/%y", "%d %b %Y %H:%M", "%B %d, %Y", "%d-%b-%y"),
            *(
                "%Y%m%d",
                "%Y%m%d%H",
                "%Y%m%d%H%M%S",
                "[%d/%b/%Y:%H:%M:%S +0000]",
                "%a %b %d %H:%M:%S %Y",
            ),
        ]
    },
    "repeated header in upper case": format_table() + "TIME,SRC,DST,AMOUNT\n",
    "metadata directive": format_table().replace("\n", "\n#q2:types,categorical,b,numeric\n", 1),
    "zone name after offset": format_table("%Y-%m-%d %H:%M:%S +0000 WET"),
    "email": format_table("%a, %d %b %Y %H:%M:%S GMT"),
    "javascript": format_table(
        lambda t: f"{t + timedelta(hours=9):%a %b %d %Y %H:%M:%S} GMT+0900 (Japan Standard Time)"
    ),
    "p. m.": format_table(lambda t: f"{t:%d/%m/%Y %I:%M} {'ap'[t.hour // 12]}. m."),
    "unix": format_table(to_unix_seconds),
    "unix milliseconds": format_table(lambda timestamp: to_unix_seconds(timestamp) * 1000),
    "zones": format_table(
        lambda t: pandas.Timestamp(t, tz="UTC").tz_convert("Asia/Tokyo").isoformat()
    ),
}


@pytest.mark.filterwarnings("ignore:the text is not UTF-8")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", VARIANTS)
def test_text_variants_give_the_same_tensor(tmp_path, name):
    assert_expected(read_text(tmp_path, VARIANTS[name]))


@pytest.mark.filterwarnings("error")
def test_zip_parquet_and_spreadsheet_give_the_same_tensor(tmp_path):
    frame = pandas.DataFrame(ROWS, columns=HEADER)
    frame.astype({"dst": "category"}).to_parquet(tmp_path / "e.parquet")
    with pandas.ExcelWriter(tmp_path / "e.xlsx") as book:
        pandas.DataFrame({"notes": ["none"]}).to_excel(book, sheet_name="About")
        frame.replace({"src": {"7": 7}}).to_excel(book, startrow=2, sheet_name="Data")
    with zipfile.ZipFile(tmp_path / "e.zip", "w") as archive:
        archive.writestr("logs/e.csv", format_table())
        archive.writestr("__MACOSX/logs/._e.csv", "junk")
    for path in tmp_path.iterdir():
        assert_expected(pa.read_events(path, **OPTIONS))


@pytest.mark.parametrize(
    "pattern",
    [
        *("%d/%m/%Y %H:%M:%S.%f", "%m/%d/%Y %I:%M:%S %p", "%a %b %d %H:%M:%S %Y"),
        *("[%d/%b/%Y:%H:%M:%S +0000]", "%d %b %Y %H:%M:%S+00:00"),
    ],
)
def test_formatted_times_keep_their_seconds(tmp_path, pattern):
    seconds = np.random.default_rng(0).choice(30 * 3600, 300, replace=False)
    times = [(datetime(2024, 1, 13) + timedelta(seconds=int(s))).strftime(pattern) for s in seconds]
    X = read_text(tmp_path, encode_csv((t, "a", "b", k) for k, t in enumerate(times)), every="1s")
    assert X.labels.coords[0][0] == np.datetime64("2024-01-13") + np.timedelta64(min(seconds), "s")
    np.testing.assert_array_equal(X.coords[0], np.sort(seconds) - min(seconds))
    np.testing.assert_array_equal(X.values, np.argsort(seconds))


def test_columns_are_selected_by_index_without_a_header(tmp_path):
    content = "% comment\n" + format_table(to_unix_seconds, delimiter=" ").split("\n", 1)[1]
    assert_expected(read_text(tmp_path, content, modes=[1, 2], value=3, time=0))


@pytest.mark.filterwarnings("error")
def test_repeated_header_is_skipped_and_similar_ids_are_kept(tmp_path):
    rows = "#general,ann,\nsrc,dst,note\nsrc,bob,x\n"
    for content in (rows, rows + "# The end\n"):
        X = read_text(tmp_path, "src,dst,note\n" + content, value=None, time=None, every=None)
        assert get_values_by_label(X) == {("#general", "ann"): 1, ("src", "bob"): 1}


def test_pipe_and_directory_of_text_tables_are_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for reader in (pa.read, partial(pa.read_events, **OPTIONS)):
        with pytest.raises(ValueError, match="is a pipe"):
            reader(tmp_path / "pipe")
    with pytest.raises(ValueError, match="join other tables"):
        pa.read_events(tmp_path, **OPTIONS)


def test_ambiguous_input_is_rejected_until_an_option_is_set(tmp_path):
    dates = "time,src,dst,amount\n01/02/2024,a,b,1\n03/02/2024,a,b,1\n"
    with pytest.raises(
        ValueError, match=r"'01/02/2024' could be day first or month .*--date-order"
    ):
        read_text(tmp_path, dates)
    assert [read_text(tmp_path, dates, date_order=o).shape[0] for o in ("dmy", "mdy")] == [3, 61]
    numbers = "time;src;dst;amount\n0;a;b;1.234\n"
    with pytest.raises(ValueError, match=r"'1\.234' could mark decimals or thousands.*--decimal"):
        read_text(tmp_path, numbers)
    assert [read_text(tmp_path, numbers, decimal=mark).values[0] for mark in ".,"] == [1.234, 1234]
    cyrillic = format_table().replace("Zürich", "Омск").encode("cp1251")
    assert read_text(tmp_path, cyrillic, encoding="cp1251").labels.coords[2][1] == "Омск"


def test_later_row_determines_the_format_of_earlier_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 64)
    content = "time,src,dst,amount\n" + "01/02/2024,a,b,1.200\n" * 20 + '13/02/2024,a,b,"0,5"\n'
    X = read_text(tmp_path, content)
    assert (X.shape[0], [*X.values]) == (13, [24000, 0.5])
    with pytest.warns(UserWarning, match="'é' looks wrong.*--encoding"):
        X = read_text(tmp_path, (content + "13/02/2024,é,b,1\n").encode("cp1252"))
    assert [*X.labels.coords[1]] == ["a", "é"]


def test_spreadsheet_numbers_keep_their_value_beside_decimal_commas(tmp_path):
    frame = pandas.DataFrame({"id": [1.125, "b"], "kind": "c", "n": [-1.234, "2,5"]})
    frame.to_excel(path := tmp_path / "e.xlsx", index=False)
    X = pa.read_events(path, "id,kind", value="n")
    assert ([*X.labels.coords[0]], [*X.values]) == (["1.125", "b"], [-1.234, 2.5])
    with pytest.raises(ValueError, match=r"--encoding\) does not apply"):
        pa.read_events(path, "id,kind", encoding="cp1251")
    (tmp_path / "one").mkdir()
    matrix = pandas.DataFrame([[1.234, "2,5"], [3, 4]], [250.125, 251], [300, 301])
    matrix.to_excel(tmp_path / "one/s.xlsx")
    X = pa.read(tmp_path / "one")
    assert (X.values.tolist(), X["row"][0]) == ([[[1.234, 2.5], [3, 4]]], 250.125)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            format_table(),
            {"modes": ["src", "dest"]},
            "no column 'dest'; its columns are 'time', 'src'",
        ),
        (
            format_table(header=("time", "src", "dst", "amount", "src")),
            {},
            "2 columns called 'src'",
        ),
        (format_table() + "Total,,,9\n", {}, "'time', 'Total' is not a date"),
        (format_table("%d/%m/%Y %H:%M") + "13/01/2024 10:75,a,b,1\n", {}, "10:75' is not a date"),
        (format_table("%H:%M"), {}, "'10:15' is not a date"),
        (format_table("%b %d %H:%M:%S"), {}, "is not a date"),
        (format_table("%d/%m/%Y") + "01/14/2024,a,b,1\n", {}, "not in the order of the others"),
        (format_table() + "2024-01-10T00:00+01:00,a,b,1\n", {}, "gives a time zone"),
        (format_table(lambda t: 45291.5 + t.day), {}, "spreadsheet day numbers"),
        (format_table("%Y"), {}, "years"),
        (format_table("%y%m%d"), {}, "240110 look like dates without separators"),
        (format_table().replace("4.0", "4 kg"), {}, "'amount', '4 kg' is not a number"),
        (format_table().replace("4.0", "1e999"), {}, "not a number|too large"),
        (format_table().replace("4.0", "4,5"), {}, "has 5 cells, but the header has 4"),
        (format_table().replace(",4.0", ',"4.0'), {"value": None}, "never closed"),
        (format_table(to_unix_seconds, delimiter=" ") + "5  b  1\n", {}, "fewer cells"),
        (
            format_table(to_unix_seconds) + "0,a,b,1\n",
            {"every": "1s"},
            "from 1970-01-01T00:00:00 to 2024",
        ),
        (",".join(HEADER), {}, "no rows"),
        (format_table() + "amount,dst,src,time\n", {}, "second header"),
        ("a,b,c\nx,y,z\nid,B,A\n1,y,x\n", TWO_MODES, "second header"),
        ('a,b\n"p,x\nq,y\n"r,x\n', TWO_MODES, "quote .* merge 3 lines"),
        ('a,b\n"p,x\nq,y\nr 5",x\n', TWO_MODES, "quote .* merge 3 lines"),
        ('a,b,c\rp,"x\rq\rr,"y,z\r', TWO_MODES, "quote .* merge 3 lines"),
        (format_table("%Y-%m-%d %H:%M PST"), {}, "'PST' .* UTC offset"),
        (format_table("%d %b %Y %I:%M %p CET"), {}, "'CET' .* UTC offset"),
        (format_table("%a %b %d %H:%M:%S IST %Y"), {}, "'IST' .* UTC offset"),
        (format_table(), {"every": None}, "go together"),
        (format_table(), {"every": "1M"}, "1mo"),
        (format_table(), {"every": "0h"}, "every must be"),
        (format_table(), {"aggregate": "median"}, "aggregate must be"),
    ],
)
def test_error_names_the_cause(tmp_path, content, options, message):
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path, content, **options)


def test_dropped_rows_are_counted_and_leave_no_labels(tmp_path):
    extra = "2030-01-01,,x,1\n,y,x,1\nNA,y,x,1\n2030-01-01,y,x,n/a\n2030-01-01,y,x\n"
    expected = "dropped 5 of 9 rows: 1 with no src, 2 with no time, 2 with no amount"
    with pytest.warns(DroppedRowsWarning, match=expected):
        assert_expected(read_text(tmp_path, format_table() + extra))


@pytest.mark.parametrize(
    ("every", "count", "first"),
    [("90min", 64, "2024-01-10"), ("1w", 1, "2024-01-08"), ("1mo", 1, "2024-01"), ("y", 1, "2024")],
)
def test_bins_are_aligned_to_the_calendar(tmp_path, every, count, first):
    starts = read_text(tmp_path, format_table(), every=every).labels.coords[0]
    assert (len(starts), starts[0]) == (count, np.datetime64(first))


def test_numeric_months_and_placeholder_date(tmp_path):
    X = read_text(tmp_path, "time,src,dst,amount\n202311,a,b,1\n202402,a,b,2\n", every="1mo")
    assert X.to_array().ravel().tolist() == [1, 0, 0, 2]
    with pytest.warns(UserWarning, match="between 1970-01-01T00:00:00 and 2024-01-10"):
        read_text(tmp_path, format_table() + "1970-01-01,a,b,1\n")


def test_parquet_float_ids_and_unsupported_column_type(tmp_path):
    frame = pandas.DataFrame({"a": [1234567890123456, np.nan, 7], "b": "x", "c": [[1]] * 3})
    frame.to_parquet(path := tmp_path / "e.parquet")
    with pytest.warns(DroppedRowsWarning, match="1 with no a"):
        assert pa.read_events(path, "a,b").labels.coords[0].tolist() == ["7", "1234567890123456"]
    with pytest.raises(ValueError, match="column 'c' is of the wrong type"):
        pa.read_events(path, "b,c")


def test_plain_numbers_are_binned_and_integer_ids_sort_by_value(tmp_path):
    X = read_text(tmp_path, "time,src,dst,amount\n0.3,10,a,1\n-0.1,9,a,2\n", every=0.1)
    assert X.labels.coords[0].tolist() == [-0.1, 0, 0.1, 0.2, 0.3]
    assert X.labels.coords[1].tolist() == ["9", "10"]


@pytest.mark.parametrize("pattern", ["%d-%b-%y", "%m/%d/%y", "%b %d, %y %H:%M", "%d %B %y %I %p"])
def test_two_digit_years_follow_the_posix_rule(tmp_path, pattern):
    dates = ["13 Feb 1999", *(datetime(year, 2, 13).strftime(pattern) for year in (1970, 2068))]
    X = read_text(tmp_path, encode_csv((date, "a", "b", 1) for date in dates), every="1y")
    assert (X.labels.coords[0][X.coords[0]].astype("M8[Y]").astype(int) + 1970).tolist() == [
        1970,
        1999,
        2068,
    ]


@pytest.mark.parametrize(
    "labels",
    [
        ["-10", "-2.5", "1e-3", "0.25", "0.5", "2", "12"],
        ["0.25mg", "0.5mg", "2mg", "10mg", "control"],
        ["A2", "A10", "B1"],
        ["10.0.0.2", "10.0.0.10", "10.0.2.1"],
        ["9007199254740992", "9007199254740993", "18446744073709551615"],
    ],
)
def test_ids_are_in_natural_order(tmp_path, labels):
    content = "a,b\n" + "".join(f"{label},x\n" for label in reversed(labels))
    assert read_text(tmp_path, content, **TWO_MODES).labels.coords[0].tolist() == labels


def test_rows_below_a_commented_header_are_comments_unless_they_are_ids(tmp_path):
    X = read_text(tmp_path, "#id,a,b\n#old,p,x\n#1001,q,x\ns2,r,x\n", **TWO_MODES)
    assert X.labels.coords[0].tolist() == ["q", "r"]
    X = read_text(tmp_path, "#a,b\n#general,x\n", **TWO_MODES | {"modes": "#a,b"})
    assert X.labels.coords[0].tolist() == ["#general"]


def test_repeated_header_in_a_spreadsheet_is_skipped(tmp_path):
    frame = pandas.DataFrame([["p", "x"], ["a", "b"], ["q", "x"]], columns=["a", "b"])
    frame.to_excel(path := tmp_path / "e.xlsx", index=False)
    assert get_values_by_label(pa.read_events(path, "a,b")) == {("p", "x"): 1, ("q", "x"): 1}


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([2**64 - 1, 2**64 - 2], pyarrow.uint64(), [str(2**64 - 2), str(2**64 - 1)]),
        ([0.1, 0.25], pyarrow.float32(), ["0.1", "0.25"]),
        (["é".encode(), b"a"], pyarrow.binary(), ["a", "é"]),
        ([b"\xff\xfe", b"\xfe\xff"], pyarrow.binary(2), ["feff", "fffe"]),
        (["07", "7"], pyarrow.string_view(), ["07", "7"]),
        ([uuid.UUID(int=1)] * 2, pyarrow.uuid(), ["00000000-0000-0000-0000-000000000001"]),
    ],
)
def test_parquet_ids_are_exact(tmp_path, values, dtype, expected):
    table = pyarrow.table({"a": pyarrow.array(values, dtype), "b": ["x", "x"]})
    pyarrow.parquet.write_table(table, path := tmp_path / "e.parquet")
    assert pa.read_events(path, "a,b").labels.coords[0].tolist() == expected


def test_parquet_partition_keys_periods_and_time_zones(tmp_path):
    frame = pandas.DataFrame({"site": ["007", "7"]})
    frame["month"] = pandas.period_range("2024-01", periods=2, freq="M")
    frame["hour"] = pandas.date_range("2024-01-01", periods=2, freq="h", tz="Europe/Oslo")
    frame.to_parquet(tmp_path, partition_cols=["site"])
    X = pa.read_events(tmp_path, "site", time="month", every="1mo")
    assert list(get_values_by_label(X)) == [
        (datetime(2024, 1, 1), "007"),
        (datetime(2024, 2, 1), "7"),
    ]
    X = pa.read_events(tmp_path, "site", time="hour", every="1h")
    assert list(X.labels.get_zoned_coords(0)) == list(frame["hour"])


@pytest.mark.parametrize("aggregate", ["mean", "min", "max"])
def test_aggregate_of_no_rows_is_missing(tmp_path, aggregate):
    X = read_text(tmp_path, format_table(), aggregate=aggregate)
    np.testing.assert_array_equal(np.isnan(X.to_array()), EXPECTED == 0)
    assert np.isnan(
        [X[2, 0, 0], X[1:].to_array()[1, 0, 0], next(X.slices()).to_array()[0, 0]]
    ).all()
    X = read_text(tmp_path, format_table(), aggregate=aggregate, absent="zero")
    assert X.to_array()[2, 0, 0] == 0


def test_one_row_per_cell_with_gaps_names_the_absent_option(tmp_path):
    read_measurements = partial(
        read_text, tmp_path, "a,b,v\np,x,1\np,y,2\nq,x,3\n", **TWO_MODES | {"value": "v"}
    )
    with pytest.warns(UserWarning, match="1 of 4 cells have no row.*--absent"):
        read_measurements()
    with pytest.raises(ValueError, match="--absent"):
        read_measurements(absent="raise")
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(
            read_measurements(absent="missing").to_array(), [[1, 2], [3, np.nan]]
        )
        assert read_measurements(aggregate="sum", absent="raise")[1, 1] == 0


def test_tracker_keeps_the_dates_of_slices(tmp_path):
    X = read_text(tmp_path, format_table())
    dates = [day.scalar_coords["time"][0] for day in (*X.slices(), X[-1])]
    np.testing.assert_array_equal(dates, X.labels.coords[0][[0, 1, 2, 3, 3]])
    tracker = pa.OnlineCP(1, warmup=2)
    for day in X.slices():
        tracker.update(day)
    np.testing.assert_array_equal(tracker.model.labels.coords[0], X.labels.coords[0])


def test_fit_and_tracker_treat_an_absent_mean_as_missing(tmp_path):
    rows = [(t, a, b, 20) for t in range(30) for a in range(3) for b in range(4) if (t + a * b) % 3]
    X = read_text(tmp_path, encode_csv(rows), every=1, aggregate="mean")
    for model in (pa.cp(X, 1), pa.StreamingCP(1).fit(X).model):
        np.testing.assert_allclose(model.to_array(), 20, rtol=0.02)


id_strategy = st.text('ab,;"\n #é', max_size=3).map("x{}y".format)
event_strategy = st.lists(
    st.tuples(st.integers(0, 400), id_strategy, st.sampled_from("pq"), st.integers(-9, 9)),
    min_size=1,
)


def encode_csv(rows):
    csv.writer(out := io.StringIO()).writerows([HEADER, *rows])
    return out.getvalue().encode()


def get_values_by_label(X):
    keys = zip(
        *(rows[k].tolist() for rows, k in zip(X.labels.coords, X.coords, strict=True)), strict=True
    )
    return dict(zip(keys, X.values.tolist(), strict=True))


@settings(max_examples=60)
@given(
    event_strategy,
    st.sampled_from(["size", "sum", "mean", "min", "max"]),
    st.integers(3, 200),
    st.sampled_from([60, 500]),
)
def test_aggregates_match_pandas(tmp_path, monkeypatch, rows, aggregate, block, every):
    monkeypatch.setattr(text, "BLOCK_BYTES", block)
    options = {"value": None} if aggregate == "size" else {"aggregate": aggregate}
    X = read_text(tmp_path, encode_csv(rows), every=every, encoding="utf-8", **options)
    frame = pandas.DataFrame(rows, columns=HEADER)
    expected = frame.groupby([frame["time"] // every * every, "src", "dst"])["amount"].agg(
        aggregate
    )
    assert get_values_by_label(X) == pytest.approx(expected.to_dict())


@settings(max_examples=300)
@given(
    st.sampled_from(",; "),
    st.lists(
        st.sampled_from([*',,;" \n\n\r#1.-/:a\0', "2024-01-02", "13", "NA", "e", "jan", "\n1,a,b,"])
    ),
)
def test_fuzzed_input_gives_a_tensor_or_a_value_error(
    tmp_path, get_error_message, delimiter, pieces
):
    content = delimiter.join(HEADER) + "\n" + "".join(pieces).replace(",", delimiter)
    assert "reading failed with" not in get_error_message(read_text, tmp_path, content)


@pytest.mark.parametrize(
    ("header", "expected"), [("tag", ["#typescript", "#units", "x"]), ("#tag", ["x"])]
)
def test_directives_need_a_header_that_is_a_comment(tmp_path, header, expected):
    (tmp_path / "x.csv").write_text(f"{header},user\n#units,a\n#typescript,a\nx,b\n")
    X = pa.read_events(tmp_path / "x.csv", ["tag", "user"])
    assert X.labels.coords[0].tolist() == expected
