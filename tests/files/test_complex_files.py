"""Complex data and models in files, commands and figures: no imaginary part is ever dropped."""

import numpy as np
import pandas
import pytest
import rasterio
import xarray
import zarr
from scipy.io import loadmat, savemat

import polyadic as pa
from polyadic.io import files
from polyadic.io.array_output import write_array
from polyadic.io.contents import FileArray
from polyadic.model.labels import Labels

pytestmark = pytest.mark.filterwarnings(
    "error::numpy.exceptions.ComplexWarning", "ignore::rasterio.errors.NotGeoreferencedWarning"
)
RNG = np.random.default_rng(0)
FACTORS = [RNG.integers(1, 9, (size, 4)).astype(float).view(complex) for size in (9, 8, 10)]
Z = np.einsum("ir,jr,kr->ijk", *FACTORS)


def write_records(path, names, dtype, transpose=False, **options):
    h5py = pytest.importorskip("h5py")
    records = np.rec.fromarrays([Z.real, Z.imag], dtype=[(name, dtype) for name in names])
    with h5py.File(path, "w", **options) as file:
        file["Z"] = records.T if transpose else records


def write_matlab_73(path):
    write_records(path, ("real", "imag"), "f8", transpose=True, userblock_size=512)
    with path.open("rb+") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def write_raster(path, driver, dtype):
    with rasterio.open(path, "w", driver, 8, 9, 10, dtype=dtype) as file:
        file.write(Z.transpose(2, 0, 1).astype("c8"))


def write_netcdf(path):
    pytest.importorskip("h5py")
    xarray.DataArray(Z, name="Z").to_netcdf(path, engine="h5netcdf")


WRITERS = {
    "big_endian.npy": lambda path: np.save(path, Z.astype(">c8")),
    "z.npz": lambda path: np.savez(path, Z=Z, steering=FACTORS[0][:, 0]),
    "v5.mat": lambda path: savemat(path, {"Z": Z}),
    "struct.mat": lambda path: savemat(path, {"run": {"Z": Z, "gain": 2}}),
    "v73.mat": write_matlab_73,
    "h5py.h5": lambda path: write_records(path, ("r", "i"), "f8"),
    "integers.h5": lambda path: write_records(path, ("Re", "Im"), "i2"),
    "z.nc": write_netcdf,
    "z.zarr": lambda path: zarr.save_array(path, Z),
    "float.tif": lambda path: write_raster(path, "GTiff", "complex64"),
    "integers.tif": lambda path: write_raster(path, "GTiff", "complex_int16"),
    "z.img": lambda path: write_raster(path, "ENVI", "complex64"),
}


@pytest.fixture(scope="module")
def model():
    X = xarray.DataArray(Z, dims=("sample", "antenna", "time"))
    return pa.cp(X.assign_coords(group=("sample", list("aaabbbccc"))), 2, center=0)


@pytest.mark.parametrize("lazy_threshold", [0, 2**27])
@pytest.mark.parametrize("name", WRITERS)
def test_both_parts_are_read(tmp_path, monkeypatch, name, lazy_threshold):
    monkeypatch.setattr(files, "LAZY_THRESHOLD_BYTES", lazy_threshold)
    WRITERS[name](tmp_path / name)
    np.testing.assert_array_equal(pa.read(tmp_path / name), Z)
    masked = pa.read(tmp_path / name, missing=0)
    np.testing.assert_array_equal(masked, Z)


def test_a_written_array_holds_both_parts(tmp_path):
    array = FileArray(Z, Labels(("a", "b", "c"), (None, None, None)), "z")
    for name in ("z.npy", "z.npz", "z.mat", "z.tif", "z.hdr", "z.nc", "z.csv"):
        write_array(tmp_path / name, array, is_wide=False)
        if name in ("z.nc", "z.csv"):
            table = (pandas.read_csv if name == "z.csv" else xarray.load_dataset)(tmp_path / name)
            np.testing.assert_array_equal(np.ravel(table["z_real"] + 1j * table["z_imag"]), Z.flat)
        else:
            np.testing.assert_array_equal(pa.read(tmp_path / name), Z)


def test_exports_hold_the_whole_model(tmp_path, model):
    for name in ("model.csv", "model.mat", "model.nc"):
        model.export(tmp_path / name)
    table = pandas.read_csv(tmp_path / "model.csv", index_col="mode")
    values = table["component_1_real"] + 1j * table["component_1_imag"]
    np.testing.assert_allclose(values["antenna"], model.factors[1][:, 1])
    np.testing.assert_allclose(values["weights"], model.weights[1])
    offsets = table["component_0_real"] + 1j * table["component_0_imag"]
    np.testing.assert_allclose(offsets["offset"], model.preprocessing.offset.ravel())
    assert table.loc["sample", "group"].tolist() == list("aaabbbccc")
    np.testing.assert_array_equal(
        loadmat(tmp_path / "model.mat")["factors"][2, 0], model.factors[2]
    )
    saved = xarray.load_dataset(tmp_path / "model.nc")
    factor = saved["factor_0_real"] + 1j * saved["factor_0_imag"]
    np.testing.assert_array_equal(factor, model.to_xarray()["factor_0"])
    np.testing.assert_array_equal(factor, model.factors[0])


@pytest.mark.parametrize("color_by", [None, "group"])
def test_the_figure_shows_magnitude_and_phase(model, color_by):
    axes = model.plot(color_by=color_by).axes
    assert [a.get_xlabel() for a in axes[-2:]] == ["time\nmagnitude", "time\nphase (degrees)"]
    phases = axes[-1].collections[0].get_offsets()[:, 1]
    np.testing.assert_allclose(phases, np.angle(model.factors[2][:, 1], deg=True))


def test_the_commands_keep_both_parts(tmp_path, cli, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    np.save("z.npy", Z)
    model.save("labelled.npz")
    assert f"magnitudes {abs(Z).min():.6g} to {abs(Z).max():.6g}" in cli("info", "z.npy")[1]
    for command in (
        "fit z.npy --rank 2 -o model.npz",
        "rank z.npy --max-rank 3 --figure scan.png",
        "info model.npz",
        "transform model.npz z.npy",
        "transform model.npz z.npy -o new.csv",
        "export model.npz old.csv --scores 0",
        "report model.npz --data z.npy",
        "report labelled.npz",
        "fit z.npy --rank 2 --merge-modes 0,1 -o merged.npz -o maps.tif",
        "report merged.npz --data z.npy",
    ):
        assert cli(*command.split())[::2] == (0, ""), command
    for name in ("new.csv", "old.csv"):
        scores = np.ascontiguousarray(pandas.read_csv(name).iloc[:, 1:5]).view(complex)
        np.testing.assert_allclose(scores, pa.load("model.npz").factors[0], atol=1e-6)
    maps = np.ascontiguousarray(pa.read("maps.tif")).view(complex)
    np.testing.assert_array_equal(maps, pa.load("merged.npz").to_maps())


@pytest.mark.parametrize(
    "command",
    [
        "denoise z.npy out.npy",
        "impute z.npy out.npy",
        "fit z.npy --rank 2 --model parafac2",
        *(f"fit z.npy --rank 2 --{flag} 0" for flag in ("simplex", "nonnegative-mode", "unimodal")),
    ],
)
def test_what_needs_real_data_refuses_complex_data(tmp_path, cli, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    np.save("z.npy", Z)
    status, _, error = cli(*command.split())
    assert status == 1
    assert "complex" in error
    assert not (tmp_path / "out.npy").exists()
