"""``polyadic info``."""

import numpy as np
import pytest
from scipy.io import savemat

import polyadic as pa


def test_info_on_data(tmp_path, cli):
    X = np.arange(200).reshape(2, 4, 25) % 10
    savemat(path := tmp_path / "x.mat", {"X": X, "Y": X, "who": np.array(["a\x1b[2J", "[red]"])})
    status, out, _ = cli("info", path)
    assert status == 0
    assert "X (2x4x25), Y (2x4x25)" in out
    assert "--variable" in out
    out = cli("info", path, "--variable", "Y", "--missing", "0")[1]
    for expected in ("2 x 4 x 25", "a [2J, [red]", "10.0% of the cells", "1 to 9", "1.6 kB"):
        assert expected in out


def test_info_shows_the_encoding(tmp_path, cli):
    np.arange(8, dtype="<i2").tofile(tmp_path / "x.img")
    (tmp_path / "x.hdr").write_text(
        "ENVI\nsamples = 2\nlines = 2\nbands = 2\ndata type = 2\ninterleave = bip\n"
        "data ignore value = 2\ndata gain values = {0.5, 3}\nbbl = {1, 0}"
    )
    out = cli("info", tmp_path / "x.hdr")[1]
    for expected in ("no data 2", "scale 0.5, 3", "1 bad bands, read as missing: 1", "0 to 3,"):
        assert expected in out


def test_info_on_events_reports_dropped_rows(tmp_path, cli):
    (path := tmp_path / "e.csv").write_text("t,id\n0,a\n7200,b\n5,\n")
    _, out, err = cli("info", path, "--modes", "id", "--time", "t", "--every", "1h")
    assert "3 x 2, sparse" in out
    assert err == "warning: dropped 1 of 3 rows: 1 with no id\n"
    assert "--every does not apply" in cli("info", path, "--every", "1h")[2]


def test_unknown_binary_format_gives_a_one_line_error(tmp_path, cli):
    (path := tmp_path / "x.bin").write_bytes(bytes(range(256))[::-1])
    assert cli("info", path)[2].count("\n") == 1


def test_info_on_a_model_and_a_checkpoint(tmp_path, cli):
    pa.CPModel(None, [np.eye(2)] * 2).save(tmp_path / "m.npz")
    assert "rank 2" in cli("info", tmp_path / "m.npz")[1]
    with pytest.raises(ValueError, match="saved model"):
        pa.read(tmp_path / "m.npz")
    tracker = pa.OnlineCP(2)
    tracker.update(np.ones((3, 4)))
    tracker.save(tmp_path / "t.npz")
    assert "OnlineCP" in cli("info", tmp_path / "t.npz")[1]
    with pytest.raises(ValueError, match="saved model"):
        pa.read(tmp_path / "t.npz")
