"""One suite for every constraint, then each sub-problem against SciPy, then planted factors."""

import numpy as np
import pytest
from planted import (
    add_noise,
    compute_min_congruence,
    create_planted,
    hide_cells,
    reconstruct_tensor,
)
from scipy.linalg import block_diag, orthogonal_procrustes
from scipy.optimize import nnls

import polyadic as pa
from polyadic.constraints.composition import combine_constraints


class ZeroMean(pa.Constraint):
    """A user's constraint, written from the documented protocol."""

    sign_free = True

    def update(self, gram, rhs, previous):
        grams = np.broadcast_to(gram, (len(rhs), *gram.shape[-2:]))
        inverses = np.linalg.inv(grams)
        free = np.einsum("irs,is->ir", inverses, rhs)
        return free - inverses @ np.linalg.solve(inverses.sum(axis=0), free.sum(axis=0))


def is_unimodal(factor):
    steps = np.diff(factor, axis=0)
    return not ((np.cumsum(steps < -1e-12, axis=0) > 0) & (steps > 1e-12)).any()


def compute_roughness(factor):
    return np.linalg.norm(np.diff(factor, 2, axis=0))


def create_peaks(size, rank):
    centres = np.linspace(0.2, 0.8, rank)
    return np.exp(-(((np.linspace(0, 1, size)[:, None] - centres) / 0.12) ** 2))


def create_peaked_tensor(shape, noise=0.3, seed=0):
    factors = create_planted(shape, seed=seed, nonnegative=True)[1]
    factors[1] = create_peaks(shape[1], 3)
    return add_noise(reconstruct_tensor(factors), noise, seed), factors


#: Whether a factor shows its constraint, given the factor that was fitted without it.
HOLDS = {
    pa.NonNegative: lambda factor, free: factor.min() >= 0,
    pa.L1: lambda factor, free: (factor == 0).any(),
    pa.Smooth: lambda factor, free: compute_roughness(factor) < compute_roughness(free),
    pa.Unimodal: lambda factor, free: is_unimodal(factor),
    pa.Orthogonal: lambda factor, free: abs(factor.T @ factor - np.eye(3)).max() < 1e-10,
    pa.Proximal: lambda factor, free: factor.min() >= 0 and factor.max() <= 0.2,
    pa.Simplex: lambda factor, free: factor.min() >= 0 and abs(factor.sum(1) - 1).max() < 1e-12,
    ZeroMean: lambda factor, free: abs(factor.sum(axis=0)).max() < 1e-10,
}
BOX = pa.Proximal(lambda factor: factor.clip(0, 0.2))
SETS = [
    *([kind()] for kind in HOLDS if kind is not pa.Proximal),
    *([pa.NonNegative(), other()] for other in (pa.Smooth, pa.L1, pa.Unimodal)),
    [pa.NonNegative(), pa.Smooth(), pa.L1(), pa.Unimodal()],
    [pa.Orthogonal(), pa.Smooth()],
    [pa.Simplex(), pa.NonNegative()],
    [BOX],
    [BOX, pa.Smooth()],
]
every_set = pytest.mark.parametrize(
    "constraint_set",
    SETS,
    ids=["+".join(type(one).__name__ for one in constraint_set) for constraint_set in SETS],
)


def create_regression(per_row, size=9, rank=4):
    """Return each row's design matrix and data, and their normal equations."""
    rng = np.random.default_rng(0)
    designs = rng.standard_normal((size if per_row else 1, 15, rank)) + 0.5
    designs, data = np.broadcast_to(designs, (size, 15, rank)), rng.standard_normal((size, 15))
    grams = designs.transpose(0, 2, 1) @ designs
    return designs, data, grams if per_row else grams[0], np.einsum("ikr,ik->ir", designs, data)


@every_set
@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("shape", [(12, 40, 10), (30, 60, 25)])
def test_constraints_hold_on_return_and_still_fit(constraint_set, missing_fraction, shape):
    X = hide_cells(create_peaked_tensor(shape)[0], missing_fraction)
    model, free = pa.cp(X, 3, constraints={1: constraint_set}, max_sweeps=100), pa.cp(X, 3)
    for one in constraint_set:
        assert HOLDS[type(one)](model.factors[1], free.factors[1]), one
    assert model.report.relative_error == pytest.approx(model.relative_error(X), rel=1e-6)
    slack = 3 if isinstance(constraint_set[0], ZeroMean | pa.Simplex) else 1.1
    assert model.report.relative_error < slack * free.report.relative_error


@every_set
@pytest.mark.parametrize("per_row", [False, True])
def test_an_update_changes_none_of_its_arguments(constraint_set, per_row):
    arguments = (*create_regression(per_row)[2:], np.random.default_rng(1).random((9, 4)))
    before = [array.copy() for array in arguments]
    assert combine_constraints(constraint_set).update(*arguments).shape == (9, 4)
    assert all(map(np.array_equal, before, arguments, strict=False))


@pytest.mark.parametrize("kind", [pa.NonNegative, pa.L1, pa.Smooth, pa.Unimodal])
def test_moving_norm_to_another_mode_does_not_weaken_a_constraint(kind):
    gram, rhs = create_regression(False)[2:]
    moved = np.array([1e-3, 1, 50, 1e4])
    found = kind().solve(gram * np.outer(moved, moved), rhs * moved) * moved
    np.testing.assert_allclose(found, kind().solve(gram, rhs), atol=1e-7)


@pytest.mark.parametrize("per_row", [False, True])
def test_non_negative_against_nnls(per_row):
    designs, data, gram, rhs = create_regression(per_row)
    expected = [nnls(*pair)[0] for pair in zip(designs, data, strict=True)]
    np.testing.assert_allclose(pa.NonNegative().solve(gram, rhs), expected, atol=1e-9)


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("non_negative", [False, True])
def test_smooth_against_a_dense_solve(per_row, non_negative):
    designs, data, gram, rhs = create_regression(per_row)
    sizes = np.sqrt((designs**2).sum(axis=1).mean(axis=0))
    second = np.kron(np.diff(np.eye(9), 2, axis=0), np.diag(sizes))
    system = np.vstack([block_diag(*designs), np.sqrt(3) * second])
    target = np.concatenate([data.ravel(), np.zeros(len(second))])
    expected = (nnls if non_negative else np.linalg.lstsq)(system, target)[0]
    constraint = combine_constraints([pa.Smooth(3), *[pa.NonNegative()] * non_negative])
    np.testing.assert_allclose(constraint.solve(gram, rhs).ravel(), expected, atol=1e-8)


@pytest.mark.parametrize("per_row", [False, True])
def test_l1_meets_the_lassos_optimality_conditions(per_row):
    designs, data, gram, rhs = create_regression(per_row)
    factor = pa.L1(0.3).solve(gram, rhs)
    gradient = np.einsum("ikr,ik->ir", designs, data - np.einsum("ikr,ir->ik", designs, factor))
    gradient /= 0.3 * np.sqrt((factor**2).mean(axis=0)) * (designs**2).sum(axis=1).mean(axis=0)
    assert 0 < np.count_nonzero(factor) < factor.size
    assert abs(gradient).max() <= 1 + 1e-8
    np.testing.assert_allclose(gradient[factor != 0], np.sign(factor[factor != 0]), atol=1e-8)


def test_orthogonal_against_procrustes():
    designs, data, gram, rhs = create_regression(False, size=4)
    factor = pa.Orthogonal().update(gram, rhs, np.eye(4))
    expected = orthogonal_procrustes(designs[0], data.T)[0].T
    np.testing.assert_allclose(factor / np.linalg.norm(factor, axis=0), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("constraint", "draw"),
    [
        (pa.Smooth(), lambda rng: create_peaks(60, 3)),
        (pa.Unimodal(), lambda rng: create_peaks(60, 3)),
        (pa.NonNegative(), lambda rng: rng.standard_normal((60, 3)).clip(0)),
        (pa.L1(), lambda rng: rng.standard_normal((60, 3)) * (rng.random((60, 3)) < 0.2)),
        (pa.Orthogonal(), lambda rng: np.linalg.qr(rng.standard_normal((4, 3)))[0]),
    ],
)
def test_a_true_constraint_recovers_the_factor_better(constraint, draw):
    losses = np.zeros(2)
    for seed in range(6):
        truth = create_planted((10, 1, 9), seed=seed + 100)[1]
        truth[1] = draw(np.random.default_rng(seed))
        X = add_noise(reconstruct_tensor(truth), 0.4, seed)
        fits = [pa.cp(X, 3, constraints={1: one}) for one in (constraint, None)]
        losses += [1 - compute_min_congruence(model.factors[1:2], truth[1:2]) for model in fits]
    assert losses[0] < 0.9 * losses[1]


@pytest.mark.parametrize("modes", [[0], [2], [1, 2], [0, 1, 2]])
@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("shape", [(12, 11, 10), (50, 40, 30)])
def test_fixed_factors_come_back_bit_for_bit(modes, missing_fraction, shape):
    X, truth = create_planted(shape)
    model = pa.cp(
        hide_cells(X, missing_fraction), 3, constraints={k: pa.Fixed(truth[k]) for k in modes}
    )
    assert all(np.array_equal(model.factors[k], truth[k]) for k in modes)
    np.testing.assert_allclose(model.to_array(), X, atol=1e-6)


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({2: pa.Orthogonal()}, "mode 2: 11 columns of length 10"),
        ([pa.Orthogonal(), pa.NonNegative()], "cannot hold together"),
        ([pa.L1(), pa.L1()], "cannot hold together"),
        ({0: [pa.Fixed(-np.ones((12, 11))), pa.NonNegative()]}, "cannot hold together"),
        ({0: pa.Fixed(np.ones((12, 3)))}, r"needs shape \(12, 11\)"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_any_sweep(constraints, message):
    with pytest.raises(ValueError, match=message):
        pa.cp(
            create_planted()[0],
            11,
            constraints=constraints,
            callback=lambda *_: pytest.fail("swept"),
        )


@pytest.mark.parametrize("shape", [(12, 11, 10), (100, 90, 80)])
def test_non_negative_everywhere_recovers_the_planted_factors(shape):
    X, truth = create_planted(shape, noise=0.01, nonnegative=True)
    model = pa.cp(X, 3, constraints=pa.NonNegative())
    assert np.vstack([model.weights, *model.factors]).min() >= 0
    assert compute_min_congruence(model.factors, truth) > 0.995


@pytest.mark.parametrize("strength", [30, 1e3, 1e6])
def test_a_strong_smooth_with_non_negative_against_nnls(strength):
    data = add_noise(create_peaks(120, 1), 0.5)
    system = np.vstack([np.eye(120), np.sqrt(strength) * np.diff(np.eye(120), 2, axis=0)])
    expected = nnls(system, np.append(data, np.zeros(118)), maxiter=10_000)[0]
    found = combine_constraints([pa.NonNegative(), pa.Smooth(strength)]).solve(np.eye(1), data)
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize("other", [pa.NonNegative(), pa.Unimodal(), pa.L1(), BOX])
@pytest.mark.parametrize(("strength", "missing_fraction"), [(100, 0), (1e4, 0.3)])
def test_a_true_constraint_keeps_the_error_of_a_strong_smooth(other, strength, missing_fraction):
    X, ends = (
        hide_cells(create_peaked_tensor((12, 150, 10))[0], missing_fraction),
        dict.fromkeys((0, 2), pa.NonNegative()),
    )
    alone, both = (
        pa.cp(X, 3, constraints={**ends, 1: [pa.Smooth(strength), *more]}) for more in ([], [other])
    )
    assert both.relative_error(X) < 1.05 * alone.relative_error(X)


def test_a_penalty_does_not_introduce_negative_weights():
    X = -create_planted(nonnegative=True)[0]
    assert not pa.cp(X, 3, constraints=[pa.NonNegative(), pa.L1()]).to_array().any()


@pytest.mark.parametrize("seed", range(3))
def test_smooth_takes_the_singular_grams_of_float32_data_with_missing_cells(seed):
    X = np.ones((12, 11, 10, 9, 8), np.float32)
    X[0] = np.nan
    with pytest.warns(pa.FitWarning, match="no observed cell"):
        model = pa.cp(X, 3, constraints=pa.Smooth(), seed=seed)
    np.testing.assert_allclose(model.to_array()[1:], 1, atol=1e-3)


@pytest.mark.parametrize("unit", [1e-200, 1e-12, 1e200])
@pytest.mark.parametrize("constraint", [pa.NonNegative(), pa.Unimodal()])
def test_a_start_may_be_in_other_units_than_the_data(unit, constraint):
    X, truth = create_peaked_tensor((12, 40, 10))
    model = pa.cp(X * unit, 3, constraints={1: constraint}, init=(None, truth), max_sweeps=3, tol=0)
    assert model.relative_error(X * unit) < np.linalg.norm(
        X - reconstruct_tensor(truth)
    ) / np.linalg.norm(X)
