import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from planted import create_planted, hide_cells, reconstruct_tensor

import polyadic as pa
from polyadic.model.labels import Labels


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("skip_mode", [None, 1])
def test_factor_match_score_agrees_with_tlviz(weighted, skip_mode):
    peer = pytest.importorskip("tlviz.factor_tools")
    if weighted and skip_mode:
        skip_mode = None  # TLViz leaves a skipped mode's norms out of the weights.
    one, other = ((np.arange(1.0, 5), create_planted(rank=4, seed=seed)[1]) for seed in (0, 1))
    expected = peer.factor_match_score(one, other, consider_weights=weighted, skip_mode=skip_mode)
    actual = pa.factor_match_score(one, other, weighted=weighted, skip_mode=skip_mode)
    assert actual == pytest.approx(expected)


@given(st.integers(0, 99), st.integers(2, 4))
def test_align_undoes_a_shuffle(seed, order):
    X, factors = create_planted((7,) * order, 4, seed=seed)
    rng = np.random.default_rng(seed)
    signs, shuffle = rng.choice([-1.0, 1.0], (order, 4)), rng.permutation(4)
    signs[-1] = signs[:-1].prod(axis=0)
    shuffled = (None, [(f * sign)[:, shuffle] for f, sign in zip(factors, signs, strict=True)])
    aligned = pa.align(shuffled, (None, factors))
    np.testing.assert_allclose(np.array(aligned.factors), np.array(factors))
    np.testing.assert_allclose(aligned.to_array(), X)


def test_align_keeps_the_tensor_and_puts_extra_components_last():
    X, (A, B, C) = create_planted(rank=4)
    reference = (None, [-A[:, [3, 1]], B[:, [3, 1]], C[:, [3, 1]]])
    aligned = pa.align((None, [A, B, C]), reference)
    np.testing.assert_allclose(aligned.to_array(), X)
    np.testing.assert_allclose(abs(aligned.factors[0]), abs(A[:, [3, 1, 0, 2]]))
    assert pa.factor_match_score(aligned, reference) == pytest.approx(1)


def test_align_keeps_constrained_signs():
    model = pa.cp(create_planted(nonnegative=True)[0], 3, constraints=pa.NonNegative())
    A, B, C = model.factors
    assert min(factor.min() for factor in pa.align(model, (None, [-A, -B, C])).factors) >= 0


@pytest.mark.parametrize("unit", [1e-250, 1e-90, 1e90, 1e250])
def test_the_match_ignores_scale_and_a_zero_column_matches_nothing(unit):
    A, B, C = create_planted()[1]
    model = (None, [A * unit, B, C])
    assert pa.factor_match_score(model, model) == pytest.approx(1)
    assert pa.factor_match_score(model, (None, [A * [1, 0, 1], B, C])) == pytest.approx(2 / 3)


def test_models_of_different_shapes_need_skip_mode():
    A, B, C = create_planted()[1]
    with pytest.raises(ValueError, match="skip_mode"):
        pa.factor_match_score((None, [A, B, C]), (None, [A[:5], B, C]))
    score = pa.factor_match_score((None, [A, B, C]), (None, [A[:5], B, C]), skip_mode=0)
    assert score == pytest.approx(1)


@pytest.mark.parametrize("missing", [0, 0.2])
def test_split_half_reproduces_real_components_only(missing):
    X = hide_cells(create_planted((12, 31, 10), 2, noise=0.1)[0], missing)
    X = xr.DataArray(X, dims=["a", "sample", "c"], coords={"sample": 100 + np.arange(31)})
    halves = pa.split_half(X, 3, "sample", n_starts=1)
    assert halves.scores[:2].min() > 0.99
    assert halves.scores[2] < 0.7
    assert sorted(np.concatenate(halves.rows)) == list(range(31))
    np.testing.assert_array_equal(halves.models[1].labels.coords[1], 100 + halves.rows[1])


def test_split_half_scores_zero_for_spare_components():
    halves = pa.split_half(create_planted((20, 11, 10), 2)[0], 4)
    np.testing.assert_allclose(halves.scores, [1, 1, 0, 0], atol=1e-6)
    assert "components 2, 3 are spare" in repr(halves)


def test_split_half_scores_zero_for_degenerate_components():
    (a, b), (c, d), (e, f) = (factor.T for factor in create_planted(rank=2)[1])
    X = reconstruct_tensor([np.stack(c, axis=1) for c in ((a, a, b), (c, d, c), (f, e, e))])
    halves = pa.split_half(X, 2, n_starts=1)
    assert (halves.score, "degenerate" in halves.notes[0]) == (0, True)


def test_split_half_refuses_invalid_input():
    X, factors = create_planted()
    with pytest.raises(ValueError, match="one sample"):
        pa.split_half(X[:1], 1)
    with pytest.raises(ValueError, match="Fixed"):
        pa.split_half(X, 3, constraints={0: pa.Fixed(factors[0])})


@given(st.integers(0, 2), st.sampled_from([0, 0.3]), st.sampled_from([1, 1e-200, 1e200]))
def test_leverage_and_residual_agree_with_their_definitions(mode, missing, unit):
    X, factors = create_planted(noise=0.2)
    X, A = hide_cells(X, missing), factors[mode]
    actual = pa.outliers(X * unit, (np.full(3, unit), factors), mode)
    squares = np.moveaxis(X - reconstruct_tensor(factors), mode, 0) ** 2
    np.testing.assert_allclose(actual.residual / unit, np.nanmean(squares, axis=(1, 2)) ** 0.5)
    np.testing.assert_allclose(actual.leverage, np.diag(A @ np.linalg.inv(A.T @ A) @ A.T))


def test_both_kinds_of_outlier_are_found_and_named():
    X = create_planted((60, 11, 10), 2, nonnegative=True)[0]
    X[7] *= 12
    X += np.random.default_rng(0).normal(0, 0.05, X.shape)
    X[31] += np.random.default_rng(1).normal(0, 0.3, X.shape[1:])
    X[40] = np.nan
    X = xr.DataArray(X, dims=["sample", "b", "c"], coords={"sample": [f"s{k}" for k in range(60)]})
    actual = pa.outliers(X, pa.cp(X, 2), "sample")
    assert set(actual.flagged[:2]) == {7, 31}
    assert np.isnan(actual.residual[40])
    assert 40 not in actual.flagged
    assert "s31" in repr(actual)


def test_rounding_error_is_not_an_outlier():
    X, factors = create_planted((200, 5, 6), 2)
    actual = pa.outliers(X, (None, factors))
    assert (actual.residual < actual.residual_limit).all()


@pytest.mark.parametrize("compare", [pa.factor_match_score, pa.align])
def test_models_with_other_labels_are_not_compared_by_position(compare):
    factors = [np.random.default_rng(0).random((3, 2))] * 3
    first, second = (
        pa.CPModel([2, 1], factors, labels=Labels(("id", "y", "z"), (np.array(ids), None, None)))
        for ids in ([1, 2, 3], [4, 2, 1])
    )
    with pytest.raises(ValueError, match="different labels in id"):
        compare(first, second)
    assert pa.factor_match_score(first, second, skip_mode="id") == pytest.approx(1)


def test_diagnostics_use_the_absent_option_of_the_model(cli, tmp_path):
    rng = np.random.default_rng(0)
    X = np.einsum("ir,jr,kr->ijk", *(rng.standard_normal((n, 2)) for n in (12, 11, 10)))
    X += 0.01 * rng.standard_normal(X.shape)
    observed = rng.random(X.shape) < 0.7
    data, saved = tmp_path / "X.tns", tmp_path / "model.npz"
    np.savetxt(data, np.c_[np.argwhere(observed) + 1, X[observed]], "%d %d %d %.17g")
    assert cli("rank", data, "--absent", "missing", "--max-rank", 2, "-o", saved)[0] == 0
    sparse, model, incomplete = pa.read(data), pa.load(saved), np.where(observed, X, np.nan)
    assert pa.corcondia(sparse, model) == pytest.approx(pa.corcondia(incomplete, model))
    assert pa.outliers(sparse, model).residual == pytest.approx(
        pa.outliers(incomplete, model).residual
    )
    assert pa.align(model, model).relative_error(sparse) < 0.02
    assert {half.absent for half in pa.split_half(sparse, 2, absent="missing").models} == {
        "missing"
    }
    assert cli("report", saved, "--data", data)[0] == 0
    assert f"{1 - observed.mean():.1%} of the cells" in saved.with_suffix(".html").read_text(
        "utf-8"
    )


@pytest.mark.parametrize("diagnose", [pa.corcondia, pa.outliers])
def test_data_with_other_labels_is_refused(diagnose):
    X = xr.DataArray(create_planted(noise=0.1)[0], {"id": np.arange(12)}, ("id", "b", "c"))
    with pytest.raises(ValueError, match=r"labels (in|of) id"):
        diagnose(X.assign_coords(id=X["id"] + 1), pa.cp(X, 3))
