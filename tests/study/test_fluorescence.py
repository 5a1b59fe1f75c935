"""Corrections against their formulas, and the scatter mask against planted scatter."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import polyadic as pa

EMISSION, EXCITATION = np.arange(280, 560, 4), np.arange(240, 400, 5)
RAMAN = 1 / (1 / EXCITATION - 3.4e-4)


def compute_gaussian(x, centre, width):
    return np.exp(-0.5 * (np.subtract.outer(x, centre) / width) ** 2)


def create_eems(values):
    names = [f"s{k}" for k in range(len(values))]
    return xr.DataArray(values, {"sample": names, "emission": EMISSION, "excitation": EXCITATION})


def create_mixtures(slit, seed=0):
    """Return EEMs with noise of 0.005, their scatter, and the planted model."""
    rng = np.random.default_rng(seed)
    spectra = (
        compute_gaussian(EMISSION, [345, 410, 465], 25),
        compute_gaussian(EXCITATION, [275, 310, 350], 20),
    )
    truth = pa.CPModel(None, [rng.random((16, 3)), *spectra])
    bands = [(EXCITATION, 8), (2 * EXCITATION, 2), (RAMAN, 0.3), (2 * RAMAN, 0.05)]
    scatter = sum(height * compute_gaussian(EMISSION, centre, slit) for centre, height in bands)
    noise = 0.005 * rng.standard_normal(truth.shape)
    eems = create_eems(truth.to_array() + rng.uniform(0.5, 1.5, (16, 1, 1)) * scatter + noise)
    return eems, scatter, truth


@pytest.fixture
def eems():
    return create_eems(1 + np.random.default_rng(0).random((3, len(EMISSION), len(EXCITATION))))


def test_corrections_follow_their_formulas(eems):
    original = eems.copy(deep=True)
    blank = create_eems(np.array([7 * compute_gaussian(EMISSION, RAMAN, 4)]))
    slopes, wavelengths = np.array([1, 2, 3]) / 1000, np.arange(700, 199, -50)
    absorbance = pd.DataFrame(np.outer(700 - wavelengths, slopes), wavelengths, ["s0", "s1", "s2"])
    result = pa.correct_eems(
        eems.transpose("excitation", "sample", "emission").isel(emission=slice(None, None, -1)),
        blank=blank,
        absorbance=absorbance.iloc[:, ::-1],
        path_length=5,
        raman=True,
        dilution={"s2": 10, "s0": 1, "s1": 2, "unused": 5},
    )
    total = slopes[:, None, None] * np.add.outer(700 - EMISSION, 700 - EXCITATION) / 5
    area = 7 * 4 * np.sqrt(2 * np.pi)
    expected = (
        (eems - blank.values) * 10 ** (total / 2) / area * np.array([1, 2, 10])[:, None, None]
    )
    assert result.dims == ("excitation", "sample", "emission")
    np.testing.assert_allclose(result.transpose(*eems.dims)[:, ::-1], expected, rtol=1e-6)
    assert result.attrs == {"corrections": "blank, inner filter, Raman, dilution", "units": "RU"}
    xr.testing.assert_identical(eems, original)
    with pytest.raises(ValueError, match="already has the corrections"):
        pa.correct_eems(result, blank=blank)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"raman": True}, "needs a blank"),
        ({"dilution": {"s0": 2}}, "dilution has no entry for s1, s2"),
        ({"dilution": [1, 2]}, "must be for all samples"),
        ({"dilution": [1, 0, 1]}, "not a positive number for s1"),
        ({"absorbance": pd.Series([0.3, 0.2], [300, 500])}, "does not cover"),
        ({"absorbance": np.ones(5)}, "labelled with wavelengths"),
    ],
)
def test_invalid_corrections_are_refused(eems, options, message):
    with pytest.raises(ValueError, match=message):
        pa.correct_eems(eems, **options)


def test_high_absorbance_warns(eems):
    with pytest.warns(UserWarning, match="exceeds 1.5 in s0, s1, s2"):
        pa.correct_eems(eems, absorbance=pd.Series([0.9, 0.9], [200, 600]))


def test_corrections_cancel_the_raman_band_of_public_samples(shared):
    eems = pa.read_eems(shared / "data/eem/by-day")
    scans = (e.sel(excitation=350, emission=[382, 398, 414]) for e in (eems, pa.correct_eems(eems)))
    before, after = (abs(scan.diff("emission", 2)).mean() for scan in scans)
    assert after < 0.25 * before


@pytest.mark.parametrize("slit", [2, 3.5, 5])
def test_mask_covers_the_scatter_and_little_else(slit):
    eems, scatter, truth = create_mixtures(slit)
    masked = pa.mask_scatter(eems)
    is_kept, is_below = masked[0].notnull().values, np.less.outer(EMISSION, EXCITATION)
    assert not is_kept[is_below].any()
    assert np.sqrt(np.mean(scatter[is_kept] ** 2)) < 0.0025
    assert is_kept[(scatter < 1e-3) & ~is_below].mean() > 0.93
    assert pa.mask_scatter(1e9 * eems).attrs == masked.attrs
    model = pa.align(pa.cp(masked, 3, constraints=pa.NonNegative()), truth)
    assert np.corrcoef(model.factors[0].T, truth.factors[0].T).diagonal(3).min() > 0.999


def test_given_widths_and_zeros(eems):
    masked = pa.mask_scatter(eems, {"rayleigh_1": 4, "raman_1": 0}, below="zero")
    assert masked.sel(sample="s0", excitation=350, emission=288) == 0
    scan = masked.sel(sample="s0", excitation=300)
    np.testing.assert_array_equal(scan.sel(emission=[292, 296, 304]), [np.nan] * 3)
    assert scan.sel(emission=[308, 332, 336]).notnull().all()
    with pytest.raises(ValueError, match="needs modes named emission and excitation"):
        pa.mask_scatter(eems.rename(emission="x"))


def test_fmax_and_openfluor_export(tmp_path):
    truth = create_mixtures(2)[2]
    model = pa.cp(create_eems(truth.to_array()).assign_coords(emission=EMISSION + 0.3), 3)
    model = pa.align(model, truth)
    expected = np.einsum("ir,jr,kr->irjk", *truth.factors).max(axis=(2, 3))
    np.testing.assert_allclose(pa.compute_fmax(model), expected, atol=1e-5)
    model.export(tmp_path / "model.txt")
    lines = (tmp_path / "model.txt").read_text().splitlines()
    assert (lines[1], lines[12]) == ("# Fluorescence Model", "nSample\t16")
    table = pd.read_csv(
        tmp_path / "model.txt", sep="\t", skiprows=23, header=None, index_col=[0, 1]
    )
    assert table.loc["Em"].index.dtype.kind == "i"
    np.testing.assert_allclose(table.loc["Ex"], model.factors[2], atol=1e-7)


def test_undetermined_loadings_change_neither_fmax_nor_other_intervals():
    eems, _, truth = create_mixtures(2)
    masked = pa.mask_scatter(eems)
    model = pa.align(pa.cp(masked, 3), truth)
    intervals, peaks = pa.bootstrap_factors(masked, model), truth.factors[2].argmax(axis=0)
    for bounds in (intervals.lower, intervals.upper):
        np.testing.assert_allclose(
            bounds[2][peaks, range(3)], model.factors[2][peaks, range(3)], rtol=0.02
        )
    model.factors[2][-1, 0] = 1  # Excitation at 395 nm of a component that emits at 345 nm.
    np.testing.assert_allclose(pa.compute_fmax(model), truth.factors[0], atol=0.02)


def test_study_from_raw_files_to_a_report(cli, tmp_path):
    eems, _, truth = create_mixtures(3)
    (raw := tmp_path / "raw").mkdir()
    for eem in eems:
        eem.to_pandas().to_csv(raw / f"{eem['sample'].item()}.csv")
    pd.DataFrame(0.3 * compute_gaussian(EMISSION, RAMAN, 3), EMISSION, EXCITATION).to_csv(
        raw / "blank.csv"
    )
    sheet = pd.DataFrame({"<b>dose": truth.factors[0][:, 1], "d": 2}, eems["sample"].values)
    sheet[::-1].to_csv(raw / "sheet.csv")
    data, saved, scores = (tmp_path / name for name in ("eems.nc", "model.npz", "scores.csv"))
    options = ["--metadata", raw / "sheet.csv", "--dilution", "d", "--plot", tmp_path / "eems.png"]
    status, output, errors = cli("eem", raw, "-o", data, *options)
    assert (status, errors) == (0, "")
    assert "corrections: blank, Raman, dilution; not applied: inner filter" in output
    assert cli("fit", data, "--rank", 3, "--nonnegative", "-o", saved)[0] == 0
    assert cli("report", saved, "--data", data)[0] == 0
    page = saved.with_suffix(".html").read_text()
    assert all(text in page for text in ("Fmax 2", "&lt;b&gt;dose", "Spearman", "Benjamini"))
    assert cli("transform", saved, data, "-o", scores)[0] == 0
    table = pd.read_csv(scores, index_col=0)
    assert not table["is_flagged"].any()
    fmax = table.filter(like="fmax").to_numpy()
    ratios = fmax.T @ table["<b>dose"] / (table["<b>dose"] ** 2).sum()
    best = table.filter(like="fmax").corrwith(table["<b>dose"]).argmax()
    assert ratios[best] == pytest.approx(2 / (0.3 * 3 * np.sqrt(2 * np.pi)), rel=0.02)
    cropped = pa.score_samples(pa.read(data)[:, 2:, :-1], pa.load(saved))
    np.testing.assert_allclose(cropped["component_0"], table["component_0"], atol=1e-3)
    single = pa.score_samples(pa.read(data)[4].T, pa.load(saved))
    assert single["residual"].item() == pytest.approx(table["residual"]["s4"])
    figure = pa.plot_eems(pa.read(data), pa.load(saved), samples=["s3"])
    assert [a.get_title("left") for a in figure.axes[::2]] == ["s3", "fitted", "residual"]
