"""Each fast contraction and solve against its plain definition."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planted import compute_naive_mttkrp, reconstruct_tensor
from scipy.optimize import isotonic_regression

import polyadic as pa
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.sweeps.als import AlsSweeper
from polyadic.batch.sweeps.compiled import CompiledSweeper
from polyadic.constraints.base import Unconstrained
from polyadic.constraints.composition import combine_constraints
from polyadic.constraints.kernels.isotonic import project_unimodal_rows
from polyadic.kernels.compiled.thin import compute_thin_product
from polyadic.kernels.contract import compute_mode_products, reconstruct_array
from polyadic.kernels.products import enable_compiled_passes, multiply_matrices
from polyadic.kernels.solve import solve_normal_equations
from polyadic.kernels.threads import single_blas_thread
from polyadic.tensors.dense import DenseTensor
from polyadic.tensors.tucker import CoreTensor, TuckerTensor

shapes = st.lists(st.integers(1, 7), min_size=2, max_size=6)
seeds = st.integers(0, 1000)


def assert_close(found, expected, tol=1e-12):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tol * abs(expected).max())


@given(shapes, st.integers(1, 6), seeds, st.data())
def test_the_tree_is_right_for_any_order_of_requests_and_updates(shape, rank, seed, data):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal(shape).transpose(rng.permutation(len(shape)))
    tensor, factors = DenseTensor(X), [rng.standard_normal((size, rank)) for size in X.shape]
    modes = st.integers(0, X.ndim - 1)
    for requested, replaced in data.draw(
        st.lists(st.tuples(modes, modes), min_size=4, max_size=12)
    ):
        assert_close(tensor.mttkrp(requested, factors), compute_naive_mttkrp(X, factors, requested))
        factors[replaced] = rng.standard_normal(factors[replaced].shape)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("shape", "rank"),
    [
        ((90, 101, 70), 7),
        ((3, 40_000, 5), 20),
        ((16, 32, 32, 32), 16),
        ((2, 900, 900), 9),
        ((9000, 3, 7), 16),
        ((8, 25_000, 8), 12),
    ],
)
def test_large_passes(shape, rank, compiled):
    rng = np.random.default_rng(0)
    X, factors = rng.standard_normal(shape), [rng.standard_normal((n, rank)) for n in shape]
    tensor = DenseTensor(X)
    with single_blas_thread, enable_compiled_passes() if compiled else nullcontext():
        for mode in 2 * list(range(len(shape))):
            assert_close(tensor.mttkrp(mode, factors), compute_naive_mttkrp(X, factors, mode))
            factors[mode] = factors[mode] + 1


@given(
    st.tuples(*[st.sampled_from([1, 2, 7, 33, 130])] * 2, st.sampled_from([1, 5, 49, 512, 2100])),
    st.integers(1, 40),
    st.sampled_from([np.float32, np.float64]),
)
def test_thin_product(shape, rank, dtype):
    rng = np.random.default_rng(0)
    array, rows = rng.random(shape, dtype), rng.random((rank, shape[1]), dtype)
    expected = np.einsum("rk,bka->rba", rows, array, dtype=float, optimize=True)
    assert_close(
        compute_thin_product(rows, array), expected.reshape(rank, -1), 50 * np.finfo(dtype).eps
    )


@given(
    st.tuples(st.integers(1, 4), *[st.sampled_from([1, 3, 18, 67, 5001])] * 2).filter(
        lambda s: min(s[1:]) < 5001
    ),
    st.integers(1, 20),
    st.sampled_from([np.float32, np.float64]),
)
def test_thin_product_over_two_axes(shape, rank, dtype):
    rng = np.random.default_rng(0)
    array, rows = rng.random(shape, dtype), rng.random((rank, shape[0], shape[2]), dtype)
    actual = compute_thin_product(rows.reshape(rank, -1), array.reshape(-1, shape[2], 1))
    expected = np.einsum("rsk,sbk->rb", rows, array, dtype=float, optimize=True)
    assert_close(actual, expected, 50 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(3, 70, 21), (9, 37, 1), (1, 40, 2500)])
def test_nan_reaches_only_its_own_results_in_a_thin_product(shape):
    array = np.ones(shape)
    array[-1, 0, 0] = np.nan
    is_nan = np.isnan(compute_thin_product(np.ones((7, shape[1])), array))
    np.testing.assert_array_equal(is_nan, np.tile(np.isnan(array.sum(axis=1)).ravel(), (7, 1)))


@pytest.mark.parametrize("shape", [(3, 20_000, 6), (20_000, 3, 6), (6, 3, 20_000)])
def test_compiled_passes_give_the_same_sweeps_with_a_long_mode(shape):
    rng = np.random.default_rng(0)
    X, start = rng.standard_normal(shape), [rng.standard_normal((size, 8)) for size in shape]
    problem, models = FitProblem(DenseTensor(X), [Unconstrained()] * 3), []
    for use_compiled_passes in (False, True):
        sweeper = AlsSweeper(problem, use_compiled_passes=use_compiled_passes)
        parameters = sweeper.pack(Iterate(np.ones(8), start))
        for _ in range(3):
            ((parameters, evaluation),) = sweeper.sweep([parameters])
        models.append(reconstruct_tensor(parameters[1:], parameters[0]))
        assert evaluation.error == pytest.approx(np.linalg.norm(X - models[-1]) / np.linalg.norm(X))
    assert_close(*models, 1e-9)


@pytest.mark.parametrize(
    ("left", "right"),
    [((9, 90_000), (90_000, 7)), ((3000, 200), (200, 9)), ((9, 200), (200, 3000))]
    + [((9, 70), (n, 70, 9000 // n)) for n in (2, 90)],
)
def test_products_shared_among_threads(left, right):
    rng = np.random.default_rng(0)
    left, right = rng.standard_normal(left), rng.standard_normal(right)
    with single_blas_thread:
        assert_close(multiply_matrices(left, right), left @ right)


@given(shapes, seeds)
def test_reconstruction_and_mode_products(shape, seed):
    rng = np.random.default_rng(seed)
    factors = [rng.standard_normal((size, 3)) for size in shape]
    assert_close(reconstruct_array(factors), reconstruct_tensor(factors))
    bases = {k: rng.standard_normal((n, 2)) for k, n in enumerate(shape) if rng.random() < 0.6}
    reduced = [bases[k].T @ f if k in bases else f for k, f in enumerate(factors)]
    assert_close(
        compute_mode_products(reconstruct_tensor(factors), bases),
        reconstruct_tensor(reduced),
        1e-10,
    )


@given(st.integers(1, 6), st.integers(1, 9), seeds)
def test_least_squares_fits_as_well_as_lstsq_even_if_singular(rank, cells, seed):
    rng = np.random.default_rng(seed)
    design, data = rng.standard_normal((cells, rank)), rng.standard_normal((4, cells))
    expected = (design @ np.linalg.lstsq(design, data.T)[0]).T
    gram = design.T @ design
    for given_gram in (gram, np.tile(gram, (4, 1, 1))):
        assert_close(solve_normal_equations(given_gram, data @ design) @ design.T, expected, 1e-7)


@given(st.integers(1, 12), st.integers(1, 9), st.sampled_from([0, 0.1, 1e4]), seeds)
def test_the_smooth_update_satisfies_its_normal_equations(rank, size, strength, seed):
    rng = np.random.default_rng(seed)
    design = rng.random((rank + 2, rank)) * np.geomspace(1e-3, 1e3, rank)
    gram, rhs = design.T @ design, design.T @ rng.standard_normal((rank + 2, size))
    factor, scales = pa.Smooth(strength).update(gram, rhs.T, rhs.T).T, gram.diagonal()
    differences = np.diff(np.eye(size), 2, axis=0)
    actual = gram @ factor + scales[:, None] * factor @ (strength * differences.T @ differences)
    assert_close(actual / scales[:, None] ** 0.5, rhs / scales[:, None] ** 0.5, 1e-6)


@given(st.integers(1, 20), seeds)
def test_unimodal_regression_against_every_split(size, seed):
    row = np.random.default_rng(seed).standard_normal(size)

    def split(k):
        rising = isotonic_regression(row[:k]).x if k else []
        falling = isotonic_regression(row[k:], increasing=False).x if k < size else []
        return np.concatenate([rising, falling])

    best = min(map(split, range(size + 1)), key=lambda fit: np.linalg.norm(fit - row))
    assert_close(project_unimodal_rows(row[None])[0], best)


@given(st.lists(st.integers(2, 6), min_size=2, max_size=5), seeds, st.data())
def test_the_compiled_sweep_matches_the_general_one_on_a_core_with_bases(shape, seed, data):
    rng = np.random.default_rng(seed)
    longer = data.draw(st.sets(st.integers(0, len(shape) - 1)))
    bases = {k: rng.permutation(np.eye(shape[k] + 3, shape[k])) for k in longer}
    tensor = TuckerTensor(CoreTensor(rng.random(shape), 0.5), bases)
    choices = [], [pa.NonNegative()], [pa.Smooth(3)], [pa.NonNegative(), pa.Smooth(0.1)]
    constraints = [combine_constraints(data.draw(st.sampled_from(choices))) for _ in shape]
    start = Iterate(np.ones(2), [rng.random((size, 2)) for size in tensor.shape])
    found = []
    for sweeper in (
        kind(FitProblem(tensor, constraints)) for kind in (CompiledSweeper, AlsSweeper)
    ):
        ((state, evaluation),) = sweeper.sweep([sweeper.pack(start)])
        weights, factors = sweeper.unpack(state)
        found.append(
            np.append(
                reconstruct_tensor(factors, weights), [evaluation.error, evaluation.objective]
            )
        )
    assert_close(*found, 1e-8)
