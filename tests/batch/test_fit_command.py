"""``polyadic fit``."""

import numpy as np
import pandas as pd
import pytest
from planted import create_planted, hide_cells

import polyadic as pa

X = create_planted(noise=0.1, nonnegative=True)[0]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def test_claus(cli, shared):
    status, out, err = cli("fit", shared / "data" / "claus.mat", "--rank", 3, "-o", "m.npz")
    assert (status, err) == (0, "")
    assert "0.025048" in out
    assert pa.load("m.npz").shape == (5, 201, 61)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--nonnegative", {"constraints": pa.NonNegative()}),
        ("--smooth 1=5 --l1 0", {"constraints": {1: pa.Smooth(5), 0: pa.L1()}}),
        (
            "--unimodal 2 --nonnegative-mode 2",
            {"constraints": {2: [pa.NonNegative(), pa.Unimodal()]}},
        ),
        ("--nonnegative --l1 1", {"constraints": {"all": pa.NonNegative(), 1: pa.L1()}}),
        ("--orthogonal -1", {"constraints": {2: pa.Orthogonal()}}),
        ("--fixed 1=b.npy", {"constraints": {1: pa.Fixed(X[0, :, :3])}}),
        ("--center 0 --scale 1", {"center": 0, "scale": 1}),
        ("--method als --init svd --starts 2", {"method": "als", "init": "svd", "n_starts": 2}),
        ("--seed 4 --tol 0 --max-sweeps 2", {"seed": 4, "tol": 0, "max_sweeps": 2}),
    ],
)
def test_options_mean_what_they_do_in_python(cli, flags, options):
    np.save("b.npy", X[0, :, :3])
    assert cli("fit", "x.npy", "--rank", 3, "-o", "m.npz", *flags.split())[0] == 0
    np.testing.assert_allclose(pa.load("m.npz").to_array(), pa.cp(X, 3, **options).to_array())


def test_a_saved_model_can_be_the_start(cli):
    start = pa.cp(X, 3, max_sweeps=1)
    start.save("start.npz")
    assert cli("fit", "x.npy", "--rank", 3, "--init", "start.npz", "-o", "m.npz")[0] == 0
    np.testing.assert_allclose(pa.load("m.npz").weights, pa.cp(X, 3, init=start).weights)


def test_zeros_can_be_declared_missing(cli):
    np.save("zeros.npy", np.nan_to_num(hide_cells(X, 0.3)))
    assert cli("fit", "zeros.npy", "--rank", 3, "--missing", 0, "-o", "m.npz")[0] == 0
    np.testing.assert_allclose(pa.load("m.npz").to_array(), pa.cp(hide_cells(X, 0.3), 3).to_array())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing.npy --rank 3", "nothing.npy"),
        ("x.npy --rank 2.5", "whole number"),
        ("x.npy --rank 3 --smooth time", "no mode 'time'"),
        ("x.npy --rank 3 --smooth 1=lots", "--smooth 1=lots"),
        ("x.npy --rank 3 --unimodal 1=2", "--unimodal 1=2"),
        ("x.npy --rank 3 --fixed 1", "--fixed 1"),
        ("x.npy --rank 3 --fixed 1=x.npy", "matrix"),
        ("x.npy --rank 3 -o x.npy", "also the input"),
        ("x.npy --rank 3 -o nowhere/m.npz", "does not exist"),
    ],
)
def test_bad_input_gives_one_line(cli, arguments, message):
    status, out, err = cli("fit", *arguments.split())
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
    np.testing.assert_array_equal(np.load("x.npy"), X)


def test_escape_sequences_in_labels_and_paths_are_removed(tmp_path, cli):
    X, clear = np.ones((3, 4, 5)), "\x1b[2J"
    X[0] = np.nan
    np.savez(path := tmp_path / "x.npz", X=X, **{clear: [clear, "b", "c"]})
    (invalid := tmp_path / f"{clear}.npy").touch()
    for arguments in (["fit", path, "-r", 1], ["info", path], ["info", invalid]):
        text = "".join(cli(*arguments)[1:])
        assert "[2J" in text
        assert "\x1b" not in text


def test_output_cannot_overwrite_init_or_data(tmp_path, cli):
    np.save(data := tmp_path / "x.npy", X := create_planted((30, 6, 5), 2)[0])
    pa.StreamingCP(2).fit(X).save(state := tmp_path / "state.npz")
    before = data.read_bytes(), state.read_bytes()
    assert cli("fit", data, "-r", 2, "--init", state)[0] == 0
    assert "also the input" in cli("fit", data, "-r", 2, "--init", state, "-o", state)[2]
    assert "name an .html file" in cli("report", state, "-o", data)[2]
    assert (data.read_bytes(), state.read_bytes()) == before


def test_fixed_rows_are_matched_by_label(cli):
    names, matrix = [f"r{k}" for k in range(11)], X[0, :, :2]
    np.savez("labelled.npz", X=X, row=names)
    frame = pd.DataFrame(matrix, names, ["a", "b"])
    frame.iloc[np.roll(np.arange(11), 1)].to_csv("b.csv")
    assert cli("fit", "labelled.npz", "-r", 2, "--fixed", "1=b.csv", "-o", "m.npz")[0] == 0
    np.testing.assert_allclose(pa.load("m.npz").factors[1], matrix)
    frame.rename({"r3": "other"}).to_csv("b.csv")
    assert "missing: r3" in cli("fit", "labelled.npz", "-r", 2, "--fixed", "1=b.csv")[2]


def test_absent_measurements_need_the_absent_option(cli):
    cells = pd.DataFrame(np.argwhere(np.isfinite(hide_cells(X, 0.3))), columns=list("abc"))
    cells.assign(v=X[tuple(cells.to_numpy().T)]).to_csv("long.csv", index=False)
    table_options = "--modes", "a,b,c", "--value", "v"
    assert "--absent" in cli("fit", "long.csv", *table_options, "-r", 3)[2]
    options = "-r", 3, "--absent", "missing", "-o", "m.npz"
    assert cli("fit", "long.csv", *table_options, *options)[0] == 0
    assert pa.load("m.npz").relative_error(X) < 0.15
    assert cli("report", "m.npz", "--data", "long.csv", *table_options)[0] == 0
