"""Labels keep their values, and two labelled objects are matched by name and label."""

import datetime

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import polyadic as pa
from polyadic.model.label_arrays import to_label_array
from polyadic.model.labels import Labels

OSLO_TIMES = pd.date_range("2024-10-27", periods=4, freq="h", tz="Europe/Oslo")


def create_labels(rows):
    return Labels(("id",), (to_label_array(rows),))


@pytest.mark.parametrize(
    "values",
    [
        ["007", "7", ""],
        [2**63 - 1, -(2**63)],
        [2**64 - 1, 1],
        [b"\xff\x00a", b"b"],
        [0.1, 2.5],
        [True, False],
        [datetime.date(2024, 2, 29)],
    ],
)
def test_object_labels_keep_type_and_value(values):
    labels = to_label_array(np.array(values, object))
    assert labels.dtype != object
    assert [(type(v), v) for v in labels.tolist()] == [(type(v), v) for v in values]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([2**70, 1], [str(2**70), "1"]),
        (pd.array([2**60 + 1, None], "Int64"), [str(2**60 + 1), "<NA>"]),
        ([b"a", b"a\0"], ["b'a'", r"b'a\x00'"]),
    ],
)
def test_labels_without_an_exact_dtype_become_distinct_text(values, expected):
    assert to_label_array(values).tolist() == expected


@pytest.mark.parametrize("zone", ["Europe/Oslo", "UTC", "-03:30"])
@pytest.mark.parametrize("library", ["pandas", "xarray"])
def test_aware_times_are_stored_as_utc_with_their_zone(library, zone):
    times = OSLO_TIMES.tz_convert(zone)
    data = pd.DataFrame(np.ones((4, 2)), times)
    labels = Labels.from_data(data if library == "pandas" else xr.DataArray(data), 2)
    assert labels.coords[0][0] == np.datetime64("2024-10-26T22:00")
    assert list(map(str, labels.get_zoned_coords(0))) == list(map(str, times))
    assert to_label_array(xr.DataArray(data)[0]["dim_0"]) == labels.coords[0][0]


def test_dataframe_axes_are_labels_except_the_default_index():
    frame = pd.DataFrame(np.ones((3, 2)), columns=pd.Index(["01", "02"], name="sensor"))
    labels = Labels.from_data(frame, 2)
    assert labels.dims == (None, "sensor")
    assert labels.coords[0] is None
    assert labels.coords[1].tolist() == ["01", "02"]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.permutations("abc"), st.permutations(range(4)), st.permutations(range(3)))
def test_match_undoes_any_permutation(dims, time_order, id_order):
    coords = {"a": OSLO_TIMES, "b": [2**62, 2**62 + 1, 5]}
    reference = xr.DataArray(np.arange(24).reshape(4, 3, 2), coords, list("abc"))
    permuted = reference.isel(a=time_order, b=id_order).transpose(*dims)
    match = Labels.from_data(reference, 3).match(Labels.from_data(permuted, 3), "X")
    np.testing.assert_array_equal(match.permute_array(permuted.values), reference)
    assert match.is_identity == permuted.equals(reference)


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        ([400.1, 400.2], np.float32([400.2, 400.1])),
        ([400, 410], [410.0, 400.0]),
        ([b"a", b"b"], ["b", "a"]),
        ([1, 2], ["2", "1"]),
        (np.array([0, 1], "M8[D]"), np.array([86400, 0], "M8[s]")),
    ],
)
def test_equal_labels_of_different_dtypes_match(expected, actual):
    assert create_labels(expected).match_rows(0, to_label_array(actual), "X").tolist() == [1, 0]


@pytest.mark.parametrize(
    ("expected", "actual", "message"),
    [
        (["007", "8"], [7, 8], "missing: 007; unknown: 7"),
        (["a", "b"], ["a"], "missing: b"),
        (["a", "a", "b"], ["a", "b", "a"], "repeated"),
        ([1.7e9, 1.7e9 + 60], [1.7e9 + 60, 1.7e9 + 120], "unknown: 1700000120"),
        ([2**62, 2**62 + 1], [2**62, 2**62 + 2], f"missing: {2**62 + 1}"),
    ],
)
def test_different_rows_are_refused(expected, actual, message):
    with pytest.raises(ValueError, match=f"mask has different labels in id .*{message}"):
        create_labels(expected).match(create_labels(actual), "mask")


def test_different_mode_names_are_refused_unless_generated_or_skipped():
    def match_names(*dims, **options):
        reference = Labels(("sample", "band"), (None, None))
        return reference.match(Labels(dims, (None, None)), "X", **options).modes

    assert match_names("dim_0", "dim_1") == match_names(None, None) == (0, 1)
    assert match_names("band", "new", skip_mode=0) == (1, 0)
    with pytest.raises(ValueError, match="rename 'new'"):
        match_names("band", "new")


def test_models_are_compared_by_name_and_label():
    rng = np.random.default_rng(0)
    a, b, c = (rng.standard_normal((4, 3)) for _ in range(3))
    ids, rows, columns = np.array(list("wxyz")), [1, 2, 3, 0], [2, 0, 1]
    reference = pa.CPModel(None, [a, b, c], labels=Labels(("a", "b", "c"), (ids, None, None)))
    model = pa.CPModel(
        None,
        [c[:, columns], -a[rows][:, columns], -b[:, columns]],
        labels=Labels(("c", "a", "b"), (None, ids[rows], None)),
    )
    assert pa.factor_match_score(model, reference) == pytest.approx(1)
    np.testing.assert_array_equal(pa.align(model, reference).factors, [c, a[rows], b])


def test_dataframe_factors_are_compared_by_label():
    factor = pd.DataFrame(np.random.default_rng(0).standard_normal((4, 2)), list("wxyz"))
    score = pa.factor_match_score((None, [factor, factor]), (None, [factor[::-1], factor]))
    assert score == pytest.approx(1)


def test_outliers_take_the_labels_that_the_model_lacks_from_the_data(tmp_path):
    factors = [np.ones((4, 1)), np.ones((3, 1))]
    frame = pd.DataFrame(np.ones((4, 3)) + np.c_[[0.01, 0.01, 0.01, 5]], OSLO_TIMES)
    assert "2024-10-27 02:00:00+01:00" in repr(pa.outliers(frame, (None, factors)))
    pa.write_report(tmp_path / "r.html", (None, factors), frame)
    assert "2024-10-27 02:00:00+01:00" in (tmp_path / "r.html").read_text("utf-8")
