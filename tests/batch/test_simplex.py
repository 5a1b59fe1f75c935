"""The Simplex constraint, and the mixture models that use it."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from planted import add_noise, hide_cells
from scipy.optimize import linear_sum_assignment

import polyadic as pa


def find_lowest_cost(design, data):
    """Solve the equality-constrained problem on every support, and keep the best feasible one."""
    costs = []
    for size in range(1, design.shape[1] + 1):
        for first, *others in combinations(design.T, size):
            edges = np.reshape(others, (-1, len(data))).T - first[:, None]
            fractions = np.linalg.lstsq(edges, data - first)[0]
            if fractions.min(initial=0) >= 0 and fractions.sum() <= 1:
                costs.append(np.linalg.norm(first + edges @ fractions - data))
    return min(costs)


def create_mixture(noise, pixel_count=900, rank=4):
    rng = np.random.default_rng(0)
    fractions, spectra = rng.dirichlet([0.3] * rank, pixel_count), 0.2 + rng.random((30, rank))
    return add_noise(fractions @ spectra.T, noise), fractions, spectra


def match_columns(found, expected):
    return found[:, linear_sum_assignment(np.corrcoef(expected.T, found.T)[:4, 4:], True)[1]]


@given(st.integers(0, 999), st.integers(1, 5), st.integers(1, 8), st.booleans(), st.booleans())
def test_rows_reach_the_optimum_of_an_exhaustive_search(seed, rank, length, per_row, has_shade):
    rng = np.random.default_rng(seed)
    designs = rng.standard_normal((6 if per_row else 1, length, rank)) * 10 ** rng.uniform(
        -2, 2, rank
    )
    designs[..., 0] *= not has_shade
    designs, data = np.broadcast_to(designs, (6, length, rank)), rng.standard_normal((6, length))
    grams, rhs = designs.mT @ designs, np.einsum("ikr,ik->ir", designs, data)
    rows = pa.Simplex().update(grams if per_row else grams[0], rhs, rng.standard_normal((6, rank)))
    assert rows.min() >= 0
    np.testing.assert_allclose(rows.sum(axis=1), 1, rtol=1e-14)
    for design, target, row in zip(designs, data, rows, strict=True):
        assert np.linalg.norm(design @ row - target) <= find_lowest_cost(design, target) + 1e-6


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_planted_fractions_survive_saving_and_transform(tmp_path, missing_fraction, unit):
    _, fractions, spectra = create_mixture(0, 50)
    times = np.random.default_rng(1).standard_normal((12, 4))
    X = hide_cells(unit * np.einsum("jr,ir,kr->jik", spectra, fractions, times), missing_fraction)
    pa.cp(X, 4, constraints={1: pa.Simplex()}).save(tmp_path / "model.npz")
    model = pa.load(tmp_path / "model.npz")
    np.testing.assert_allclose(match_columns(model.factors[1], fractions), fractions, atol=2e-3)
    np.testing.assert_allclose(model.transform(X[:, 7], 1), model.factors[1][7], atol=2e-3)
    np.testing.assert_allclose(model.transform(3 * X, 1).sum(axis=1), 1)


@pytest.mark.parametrize("loss", ["poisson", "huber"])
def test_rows_sum_to_one_under_other_losses(loss):
    X = np.random.default_rng(0).poisson(50 * create_mixture(0, 60)[0]).reshape(60, 5, 6)
    model = pa.cp(X, 2, loss=loss, constraints={0: pa.Simplex()})
    np.testing.assert_allclose(model.factors[0].sum(axis=1), 1)
    assert model.relative_error(X) < 0.35


@pytest.mark.parametrize("others", [[], [pa.NonNegative()]])
def test_a_matrix_model_returns_the_planted_fractions_among_equal_fits(others):
    X, fractions, _ = create_mixture(0.005)
    model = pa.cp(X, 4, constraints={"all": others, 0: pa.Simplex()})
    assert abs(match_columns(model.factors[0], fractions) - fractions).mean() < 0.015
    assert model.relative_error(X) == pytest.approx(model.report.relative_error, rel=1e-5)
    assert not others or model.factors[1].min() >= 0


@pytest.mark.parametrize("mode", [0, 1])
def test_a_dark_source_does_not_block_the_purest_solution(mode):
    _, fractions, spectra = create_mixture(0)
    spectra[:, 1] = 0.1 * np.exp(-np.arange(30) / 3)
    X = np.moveaxis(add_noise(fractions @ spectra.T, 0.015), 0, mode)
    model = pa.cp(X, 4, constraints={"all": pa.NonNegative(), mode: pa.Simplex()})
    assert abs(match_columns(model.factors[mode], fractions) - fractions).mean() < 0.012
    assert model.relative_error(X) == pytest.approx(model.report.relative_error, rel=1e-5)
    assert model.factors[1 - mode].min() >= 0


def test_non_negative_maps_are_the_planted_ones():
    X, fractions, _ = create_mixture(0.005)
    model = pa.cp(X.reshape(30, 30, 30), 4, merge_modes=(0, 1), constraints=pa.NonNegative())
    maps = match_columns(model.factors[0], fractions)
    assert np.corrcoef(maps.T, fractions.T).diagonal(4).min() > 0.99


@pytest.mark.parametrize(("unit", "tolerance"), [(1, 0), (1000, 0.1)])
def test_fixed_spectra_keep_their_scale_if_they_have_the_units_of_the_data(unit, tolerance):
    X, fractions, spectra = create_mixture(0.02)
    constraints = {0: pa.Simplex(), 1: pa.Fixed(spectra)}
    model = pa.cp(hide_cells(X, 0.1) * unit, 4, constraints=constraints)
    np.testing.assert_allclose(model.weights, unit, rtol=tolerance + 1e-12)
    assert abs(model.factors[0] - fractions).mean() < 0.02


def test_smooth_fractions_are_closer_to_smooth_planted_ones():
    ramp = np.linspace(0, 1, 80)[:, None]
    fractions, spectra = np.hstack([ramp**2, 1 - ramp**2]), create_mixture(0, rank=2)[2]
    X = add_noise(fractions @ spectra.T, 0.2)
    rough, smooth = (
        pa.cp(X, 2, constraints={0: [pa.Simplex(), *more], 1: pa.Fixed(spectra)}).factors[0]
        for more in ([], [pa.Smooth(10)])
    )
    np.testing.assert_allclose(smooth.sum(axis=1), 1)
    assert abs(smooth - fractions).mean() < 0.6 * abs(rough - fractions).mean()


def test_the_fractions_of_jasper_ridge_show_its_materials(shared):
    cube = pa.read(shared / "data" / "jasperRidge2_R198.hdr")
    maps = pa.cp(cube, 4, merge_modes=(0, 1), constraints={0: pa.Simplex()}).to_maps()
    red, infrared, shortwave = (
        cube.sortby("band").sel(band=nm, method="nearest") for nm in (670, 850, 1650)
    )
    water, vegetation = shortwave < 0.03, (infrared - red).clip(0)
    for index in (water, vegetation):
        assert np.corrcoef(np.ravel(index), maps.reshape(-1, 4).T)[0, 1:].max() > 0.9
