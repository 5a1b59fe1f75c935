"""Complex data, against planted models, naive arithmetic and TensorLy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from planted import (
    add_noise,
    compute_min_congruence,
    create_planted,
    draw_normal,
    hide_cells,
    reconstruct_tensor,
)

import polyadic as pa


def create_complex(shape=(12, 11, 10), rank=3, noise=0.05, seed=0):
    return create_planted(shape, rank, noise, seed, dtype=complex)


def compute_error(X, estimate):
    return np.linalg.norm((X - estimate)[X == X]) / np.linalg.norm(X[X == X])


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("missing_fraction", [0, 0.3, 0.8])
@pytest.mark.parametrize(("shape", "rank"), [((14, 13, 12), 3), ((60, 50, 40), 5), ((9,) * 4, 2)])
def test_planted_model_is_recovered(shape, rank, missing_fraction, dtype):
    X, truth = create_complex(shape, rank)
    X = hide_cells(X, missing_fraction).astype(dtype)
    model = pa.cp(X, rank)
    assert compute_min_congruence(model.factors, truth) > 0.99
    assert (model.to_array().dtype, model.weights.dtype) == (dtype, X.real.dtype)
    error = compute_error(X, reconstruct_tensor(model.factors, model.weights))
    assert_allclose([model.report.relative_error, model.relative_error(X)], error, rtol=1e-3)
    assert_allclose(sum(model.report.explained_variance), 1 - error**2, rtol=1e-4)
    assert not model.report.notes


def test_exact_data_and_matrices():
    X, _ = create_complex(noise=0)
    assert pa.cp(X, 3).report.relative_error < 1e-12
    assert pa.cp(X, 5).report.spare == (3, 4)
    for shape in [(9, 30), (300, 8), (1100, 1050)]:
        matrix, _ = create_complex(shape, 3, 0.1)
        assert_allclose(pa.cp(matrix, 3).weights, np.linalg.svdvals(matrix)[:3])


def test_als_agrees_with_tensorly():
    tensorly = pytest.importorskip("tensorly")
    from tensorly.decomposition import parafac

    X, _ = create_complex(noise=0.3)
    start = np.ones(3), create_complex(seed=5)[1]
    model = pa.cp(X, 3, init=start, method="als", max_sweeps=4, tol=0)
    expected = parafac(X, 3, init=tensorly.cp_tensor.CPTensor(start), n_iter_max=4, tol=0)
    assert_allclose(model.to_array(), tensorly.cp_to_tensor(expected), atol=1e-9)
    assert_allclose(tensorly.cp_to_tensor(model.to_tensorly()), model.to_array())
    assert pa.factor_match_score(expected, model) == pytest.approx(1)


@given(st.permutations(range(3)), st.sampled_from([1e-150, 1.0, 1e150]), st.floats(-3, 3))
def test_fit_is_invariant_to_mode_order_scale_and_phase(order, scale, angle):
    X, multiplier = create_complex()[0], scale * np.exp(1j * angle)
    expected = pa.cp(X, 3, tol=1e-12)
    model = pa.cp((multiplier * X).transpose(order), 3, tol=1e-12)
    assert_allclose(model.to_array() / multiplier, expected.to_array().transpose(order), atol=1e-4)
    for factor, mode in zip(model.factors[1:], order[1:], strict=True):
        if mode:  # The first mode absorbs the phases.
            assert_allclose(factor, expected.factors[mode], atol=1e-5)


def test_first_antenna_is_the_phase_reference():
    frequencies = np.array([0.3, 1.1, -2.0])
    steering = [np.exp(1j * np.outer(np.arange(n), frequencies * n / 10)) for n in (10, 12)]
    signals = draw_normal(np.random.default_rng(0), (40, 3), complex) * [3, 2, 1]
    model = pa.cp(add_noise(reconstruct_tensor([signals, *steering]), 0.02), 3)
    assert_allclose(model.factors[1] * np.sqrt(10), steering[0], atol=0.03)


@given(st.sampled_from([None, 0]), st.sampled_from([None, 1]), st.sampled_from([0, 0.2]))
def test_saved_model_reproduces_its_data(tmp_path_factory, center, scale, missing_fraction):
    X = hide_cells(create_complex(noise=0.01)[0] + (center == 0) * (5 - 3j), missing_fraction)
    model = pa.cp(X, 3, center=center, scale=scale)
    model.save(path := tmp_path_factory.mktemp("complex") / "model.npz")
    loaded = pa.load(path)
    assert_array_equal(loaded.to_array(), model.to_array())
    assert compute_error(X, loaded.to_array()) < 0.01
    assert_allclose(loaded.transform(X), model.factors[0], atol=1e-3)


def test_corcondia_and_outliers_match_naive_formulas():
    X, _ = create_complex((30, 7, 6), 2, 0.2)
    X[17] += draw_normal(np.random.default_rng(1), (7, 6), complex) * 2
    for data in (X, hide_cells(X, 0.1)):
        model = pa.cp(data, 2)
        weights, (A, B, C) = model
        filled = np.where(np.isnan(data), model.to_array(), data)
        core = np.einsum("ijk,ri,sj,tk->rst", filled, *map(np.linalg.pinv, (A * weights, B, C)))
        core[range(2), range(2), range(2)] -= 1
        assert_allclose(pa.corcondia(data, model), 100 - 50 * np.linalg.norm(core) ** 2)
        result = pa.outliers(data, model)
        assert_allclose(result.leverage, np.diag(A @ np.linalg.pinv(A)).real)
        assert_allclose(result.residual**2, np.nanmean(abs(data - model.to_array()) ** 2, (1, 2)))
        assert list(np.flatnonzero(pa.score_samples(data, model).is_flagged)) == [17]


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_rank_is_selected(missing_fraction):
    X = hide_cells(create_complex((16, 15, 14), noise=0.3)[0], missing_fraction)
    assert pa.select_rank(X).rank == 3
    assert pa.split_half(X, 3).score > 0.97
    assert pa.select_rank(draw_normal(np.random.default_rng(0), X.shape, complex)).rank is None


def test_align_rotates_phases():
    factors = create_complex()[1]
    phases = np.exp(1j * np.random.default_rng(0).uniform(-3, 3, (2, 3)))
    phases = [*phases, 1 / phases.prod(axis=0)]
    rotated = [(factor * phase)[:, ::-1] for factor, phase in zip(factors, phases, strict=True)]
    assert_allclose(
        np.vstack(pa.align((None, rotated), (None, factors)).factors), np.vstack(factors)
    )
    weights = np.array([2j, -1, 1 + 1j])
    assert_allclose(pa.CPModel(weights, factors).to_array(), reconstruct_tensor(factors, weights))


@pytest.mark.parametrize("shape", [(12, 11, 10), (50, 45, 40)])
def test_fixed_factor(shape):
    X, truth = create_complex(shape)
    model = pa.cp(X, 3, constraints={1: pa.Fixed(truth[1])})
    assert_array_equal(model.factors[1], truth[1])
    assert compute_error(X, model.to_array()) < 0.05


def test_real_and_complex_arguments_mix():
    X, truth = create_complex(noise=0)
    model, real = pa.cp(X, 3), pa.cp(X.real, 6)
    assert_allclose(model.relative_error(X.real), compute_error(X.real, model.to_array()))
    assert_allclose(real.relative_error(X), compute_error(X, real.to_array()))
    assert_allclose(model.transform(X.real) + 1j * model.transform(X.imag), model.factors[0])
    assert_allclose(real.transform(1j * X.real), 1j * real.transform(X.real), atol=1e-9)
    assert pa.cp(X, 3, init=(None, [f.real for f in truth])).report.relative_error < 1e-6


def test_cell_weights_suppress_noisy_cells():
    clean, rng = create_complex((20, 18, 16), noise=0)[0], np.random.default_rng(0)
    deviations = np.where(rng.random(clean.shape) < 0.5, 0.1, 3)
    X = hide_cells(clean + deviations * draw_normal(rng, clean.shape, complex), 0.1)
    weights = deviations**-2
    model, plain = pa.cp(X, 3, cell_weights=weights), pa.cp(X, 3)
    assert compute_error(clean, model.to_array()) < compute_error(clean, plain.to_array()) / 10
    expected = np.nansum(weights * abs(X - model.to_array()) ** 2)
    assert_allclose(
        [model.report.deviance, model.compute_deviance(X, cell_weights=weights)], expected
    )
    assert_allclose(model.report.relative_error, compute_error(X, model.to_array()))
    assert_allclose(model.transform(X, cell_weights=weights), model.factors[0], atol=1e-3)


REFUSED_CALLS = {
    "nonnegative": lambda X: pa.cp(X, 2, constraints=pa.NonNegative()),
    "smooth": lambda X: pa.select_rank(X, constraints={1: pa.Smooth(1.0)}),
    "poisson": lambda X: pa.cp(X, 2, loss="poisson"),
    "huber": lambda X: pa.select_rank(X, loss="huber"),
    "weights": lambda X: pa.cp(abs(X), 2, cell_weights=X),
    "weighted scan": lambda X: pa.select_rank(X, cell_weights=abs(X)),
    "init": lambda X: pa.cp(X.real, 2, init=pa.cp(X, 2)),
    "fixed": lambda X: pa.cp(X.real, 2, constraints={0: pa.Fixed(X[:, 0, :2])}),
    "scores": lambda X: pa.cp(abs(X), 1, constraints=pa.NonNegative()).transform(X),
    "poisson scores": lambda X: pa.cp(abs(X), 1, loss="poisson").transform(X),
    "bootstrap": lambda X: pa.bootstrap_factors(X, pa.cp(X, 2)),
    "associations": lambda X: pa.compute_associations(pa.cp(X, 2)),
    "pyttb": lambda X: pa.cp(X, 2).to_pyttb(),
    "impute": lambda X: pa.impute_missing(hide_cells(X, 0.1)),
    "parafac2": lambda X: pa.fit_parafac2(list(X), 2),
    "denoise": lambda X: pa.denoise(X),
}


@pytest.mark.parametrize("name", REFUSED_CALLS)
def test_real_only_features_refuse_complex_values(name):
    with pytest.raises((TypeError, ValueError), match="complex"):
        REFUSED_CALLS[name](create_complex()[0])
