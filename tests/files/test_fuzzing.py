"""Mutations of valid files: each gives a result, or a ValueError that names the file."""

import io
import re
import warnings
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

import polyadic as pa

X = np.arange(24.0).reshape(2, 3, 4)
#: What an edit may put in place of a token: boundary values, separators and broken encodings.
TOKENS = [
    *b"0 -1 1 2 9 1.5 1e999 -0 nan inf 99999999999 4294967297 1,5 007 x NA 2024-13-45".split(),
    *b'0001-01-01 9999-12-31 25:61 +99:99 PST { } = " # % , ; : ( ) [ ] \\ . - e'.split(),
    *(b"", b" ", b"\t", b"\n", b"\r", b"\n\n", b"\0", b"\xff", b"\xef\xbb\xbf", b"9" * 30),
    *("\u0663".encode(), "\u00b2".encode(), b"\xff\xff\xff\x7f", b"a" * 300),
]
EDITS = st.lists(
    st.tuples(st.integers(0, 9999), st.integers(0, 4), st.sampled_from(TOKENS)),
    min_size=1,
    max_size=4,
)


def serialize(save, *arguments, **options):
    save(buffer := io.BytesIO(), *arguments, **options)
    return buffer.getvalue()


def read_beside_copy(read, path):
    """Read the directory of ``path``, in which the file also has a valid neighbour."""
    (path.parent / f"b{path.suffix}").write_bytes(MATRIX)
    return read(path.parent)


def read_envi(path):
    path.with_suffix(".img").write_bytes(X.tobytes())
    return pa.read(path)


MATRIX = b",250,260,270\n300,9,8.5,7\n310,4,5,6\n320,1,2,3\n330,1,2,NA\n"
EVENTS = b'time,from,to,n\n2024-01-01 10:00,a,b,1\n2024-01-01 11:30,"b",c,2.5\n2024-01-02,a,c,3\n'
read_events = partial(pa.read_events, modes=["from", "to"], value="n", time="time", every="1h")
#: By file name: valid content, and its reader.
TEXT_FILES = {
    "envi.hdr": (
        b"ENVI\nsamples = 3\nlines = 2\nbands = 4\ndata type = 5\ninterleave = bip\n"
        b"header offset = 0\nbyte order = 0\nwavelength = {1, 2,\n3, 4}\nbbl = {1, 0, 1, 1}\n"
        b"data gain values = {1, 2, 1, 1}\nreflectance scale factor = 10\ndata ignore value = 3\n",
        read_envi,
    ),
    "frostt.tns": (b"# note\n1 1 1 2.5\n2 3 1 1\n2 1 4 -3e2\n1 2 2 7\n3 3 3 1\n", pa.read),
    "sparse.tns": (b"sptensor\n3\n2 3 4\n2\n1 1 1 2.5\n2 3 4 1\n", pa.read),
    "dense.tns": (b"tensor\n2\n2 2\n1\n2\n3\n4\n", pa.read),
    "wide.csv": (
        b"Title\ntime,a,b\n2024-01-01 10:00+01:00,1,2\n2024-01-01 11:00+01:00,3,\n",
        pa.read,
    ),
    "dates.csv": (b"date;a\n13.01.24 9:05 pm;1,5\n14-Feb-2024 10:00;2\n15/01/2024;3\n", pa.read),
    "events.csv": (EVENTS, read_events),
    "unix.csv": (b"time from to n\n1700000000 a b 1\n1700003600.5 b c 2\n", read_events),
    "long.csv": (EVENTS, partial(pa.read_table, modes=["time", "from"], value="n")),
    "sample.csv": (MATRIX, partial(read_beside_copy, pa.read)),
    "eem.csv": (MATRIX, partial(read_beside_copy, pa.read_eems)),
    "cary.csv": (
        b"s_EX_250.00,,s_EX_260.00,,\nWavelength (nm),Intensity,Wavelength (nm),Intensity,\n"
        b"300,1,300,2,\n310,3,310,4,\n320,5,320,6,\n\nCollection Time: 1\n",
        pa.read_eems,
    ),
}
BINARY_FILES = {
    "a.npy": (serialize(np.save, X), pa.read),
    "a.npz": (serialize(np.savez, X=X, nm=[1.0, 2, 3]), pa.read),
    "a.mat": (serialize(savemat, {"X": X, "nm": [1.0, 2, 3]}), pa.read),
    "zipped.mat": (serialize(savemat, {"X": X + 1j, "t": "ab"}, do_compression=True), pa.read),
    "struct.mat": (
        serialize(savemat, {"s": {"data": X, "size": X.shape}, "t": ["a", "b"]}),
        pa.read,
    ),
}


def mutate(content, edits, is_text):
    """Replace, insert or repeat tokens, or truncate; in a binary file, overwrite bytes."""
    for position, operation, token in edits:
        parts = re.findall(rb"(?s)[\w.]+|.", content) or [b""]
        k, start = position % len(parts), position % (len(content) or 1)
        if operation == 4:
            content = content[:start]
        elif is_text or operation == 3:
            parts[k] = (token, token, token + parts[k], b"".join(parts[k : k + 9]))[operation]
            content = b"".join(parts)
        else:
            content = content[:start] + token[:4] + content[start + len(token[:4]) :]
    return content


def check_reader(directory, name, edits):
    content, read = (TEXT_FILES | BINARY_FILES)[name]
    (directory / name).write_bytes(mutate(content, edits, name in TEXT_FILES))
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            result = read(directory / name)
    except ValueError as error:
        message = str(error)
        assert re.search(rf"{name}|{directory.name}|b\.csv", message), message
        # That prefix marks another exception, which is expected only from binary parsers.
        assert name in BINARY_FILES or "reading failed with" not in message, message
    else:
        assert np.size(result.values) < 10_000


@pytest.mark.parametrize("name", TEXT_FILES | BINARY_FILES)
@settings(max_examples=40)
@given(EDITS)
def test_a_mutated_file_is_read_or_refused(tmp_path, name, edits):
    check_reader(tmp_path, name, edits)
