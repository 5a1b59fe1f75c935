"""``polyadic rank`` and ``report`` give the same results on a device and on a cluster."""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import polyadic as pa


@pytest.fixture(params=["device", "scheduler"])
def device_options(request):
    if request.param == "device":
        pytest.importorskip("torch")
        return "--device", "cpu"
    return "--scheduler", request.getfixturevalue("cluster").scheduler.address


def test_rank_names_the_saved_model(cli, tmp_path):
    rng = np.random.default_rng(0)
    np.save(data := tmp_path / "X.npy", np.einsum("i,j,k->ijk", *rng.random((3, 6))))
    status, out, _ = cli("rank", data, "--max-rank", 1, "-o", model := tmp_path / "model.npz")
    assert (status, out.splitlines()[-1]) == (0, f"saved {model}")


def test_rank_and_report(cli, tmp_path, device_options):
    rng = np.random.default_rng(0)
    X = np.einsum("ir,jr,kr->ijk", *(rng.standard_normal((n, 2)) for n in (14, 12, 10)))
    X += 0.02 * rng.standard_normal(X.shape)
    X[5] += 0.1 * rng.standard_normal(X.shape[1:])
    np.save(data := tmp_path / "X.npy", X)
    model, page = tmp_path / "model.npz", tmp_path / "model.html"

    options = "--json", "--max-rank", 2, "--starts", 2, "-o", model
    status, out, error = cli("rank", data, *options, *device_options)
    assert (status, error, json.loads(out)["rank"]) == (0, "", 2)
    assert_allclose(pa.load(model).weights, pa.cp(X, 2).weights, rtol=1e-4)

    def get_tables(*options):
        assert cli("report", model, "--data", data, *options)[0] == 0
        return re.findall("<table>.*?</table>", page.read_text("utf-8"))

    actual = get_tables(*device_options)
    assert actual == get_tables()
    assert "<td>5</td>" in actual[-1]
