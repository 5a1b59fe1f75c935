"""Array formats, written by their own libraries and read back."""

import errno
import pickle
import struct
import subprocess
import sys
import tracemalloc
import zipfile
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
import xarray
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from scipy.io import savemat
from scipy.io.matlab import MatlabObject

import polyadic as pa
from polyadic.io import files, optional_imports
from polyadic.io.encoding import Encoding
from polyadic.io.formats import hierarchies, npy
from polyadic.io.lazy import LazyArray, transpose_lazily

X = np.arange(120.0).reshape(4, 5, 6)
NM = np.array([250.5, 251.25, 253.0, 260.0, 261.5])
LABELLED = xarray.DataArray(
    X,
    dims=("day", "nm", "site"),
    coords={
        "day": np.arange("2024-01-01", "2024-01-05", dtype="M8[D]"),
        "nm": NM,
        "site": [*"aböd=f"],
    },
    name="light",
)


def write_hdf5(path, **arrays):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, chunks=True)


def write_v73(path, populate):
    """Write a v7.3 file: a text header, then HDF5 with each array's axes reversed."""
    with pytest.importorskip("h5py").File(path, "w", userblock_size=512) as file:
        populate(file)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def write_netcdf4(path):
    pytest.importorskip("h5py")
    LABELLED.to_netcdf(path, engine="h5netcdf", group="run")


def write_pages(path):
    with tifffile.TiffWriter(path) as file:
        for page in X:
            file.write(page)


def make_cell_array(*items, shape):
    return np.fromiter(items, object).reshape(shape)


WRITERS = {
    "c.npy": lambda path: np.save(path, X),
    "f.npy": lambda path: np.save(path, np.asfortranarray(X, ">f8")),
    "plain.npz": lambda path: np.savez(path, nm=NM, X=X),
    "packed.npz": lambda path: np.savez_compressed(path, X=X),
    "v5.mat": lambda path: savemat(path, {"run": {"X": X, "note": "text"}}, do_compression=True),
    "v73.mat": lambda path: write_v73(path, lambda file: file.create_dataset("X", data=X.T)),
    "x.h5": lambda path: write_hdf5(path, **{"run/X": X, "run/nm": NM}),
    "x.nc": write_netcdf4,
    "classic.nc": lambda path: LABELLED.to_netcdf(path, engine="scipy"),
    "bare.zarr": lambda path: zarr.save_array(path, X),
    "group.zarr": lambda path: zarr.save_group(path, X=X, nm=NM),
    "stack.tif": lambda path: tifffile.imwrite(path, X, photometric="minisblack", byteorder=">"),
    "zip.tif": lambda path: tifffile.imwrite(path, X, photometric="minisblack", compression="zlib"),
    "lzw.tif": lambda path: tifffile.imwrite(path, X, photometric="minisblack", compression="lzw"),
    "pages.tif": write_pages,
    "planes.tif": lambda path: tifffile.imwrite(
        path,
        X.transpose(2, 0, 1),
        photometric="minisblack",
        planarconfig="separate",
        compression="zlib",
    ),
}


@pytest.fixture
def force_lazy_reading(monkeypatch):
    for module in (files, hierarchies, npy):
        monkeypatch.setattr(module, "LAZY_THRESHOLD_BYTES", 0)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_round_trips(tmp_path, name):
    WRITERS[name](tmp_path / name)
    np.testing.assert_array_equal(pa.read(tmp_path / name), X)
    masked = pa.read(str(tmp_path / name), missing=7)
    np.testing.assert_array_equal(masked, np.where(X == 7, np.nan, X))


@pytest.mark.parametrize("name", [n for n in WRITERS if n not in ("packed.npz", "v5.mat")])
def test_large_array_is_read_lazily(tmp_path, force_lazy_reading, name):
    WRITERS[name](tmp_path / name)
    assert isinstance(files.open_file(tmp_path / name).data, np.memmap | LazyArray)
    lazy = pa.read(tmp_path / name)
    np.testing.assert_array_equal(lazy[1:, ::-2, 3], X[1:, ::-2, 3])
    np.testing.assert_array_equal(lazy[[3, 0]], X[[3, 0]])
    assert pa.cp(lazy, 3).relative_error(X) < 1e-3


def test_opening_a_large_file_allocates_nothing(tmp_path):
    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.int16, (400, 500, 500))
    tracemalloc.start()
    corner = pa.read(tmp_path / "big.npy", missing=0)[:2, :2, :2].values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.isnan(corner).all()
    assert peak < 2e7


@given(basic_indices((6, 4, 5), allow_newaxis=False))
def test_lazy_indexing_is_numpy_indexing(key):
    lazy = Encoding(divisor=2).decode(
        transpose_lazily(LazyArray(X.shape, X.dtype, X.__getitem__), (2, 0, 1))
    )
    np.testing.assert_array_equal(lazy[key], (X.transpose(2, 0, 1) / 2)[key], strict=True)
    assert lazy.storage_order == (1, 2, 0)


@pytest.mark.filterwarnings("ignore:.*Zarr")
@pytest.mark.parametrize("engine", ["h5netcdf", "scipy", "zarr"])
def test_labels_fill_values_and_packing_are_applied(tmp_path, engine):
    if engine == "h5netcdf":
        pytest.importorskip("h5py")
    expected, path = LABELLED.where(X != 3), tmp_path / "x"
    packing = {"light": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -99}}
    if engine == "zarr":
        expected.to_zarr(path, encoding=packing, consolidated=False)
    else:
        expected.to_netcdf(path, engine=engine, encoding=packing)
    xarray.testing.assert_equal(pa.read(path), expected)


def test_plain_hdf5_may_follow_netcdf_conventions(tmp_path, h5py):
    write_hdf5(tmp_path / "x.h5", X=(2 * X).astype(np.int16))
    with h5py.File(tmp_path / "x.h5", "r+") as file:
        file["X"].attrs.update({"_FillValue": np.int16(14), "scale_factor": 0.5})
    np.testing.assert_array_equal(pa.read(tmp_path / "x.h5"), np.where(X == 7, np.nan, X))


def test_hdf5_dimension_scales(tmp_path, h5py):
    write_hdf5(tmp_path / "x.h5", X=X, site=np.array([b"w", b"x", b"y", b"z"]))
    with h5py.File(tmp_path / "x.h5", "r+") as file:
        file["axes/nm"] = NM
        file["axes/nm"].make_scale()
        file["X"].dims[1].attach_scale(file["axes/nm"])
        file["X"].dims[2].label = "hour"
    actual = pa.read(tmp_path / "x.h5", "/X")
    assert actual.dims == ("site", "nm", "hour")
    assert (actual["site"].values.tolist(), actual["nm"].values.tolist()) == ([*"wxyz"], [*NM])


@pytest.mark.parametrize(
    ("name", "write"),
    [("x.npz", np.savez), ("x.h5", write_hdf5), ("x.mat", lambda path, **kw: savemat(path, kw))],
)
def test_several_candidates_are_listed(tmp_path, name, write):
    write(tmp_path / name, raw=X, clean=X[:2])
    with pytest.raises(ValueError, match=r"(?=.*raw \(4x5x6\))(?=.*clean \(2x5x6\)).*--variable"):
        pa.read(tmp_path / name)
    with pytest.raises(ValueError, match=r"'row'.*raw"):
        pa.read(tmp_path / name, "row")
    assert pa.read(tmp_path / name, "clean").shape == (2, 5, 6)


def test_vector_matching_two_modes_labels_neither(tmp_path):
    np.savez(tmp_path / "x.npz", X=np.ones((5, 5, 2)), nm=NM)
    assert not pa.read(tmp_path / "x.npz").coords


def make_toolbox_object(kind, **fields):
    record = np.empty((1, 1), [(name, object) for name in fields])
    for name, value in fields.items():
        record[name][0, 0] = value
    return MatlabObject(record, kind)


def test_pls_toolbox_dataset_keeps_labels_and_exclusions(tmp_path):
    none = np.empty((0, 0))
    dataset = make_toolbox_object(
        "dataset",
        data=X,
        label=make_cell_array(np.array(["a", "bb", "c", "d"]), "sample", *[none] * 4, shape=(3, 2)),
        axisscale=make_cell_array(np.arange(4), none, NM, "emission", none, none, shape=(3, 2)),
        include=make_cell_array(
            np.array([1, 2, 4]), np.arange(1, 6), np.arange(1, 7), shape=(3, 1)
        ),
    )
    savemat(tmp_path / "x.mat", {"eem": dataset})
    complete = pa.read(tmp_path / "x.mat", keep_excluded=True)
    np.testing.assert_array_equal(complete, X)
    assert complete["sample"].values.tolist() == ["a", "bb", "c", "d"]
    with pytest.warns(UserWarning, match="1 of 4 rows of mode 0.*: 3.*--keep-excluded"):
        actual = pa.read(tmp_path / "x.mat")
    np.testing.assert_array_equal(actual, X[[0, 1, 3]])
    assert actual["sample"].values.tolist() == ["a", "bb", "d"]
    assert actual["emission"].values.tolist() == [*NM]


def test_sparse_toolbox_object_in_both_versions(tmp_path):
    fields = {"subs": [[1.0, 2, 3], [2, 1, 1]], "vals": [[5.0], [7]], "size": [[2.0, 3, 4]]}
    fields = {name: np.array(value) for name, value in fields.items()}
    savemat(tmp_path / "5.mat", {"S": make_toolbox_object("sptensor", **fields)})
    write_v73(tmp_path / "7.mat", lambda f: f.update({f"S/{k}": v.T for k, v in fields.items()}))
    for name in ("5.mat", "7.mat"):
        S = pa.read(tmp_path / name)
        assert (S.shape, S.coords.T.tolist(), [*S.values]) == (
            (2, 3, 4),
            [[0, 1, 2], [1, 0, 0]],
            [5, 7],
        )


def test_matlab_string_object_is_skipped(tmp_path):
    def pack_element(kind, content):
        return struct.pack("2i", kind, len(content)) + content + bytes(-len(content) % 8)

    savemat(path := tmp_path / "x.mat", {"h": np.uint32(1)})
    handle = path.read_bytes()[128:]
    names = b"".join(pack_element(1, name) for name in (b"note", b"MCOS", b"string"))
    opaque = pack_element(14, pack_element(6, struct.pack("2i", 17, 0)) + names + handle)
    savemat(path, {"X": X})
    path.write_bytes(path.read_bytes() + opaque)
    np.testing.assert_array_equal(pa.read(path), X)


def test_version_73_text_and_cells(tmp_path, h5py):
    def populate(file):
        file["T/data"], file["T/size"] = X.T, np.array([X.shape]).T
        for name in "wxyz":
            file[f"#refs#/{name}"] = np.array([[ord(name)], [ord("é")]], np.uint16)
            file[f"#refs#/{name}"].attrs["MATLAB_class"] = np.bytes_("char")
        references = [[file[f"#refs#/{name}"].ref for name in "wxyz"]]
        file.create_dataset("names", data=references, dtype=h5py.ref_dtype)

    write_v73(tmp_path / "x.mat", populate)
    actual = pa.read(tmp_path / "x.mat")
    np.testing.assert_array_equal(actual, X)
    assert actual["names"].values.tolist() == ["wé", "xé", "yé", "zé"]


def test_geotiff_no_data(tmp_path):
    tag = (42113, "s", 0, "7", True)
    tifffile.imwrite(
        tmp_path / "x.tif", X, photometric="minisblack", planarconfig="contig", extratags=[tag]
    )
    actual = pa.read(tmp_path / "x.tif")
    assert actual.dims == ("row", "column", "band")
    np.testing.assert_array_equal(actual, np.where(X == 7, np.nan, X))


class PicklePayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickles_and_object_arrays_are_never_loaded(tmp_path):
    payload = np.full((1, 1, 1), PicklePayload(tmp_path / "executed"))
    np.save(tmp_path / "x.npy", payload)
    np.savez(tmp_path / "x.npz", X=payload)
    for name in ("x.pkl", "hidden.npy", "hidden.npz"):
        (tmp_path / name).write_bytes(pickle.dumps(payload))
    for path in list(tmp_path.iterdir()):
        with pytest.raises(ValueError, match="is a pickle"):
            pa.read(path)
    assert not (tmp_path / "executed").exists()


def test_header_larger_than_file_is_rejected(tmp_path):
    with (tmp_path / "x.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (900, 900, 900)}
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile(tmp_path / "x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "x.npy", "x.npy")
    savemat(mat := tmp_path / "x.mat", {"X": X})
    mat.write_bytes(
        mat.read_bytes().replace(struct.pack("3i", 4, 5, 6), struct.pack("3i", 900, 900, 900))
    )
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"header describes \d+ bytes"):
            pa.read(path)


@pytest.mark.parametrize("name", [name for name in WRITERS if "zarr" not in name])
@given(fraction=st.floats(0, 0.6))
def test_truncated_file_is_rejected(tmp_path, name, fraction):
    if not (tmp_path / name).exists():
        WRITERS[name](tmp_path / name)
    content = (tmp_path / name).read_bytes()
    (truncated := tmp_path / f"{fraction}{name}").write_bytes(
        content[: int(fraction * len(content))]
    )
    with pytest.raises(ValueError, match=name):
        pa.read(truncated)


def test_errors_name_dtype_option_and_path(tmp_path):
    np.save(tmp_path / "z.npy", X.astype("U3"))
    with pytest.raises(ValueError, match="U3; only numbers"):
        pa.read(tmp_path / "z.npy")
    with pytest.raises(ValueError, match=r"--downscale\) does not apply"):
        pa.read(tmp_path / "z.npy", downscale=2)
    with pytest.raises(FileNotFoundError, match=r"absent\.mat"):
        pa.read(tmp_path / "absent.mat")


@pytest.mark.parametrize("name", ["x.h5", "x.nc", "x.mat"])
@pytest.mark.parametrize(
    ("version", "message"), [((3, 14), "pip install h5py"), ((3, 15), "no build for Python 3.15")]
)
def test_missing_h5py_error_names_the_cause(tmp_path, monkeypatch, name, version, message):
    header = b"MATLAB 7.3".ljust(124) + b"\x00\x02IM" if name == "x.mat" else b"\x89HDF\r\n"
    (tmp_path / name).write_bytes(header)
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.setattr(optional_imports, "sys", SimpleNamespace(version_info=version))
    with pytest.raises(ImportError, match=message):
        pa.read(tmp_path / name)


@pytest.mark.parametrize(
    ("error", "expected_type", "message"),
    [
        (MemoryError("no memory"), MemoryError, "no memory"),
        (OSError(errno.EIO, "Input/output error"), OSError, r"Input/output error.*x\.npy"),
        (KeyError("descr"), ValueError, r"x\.npy: reading failed with KeyError: 'descr'"),
    ],
)
def test_unexpected_exception_keeps_its_cause(tmp_path, monkeypatch, error, expected_type, message):
    np.save(tmp_path / "x.npy", X)
    monkeypatch.setattr(np, "memmap", Mock(side_effect=error))
    with pytest.raises(expected_type, match=message):
        pa.read(tmp_path / "x.npy")


def test_dataframe_as_path_is_a_type_error():
    with pytest.raises(TypeError, match="not DataFrame"):
        pa.read(LABELLED.to_dataframe())


def test_corrupt_chunk_of_a_lazy_array_names_the_file(tmp_path, force_lazy_reading):
    zarr.save_array(tmp_path / "x.zarr", X)
    (tmp_path / "x.zarr/c/0/0/0").write_bytes(b"corrupt")
    lazy = pa.read(tmp_path / "x.zarr")
    with pytest.raises(ValueError, match=r"x\.zarr"):
        lazy.load()


@pytest.mark.parametrize("name", WRITERS)
def test_lazy_array_can_be_pickled(tmp_path, monkeypatch, force_lazy_reading, name):
    monkeypatch.chdir(tmp_path)
    WRITERS[name](tmp_path / name)
    pickled = pickle.dumps(pa.read(name, missing=37)[1:, :2])
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_array_equal(pickle.loads(pickled), np.where(X == 37, np.nan, X)[1:, :2])


def test_npz_labels_are_exact(tmp_path):
    ids, names = 2**63 + np.arange(4, dtype="u8"), [b"007", b"7", b"07", "é".encode(), b"\xff"]
    np.savez(tmp_path / "x.npz", X=X, id=ids, name=names, number=np.arange(5))
    actual = pa.read(tmp_path / "x.npz")
    assert actual["id"].values.tolist() == ids.tolist()
    assert actual["name"].values.tolist() == ["007", "7", "07", "é", "\\xff"]


def test_matlab_labels_prefer_names_and_the_same_struct(tmp_path):
    names = make_cell_array("007", "7", "b", "a", shape=(4, 1))
    first = {"X": X, "number": np.arange(4), "file": names, "nm": NM}
    savemat(tmp_path / "x.mat", {"a": first, "b": {"X": X, "nm": NM + 1}})
    assert pa.read(tmp_path / "x.mat", "a.X")["a.file"].values.tolist() == ["007", "7", "b", "a"]
    second = pa.read(tmp_path / "x.mat", "b.X")
    assert (list(second.coords), second["b.nm"].values.tolist()) == (["b.nm"], [*NM + 1])


@pytest.mark.parametrize("other", [1.0, 1j])
@pytest.mark.parametrize("note", ["text", {"field": "text"}])
def test_matlab_class_overrides_the_storage_type(tmp_path, other, note):
    variables = {"X": X.astype("u1"), "z": np.full((2, 2), other), "note": note}
    savemat(path := tmp_path / "x.mat", variables)
    content = bytearray(path.read_bytes())
    content[144] = 6  # mxDOUBLE_CLASS in the first variable's array flags
    path.write_bytes(content)
    np.testing.assert_array_equal(pa.read(path).values, X, strict=True)
    if other == 1j:
        np.testing.assert_array_equal(pa.read(path, "z"), variables["z"])


def test_command_reads_matlab_without_heavy_imports(tmp_path):
    savemat(tmp_path / "x.mat", {"X": X})
    script = (
        "import sys; from polyadic.cli.source import InputOptions; InputOptions().open('x.mat');"
        "assert not {'xarray', 'pandas', 'numba', 'pyarrow', 'h5py'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
