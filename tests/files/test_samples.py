"""Directories with one labelled matrix per sample."""

import unicodedata

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import polyadic as pa
from polyadic.io.formats import samples

EMISSION, EXCITATION = [300.5, 302.0, 304.25, 306.0], [240.0, 245.5, 251.0]
X = np.arange(36).reshape(3, 4, 3) / 8 - 1
X[1, 2, 2] = X[2, 0, 0] = np.nan
NAMES = ["s1", "s2", "s10"]


def write_samples(directory, serialize, variant=lambda frame: frame):
    for name, matrix in zip(NAMES, X, strict=True):
        frame = pandas.DataFrame(matrix, EMISSION, EXCITATION)
        content = serialize(variant(frame) if name == "s1" else frame)
        content = content.encode() if isinstance(content, str) else content
        (directory / f"{name}.csv").write_bytes(content)
    return directory


def assert_expected(result):
    np.testing.assert_array_equal(result, X)
    assert [result[dim].values.tolist() for dim in result.dims] == [NAMES, EMISSION, EXCITATION]


VARIANTS = {
    "clean": lambda f: f.to_csv(),
    "decimal commas": lambda f: f.to_csv(sep=";", decimal=","),
    "commas in the cells only": lambda f: f.rename(index=str, columns=str).to_csv(
        sep=";", decimal=","
    ),
    "tabs and commas": lambda f: f.to_csv(sep="\t", decimal=",").encode("utf-16"),
    "windows": lambda f: f.to_csv(index_label="µm", lineterminator="\r\n").encode("cp1252"),
    "byte-order mark": lambda f: f.to_csv(index_label="0").encode("utf-8-sig"),
    "titles": lambda f: "Run 7\nSlit,2.5\nGain,3\n\n" + f.to_csv() + "\nOperator,A. N.\n",
    "title of full width": lambda f: "Lab,Room,Lamp,Owner\n" + f.to_csv(),
    "blank rows": lambda f: f.to_csv(na_rep="NaN").replace("\n", ",\n,,,\n"),
    "units and settings": lambda f: f.to_csv().replace("\n", "\nnm,cps,cps,cps\n", 1) + "Gain,3\n",
    "aligned": lambda f: f.to_string(),
    "no corner": lambda f: f.to_csv(index_label=False, na_rep="NA"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_text_variants_give_the_same_tensor(tmp_path, name):
    assert_expected(pa.read(write_samples(tmp_path, VARIANTS[name])))


def test_spreadsheets_among_other_files(tmp_path):
    for name, matrix in zip(NAMES, X, strict=True):
        pandas.DataFrame(matrix, EMISSION, EXCITATION).to_excel(tmp_path / f"{name}.xlsx")
    for name in (".DS_Store", "~$s1.xlsx", "notes.txt"):
        (tmp_path / name).write_text("not a matrix")
    with pytest.warns(UserWarning, match=r"left out \['notes.txt'\]"):
        assert_expected(pa.read(tmp_path))


def test_text_labels_and_zero_as_missing(tmp_path):
    (tmp_path / "a.csv").write_text("food,salt,sweet\nrye,0,2\nwheat,3,4\n")
    result = pa.read(tmp_path, missing=0)
    np.testing.assert_array_equal(result.sel(column="salt"), [[np.nan, 3]])


@pytest.mark.parametrize(
    ("content", "rows", "expected"),
    [
        (",a,b\nx,3,\ny,4,\n", "x y", [[3, np.nan], [4, np.nan]]),
        ("a,b\nx,3,\ny,5,4\n", "x y", [[3, np.nan], [5, 4]]),
        ("id,a,b\nx,,\ny,5,4\nz,,\n", "x y z", [[np.nan] * 2, [5, 4], [np.nan] * 2]),
        ("Lab,Room,Lamp\n\nid,a,b\nx,3,1\n\nOperator,Ann,\n", "x", [[3, 1]]),
        ("id,a,b\n007,3,1\n7,5,4\n", "007 7", [[3, 1], [5, 4]]),
        (f"id,a,b\n{2**60},3,1\n{2**60 + 1},5,4\n", f"{2**60} {2**60 + 1}", [[3, 1], [5, 4]]),
    ],
)
def test_no_row_column_or_label_is_lost(tmp_path, content, rows, expected):
    (tmp_path / "a.csv").write_text(content)
    result = pa.read(tmp_path)[0]
    np.testing.assert_array_equal(result, expected)
    assert [result[dim].values.tolist() for dim in result.dims] == [rows.split(), ["a", "b"]]


def test_samples_in_several_file_types_are_all_read(tmp_path):
    write_samples(tmp_path, VARIANTS["clean"])
    (tmp_path / "s2.csv").rename(tmp_path / "s2.txt")
    assert_expected(pa.read(tmp_path))


FOODS = "food,salt,sûr,fat\nrye,5,2,7\nmaïs,3,4,1\n"


@pytest.mark.parametrize(
    "variant",
    [
        FOODS.upper(),
        unicodedata.normalize("NFD", FOODS),
        FOODS.removeprefix("food,"),
        "food,fat,sûr,salt\nmaïs,1,4,3\nrye,7,2,5\n",
    ],
)
def test_rows_and_columns_are_matched_by_label(tmp_path, variant):
    for name, content in zip("abc", (variant, FOODS, FOODS), strict=True):
        (tmp_path / f"{name}.csv").write_text(content, "utf-8")
    result = pa.read(tmp_path)
    np.testing.assert_array_equal(result, [[[5, 2, 7], [3, 4, 1]]] * 3)
    assert result["column"].values.tolist() == ["salt", "sûr", "fat"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FOODS + "Summe,8,6,8\n", "'Summe' is the total"),
        ("f,a,b\nx,1.4,2.4\ny,1.4,1.4\nz,1.4,1.4\nGrand total,4,5\n", "'Grand total' is the total"),
        ("f,a,b\nTotal,5,7\nx,1,2\ny,4,5\n", "'Total' is the total"),
        (FOODS + "oat,ND,ND,ND\n", "'nd' is not a number"),
        (FOODS + "oat,ND\n", "'nd' is not a number"),
        (FOODS + "oat,1,2,3,4\n", "the row 'oat' has 5 cells"),
        ("f,a,,c\nx,1,2,3\ny,4,5,9\n", "the label ''"),
        ("Lab,Room,Lamp\nnm,a,b\n1,1,2\n2,4,5\n", "header could be the row 'Lab' or the row 'nm'"),
        ("salt,fat\nrye,1,2\noat,3,4\n", "header could be the row 'salt' or the row 'rye'"),
        ("nm 1 2 3\n7 5 6 8\n8   6 9\n9 5 6 8\n", "the row '8' has 3 cells"),
    ],
)
def test_ambiguous_or_malformed_matrix_is_rejected(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content, "utf-8")
    with pytest.raises(ValueError, match=message):
        pa.read(tmp_path)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (lambda f: f.T, "s1.csv is transposed"),
        (lambda f: f.iloc[1:], "s1.csv is on another grid: it has 3 rows, against 4 in s2.csv"),
        (lambda f: f.rename(columns={245.5: 246.0}), "s1.csv .* column 246.0 in place of 245.5"),
        (lambda f: f.astype(object).replace(-1.0, "over"), "s1.csv: 'over' is not a number"),
        (lambda f: f.rename(index={306.0: "Total"}), "s1.csv: the label 'Total'"),
    ],
)
def test_error_names_the_inconsistent_first_file(tmp_path, variant, message):
    with pytest.raises(ValueError, match=message):
        pa.read(write_samples(tmp_path, VARIANTS["clean"], variant))


@pytest.mark.parametrize("name", ["clean", "decimal commas", "title of full width", "no corner"])
def test_only_the_first_file_of_a_template_is_parsed_in_full(tmp_path, monkeypatch, name):
    parsed, matrix = [], samples._parse_file
    monkeypatch.setattr(samples, "_parse_file", lambda *a: parsed.append(a[0].stem) or matrix(*a))
    assert_expected(pa.read(write_samples(tmp_path, VARIANTS[name])))
    assert parsed == ["s1"]


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("axis", [0, 1])
def test_later_file_in_another_order_is_matched_by_label(tmp_path, name, axis):
    write_samples(tmp_path, VARIANTS[name])
    content = VARIANTS[name](
        pandas.DataFrame(X[2], EMISSION, EXCITATION).sort_index(axis=axis, ascending=False)
    )
    (tmp_path / "s10.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    assert_expected(pa.read(tmp_path))


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (FOODS.replace("5", "inf"), "c.csv: 'inf' is not a number"),
        (FOODS + "oat,9,9,9\n", "c.csv is on another grid"),
        ("", "c.csv: it has no matrix"),
    ],
)
def test_error_names_the_inconsistent_later_file(tmp_path, variant, message):
    for name, content in zip("abc", (FOODS, FOODS, variant), strict=True):
        (tmp_path / f"{name}.csv").write_text(content, "utf-8")
    with pytest.raises(ValueError, match=message):
        pa.read(tmp_path)


def test_matrix_without_labels_is_rejected(tmp_path):
    np.savetxt(tmp_path / "a.csv", np.random.default_rng(0).random((6, 6)), delimiter=",")
    with pytest.raises(ValueError, match="must hold labels"):
        pa.read(tmp_path)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*',,,;\t "\n\n\r\x00123.-a', "NA", ",1,2\n", "\n3,4,5"])))
def test_fuzzed_input_gives_a_tensor_or_a_value_error(tmp_path, get_error_message, pieces):
    (tmp_path / "a.csv").write_text("".join(pieces))
    assert "reading failed with" not in get_error_message(pa.read, tmp_path)
