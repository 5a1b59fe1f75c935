"""Scale, offset, fill values, masks and coordinates, in every format that declares them."""

import numpy as np
import pytest
import rasterio
import tifffile
import xarray
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import netcdf_file

import polyadic as pa
from polyadic.io.cubes import create_cube
from polyadic.io.encoding import Encoding
from polyadic.io.files import open_lazily

STORED = np.arange(-20, 100, dtype="i2").reshape(4, 5, 6)
DIMS = ("time", "y", "x")
GRID = {"height": 4, "width": 5, "count": 6, "transform": rasterio.Affine(2, 0, 0, 0, -2, 0)}


def write_netcdf3(path, variables):
    with netcdf_file(path, "w") as file:
        for name, (dims, values, attrs) in variables.items():
            for dim, size in zip(dims, values.shape, strict=True):
                if dim not in file.dimensions:
                    file.createDimension(dim, size)
            variable = file.createVariable(name, values.dtype, dims)
            variable[:] = values
            for key, value in attrs.items():
                setattr(variable, key, value)


def write_netcdf4(path, variables):
    pytest.importorskip("h5py")
    with pytest.importorskip("h5netcdf").File(path, "w") as file:
        for name, (dims, values, attrs) in variables.items():
            sizes = zip(dims, values.shape, strict=True)
            file.dimensions.update({dim: n for dim, n in sizes if dim not in file.dimensions})
            file.create_variable(name, dims, data=values).attrs.update(attrs)


def write_hdf5(path, variables):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for name, (_, values, attrs) in variables.items():
            file.create_dataset(name, data=values).attrs.update(attrs)


def write_zarr(path, variables):
    group = zarr.open_group(path, mode="w")
    for name, (dims, values, attrs) in variables.items():
        attrs = {key: np.asarray(value).tolist() for key, value in attrs.items()}
        group.create_array(name, data=values, dimension_names=dims, attributes=attrs)


WRITERS = [write_netcdf3, write_netcdf4, write_hdf5, write_zarr]


def mask_values(values, mask):
    return np.where(mask, np.nan, values)


@given(st.floats(1e-4, 1e4), st.floats(-1e3, 1e3), st.sampled_from([1.0, 7.0, 1e4]))
def test_encode_inverts_decode(scale, offset, divisor):
    scales, valid_mask = scale * np.arange(1, 7), np.arange(6) != 2
    encoding = Encoding(scales, offset, divisor, fill_values=(7,), valid_mask=valid_mask)
    encoded, box = np.zeros_like(STORED), np.s_[1:, :, 1::2]
    encoding.encode(encoding.decode(STORED)[box], encoded, box, STORED)
    np.testing.assert_array_equal(encoded[box], STORED[box])


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    ("attrs", "invalid_mask"),
    [
        ({"valid_range": np.int16([0, 90])}, (STORED < 0) | (STORED > 90)),
        ({"valid_range": np.array([10.0, 55.0])}, (STORED < 0) | (STORED > 90)),
        ({"valid_min": np.int16(3)}, STORED < 3),
        ({"valid_max": np.int16(3)}, STORED > 3),
        ({"missing_value": np.int16([1, 2])}, np.isin(STORED, (1, 2))),
        ({"missing_value": "-3"}, STORED == -3),
    ],
)
def test_cf_attributes_mask_stored_values(tmp_path, write, attrs, invalid_mask):
    packing = {"scale_factor": np.float64(0.5), "add_offset": np.float64(10)}
    write(tmp_path / "x", {"v": (DIMS, STORED, attrs | packing)})
    expected = mask_values(STORED * 0.5 + 10, invalid_mask | (STORED == 50))
    np.testing.assert_array_equal(pa.read(tmp_path / "x", missing=50).values, expected, strict=True)


@pytest.mark.parametrize("write", WRITERS)
def test_unsigned_attribute_applies_to_data_and_range(tmp_path, write):
    attrs = {"_Unsigned": "true", "valid_range": np.int8([0, -6])}
    write(tmp_path / "x", {"v": (DIMS, STORED.astype("i1"), attrs)})
    expected = STORED.astype("u1")
    np.testing.assert_array_equal(pa.read(tmp_path / "x"), mask_values(expected, expected > 250))


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    ("dtype", "default"),
    [
        ("i1", -127),
        ("i2", -32767),
        ("i4", -2147483647),
        ("f4", 15 * 2.0**119),
        ("f8", 15 * 2.0**119),
    ],
)
def test_default_fill_value_applies_only_to_netcdf(tmp_path, write, dtype, default):
    values = STORED.astype(dtype)
    values[-1] = default
    write(tmp_path / "x", {"a": (DIMS, values, {}), "b": (DIMS, STORED.astype(dtype), {})})
    is_masked = write in (write_netcdf3, write_netcdf4) and dtype != "i1"
    assert pa.read(tmp_path / "x", "a").isnull().sum() == 30 * is_masked
    assert pa.read(tmp_path / "x", "b").dtype == dtype


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    ("attrs", "expected"),
    [
        ({"units": "days since 2000-02-27", "calendar": "noleap"}, "2000-03-02T00:00:00"),
        ({"units": "days since 2000-02-27", "calendar": "360_day"}, "2000-02-30T00:00:00"),
        ({"units": "hours since 2000-01-01 00:00 +02:00"}, "2000-01-01T01:00:00.000000000"),
        ({"units": "days since 3000-01-01"}, "3000-01-04T00:00:00"),
        ({"units": "months since 1960-01-01"}, "3"),
    ],
)
def test_time_coordinate_keeps_its_calendar(tmp_path, write, attrs, expected):
    time = (("time",), np.arange(4, dtype="i4"), attrs)
    write(tmp_path / "x", {"v": (DIMS, STORED, {}), "time": time})
    assert str(pa.read(tmp_path / "x")["time"].values[-1]) == expected


@pytest.mark.parametrize("write", WRITERS[1:])
def test_wavelengths_in_a_subgroup_and_64_bit_ids(tmp_path, write):
    ids, wavelengths = 2**62 + np.arange(5), np.linspace(400, 900, 6)
    variables = {
        "v": (DIMS, STORED, {}),
        "y": (("y",), ids, {"missing_value": -1}),
        "sensor/wavelengths": (("x",), wavelengths, {}),
        "sensor/fwhm": (("x",), wavelengths / 100, {}),
    }
    write(tmp_path / "x", variables)
    actual = pa.read(tmp_path / "x")
    assert actual["y"].values.tolist() == ids.tolist()
    np.testing.assert_array_equal(actual[actual.dims[2]], wavelengths)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"_FillValue": -9.5},
        {"dtype": "u2", "_FillValue": 0, "scale_factor": 0.5, "add_offset": -30},
    ],
)
def test_zarr_array_path_is_decoded_and_labelled(tmp_path, zarr_format, encoding):
    coords = {"time": np.arange(4).astype("m8[h]"), "y": ["007", "7", "a", "b", "é"]}
    expected = xarray.DataArray(mask_values(STORED, STORED == 3), coords, DIMS, name="v")
    options = {"zarr_format": zarr_format, "consolidated": False, "encoding": {"v": encoding}}
    expected.to_zarr(tmp_path / "x.zarr", **options)
    xarray.testing.assert_equal(pa.read(tmp_path / "x.zarr/v"), expected)


def test_zarr_default_fill_value_is_data(tmp_path):
    group = zarr.open_group(tmp_path / "x", mode="w", zarr_format=2)
    group.create_array("v", data=STORED, attributes={"_ARRAY_DIMENSIONS": DIMS})
    np.testing.assert_array_equal(pa.read(tmp_path / "x").values, STORED, strict=True)


@pytest.mark.filterwarnings("ignore:.*Zarr")
@pytest.mark.parametrize("fill_value", [None, 0, 1])
@pytest.mark.parametrize("times", [np.arange(4), np.arange(4.0)])
def test_zarr_2_keeps_the_fill_value_that_xarray_declares(tmp_path, fill_value, times):
    stored = xarray.DataArray(STORED, {"time": times}, DIMS, name="v")
    encoding = {"v": {"_FillValue": fill_value}} if fill_value is not None else {}
    stored.to_zarr(tmp_path / "x", zarr_format=2, consolidated=False, encoding=encoding)
    xarray.testing.assert_equal(pa.read(tmp_path / "x"), stored.where(stored != fill_value))


@pytest.mark.parametrize("zarr_format", [2, 3, None])
@pytest.mark.parametrize(("fill_value", "expected"), [(-9999, np.nan), (0, 0), (1, 1)])
def test_unwritten_cells_are_missing_unless_0_or_1(tmp_path, zarr_format, fill_value, expected):
    path, options = tmp_path / "x", {"shape": STORED.shape, "dtype": "i2", "chunks": (1, 5, 6)}
    if zarr_format:
        array = zarr.create_array(path, fill_value=fill_value, zarr_format=zarr_format, **options)
        array[1:] = STORED[1:]
    else:
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.create_dataset("v", fillvalue=fill_value, **options)[1:] = STORED[1:]
    np.testing.assert_array_equal(pa.read(path), [np.full((5, 6), expected), *STORED[1:]])


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    ("attrs", "divisor"), [({"nodata": 7}, 1), ({"Data_Ignore_Value": 7, "Scale_Factor": 4.0}, 4)]
)
def test_open_data_cube_and_neon_attributes_are_applied(tmp_path, write, attrs, divisor):
    write(tmp_path / "x", {"v": (DIMS, STORED, attrs)})
    expected = mask_values(STORED / divisor, STORED == 7)
    np.testing.assert_array_equal(pa.read(tmp_path / "x"), expected)


def test_unsorted_dates_label_a_mode(tmp_path):
    dates = np.array([3, 1, 2, 0], "datetime64[D]")
    np.savez(tmp_path / "x.npz", X=STORED, date=dates)
    np.testing.assert_array_equal(pa.read(tmp_path / "x.npz")["date"], dates)


def test_ome_zarr_defaults_to_the_finest_level(tmp_path):
    image = {"axes": [{"name": dim} for dim in DIMS], "datasets": [{"path": "0"}, {"path": "1"}]}
    group = zarr.open_group(tmp_path / "x", mode="w", attributes={"multiscales": [image]})
    group["0"], group["1"] = STORED, STORED[:, ::2, ::2]
    assert pa.read(tmp_path / "x").sizes == {"time": 4, "y": 5, "x": 6}
    assert pa.read(tmp_path / "x", "1").shape == (4, 3, 3)


def test_hdf5_vector_in_an_unrelated_group_is_not_a_label(tmp_path):
    write_hdf5(tmp_path / "x.h5", {"v": ((), STORED, {}), "log/step": ((), np.arange(6), {})})
    assert not pa.read(tmp_path / "x.h5").coords


def test_hdf5_links_are_followed(tmp_path, h5py):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["raw/X"] = STORED
        file["soft"], file["z/hard"] = h5py.SoftLink("/raw"), file["raw/X"]
    with h5py.File(tmp_path / "master.h5", "w") as file:
        file["entry/X"] = h5py.ExternalLink("data.h5", "/raw/X")
    for name, variable in [
        ("data", None),
        ("data", "soft/X"),
        ("data", "z/hard"),
        ("master", None),
    ]:
        np.testing.assert_array_equal(pa.read(tmp_path / f"{name}.h5", variable), STORED)


@pytest.mark.parametrize("is_internal", [True, False])
@pytest.mark.parametrize("options", [{}, {"interleave": "band", "compress": "lzw"}])
def test_geotiff_agrees_with_gdal(tmp_path, is_internal, options):
    """GDAL stores the mask and the metadata either in the file or in sidecar files."""
    names, valid_mask = ["007", "7", "a<b&c", "é", "e", "f"], np.arange(20).reshape(4, 5) % 3 > 0
    options = GRID | options | {"profile": "GDALGeoTIFF" if is_internal else "GeoTIFF"}
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_internal),
        rasterio.open(tmp_path / "x.tif", "w", dtype="int16", nodata=7, **options) as file,
    ):
        file.write(np.moveaxis(STORED, 2, 0))
        file.write_mask(valid_mask)
        file.scales, file.offsets, file.descriptions = [1, 2, 3, 4, 5, 6], [0] * 5 + [9], names
        file.build_overviews([2])
    expected = STORED * np.arange(1, 7) + [0, 0, 0, 0, 0, 9]
    actual = pa.read(tmp_path / "x.tif")
    np.testing.assert_array_equal(
        actual, mask_values(expected, (STORED == 7) | ~valid_mask[..., None])
    )
    assert actual["band"].values.tolist() == names


@pytest.mark.parametrize("nodata", [None, 200])
@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_geotiff_alpha_band_masks_as_in_gdal(tmp_path, nodata, interleave):
    bands = np.arange(80, dtype="u1").reshape(4, 4, 5)
    bands[3] = 255 * (bands[0] % 3 > 0)
    options = GRID | {"count": 4, "alpha": "YES", "photometric": "RGB", "interleave": interleave}
    with rasterio.open(tmp_path / "x.tif", "w", dtype="uint8", nodata=nodata, **options) as file:
        file.write(bands)
    expected = mask_values(bands, (bands[3] == 0) & (nodata is None))
    np.testing.assert_array_equal(pa.read(tmp_path / "x.tif"), np.moveaxis(expected, 0, 2))


def test_unwritten_geotiff_strips_are_missing(tmp_path, caplog):
    options = GRID | {"nodata": float(np.finfo("f4").min), "sparse_ok": True, "blockysize": 2}
    with rasterio.open(tmp_path / "x.tif", "w", dtype="float32", **options) as file:
        file.write(np.moveaxis(STORED[:2], 2, 0), window=((0, 2), (0, 5)))
    np.testing.assert_array_equal(pa.read(tmp_path / "x.tif"), mask_values(STORED, STORED >= 40))
    assert not caplog.records


def test_envi_sidecar_agrees_with_gdal(tmp_path):
    def write_sidecar(fill_values):
        bands = (
            f'<PAMRasterBand band="{band}"><NoDataValue>{value}</NoDataValue>'
            f"<Offset>2</Offset><Scale>{band}</Scale></PAMRasterBand>"
            for band, value in enumerate(fill_values, 1)
        )
        (tmp_path / "x.img.aux.xml").write_text(f"<PAMDataset>{''.join(bands)}</PAMDataset>")

    with rasterio.open(tmp_path / "x.img", "w", "ENVI", dtype="int16", **GRID) as file:
        file.write(np.moveaxis(STORED, 2, 0))
    write_sidecar([7] * 6)
    with rasterio.open(tmp_path / "x.img") as file:
        expected = np.moveaxis(file.read(masked=True), 0, 2) * np.array(file.scales) + file.offsets
    assert expected.mask.sum() == 1
    np.testing.assert_array_equal(pa.read(tmp_path / "x.hdr"), expected.filled(np.nan))
    write_sidecar(range(6))
    with pytest.raises(ValueError, match="different no-data values"):
        pa.read(tmp_path / "x.hdr")


@pytest.mark.parametrize("name", ["x.tif", "x.img"])
def test_writer_deletes_the_sidecar_of_a_replaced_file(tmp_path, name):
    band = '<PAMRasterBand band="1"><Scale>9</Scale></PAMRasterBand>'
    (tmp_path / f"{name}.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    np.save(tmp_path / "in.npy", STORED)
    with create_cube(tmp_path / name, open_lazily(tmp_path / "in.npy"), 2) as writer:
        writer[np.s_[:, :, :]] = STORED
    np.testing.assert_array_equal(pa.read(tmp_path / name), STORED)


def test_each_tiff_page_has_its_own_scale_and_mask(tmp_path):
    item = '<GDALMetadata><Item name="SCALE" sample="0" role="scale">{}</Item></GDALMetadata>'
    with tifffile.TiffWriter(tmp_path / "x.tif") as file:
        for scale, page in enumerate(STORED, 1):
            file.write(page, extratags=[(42112, "s", 0, item.format(scale))], metadata=None)
            file.write(page % 7 > 0, subfiletype=4, photometric="mask", metadata=None)
    expected = mask_values(STORED * np.arange(1, 5)[:, None, None], STORED % 7 == 0)
    np.testing.assert_array_equal(pa.read(tmp_path / "x.tif"), expected)


def test_netcdf4_is_recognized_without_ncproperties(tmp_path, h5py):
    write_netcdf4(tmp_path / "x.nc", {"v": (DIMS, STORED, {})})
    with h5py.File(tmp_path / "x.nc", "r+") as file:
        del file.attrs["_NCProperties"]
    xarray.testing.assert_equal(pa.read(tmp_path / "x.nc"), xarray.DataArray(STORED, dims=DIMS))


def test_netcdf4_ragged_variable_does_not_affect_the_others(tmp_path, h5py):
    write_netcdf4(tmp_path / "x.nc", {"v": (DIMS, STORED, {})})
    with h5py.File(tmp_path / "x.nc", "r+") as file:
        file.create_dataset("other/ragged", (6,), h5py.vlen_dtype("i4"))
    np.testing.assert_array_equal(pa.read(tmp_path / "x.nc"), STORED)


def test_imagej_calibration_is_applied(tmp_path):
    metadata = {"axes": "TYX", "cf": 0, "c0": -32768, "c1": 1}
    stored = (STORED.astype(int) + 32768).astype("u2")
    tifffile.imwrite(tmp_path / "x.tif", stored, imagej=True, metadata=metadata)
    np.testing.assert_array_equal(pa.read(tmp_path / "x.tif"), STORED)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_ome_series_that_spans_files(tmp_path, compression):
    uuids = [f"urn:uuid:00000000-0000-0000-0000-00000000000{index}" for index in range(2)]
    parts = "".join(
        f'<TiffData FirstT="{2 * index}" PlaneCount="2">'
        f'<UUID FileName="{index}.ome.tif">{uuid}</UUID></TiffData>'
        for index, uuid in enumerate(uuids)
    )
    for index, uuid in enumerate(uuids):
        description = (
            f'<?xml version="1.0"?><OME UUID="{uuid}"><Image ID="Image:0"><Pixels Type="int16" '
            'DimensionOrder="XYZCT" SizeX="6" SizeY="5" SizeZ="1" SizeC="1" SizeT="4">'
            f'<Channel SamplesPerPixel="1"/>{parts}</Pixels></Image></OME>'
        )
        options = {"description": description, "metadata": None, "compression": compression}
        tifffile.imwrite(tmp_path / f"{index}.ome.tif", STORED[2 * index :][:2], **options)
    for index in range(2):
        np.testing.assert_array_equal(pa.read(tmp_path / f"{index}.ome.tif"), STORED)
