"""ENVI cubes, written by spectral or as literal text."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from spectral import envi

import polyadic as pa

CUBE = np.arange(60).reshape(3, 4, 5)
HEADER = "ENVI\nsamples = 4\nlines = 3\nbands = 5\ndata type = 2\ninterleave = bip\n"


def write_envi(directory, header=HEADER, cube=CUBE, prefix=b"", names=("c.hdr", "c.img")):
    (directory / names[0]).write_bytes(header.encode() if isinstance(header, str) else header)
    (directory / names[1]).write_bytes(prefix + cube.astype("<i2").tobytes())
    return directory / names[0]


@pytest.mark.parametrize("interleave", ["bsq", "bil", "bip"])
@pytest.mark.parametrize("order", [0, 1])
def test_every_interleave_byte_order_and_type(tmp_path, interleave, order):
    for code in ("u1", "i2", "i4", "f4", "f8", "u2", "u4", "i8", "u8"):
        header = tmp_path / f"{code}.hdr"
        envi.save_image(str(header), CUBE.astype(code), interleave=interleave, byteorder=order)
        for path in (header, header.with_suffix(".img")):
            np.testing.assert_array_equal(pa.read(path).values, CUBE.astype(code), strict=True)


@pytest.mark.parametrize(
    "names", [("c.img.hdr", "c.img"), ("C.HDR", "C.DAT"), ("c.v2.hdr", "c.v2"), ("c.hdr", "c.bil")]
)
def test_header_and_binary_are_paired(tmp_path, names):
    write_envi(tmp_path, HEADER + "Header Offset = 3\n", prefix=b"abc", names=names)
    for name in names:
        np.testing.assert_array_equal(pa.read(tmp_path / name), CUBE)


def test_no_data_is_masked_before_scaling_and_bad_bands_are_missing(tmp_path):
    cube = np.einsum("i,j,k->ijk", [1, 2, 3], [1, 2, 3, 4], [10, 20, 30, 40, 50])
    expected = cube / 100
    cube[0, 0, 0], cube[..., 3] = -9999, np.arange(12).reshape(3, 4)[::-1] * 2000
    expected[0, 0, 0] = expected[..., 3] = np.nan
    extra = "data ignore value = -9.999e3\nreflectance scale factor = 100\nbbl = {1.0,1.,1,0.0e0,1}"
    X = pa.read(write_envi(tmp_path, HEADER + extra, cube))
    np.testing.assert_array_equal(X, expected)
    assert pa.cp(X, 1).report.relative_error < 1e-4


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("data gain values = {1, 2, 3, 4, 5}", CUBE * np.arange(1, 6)),
        ("data offset values = {0, 1, 2, 3, 4}", CUBE + np.arange(5)),
        ("data reflectance gain values = {2, 2, 2, 2, 2}", CUBE * 2),
        ("data gain values = {3, 3, 3, 3, 3}\nreflectance scale factor = 4", CUBE * 3 / 4),
        ("data gain values = {.25, .25, .25, .25, .25}\nreflectance scale factor = 4", CUBE / 4),
    ],
)
def test_gain_and_offset_are_applied_after_masking(tmp_path, fields, expected):
    actual = pa.read(write_envi(tmp_path, f"{HEADER}data ignore value = 7\n{fields}"), missing=8)
    np.testing.assert_array_equal(actual, np.where(np.isin(CUBE, (7, 8)), np.nan, expected))


def test_missing_option_is_in_stored_units(tmp_path):
    X = pa.read(write_envi(tmp_path, HEADER + "reflectance scale factor = 7"), missing=33)
    np.testing.assert_array_equal(np.isnan(X), CUBE == 33)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig"])
def test_windows_header_encodings(tmp_path, encoding):
    header = HEADER + "wavelength units = µm\nband names = {a, b, c, d, é}\n"
    X = pa.read(write_envi(tmp_path, header.replace("\n", "\r\n").encode(encoding)))
    assert X["band"].values.tolist() == [*"abcdé"]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (HEADER.replace("lines = 3", "lines = 3000"), "120000 bytes, but there are only 120;"),
        (HEADER.replace("lines = 3", "lines = -3"), "'lines'"),
        (HEADER.replace("bands = 5\n", ""), "'bands'"),
        (HEADER.replace("bip", "zigzag"), "interleave"),
        (HEADER.replace("type = 2", "type = 7"), "data type"),
        (HEADER + "bbl = {1, 0}", "2 entries for 5 bands"),
        (HEADER + "bbl = {1, 0, -, 1, 1}", "'bbl' must be a number, not '-'"),
        (HEADER + "bbl = {1, 0", "never closed"),
        (HEADER + "description = {a\nbyte order = 1\nbbl = {1,1,1,1,1}", "never closed"),
        (HEADER + "map info = {a, b} ; c\nbyte order = 1\nbbl = {1,1,\n1,1,1}", "text after a }"),
        (HEADER + "reflectance scale factor = 0", "must be positive"),
        (HEADER + "file compression = 1", "compressed"),
        (HEADER + "major frame offsets = {4, 0}", "major frame offsets"),
        (HEADER + "data gain values = {2, 3}", "2 entries for 5 bands"),
    ],
)
def test_invalid_header_is_rejected(tmp_path, header, message):
    with pytest.raises(ValueError, match=message):
        pa.read(write_envi(tmp_path, header))


def test_oversized_binary_warns(tmp_path):
    with pytest.warns(UserWarning, match="120 bytes, but its header describes only 60"):
        pa.read(write_envi(tmp_path, HEADER.replace("type = 2", "type = 1")))


KEYS = ["lines", "data type", "interleave", "byte order", "header offset", "bbl", "band names"]
VALUES = st.lists(st.sampled_from([*"{},-.012\n", "nan", "bsq", "9" * 20]), max_size=6).map("".join)


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from([*KEYS, "data ignore value"]), VALUES))
def test_fuzzed_header_raises_no_unexpected_exception(tmp_path, get_error_message, fields):
    header = HEADER + "".join(f"{key} = {value}\n" for key, value in fields.items())
    assert "reading failed with" not in get_error_message(pa.read, write_envi(tmp_path, header))
