"""The Tensor protocol, on every kind of data, against naive arithmetic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from planted import (
    compute_naive_mttkrp,
    create_planted,
    draw_normal,
    hide_cells,
    reconstruct_tensor,
)

from polyadic.kernels.arrays import to_host
from polyadic.kernels.products import enable_compiled_passes
from polyadic.tensors.conversion import to_tensor
from polyadic.tensors.masked import MaskedTensor

TOLERANCES = {"rtol": 1e-10, "atol": 1e-10}


@pytest.fixture(params=[0, 0.3], ids=["complete", "missing"])
def missing_fraction(request):
    return request.param


@pytest.fixture(params=[float, complex])
def dtype(request):
    return request.param


def create_example(shape, missing_fraction, dtype=float):
    rng = np.random.default_rng(len(shape))
    X = hide_cells(draw_normal(rng, shape, dtype) * (rng.random(shape) < 0.6), missing_fraction)
    return X, [draw_normal(rng, (size, 3), dtype) for size in shape]


def compute_naive_grams(observed, factors, mode):
    pairs = [np.einsum("ir,is->irs", f.conj(), f).reshape(len(f), -1) for f in factors]
    return compute_naive_mttkrp(observed, pairs, mode).reshape(-1, 3, 3)


@pytest.mark.parametrize("shape", [(31, 22), (12, 11, 10), (7, 6, 1, 9)], ids=str)
def test_normal_equations_follow_changing_factors(
    make, kind, absent, missing_fraction, shape, dtype
):
    X, factors = create_example(shape, missing_fraction, dtype)
    tensor, filled = to_tensor(make(kind, X), absent=absent), np.nan_to_num(X)
    assert (tensor.shape, tensor.is_complete) == (shape, not missing_fraction)
    assert isinstance(tensor, MaskedTensor) == bool(missing_fraction)
    assert tensor.norm == pytest.approx(np.linalg.norm(filled))
    assert tensor.observed_fraction == pytest.approx(np.mean(X == X))
    device_factors = list(map(tensor.to_device, factors))
    for mode in [*range(X.ndim), 0, X.ndim - 1]:
        gram, rhs = map(to_host, tensor.compute_normal_equations(mode, device_factors))
        assert_allclose(rhs, compute_naive_mttkrp(filled, factors, mode), **TOLERANCES)
        expected = compute_naive_grams(1.0 * (X == X), factors, mode)
        assert_allclose(np.broadcast_to(gram, expected.shape), expected, **TOLERANCES)
        factors[mode] = np.cos(factors[mode])
        device_factors[mode] = tensor.to_device(factors[mode])
    residual = np.where(X == X, X - reconstruct_tensor(factors), 0)
    assert tensor.compute_residual(device_factors) == pytest.approx(
        np.linalg.norm(residual), rel=1e-12
    )


def test_projections_norms_and_scaling(make, kind, absent, missing_fraction, dtype):
    X, (A, B, C) = create_example((12, 11, 10), missing_fraction, dtype)
    tensor, filled = to_tensor(make(kind, X), absent=absent), np.nan_to_num(X)
    assert_allclose(
        tensor.project({1: B}), np.einsum("ijk,js->isk", filled, B.conj()), **TOLERANCES
    )
    expected = np.einsum("ijk,ir,js,kt->rst", filled.conj(), A, B[:, :2], C).conj()
    assert_allclose(tensor.project({0: A, 1: B[:, :2], 2: C}), expected, **TOLERANCES)
    assert_allclose(
        tensor.compute_row_norms(1), np.sqrt((abs(filled) ** 2).sum((0, 2))), **TOLERANCES
    )
    scaled = tensor.scale_values(0.25)
    assert scaled.norm == pytest.approx(tensor.norm / 4)
    assert scaled.observed_fraction == tensor.observed_fraction
    assert_allclose(scaled.project({}), filled / 4, **TOLERANCES)
    if missing_fraction:
        assert_allclose(tensor.pattern.project({}), (X == X) != tensor.marks_missing)


def test_slices_and_samples(make, kind, absent, missing_fraction, dtype):
    X, _ = create_example((12, 11, 10), missing_fraction, dtype)
    tensor, rows = to_tensor(make(kind, X), absent=absent), np.array([1, 2, 9, 10])
    taken = tensor.take(1, rows).take(0, rows[:3])
    assert_allclose(taken.project({}), np.nan_to_num(X)[rows[:3]][:, rows], **TOLERANCES)
    assert taken.observed_fraction == pytest.approx(np.mean((X == X)[rows[:3]][:, rows]))
    coords, values = tensor.sample_cells(200, seed=1)
    assert 100 < len(values) == np.unique(coords, axis=1).shape[1] <= 200
    assert_allclose(values, X[tuple(coords)], equal_nan=False)


def test_singular_vectors_span_the_planted_factors(make, kind, absent, dtype):
    X, factors = create_planted((14, 13, 12), dtype=dtype)
    tensor = to_tensor(make(kind, X), absent=absent)
    for mode, factor in enumerate(factors):
        vectors = tensor.compute_singular_vectors(mode, 3)
        assert_allclose(vectors.conj().T @ vectors, np.eye(3), **TOLERANCES)
        assert_allclose(vectors @ (vectors.conj().T @ factor), factor, atol=1e-8)


@pytest.mark.parametrize("shape", [(400, 400), (40, 70, 50), (9, 30, 20, 31)], ids=str)
def test_buffer_reuse_does_not_overwrite_earlier_results(shape):
    X, factors = create_example(shape, 0)
    tensor, pairs = to_tensor(X), []
    with enable_compiled_passes():
        for mode in 3 * list(range(X.ndim)):
            pairs.append((tensor.mttkrp(mode, factors), compute_naive_mttkrp(X, factors, mode)))
            factors[mode] = np.cos(factors[mode])
    for actual, expected in pairs:
        assert_allclose(actual, expected, **TOLERANCES)
