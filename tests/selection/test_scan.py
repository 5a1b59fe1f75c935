import json
import warnings

import numpy as np
import pytest
import scipy.io
import xarray as xr
from planted import (
    add_noise,
    compute_min_congruence,
    create_planted,
    hide_cells,
    reconstruct_tensor,
)

import polyadic as pa
from polyadic.selection.rank_criteria import RankEvaluation, recommend_rank
from polyadic.selection.table import Row


def test_amino_acids_have_three_components(shared):
    X = scipy.io.loadmat(shared / "data" / "claus.mat")["X"]
    scan = pa.select_rank(X)
    assert (scan.rank, scan.clear) == (3, True)
    assert len(scan.table) < 8
    errors = [row.error for row in scan.table[:3]]
    assert errors == pytest.approx([0.596741, 0.363683, 0.025049], abs=2e-6)
    assert scan.table[2].corcondia == pytest.approx(99.85, abs=0.01)
    assert pa.select_rank(X, range(1, 9), seed=1).rank == 3


@pytest.mark.parametrize(
    ("shape", "rank"),
    [((12, 11, 10), 1), ((12, 11, 10), 3), ((6, 6, 6), 7), ((3, 9, 8), 5), ((20, 15), 4)],
)
def test_noise_free_data_gives_the_smallest_exact_rank(shape, rank):
    scan = pa.select_rank(create_planted(shape, rank)[0])
    assert scan.rank == scan.table[-1].rank == rank
    assert "exactly" in scan.reason


@pytest.mark.parametrize(
    ("shape", "rank", "missing"),
    [((12, 11, 10), 3, 0), ((12, 11, 10), 3, 0.3), ((8, 7, 6, 5), 4, 0), ((60, 50), 3, 0)],
)
def test_noisy_data_gives_the_planted_rank_and_stops(shape, rank, missing):
    scan = pa.select_rank(
        hide_cells(create_planted(shape, rank, noise=0.2)[0], missing), n_starts=3
    )
    assert (scan.rank, scan.clear) == (rank, True)
    assert scan.model is scan.models[rank]
    assert missing or len(shape) == 2 or len(scan.table) == rank + 2


def test_the_scan_continues_past_rank_ten():
    assert pa.select_rank(create_planted((20, 20, 20), 13, noise=0.05)[0], n_starts=2).rank == 13


def test_a_weak_component_is_kept_beyond_an_elbow():
    factors = create_planted((20, 20, 20), 4)[1]
    assert (
        pa.select_rank(
            add_noise(reconstruct_tensor(factors, np.array([1, 1, 0.02, 0.02])), 0.01)
        ).rank
        == 4
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "draw", ["standard_normal", "laplace", "standard_cauchy", "random", "poisson"]
)
def test_pure_noise_has_no_structure(draw, seed):
    X = getattr(np.random.default_rng(seed), draw)(size=(12, 11, 10))
    scan = pa.select_rank(X, n_starts=2)
    assert (scan.rank, scan.model, scan.clear) == (None, None, False)
    assert "no structure found" in scan.reason.lower()


def test_one_weak_component_on_a_constant_is_structure():
    rng = np.random.default_rng(0)
    X = reconstruct_tensor([1 + 0.1 * rng.standard_normal((size, 1)) for size in (12, 11, 10)])
    assert pa.select_rank(add_noise(X, 0.3), n_starts=2).rank == 1


def test_centring_and_scaling_are_as_in_cp():
    X = create_planted(rank=2, noise=0.05)[0] * np.logspace(0, 4, 10) + np.arange(110).reshape(
        11, 10
    )
    scan = pa.select_rank(X, center=0, scale=2, n_starts=2)
    assert scan.rank == 2
    expected = pa.cp(X, 2, center=0, scale=2).to_array()
    assert np.linalg.norm(scan.model.to_array() - expected) < 1e-3 * np.linalg.norm(expected)
    assert pa.split_half(X, 2, center=0, scale=2).score > 0.99


def test_one_rank_that_only_held_out_cells_reject_is_not_decisive():
    def recommend_from_flags(*adds_structure):
        flags = {"is_exact": False, "is_constant": False, "exceeds_noise": True, "slope": 0.1}
        flags |= {"is_reproducible": True, "is_sound": True}
        rows = (Row(k + 1, 0.9**k, 0.9**k, 100.0, 1.0, False) for k in range(len(adds_structure)))
        return recommend_rank(
            [
                RankEvaluation(
                    row, None, (), range(row.rank), is_significant=a, adds_structure=a, **flags
                )
                for row, a in zip(rows, adds_structure, strict=True)
            ]
        )

    assert not recommend_from_flags(True, True, True, False).is_clear
    trial, reason, clear, _ = recommend_from_flags(True, True, True, False, False)
    assert (trial.row.rank, clear, "held-out" in reason) == (3, True, True)


def test_held_out_error_does_not_reward_components_that_fit_noise():
    X = np.random.default_rng(0).standard_normal((20, 20, 20))
    errors = [row.held_out_error for row in pa.select_rank(X, range(1, 5), n_starts=1).table]
    assert min(errors) > 1


def test_degeneracy_agrees_with_cp_on_serology_data():
    X = np.asarray(pytest.importorskip("tensorly.datasets").load_covid19_serology().tensor)
    table = pa.select_rank(X, range(1, 8)).table
    with warnings.catch_warnings(action="ignore", category=pa.FitWarning):
        expected = [bool(pa.cp(X, row.rank).report.degenerate) for row in table]
    assert [row.degenerate for row in table] == expected
    assert any(expected)


def test_auto_rank_refuses_a_zero_tensor():
    with pytest.raises(ValueError, match="No structure found"):
        pa.cp(np.zeros((4, 5, 6)), "auto")


def test_interacting_components_have_no_clear_rank():
    rng = np.random.default_rng(0)
    decay = 1 / np.arange(1, 16)
    X = np.einsum("ijk,i,j,k->ijk", rng.standard_normal((15, 15, 15)), decay, decay, decay)
    bases = [np.linalg.qr(rng.standard_normal((20, 15)))[0] for _ in range(3)]
    scan = pa.select_rank(np.einsum("ijk,ai,bj,ck->abc", X, *bases, optimize=True), n_starts=2)
    assert not scan.clear
    assert scan.reason.startswith("No clear rank")


def test_the_table_describes_the_models():
    X = create_planted((20, 18, 16), 2, noise=0.5)[0]
    scan = pa.select_rank(X, [6, 2, 1])
    assert [row.rank for row in scan.table] == list(scan.models) == [1, 2, 6]
    for row in scan.table:
        model = scan.models[row.rank]
        assert row.error == pytest.approx(np.linalg.norm(X - model.to_array()) / np.linalg.norm(X))
        assert row.corcondia == pytest.approx(pa.corcondia(X, model))
    under, right, over = scan.table
    assert over.error < right.error
    assert right.held_out_error < over.held_out_error < under.held_out_error
    assert over.agreement < 0.9 < right.agreement


def test_degeneracy_is_reported():
    (a, b), (c, d), (e, f) = (factor.T for factor in create_planted(rank=2)[1])
    X = reconstruct_tensor(
        [np.stack(columns, axis=1) for columns in ((a, a, b), (c, d, c), (f, e, e))]
    )
    assert [row.degenerate for row in pa.select_rank(X, [1, 2]).table] == [False, True]


@pytest.mark.parametrize("unit", [1e-200, 1e-12, 1e200])
def test_units_do_not_matter(unit):
    X = create_planted(noise=0.1)[0]
    plain, scaled = (np.array(pa.select_rank(Y, [2, 3]).table) for Y in (X, X * unit))
    np.testing.assert_allclose(scaled, plain, rtol=1e-3)


def test_float32_stays_float32():
    scan = pa.select_rank(create_planted()[0].astype(np.float32))
    assert (scan.rank, scan.model.weights.dtype) == (3, np.float32)


def test_constraints_and_labels_reach_the_models():
    X, factors = create_planted(noise=0.05, nonnegative=True)
    scan = pa.select_rank(xr.DataArray(X, dims=list("abc")), constraints={"b": pa.NonNegative()})
    assert scan.rank == 3
    assert min(model.factor("b").min() for model in scan.models.values()) >= 0
    assert compute_min_congruence(scan.model.factors, factors) > 0.99


def test_an_orthogonal_mode_bounds_the_scan():
    scan = pa.select_rank(create_planted((3, 11, 10), 6)[0], constraints={0: pa.Orthogonal()})
    assert scan.table[-1].rank == 3


@pytest.mark.parametrize("absent", ["zero", "missing"])
def test_sparse_data(absent):
    rng = np.random.default_rng(0)
    X, factors = create_planted((40, 30, 20), 3, noise=0.1)
    kept = rng.random(X.shape) < 0.3
    if absent == "zero":
        X = rng.poisson(
            20 * reconstruct_tensor([abs(f) * (rng.random(f.shape) < 0.4) for f in factors])
        )
        kept = X > 0
    sparse = pa.SparseTensor(np.array(kept.nonzero()), X[kept], X.shape)
    assert pa.select_rank(sparse, absent=absent, n_starts=2).rank == 3


def test_auto_rank():
    X, factors = create_planted(noise=0.05)
    assert compute_min_congruence(pa.cp(X, "auto").factors, factors) > 0.99


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 5}, "range"),
        ({"ranks": []}, "empty"),
        ({"ranks": [0, 1]}, "from 1"),
        ({"ranks": [2.5]}, "whole number"),
        ({"ranks": range(1, 10**12)}, "5000"),
        ({"n_starts": 0}, "n_starts"),
        ({"constraints": {0: pa.Fixed(np.ones((12, 2)))}}, "Fixed"),
        ({"mask": np.zeros((12, 11, 10), bool)}, "missing"),
    ],
)
def test_invalid_input_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pa.select_rank(create_planted()[0], **options)


def test_command(cli, tmp_path):
    data, saved, figure = (tmp_path / name for name in ("x.npy", "m.npz", "scan.png"))
    np.save(data, create_planted(noise=0.1)[0])
    status, out, _ = cli("rank", data, "-o", saved, "--figure", figure)
    assert (status, pa.load(saved).rank) == (0, 3)
    assert "Rank 3 is" in out
    assert figure.read_bytes().startswith(b"\x89PNG")
    result = json.loads(cli("rank", data, "--json", "--max-rank", 7, "--starts", 1)[1])
    assert (result["rank"], len(result["table"]), result["table"][0]["agreement"]) == (3, 7, None)
    cli("rank", data, "--center", 0, "--max-rank", 1, "-o", saved)
    assert pa.load(saved).preprocessing is not None
    for invalid in (["-o", data], ["--figure", tmp_path / "scan.txt"]):
        status, out, err = cli("rank", data, *invalid)
        assert (status, out, len(err.splitlines())) == (1, "", 1)
