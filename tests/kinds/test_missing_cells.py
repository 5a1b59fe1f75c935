"""Each code path for the Gram matrices of data with missing cells, and the solves on them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from planted import compute_naive_mttkrp

from polyadic.kernels import solve
from polyadic.tensors import masked
from polyadic.tensors.conversion import to_tensor
from polyadic.tensors.missing_pattern import estimate_gap_lengths

SHAPE, RANK = (30, 50, 44), 4
UNIFORM = np.random.default_rng(0).random(SHAPE)
ROWS = np.arange(30)[:, None, None]
MISSING_MASKS = {
    "the same in each sample": UNIFORM[:1] < 0.3,
    "dead pixels": UNIFORM[:, :, :1] < 0.3,
    "bad bands": UNIFORM[:1, :1] < 0.3,
    "equal only in the first and last sample": (UNIFORM < 0.3) & (ROWS % 29 > 0),
    "few missing": (UNIFORM < 0.005) | (ROWS == 7),
    "few observed": (UNIFORM > 0.03) | (ROWS == 7),
}


@pytest.mark.parametrize("kind", ["dense", "fortran", "torch"])
@pytest.mark.parametrize("name", MISSING_MASKS)
def test_row_grams(make, monkeypatch, kind, name):
    monkeypatch.setattr(masked, "MIN_LISTED_WORK", 0)
    X, rng = np.where(MISSING_MASKS[name], np.nan, UNIFORM), np.random.default_rng(1)
    tensor = to_tensor(make(kind, X))
    factors = [rng.standard_normal((size, RANK)) for size in SHAPE]
    pairs = [np.einsum("ir,is->irs", f, f).reshape(len(f), -1) for f in factors]
    for mode in range(3):
        grams = np.asarray(tensor.compute_row_grams(mode, list(map(tensor.to_device, factors))))
        expected = compute_naive_mttkrp(1.0 * (X == X), pairs, mode).reshape(-1, RANK, RANK)
        assert_allclose(grams, expected, atol=1e-9)
        assert not grams[expected == 0].any()
        rhs = tensor.mttkrp(mode, list(map(tensor.to_device, factors)))
        assert_allclose(rhs, compute_naive_mttkrp(np.nan_to_num(X), factors, mode), atol=1e-9)


def test_compiled_solves_of_many_rows_are_least_squares(monkeypatch):
    monkeypatch.setattr(solve, "MIN_COMPILED_STACK_CELLS", 0)
    rng = np.random.default_rng(0)
    designs, targets = rng.standard_normal((9, 8, 5)), rng.standard_normal((9, 8))
    for row, design in enumerate(designs):
        design[row:] = 0  # The first rows have no cells, or fewer than unknowns.
    actual = solve.solve_normal_equations(
        designs.mT @ designs, np.einsum("ik,ikr->ir", targets, designs)
    )
    assert not actual[0].any()
    for design, target, row in zip(designs, targets, actual, strict=True):
        expected = np.linalg.lstsq(design, target)[0]
        assert_allclose(design @ row, design @ expected, atol=1e-8)
        assert np.linalg.norm(row) <= 3 * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", ["dense", "fortran", "torch"])
@pytest.mark.parametrize("name", MISSING_MASKS)
def test_grams_of_second_moments(make, kind, name):
    X, rng = np.where(MISSING_MASKS[name], np.nan, UNIFORM), np.random.default_rng(1)
    tensor, moments = to_tensor(make(kind, X)), [rng.random((size, 3)) for size in SHAPE]
    on_device = list(map(tensor.to_device, moments))
    for mode in range(3):
        grams, _ = tensor.compute_moment_equations(mode, on_device, on_device)
        assert_allclose(grams, compute_naive_mttkrp(1.0 * (X == X), moments, mode), atol=1e-9)


@pytest.mark.parametrize("fraction", [0.05, 0.4, 0.9])
@pytest.mark.parametrize("gap_shape", [(1, 1, 1), (1, 1, 44), (30, 1, 1)])
def test_gap_lengths(fraction, gap_shape):
    draws = UNIFORM[tuple(slice(None if length == 1 else 1) for length in gap_shape)]
    tensor = to_tensor(np.where(draws < fraction, np.nan, UNIFORM))
    assert tuple(estimate_gap_lengths(tensor)) == gap_shape
