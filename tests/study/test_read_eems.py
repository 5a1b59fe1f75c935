"""Each instrument's layout, written here from one known EEM, and public files."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import polyadic as pa

EMISSION, EXCITATION = np.arange(250.0, 500, 12.5), np.arange(240, 400, 20)
EEM = np.round(
    np.outer(np.exp(-(((EMISSION - 430) / 40) ** 2)), np.exp(-(((EXCITATION - 310) / 50) ** 2))), 5
)
FRAME = pd.DataFrame(EEM, EMISSION, EXCITATION)


def format_cary(samples, delimiter=","):
    columns = [
        (name, x, values)
        for name, eem in samples
        for x, values in zip(EXCITATION, eem.T, strict=True)
    ]
    rows = [[cell for name, x, _ in columns for cell in (f"{name}_EX_{x}.00", "")]]
    rows.append(["Wavelength (nm)", "Intensity (a.u.)"] * len(columns))
    rows += [[f"{v}" for *_, c in columns for v in (m, c[i])] for i, m in enumerate(EMISSION)]
    log = "\na_EX_240.00,\nCollection Time: 11/5/04\nStart (nm)      250.00\n" * 30
    text = "".join(delimiter.join(row) + delimiter + "\n" for row in rows)
    return (text if delimiter == "," else text.replace(".", ",")) + log


def add_trailing_commas(text):
    return text.replace("\n", ",\n")


LAYOUTS = {
    "cary.csv": format_cary([("a", EEM)]),
    "cary-european.csv": format_cary([("a", EEM)], ";"),
    "aqualog.dat": FRAME.iloc[:, ::-1].to_csv(sep="\t", index_label="Wavelength"),
    "fluoromax.dat": FRAME.to_csv(sep="\t", index_label="F1"),
    "origin.dat": "Wavelength"
    + "\tS1c / R1c" * 8
    + "\nnm"
    + "\tCPS" * 8
    + "\n"
    + FRAME.to_csv(sep="\t"),
    "hitachi.TXT": "Sample:\t\nEX  Start WL:\t240.0 nm\nContour interval:\t500.000\n\nData Points\n"
    + FRAME.to_csv(sep="\t"),
    "jasco.csv": "ORIGIN,JASCO,,,,,,,\nFIRSTX,250,,,,,,,\nXYDATA,,,,,,,,\n"
    + FRAME.to_csv()
    + "\n##### Extended Information\nResponse,50 msec\n",
    "shimadzu.txt": '"[Measurement]"\n"EX Wavelength Start:","240.0 nm"\n\n"RawData"\n'
    + add_trailing_commas(FRAME.T.to_csv(index_label="EX Wavelength/EM Wavelength")),
    "transposed.csv": FRAME.T.to_csv(),
    "semicolons.csv": FRAME.to_csv(sep=";", decimal=","),
    "units.csv": FRAME.rename(columns="Ex {} nm".format).to_csv(),
    "r.txt": FRAME.rename(columns="X{}".format).to_csv(sep=" ", index_label=False),
}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content if isinstance(content, str) else content.to_csv())


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_give_the_same_eem(tmp_path, name):
    write_files(tmp_path, {f"{k}-{name}": LAYOUTS[name] for k in range(2)})
    eems = pa.read_eems(tmp_path)
    assert eems.dims == ("sample", "emission", "excitation")
    np.testing.assert_array_equal(eems, [EEM, EEM])
    np.testing.assert_array_equal(eems["emission"], EMISSION)
    np.testing.assert_array_equal(eems["excitation"], EXCITATION)


def test_cary_file_with_several_samples_and_a_blank(tmp_path):
    samples = [("lake_1", EEM), ("MQ", EEM / 8), ("river", 2 * EEM), ("river", 4 * EEM)]
    write_files(tmp_path, {"run.csv": format_cary(samples)})
    eems = pa.read_eems(tmp_path / "run.csv")
    assert eems["sample"].values.tolist() == ["lake_1", "river", "river (2)"]
    np.testing.assert_allclose(pa.correct_eems(eems), [k * EEM - EEM / 8 for k in (1, 2, 4)])


@given(st.booleans(), st.booleans(), st.booleans())
def test_orientation_follows_the_stokes_shift_on_equal_axes(tmp_path, transpose, flip, negate):
    axis = np.arange(250, 500, 10)
    eem = (
        np.outer(np.exp(-(((axis - 430) / 40) ** 2)), np.exp(-(((axis - 310) / 40) ** 2))) - negate
    )
    frame = pd.DataFrame(eem, axis, axis).iloc[:: -1 if flip else 1]
    write_files(tmp_path, {"a.csv": frame.T if transpose else frame})
    np.testing.assert_allclose(pa.read_eems(tmp_path)[0], eem)


def test_unclear_orientation_needs_rows(tmp_path):
    write_files(tmp_path, {"a.csv": ",300,400\n300,1,3\n400,3,4\n"})
    with pytest.raises(ValueError, match="which axis is emission; set rows="):
        pa.read_eems(tmp_path)
    assert pa.read_eems(tmp_path, rows="excitation").shape == (1, 2, 2)


def test_other_grids_are_interpolated_and_never_extrapolated(tmp_path):
    def create_plane(emission):
        return pd.DataFrame(np.add.outer(2 * emission, EXCITATION), emission, EXCITATION)

    shifted = np.arange(281.0, 600, 7)
    write_files(tmp_path, {"a.csv": FRAME, "b.csv": FRAME, "c.csv": create_plane(shifted)})
    expected = create_plane(EMISSION).to_numpy(copy=True)
    expected[EMISSION < 281] = np.nan
    np.testing.assert_allclose(pa.read_eems(tmp_path)[2], expected)


def test_tree_matches_blanks_and_absorbance_to_samples(tmp_path):
    files = {"mon/s1.csv": FRAME, "mon/blank1.csv": 2 * FRAME, "mon/Blank2.csv": 4 * FRAME}
    files |= {"tue/s1.csv": FRAME, "tue/MQ.csv": 5 * FRAME, "tue/blanket bog.csv": FRAME}
    files |= {"mon/s1_abs.csv": "200,0.1\n600,0.1\n", "tue/s1_abs.csv": "nm,A\n200,0.2\n600,0.2\n"}
    files |= {"uv/all.csv": "wavelength,Blanket bog,other\n200,0.3,1\n400,0.3,1\n600,0.3,1\n"}
    write_files(tmp_path, files | {"notes.txt": "Lamp changed.\n", ".hidden/x.csv": FRAME})
    with pytest.warns(UserWarning, match="left out notes.txt:"):
        eems = pa.read_eems(tmp_path)
    assert eems["sample"].values.tolist() == ["blanket bog", "mon/s1", "tue/s1"]
    np.testing.assert_allclose(eems["blank"], [5 * EEM, 3 * EEM, 5 * EEM])
    np.testing.assert_allclose(eems["excitation_absorbance"][:, 0], [0.3, 0.1, 0.2])
    assert pa.read_eems(f"{tmp_path}/mon/?lank*")["sample"].values.tolist() == ["blank1", "Blank2"]


def test_blank_of_another_day_is_not_used(tmp_path):
    write_files(tmp_path, {"mon/a.csv": FRAME, "mon/blank.csv": FRAME, "tue/b.csv": FRAME})
    with pytest.raises(ValueError, match="there is no blank for b;"):
        pa.correct_eems(pa.read_eems(tmp_path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FRAME.to_csv().replace("\n275.0,0.0", "\n275.0,oops"), "'oops' is not a number"),
        (FRAME.rename({275: 250}).to_csv(), "first column must hold wavelengths"),
        ("300\t1\n310\t2\n320\t3\n" * 4, "no excitation wavelengths"),
        ("site,ph\na,7\n", "there is no EEM"),
    ],
)
def test_bad_file_is_named(tmp_path, text, message):
    write_files(tmp_path, {"bad.csv": text})
    with pytest.raises(ValueError, match=message) as error:
        pa.read_eems(tmp_path)
    assert "bad.csv" in str(error.value)


def test_public_exports(shared):
    cary = pa.read_eems(shared / "data/eem/cary")
    assert cary.shape == (3, 186, 47)
    assert cary[0, 0, 0] == 0.2283365577
    by_day = pa.read_eems(shared / "data/eem/by-day")
    blank = pd.read_csv(shared / "data/eem/by-day/mq11my/dblank_mq11my.csv", index_col=0)
    assert by_day.shape == (7, 104, 46)
    np.testing.assert_allclose(by_day["blank"].sel(sample="d441sf"), blank)
    aqualog = pa.read_eems(shared / "data/eem/aqualog").sel(sample="B1S3ExampleSample")
    assert aqualog.shape == (42, 32)
    assert (aqualog[0, -1], aqualog["blank"][0, -1]) == (-98.3752780206176, 75.7972184313063)
    assert aqualog["excitation_absorbance"][0] == 0.0935059232935353


def test_blanks_and_absorbance_may_be_given_as_paths(shared):
    directory = shared / "data/eem/aqualog"
    samples = pa.read_eems(directory / "*SEM.dat")
    corrected = pa.correct_eems(samples, blank=directory / "*BEM.dat", absorbance=directory)
    np.testing.assert_array_equal(corrected, pa.correct_eems(pa.read_eems(directory)))
    assert corrected.attrs["corrections"] == "blank, inner filter"
