"""Component maps in files, figures and reports. GDAL reads what we write."""

import numpy as np
import pandas
import pytest
import rasterio
import xarray
from scipy.io import loadmat

import polyadic as pa

TRANSFORM = rasterio.Affine(30, 0, 365_055, 0, -30, 5_807_085)
NO_DATA = np.zeros((6, 9), bool)
NO_DATA[:2, :3] = True


def write_scene(path, transform=TRANSFORM, shape=(6, 9), **options):
    rng = np.random.default_rng(0)
    spectra = 1000 * rng.random((2, 8))
    cube = rng.dirichlet([0.4] * 2, shape) @ spectra
    cube[:2, :3] = -9999
    driver = "GTiff" if path.suffix == ".tif" else "ENVI"
    profile = {"crs": "EPSG:32633", "transform": transform, "nodata": -9999, "dtype": "int16"}
    with rasterio.open(path, "w", driver, *shape[::-1], 8, **profile | options) as file:
        file.write(cube.round().transpose(2, 0, 1))
    return path


def read_maps(path, transform=TRANSFORM, crs="EPSG:32633"):
    with rasterio.open(path) as file:
        assert file.crs == crs
        assert file.transform.almost_equals(transform)
        assert file.descriptions[0] == "component_0"
        return file.read(masked=True).transpose(1, 2, 0)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return pa.read(write_scene(tmp_path_factory.mktemp("maps") / "scene.tif"))


@pytest.fixture(scope="module")
def model(scene):
    return pa.cp(scene, 2, merge_modes=("row", "column"), center="row", scale="band")


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("output", ["maps.tif", "maps.img"])
@pytest.mark.parametrize("name", ["scene.tif", "scene.img"])
def test_maps_keep_the_georeferencing_and_the_mask(tmp_path, cli, name, output, rank):
    path, saved = write_scene(tmp_path / name), tmp_path / "model.npz"
    options = "--merge-modes", "y,x", "--simplex", "y,x", "-o", tmp_path / output, "-o", saved
    assert cli("fit", path, "--rank", rank, *options)[::2] == (0, "")
    path.unlink()
    assert cli("export", saved, tmp_path / f"again_{output}")[0] == 0
    for file in (output, f"again_{output}"):
        maps = read_maps(tmp_path / file)
        np.testing.assert_array_equal(maps.mask.all(axis=2), NO_DATA)
        np.testing.assert_array_equal(maps.filled(np.nan), pa.load(saved).to_maps())
        np.testing.assert_allclose(maps.sum(axis=2).compressed(), 1)


def test_transform_writes_maps_on_the_grid_of_the_new_scene(tmp_path, cli, scene):
    model = pa.cp(scene, 2, merge_modes=("row", "column"))
    model.save(tmp_path / "model.npz")
    shifted = TRANSFORM @ rasterio.Affine.translation(40, 7)
    path = write_scene(tmp_path / "new.tif", shifted, (5, 4))
    output = cli("transform", tmp_path / "model.npz", path, "-o", tmp_path / "maps.tif")[1]
    assert output.startswith("6 samples have no data; 0 of 14 samples are not described")
    maps = read_maps(tmp_path / "maps.tif", shifted).filled(np.nan)
    np.testing.assert_allclose(maps * model.weights @ model.factors[1].T, pa.read(path), atol=2)


def test_a_transposed_cube_is_written_upright(tmp_path, scene):
    model = pa.cp(scene.transpose("band", "column", "row"), 2, merge_modes=("row", "column"))
    model.export(tmp_path / "maps.tif")
    np.testing.assert_array_equal(read_maps(tmp_path / "maps.tif").mask[..., 0], NO_DATA)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_a_world_file_is_kept_and_a_cropped_cube_gets_no_wrong_position(tmp_path, scene):
    path = write_scene(tmp_path / "a.tif", crs=None, profile="BASELINE", tfw="YES")
    pa.cp(pa.read(path), 1, merge_modes=(0, 1)).export(tmp_path / "maps.tif")
    read_maps(tmp_path / "maps.tif", crs=None)
    with pytest.warns(UserWarning, match="no georeferencing: it describes 6 rows x 9 columns"):
        pa.cp(scene[2:], 1, merge_modes=(0, 1)).export(tmp_path / "maps.tif")
    read_maps(tmp_path / "maps.tif", rasterio.Affine.identity(), None)


def test_a_grid_of_latitudes_and_longitudes_gives_the_transform(tmp_path):
    coords = {"lat": [50.5, 49.5, 48.5], "lon": [10.5, 11.5]}
    X = xarray.DataArray(np.ones((4, 3, 2)), coords, ("time", "lat", "lon"))
    pa.cp(X, 1, merge_modes=("lat", "lon")).export(tmp_path / "maps.tif")
    read_maps(tmp_path / "maps.tif", rasterio.Affine(1, 0, 10, 0, -1, 51), "EPSG:4326")


def test_tables_and_arrays_hold_each_pixel_at_its_position(tmp_path, model):
    for name in ("model.csv", "model.mat", "model.nc"):
        model.export(tmp_path / name)
    table = pandas.read_csv(tmp_path / "model.csv").query("mode == 'row_column'")
    image = table.pivot(index="row", columns="column", values="component_1")
    np.testing.assert_allclose(image, model.to_maps()[..., 1])
    np.testing.assert_array_equal(loadmat(tmp_path / "model.mat")["maps"], model.to_maps())
    saved = xarray.load_dataset(tmp_path / "model.nc")
    terms = (saved["factor_0"] * saved["factor_1"] * saved["weights"]).sum(
        "component", skipna=False
    )
    np.testing.assert_allclose((terms + saved["offset"]) * saved["spread"], model.to_array())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "maps.tif"], "two merged modes, not 0"),
        (["--merge-modes", "y,x", "-o", "scene.hdr"], "scene.img"),
        (["--merge-modes", "y,z"], "no mode 'z'"),
        (["--merge-modes", "y,x", "--model", "parafac2"], "--merge-modes does not apply"),
    ],
)
def test_what_cannot_be_written_is_refused_before_the_fit(
    tmp_path, cli, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    status, output, error = cli("fit", write_scene(tmp_path / "scene.img"), "--rank", 1, *options)
    assert (status, output) == (1, "")
    assert message in error


def test_figures_and_the_report_show_images(tmp_path, scene, model):
    for r, axes in enumerate(model.plot().axes[::2]):
        np.testing.assert_array_equal(
            axes.images[0].get_array().filled(np.nan), model.to_maps()[..., r]
        )
    assert pa.outliers(scene, model).plot().axes[0].images[0].get_array().shape == (6, 9)
    pa.write_report(tmp_path / "report.html", model, scene)
    assert "The residual of each pixel" in (tmp_path / "report.html").read_text()


def test_netcdf_maps_are_georeferenced(tmp_path, model):
    model.export(tmp_path / "model.nc")
    saved = xarray.load_dataset(tmp_path / "model.nc", decode_coords="all")["factor_0"]
    assert rasterio.CRS.from_wkt(saved["spatial_ref"].crs_wkt) == "EPSG:32633"
    assert (saved["column"][2], saved["row"][1]) == TRANSFORM @ (2.5, 1.5)


def test_a_band_without_data_is_a_gap_in_the_figure(scene):
    X = scene.assign_coords(band=400.5 + 10 * np.arange(8))
    model = pa.cp(X.where(X.band != 430.5), 1, merge_modes=(0, 1))
    assert np.flatnonzero(np.isnan(model.plot().axes[1].lines[1].get_ydata())).tolist() == [3]


def test_a_third_merged_mode_is_drawn_as_tiles():
    X = np.random.default_rng(0).random((4, 5, 7, 3))
    model = pa.cp(X, 1, merge_modes=(1, 2, 3))
    tiles = np.hstack(np.moveaxis(model.to_maps()[..., 0], 2, 0))
    np.testing.assert_array_equal(model.plot().axes[1].images[0].get_array(), tiles)
