"""``polyadic denoise``, whose output is read back with each format's own library."""

import re
from pathlib import Path

import numpy as np
import pytest
import rasterio
import scipy.io
import tifffile
import xarray
from spectral.io import envi

import polyadic as pa
from polyadic.io.cubes import CubeWriter, create_cube
from polyadic.io.encoding import Encoding
from polyadic.io.files import open_lazily

HEADER = {
    "description": "Two lines,\nwith a comma",
    "wavelength": [str(400.5 + 10 * band) for band in range(20)],
    "wavelength units": "Nanometers",
    "map info": ["UTM", "1", "1", "500000", "4100000", "30", "30", "10", "North", "WGS-84"],
    "bbl": ["1.0"] * 19 + ["0.0"],
    "data ignore value": "-9999",
    "reflectance scale factor": "10000",
}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def planted_cube(planted):
    return planted(24, 28, 20)


@pytest.fixture(scope="module")
def counts(planted_cube):
    return np.rint(planted_cube.noisy * 10000).astype(np.int16)


@pytest.fixture(scope="module")
def expected(counts):
    return np.rint(pa.denoise(counts).signal)


@pytest.mark.parametrize("interleave", ["bsq", "bil", "bip"])
def test_envi_keeps_its_header_units_and_no_data(cli, planted_cube, counts, interleave):
    stored = counts.copy()
    stored[3, 4] = stored[:, 9, 2] = -9999
    envi.save_image("in.hdr", stored, interleave=interleave, metadata=HEADER, byteorder=1)
    assert cli("denoise", "in.hdr", "out.hdr", "--noise", "noise.img")[::2] == (0, "")
    before, after = envi.open("in.hdr"), envi.open("out.hdr")
    for key in [*HEADER, "interleave", "data type"]:
        assert after.metadata[key] == before.metadata[key]
    written = after.open_memmap()
    np.testing.assert_array_equal(written == -9999, stored == -9999)
    np.testing.assert_array_equal(written[..., 19], stored[..., 19])
    decoded = np.where(stored == -9999, np.nan, written / 10000)
    assert planted_cube.psnr(decoded, np.s_[..., :19]) > planted_cube.psnr(planted_cube.noisy) + 8
    removed = np.where(stored == -9999, np.nan, (stored - written) / 10000)[..., :19]
    np.testing.assert_allclose(envi.open("noise.hdr").open_memmap()[..., :19], removed, atol=1e-6)


def test_npy_output_is_decoded_and_warns_of_lost_metadata(cli, planted_cube, counts):
    envi.save_image("in.hdr", counts, metadata=HEADER)
    status, _, errors = cli("denoise", "in.hdr", "out.npy")
    assert status == 0
    assert "gets no map information or wavelengths" in errors
    signal = np.load("out.npy")
    assert np.isnan(signal[..., 19]).all()
    assert planted_cube.psnr(signal, np.s_[..., :19]) > planted_cube.psnr(planted_cube.noisy) + 8


@pytest.mark.parametrize(("axis", "layout"), [(2, "contig"), (0, "separate"), (0, None), (2, None)])
def test_tiff_keeps_its_layout_and_map(cli, counts, expected, axis, layout):
    tags = [
        (33550, "d", 3, (30.0, 30.0, 0.0)),
        (34737, "s", 0, "WGS 84|"),
        (42113, "s", 0, "-9999"),
    ]
    stored = np.moveaxis(counts, 2, axis)
    tifffile.imwrite(
        "in.tif",
        stored,
        photometric="minisblack",
        planarconfig=layout,
        extratags=tags,
        compression="zlib",
    )
    assert cli("denoise", "in.tif", "out.tif")[0] == 0
    with tifffile.TiffFile("in.tif") as before, tifffile.TiffFile("out.tif") as after:
        assert after.series[0].axes == before.series[0].axes
        assert after.series[0].dtype == np.int16
        for code, *_, value in tags:
            assert after.pages[0].tags[code].value == value
        np.testing.assert_allclose(after.asarray(), np.moveaxis(expected, 2, axis), atol=1)


def test_matlab_keeps_its_variable_and_wavelengths(cli, counts, expected):
    nm = np.linspace(400, 900, 20)
    scipy.io.savemat("in.mat", {"scene": counts, "other": counts[:9], "nm": nm})
    assert "--variable" in cli("denoise", "in.mat", "out.mat")[2]
    assert cli("denoise", "in.mat", "out.mat", "--variable", "scene")[0] == 0
    written = scipy.io.loadmat("out.mat")
    assert written["scene"].dtype == np.int16
    np.testing.assert_array_equal(written["scene"], expected)
    np.testing.assert_array_equal(written["nm"].ravel(), nm)


@pytest.mark.parametrize("name", ["out.npy", "out.hdr", "out.tif"])
def test_missing_value_is_preserved_unless_filled(cli, counts, expected, name):
    stored = counts.copy()
    stored[5, 6, 7] = -30000
    np.save("in.npy", np.moveaxis(stored, 2, 0))
    command = ("denoise", "in.npy", name, "--missing", -30000, "--band-axis", 0)
    index = (7, 5, 6) if name == "out.npy" else (5, 6, 7)
    assert cli(*command)[0] == 0
    np.testing.assert_equal(pa.read(name).values[index], -30000 if name == "out.npy" else np.nan)
    assert cli(*command, "--fill")[0] == 0
    assert abs(pa.read(name).values[index] - expected[5, 6, 7]) < 300


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i8", "u8"])
def test_integers_are_rounded_and_clipped(dtype):
    stored, limits = np.zeros(5, dtype), np.iinfo(dtype)
    CubeWriter(stored, Encoding(fill_values=(9,)))[(slice(None),)] = np.array(
        [-1e30, 2.4, 2.6, 9.2, 1e30]
    )
    assert stored[:4].tolist() == [limits.min, 2, 3, 10]
    assert stored[4] == pytest.approx(limits.max)


def test_disk_space_is_allocated_before_denoising(tmp_path):
    np.save("in.npy", np.zeros((64, 64, 64)))
    with create_cube(tmp_path / "out.npy", open_lazily("in.npy"), 2):
        (temporary_path,) = tmp_path.glob(".*out.npy")
        assert temporary_path.stat().st_blocks * 512 >= temporary_path.stat().st_size


def test_reference_and_figure(cli, planted_cube, tmp_path):
    np.save("in.npy", planted_cube.noisy)
    np.save("clean.npy", planted_cube.clean)
    status, text, _ = cli(
        "denoise", "in.npy", "out.npy", "--reference", "clean.npy", "--figure", "f.png"
    )
    assert status == 0
    peak = 20 * np.log10(np.ptp(planted_cube.clean))
    scores = [planted_cube.psnr(cube) + peak for cube in (planted_cube.noisy, np.load("out.npy"))]
    printed = re.findall(r"PSNR (\S+) dB, SSIM \S+, spectral angle", text)
    assert [float(value) for value in printed] == pytest.approx(scores, abs=0.01)
    assert (tmp_path / "f.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.hdr in.hdr", "also the input"),
        ("in.img in.dat", "also the input"),
        ("in.hdr old.npy --noise old.npy", "written twice"),
        ("in.hdr out.jpg", "name a .hdr"),
        ("in.hdr nowhere/out.npy", "does not exist"),
        ("in.hdr out.hdr --figure f.doc", "name a .png"),
        ("in.hdr out.hdr --reference flat.npy", "reference has shape"),
        ("in.hdr out.hdr --rank 5", "global method"),
        ("flat.npy old.npy", "too little data"),
        ("absent.npy old.npy", "absent.npy"),
    ],
)
def test_error_is_one_line_and_changes_no_file(cli, counts, tmp_path, arguments, message):
    envi.save_image("in.hdr", counts)
    np.save("flat.npy", np.ones((10, 10, 10)))
    np.save("old.npy", np.arange(3))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, _, errors = cli("denoise", *arguments.split())
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "name", ["corn-kernel-hyperspectral.hdr", "ang20170323t202244_rdn_7000-7010"]
)
def test_real_envi_files(cli, shared, name):
    assert cli("denoise", shared / "data" / name, "out.hdr")[0] == 0
    before, after = pa.read(shared / "data" / name), pa.read("out.hdr")
    assert after.dtype == before.dtype
    np.testing.assert_array_equal(after["band"], before["band"])
    change = np.linalg.norm(after.astype(float) - before) / np.linalg.norm(before.astype(float))
    assert 0 < change < 0.02


@pytest.mark.parametrize(("earlier", "later"), [("o.img", "o.dat"), ("o.img.hdr", "o.img")])
def test_existing_envi_output_keeps_its_header(cli, counts, expected, earlier, later):
    np.save("in.npy", counts)
    assert cli("denoise", "in.npy", earlier)[0] == cli("denoise", "in.npy", earlier)[0] == 0
    np.save("in.npy", counts[:9].astype(float))
    assert "would be mixed up with" in cli("denoise", "in.npy", later)[2]
    np.testing.assert_array_equal(pa.read("o.img"), expected)


def test_user_attributes_are_passed_through_uninterpreted(cli, counts, expected):
    attrs = {"format": "ENVI", "header": 3, "no_data": 5000, "decoded_bands": "all"}
    xarray.DataArray(counts, name="cube", attrs=attrs).to_netcdf("in.nc", engine="scipy")
    assert pa.read("in.nc").attrs == attrs
    assert cli("info", "in.nc")[0] == cli("denoise", "in.nc", "out.hdr")[0] == 0
    np.testing.assert_array_equal(pa.read("out.hdr"), expected)


def test_imagej_stack_keeps_its_axes_and_unit(cli, counts, expected):
    metadata = {"axes": "CYX", "unit": "um"}
    tifffile.imwrite("in.tif", np.moveaxis(counts, 2, 0), imagej=True, metadata=metadata)
    assert cli("denoise", "in.tif", "out.tif")[0] == 0
    with tifffile.TiffFile("out.tif") as file:
        assert (file.series[0].axes, file.imagej_metadata["unit"]) == ("CYX", "um")
        np.testing.assert_array_equal(file.asarray(), np.moveaxis(expected, 2, 0))


def write_georeferenced(name, counts, crs, transform):
    """Write a scaled, masked cube with GDAL, and return its wavelengths."""
    driver, wavelengths = "GTiff" if name.endswith("tif") else "ENVI", 400.5 + 10 * np.arange(20)
    profile = {"height": 24, "width": 28, "count": 20, "dtype": "int16", "nodata": -9999}
    with rasterio.open(
        name, "w", driver, crs=crs, transform=transform, ENDIANNESS="BIG", **profile
    ) as file:
        file.write(np.moveaxis(np.where(counts == counts[3, 4, 5], -9999, counts), 2, 0))
        file.scales, file.offsets = np.linspace(1e-4, 2e-4, 20), np.linspace(-1, 1, 20)
        for band, wavelength in enumerate(wavelengths, 1):
            file.update_tags(band, wavelength=wavelength, wavelength_units="Nanometers")
        if driver == "ENVI":
            file.update_tags(ns="ENVI", wavelength="{" + ",".join(map(str, wavelengths)) + "}")
    return wavelengths


@pytest.mark.parametrize("source", ["in.tif", "in.img"])
@pytest.mark.parametrize("suffix", ["tif", "img"])
@pytest.mark.parametrize(
    ("crs", "coefficients"),
    [("EPSG:32733", (24, 18, 5e5, 18, -24, 6e6)), ("EPSG:3035", (30, 0, 4e6, 0, -20, 3e6))],
)
def test_outputs_keep_scale_wavelengths_and_map(cli, counts, source, suffix, crs, coefficients):
    wavelengths = write_georeferenced(source, counts, crs, rasterio.Affine(*coefficients))
    names = f"signal.{suffix}", f"noise.{suffix}"
    assert cli("denoise", source, names[0], "--noise", names[1])[::2] == (0, "")
    total = 0
    for name in names:
        with rasterio.open(name) as file, rasterio.open(source) as original:
            assert file.crs.to_proj4() == original.crs.to_proj4()
            assert file.transform[:6] == pytest.approx(coefficients)
            assert [float(file.tags(b)["wavelength"]) for b in file.indexes] == [*wavelengths]
            stored = np.moveaxis(file.read(masked=True).astype(float).filled(np.nan), 0, 2)
            total += stored * file.scales + file.offsets
        np.testing.assert_array_equal(pa.read(name)["band"], wavelengths)
    np.testing.assert_allclose(total, pa.read(source), atol=1e-6)
    np.testing.assert_allclose(pa.read(names[0]) + pa.read(names[1]), pa.read(source), atol=1e-6)


def test_matlab_output_keeps_wavelengths_and_map(cli, counts):
    transform = rasterio.Affine(30, 0, 5e5, 0, -30, 4e6)
    wavelengths = write_georeferenced("in.tif", counts, "EPSG:32633", transform)
    assert cli("denoise", "in.tif", "out.mat")[::2] == (0, "")
    written = scipy.io.loadmat("out.mat", squeeze_me=True)
    assert (written["map_crs"], *written["map_transform"].flat) == ("EPSG:32633", *transform[:6])
    np.testing.assert_array_equal(pa.read("out.mat")["wavelength"], wavelengths)
    signal = pa.denoise(pa.read("in.tif")).signal
    np.testing.assert_allclose(pa.read("out.mat"), signal, atol=1e-6)


@pytest.mark.parametrize("name", ["out.tif", "out.img"])
@pytest.mark.parametrize("step", [-1, 1])
def test_netcdf_grid_becomes_georeferencing(cli, counts, name, step):
    latitudes = 50 + step * np.arange(24)
    coords = {"band": 400.0 + np.arange(20), "lat": latitudes, "lon": 2.0 * np.arange(28)}
    xarray.DataArray(np.moveaxis(counts, 2, 0), coords).to_netcdf("in.nc", engine="scipy")
    assert cli("denoise", "in.nc", name)[::2] == (0, "")
    with rasterio.open(name) as file:
        assert (file.crs.is_geographic, file.count) == (True, 20)
        assert file.xy(3, 5) == pytest.approx((10, latitudes[3]))


def test_world_file_becomes_geotiff_tags(cli, counts):
    tifffile.imwrite("in.tif", counts, photometric="minisblack", planarconfig="contig")
    Path("in.tfw").write_text("30\n0\n0\n-30\n1000\n5000\n")
    assert cli("denoise", "in.tif", "out.tif")[::2] == (0, "")
    with rasterio.open("out.tif") as file:
        assert file.xy(1, 2) == (1060, 4970)


def test_sheared_grid_is_rejected_for_envi(cli, counts):
    write_georeferenced("in.tif", counts, "EPSG:32633", rasterio.Affine(30, 9, 5e5, 0, -30, 4e6))
    assert "write a .tif" in cli("denoise", "in.tif", "out.hdr")[2]
    assert not list(Path().glob("*out*"))


def test_tiff_mask_is_preserved(cli, counts):
    valid_mask = np.broadcast_to(np.arange(28) > 3, (24, 28))
    with tifffile.TiffWriter("in.tif") as file:
        file.write(counts, photometric="minisblack", planarconfig="contig", metadata=None)
        file.write(valid_mask, subfiletype=4, photometric="mask", metadata=None)
    assert cli("denoise", "in.tif", "out.tif")[0] == 0
    np.testing.assert_array_equal(pa.read("out.tif").notnull().sum("band"), 20 * valid_mask)


def test_ome_output_keeps_channel_names_and_pixel_size(cli, counts, expected):
    names = [f"channel {index}" for index in range(20)]
    metadata = {"axes": "CYX", "PhysicalSizeX": 0.25, "Channel": {"Name": names}}
    tifffile.imwrite("in.ome.tif", np.moveaxis(counts, 2, 0), metadata=metadata)
    assert cli("denoise", "in.ome.tif", "out.tif")[::2] == (0, "")
    assert pa.read("out.tif")["channel"].values.tolist() == names
    with tifffile.TiffFile("out.tif") as file:
        assert 'PhysicalSizeX="0.25"' in file.ome_metadata
        np.testing.assert_array_equal(file.asarray(), np.moveaxis(expected, 2, 0))


def test_reference_bands_are_matched_by_wavelength(cli, planted_cube):
    wavelengths = np.arange(400, 420)
    envi.save_image("in.hdr", planted_cube.noisy, metadata={"wavelength": wavelengths})
    np.savez("same.npz", X=planted_cube.clean, nm=wavelengths)
    np.savez("reversed.npz", X=planted_cube.clean[..., ::-1], nm=wavelengths[::-1])
    np.savez("shifted.npz", X=planted_cube.clean, nm=wavelengths + 1)
    command = ("denoise", "in.hdr", "out.hdr", "--reference")
    assert (
        cli(*command, "same.npz")[1].splitlines()[-2:]
        == (cli(*command, "reversed.npz")[1].splitlines()[-2:])
    )
    assert "420" in cli(*command, "shifted.npz")[2]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
@pytest.mark.parametrize("suffix", ["hdr", "tif", "mat", "npy"])
def test_output_is_unmapped_before_it_is_renamed(cli, counts, monkeypatch, suffix):
    """Windows cannot rename a memory-mapped file."""
    rename, is_mapped = Path.replace, []

    def record_rename(path, target):
        is_mapped.append(str(path) in Path("/proc/self/maps").read_text())
        return rename(path, target)

    np.save("in.npy", counts)
    monkeypatch.setattr(Path, "replace", record_rename)
    options = ("--noise", f"noise.{suffix}", "--reference", "in.npy")
    assert cli("denoise", "in.npy", f"out.{suffix}", *options)[0] == 0
    assert set(is_mapped) == {False}


@pytest.mark.parametrize("source", ["in.tif", "in.img"])
@pytest.mark.parametrize("name", ["map.tif", "map.img"])
def test_anomaly_map_keeps_georeferencing_and_no_data(cli, counts, source, name):
    stored, transform = counts.copy(), rasterio.Affine(30, 0, 5e5, 0, -30, 4e6)
    stored[7, 8], stored[10, 11, ::2] = -9999, 15000
    write_georeferenced(source, stored, "EPSG:32633", transform)
    assert cli("denoise", source, "out.img", "--anomalies", name)[::2] == (0, "")
    with rasterio.open(name) as file:
        assert (file.count, file.crs.to_epsg(), file.transform) == (1, 32633, transform)
        scores = file.read(1)
    assert np.unravel_index(np.nanargmax(scores), scores.shape) == (10, 11)
    expected = pa.denoise(pa.read(source)).compute_anomaly_scores()
    np.testing.assert_allclose(scores, expected, rtol=0.02)


@pytest.mark.parametrize("name", ["map.npy", "map.mat", "map.tif", "map.hdr"])
def test_anomaly_map_of_a_stack_of_pages(cli, counts, name):
    tifffile.imwrite("in.tif", np.moveaxis(counts, 2, 0), imagej=True, metadata={"axes": "CYX"})
    assert cli("denoise", "in.tif", "out.npy", "--anomalies", name)[::2] == (0, "")
    expected = pa.denoise(counts).compute_anomaly_scores()
    np.testing.assert_allclose(np.squeeze(pa.read(name)), expected, rtol=0.02)
    assert "written twice" in cli("denoise", "in.tif", name, "--anomalies", name)[2]
