"""Files whose plain reading would give a wrong result without an error."""

import zipfile

import numpy as np
import openpyxl
import pandas
import pytest
import rasterio

import polyadic as pa
from polyadic.io.formats.samples import read_ragged_samples

TABLE = [["id", "day", "value", "note"], [7, 1, 2.5, "a"], [7, 2, 3, "b"], [12, 1, 4, "c"]]


def write_workbook(path, rows, formats=(), replacements=()):
    """Write ``rows``, give columns a number format, and replace bytes in the XML."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for column, number_format in dict(formats).items():
        for cell in book.active[column]:
            cell.number_format = number_format
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            for old, new in replacements:
                content = content.replace(b"<v></v>", b"<v />").replace(old, new)
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("cached", [b"<v />", b"<v></v>", b"", b"<v>0</v>"])
def test_a_formula_that_was_never_calculated_is_refused(tmp_path, cached):
    rows = [*TABLE, [12, 2, "=C2*2"]]
    path = write_workbook(tmp_path / "a.xlsx", rows, replacements=[(b"<v />", cached)])
    with pytest.raises(ValueError, match="cell 'C5' has never been calculated"):
        pa.read_table(path, ["id", "day"], "value")


def test_a_last_row_of_formulas_is_not_dropped(tmp_path):
    rows = [[], [None, "time", "a", "b"], [None, 1, 2, 3], [None, "=B3+1", "=C3", "=D3"]]
    with pytest.raises(ValueError, match="cell 'B4'"):
        pa.read(write_workbook(tmp_path / "a.xlsx", rows))


def test_cached_values_and_unused_formulas_are_read(tmp_path):
    cached = write_workbook(
        tmp_path / "a.xlsx", [*TABLE, [12, 2, "=C2*2"]], replacements=[(b"<v />", b"<v>5</v>")]
    )
    unused = write_workbook(tmp_path / "b.xlsx", [*TABLE, [12, 2, 5, "=C2*2"]])
    for path in (cached, unused):
        assert pa.read_table(path, ["id", "day"], "value").values.tolist() == [[2.5, 3], [4, 5]]


def test_a_zero_padded_format_keeps_the_zeros_of_ids_and_the_values(tmp_path):
    rows = [[], *([None, *row] for row in TABLE)]
    path = write_workbook(tmp_path / "a.xlsx", rows, {"B": "000", "D": "00"})
    X = pa.read_table(path, ["id", "day"], "value")
    assert X["id"].values.tolist() == ["007", "012"]
    np.testing.assert_array_equal(X, [[2.5, 3], [4, np.nan]])


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("bands", [[0], [1, 2]], ids=["dataset tags", "band tags"])
@pytest.mark.parametrize(
    ("dtype", "own_scale", "scale", "offset"),
    [("int16", None, 0.01, 5), ("int16", 0.5, 0.5, 0), ("float32", None, 1, 0)],
)
def test_cf_attributes_unpack_tiff_integers_once(tmp_path, bands, dtype, own_scale, scale, offset):
    stored, path = np.arange(-1, 23).reshape(2, 3, 4), tmp_path / "a.tif"
    with rasterio.open(path, "w", "GTiff", 4, 3, 2, dtype=dtype) as file:
        file.write(stored.astype(dtype))
        for band in bands:
            file.update_tags(band, scale_factor=0.01, add_offset=5, _FillValue=-1)
        if own_scale:
            file.scales = [own_scale] * 2
    expected = np.where(stored == -1, np.nan, stored * scale + offset)
    np.testing.assert_allclose(pa.read(path), expected.transpose(1, 2, 0))


@pytest.mark.parametrize(
    "text",
    ["x,1,2\ny,3,4\nz,5,6", "S1,100,200\nS2,3,4\nS10,5,6", "oak;0,5;1,5\nash;2;1\nelm;1,25;3"],
)
def test_a_first_row_that_looks_like_data_is_not_taken_as_the_header(tmp_path, text):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match="no header above the row"):
        pa.read(path)


@pytest.mark.parametrize(
    "text",
    [
        ",1,2\ny,3,4\nz,5,6",
        "id,1,2\ny,3,4\nz,5,6",
        "x,250,255\ny,3,4\nz,5,6",
        "x,1,2\nS1,3,4\nS2,5,6",
    ],
)
def test_a_header_of_numbers_is_still_read(tmp_path, text):
    (path := tmp_path / "a.csv").write_text(text)
    assert pa.read(path).values.tolist() == [[3, 4], [5, 6]]


@pytest.mark.parametrize("command", ["info", "fit", "rank"])
def test_a_ragged_directory_points_to_parafac2(tmp_path, cli, command):
    for name, row_count in (("a", 3), ("b", 4)):
        rows = [f"{k},{k}.5,7" for k in range(row_count)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["time,p,q", *rows]))
    status, _, error = cli(command, tmp_path)
    assert status == 1
    assert "if each sample has its own rows, use fit --model parafac2" in error


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}])
def test_ragged_samples_without_row_labels_keep_their_first_column(tmp_path, options):
    matrices = [np.random.default_rng(size).random((size, 3)) for size in (2, 6, 9)]
    for index, matrix in enumerate(matrices):
        frame = pandas.DataFrame(matrix, columns=["a", "b", "c"])
        frame.to_csv(tmp_path / f"{index}.csv", index=False, **options)
    for sample, matrix in zip(read_ragged_samples(tmp_path).values(), matrices, strict=True):
        np.testing.assert_array_equal(sample, matrix)
        assert sample.labels.coords[1].tolist() == ["a", "b", "c"]


def test_samples_of_one_length_need_no_row_labels_either(tmp_path):
    X = np.random.default_rng(0).random((3, 6, 2))
    for index, matrix in enumerate(X):
        pandas.DataFrame(matrix, columns=["a", "b"]).to_csv(tmp_path / f"{index}.csv", index=False)
    np.testing.assert_array_equal(pa.read(tmp_path), X)


def test_unsorted_whole_numbers_in_a_ragged_first_column_are_ambiguous(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,c\n5,1,2\n2,3,4\n9,5,6")
    with pytest.raises(ValueError, match="'a', could hold IDs or values"):
        read_ragged_samples(tmp_path)
