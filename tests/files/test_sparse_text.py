"""FROSTT and Tensor Toolbox text."""

import gzip

import numpy as np
import pytest
import pyttb
from hypothesis import given, settings
from hypothesis import strategies as st

import polyadic as pa
from polyadic.io.formats.coordinates import detect_index_base, read_coordinates
from polyadic.io.tables import text

BODY = "1 1 2 1.5\n2 3 1 -2\n1 1 2 1\n"
EXPECTED = np.zeros((2, 3, 2))
EXPECTED[0, 0, 1], EXPECTED[1, 2, 0] = 2.5, -2


def read_text(directory, content, name="x.tns"):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return pa.read(directory / name)


@pytest.mark.parametrize(
    "content",
    [
        BODY,
        "0 0 1 1.5\n1 2 0 -2\n0 0 1 1",
        "# made by é\n\n" + BODY.replace("-2", "-2 # odd") + "% end\n",
        "3 3\n2 3 2\n" + BODY,
        "3\n2 3 2\n" + BODY,
        "2 3 2\n" + BODY,
        "sptensor\n3\n2 3 2\n3\n" + BODY,
        BODY.replace(" ", "\t").replace("\n", "\r\n"),
        BODY.replace(" ", "   ").replace("\n", " \r"),
        "1.0e+00 1.0 2 1.5\n2 3 1 -2\n1 1 2 1\n",
        BODY.encode("utf-16"),
        BODY.encode("utf-8-sig"),
        gzip.compress(BODY.encode(), mtime=0),
    ],
    ids=repr,
)
def test_text_variants_give_the_same_tensor(tmp_path, content):
    np.testing.assert_array_equal(
        read_text(tmp_path, content, "x.txt").to_array(), EXPECTED, strict=True
    )


def test_shape_comes_from_the_header_or_the_largest_index(tmp_path):
    assert read_text(tmp_path, "3 3\n9 3 4\n" + BODY).shape == (9, 3, 4)
    assert read_text(tmp_path, "sptensor\n3\n2 3 4\n0\n").nnz == 0
    assert read_text(tmp_path, "1 5000000000 2 7").shape == (1, 5_000_000_000, 2)


def test_first_line_of_shape_and_count_is_a_header(tmp_path):
    with pytest.warns(UserWarning, match="first line"):
        np.testing.assert_array_equal(read_text(tmp_path, "2 3 2 3\n" + BODY).to_array(), EXPECTED)
    assert read_text(tmp_path, "2 2 2 3\n" + BODY).nnz == 3


def test_one_index_base_serves_several_files(tmp_path):
    first, second = tmp_path / "a.tns", tmp_path / "b.tns"
    first.write_text("1 1 5\n")
    second.write_text("0 1 7\n")
    assert (detect_index_base([first]), detect_index_base([first, second])) == (1, 0)
    assert read_coordinates(first, index_base=0).to_array().tolist() == [[0, 0], [0, 5]]
    with pytest.raises(ValueError, match=r"line 1: index 0 .*--index-base"):
        read_coordinates(second, index_base=1)


def test_files_written_by_pyttb(tmp_path):
    dense = pyttb.tensor(np.arange(24.0).reshape(2, 3, 4))
    pyttb.export_data(dense, str(tmp_path / "dense"))
    pyttb.export_data(dense.to_sptensor(), str(tmp_path / "sparse"))
    np.testing.assert_array_equal(pa.read(tmp_path / "dense"), dense.data)
    np.testing.assert_array_equal(pa.read(tmp_path / "sparse").to_array(), dense.data)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("3 3\n2 2 2\n# note\n" + BODY, "line 5: index 3 is out of range for mode 1"),
        (BODY + "1 -1 1 1\n", "line 4: index -1"),
        ("3 4\n2 3 2\n" + BODY + "0 1 1 1\n", r"line 4: index 2 .*line 6 has a 0"),
        (BODY + "\n1 1.5 1 1\n", "line 5 should hold 3 whole indices"),
        (BODY + "1 1 1\n", "line 4 should hold"),
        (BODY + "1 1 1 x\n", "line 4 should hold"),
        ("sptensor\n3\n2 3 2\n9\n" + BODY, "promises 9 entries, but it has 3"),
        ("tensor\n3\n9000 9000 9000\n1\n", "promises 729000000000 entries"),
        ("a,b,c\n1,2,3\n", "--modes"),
        ("%%MatrixMarket matrix coordinate real general\n2 2 1\n1 1 5\n", "mmread"),
        ("# nothing\n", "no entries"),
    ],
)
def test_error_names_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path, content)


entry_strategy = st.tuples(*[st.integers(1, 4)] * 3, st.integers(-99, 99).map(lambda v: v / 4))


@given(
    st.lists(st.tuples(entry_strategy, st.sampled_from([" ", "\t", "  "])), min_size=1),
    st.integers(1, 60),
)
def test_result_does_not_depend_on_block_size(tmp_path, monkeypatch, lines, block):
    monkeypatch.setattr(text, "BLOCK_BYTES", block)
    expected = np.zeros((4, 4, 4))
    for (i, j, k, value), _ in lines:
        expected[i - 1, j - 1, k - 1] += value
    body = "".join(separator.join(map(str, entry)) + "\r\n" for entry, separator in lines)
    np.testing.assert_array_equal(read_text(tmp_path, "3\r\n4 4 4\r\n" + body).to_array(), expected)


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*"0123 \n\n#-.e", "1 2 ", "sptensor\n", "tensor\n", "nan", "9" * 20]))
)
def test_fuzzed_input_gives_a_tensor_or_a_value_error(tmp_path, get_error_message, pieces):
    assert "reading failed with" not in get_error_message(read_text, tmp_path, "".join(pieces))
