"""Every public data file is read, or rejected, as its description says."""

import csv
import io
import zipfile
from collections import Counter

import av
import numpy as np
import pytest
import pyttb
import spectral
import xarray
from scipy.io import loadmat

import polyadic as pa


@pytest.fixture
def data_directory(shared):
    return shared / "data"


@pytest.mark.parametrize(
    ("name", "variable", "shape"),
    [
        ("claus.mat", "X", (5, 201, 61)),
        ("sugar.mat", "X", (268, 53, 7)),
        ("brod.mat", "X", (10, 11, 8)),
        ("Hangzhou_tensor.mat", "tensor", (80, 25, 108)),
        ("NYC_tensor.mat", "tensor", (30, 30, 1464)),
        ("HYDICE-urban.mat", "data", (80, 100, 175)),
    ],
)
def test_only_tensor_of_a_matlab_file_is_selected(data_directory, name, variable, shape):
    X = pa.read(data_directory / name)
    assert (X.name, X.shape) == (variable, shape)
    np.testing.assert_array_equal(X, loadmat(data_directory / name)[variable])


def test_matlab_wavelength_vectors_become_labels(data_directory):
    X = pa.read(data_directory / "sugar.mat")
    assert X.dims == ("mode_0", "EmAx", "ExAx")  # The colour vector is not monotonic.
    assert X["EmAx"].values[:2].tolist() == [324.5, 329.0]


def test_toolbox_object_and_named_matrix(data_directory):
    np.testing.assert_allclose(
        pa.read(data_directory / "aminoacids.mat"), pa.read(data_directory / "claus.mat")
    )
    assert pa.read(data_directory / "claus.mat", "y").shape == (5, 3)


def test_matlab_version_73(data_directory, h5py):
    assert pa.read(data_directory / "bundles_v73.mat").shape == (144, 50)


def test_netcdf_is_detected_by_its_signature(data_directory):
    X, expected = (
        pa.read(data_directory / "oslo_bike.nc4"),
        xarray.load_dataarray(data_directory / "oslo_bike.nc4"),
    )
    xarray.testing.assert_equal(X.reset_coords(drop=True), expected.reset_coords(drop=True))
    np.testing.assert_array_equal(X.lat, expected.lat)


@pytest.mark.parametrize(
    ("header", "binary"),
    [
        ("jasperRidge2_R198.hdr", "jasperRidge2_R198.img"),
        ("ang20170323t202244_rdn_7000-7010.hdr", "ang20170323t202244_rdn_7000-7010"),
    ],
)
def test_envi_agrees_with_spectral(data_directory, header, binary):
    expected = spectral.envi.open(data_directory / header, data_directory / binary)
    for name in (header, binary):
        X = pa.read(data_directory / name)
        np.testing.assert_allclose(X, expected.open_memmap() / expected.scale_factor, rtol=1e-6)
        assert X["band"].values.tolist() == expected.bands.centers


def test_envi_without_a_byte_order(data_directory):
    lines = np.fromfile(data_directory / "corn-kernel-hyperspectral.raw", "<u2").reshape(
        31, 580, 43
    )
    X = pa.read(data_directory / "corn-kernel-hyperspectral.hdr")
    np.testing.assert_array_equal(X, lines.transpose(0, 2, 1))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Urban_F210.hdr", "binary is missing"),
        ("plantcv_arcgis.hdr", "not an ENVI header"),
        ("flights.csv.zip", "--modes"),
    ],
)
def test_unsupported_file_is_rejected(data_directory, name, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        pa.read(data_directory / name)


def test_matlab_wavelengths_stored_as_integers_can_be_subtracted(data_directory):
    X = pa.read(data_directory / "claus.mat")
    assert (X["EmAx"] - X["ExAx"]).min() == 250 - 300


def test_enmap_geotiff_is_scaled_masked_and_labelled(data_directory):
    X = pa.read(data_directory / "enmap_potsdam_tile_96_96.tif")
    assert (X.shape, X["band"][0], X.isnull().sum()) == ((32, 32, 224), 418.24, 6144)
    assert float(X.max()) == pytest.approx(0.5269)


def test_frostt_text(data_directory):
    X, table = (
        pa.read(data_directory / "splatt_med.tns"),
        np.loadtxt(data_directory / "splatt_med.tns"),
    )
    assert X.shape == (2425, 10816, 29567)
    assert set(zip(*X.coords + 1, X.values, strict=True)) == set(map(tuple, table))
    zero_based = pa.read(data_directory / "splatt_small4_zeroidx.tns")
    assert (zero_based.shape, zero_based.to_array()[1, 1, 3, 0]) == ((3, 3, 4, 3), 2)


def test_toolbox_text_agrees_with_pyttb(data_directory):
    sparse, dense = (
        pyttb.import_data(str(data_directory / f"pyttb_{k}tensor.tns")) for k in ("sp", "")
    )
    np.testing.assert_array_equal(
        pa.read(data_directory / "pyttb_sptensor.tns").to_array(), sparse.full().data
    )
    np.testing.assert_array_equal(pa.read(data_directory / "pyttb_tensor.tns"), dense.data)


def test_video(data_directory):
    X = pa.read(data_directory / "vtest.avi")
    assert X.shape == (795, 576, 768)
    with av.open(data_directory / "vtest.avi") as container:
        first = next(container.decode(video=0)).to_ndarray(format="gray")
    np.testing.assert_array_equal(X[0], first)


def test_flights(data_directory):
    X = pa.read_events(
        data_directory / "flights.csv.zip", ["origin", "dest"], time="time_hour", every="1d"
    )
    with zipfile.ZipFile(data_directory / "flights.csv.zip") as archive:
        rows = list(csv.reader(io.StringIO(archive.read("flights.csv").decode())))[1:]
    assert X.shape == (366, 3, 105)
    days, origins, dests = (rows[k] for rows, k in zip(X.labels.coords, X.coords, strict=True))
    keys = zip(days.astype("M8[D]").astype(str), origins, dests, strict=True)
    assert dict(zip(keys, X.values, strict=True)) == Counter(
        (r[18][:10], r[12], r[13]) for r in rows
    )
