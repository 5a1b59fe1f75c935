"""The fit of easy data from a subsample, and the cases that it must leave to the search."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import add_noise, compute_min_congruence, create_planted, reconstruct_tensor

import polyadic as pa
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.search import compute_dominance
from polyadic.constraints.base import Unconstrained
from polyadic.tensors.dense import DenseTensor


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    shape=st.sampled_from([(9, 12, 8), (45, 30, 38), (4, 300, 20), (12, 11, 13, 10)]),
    rank=st.integers(1, 4),
    noise=st.sampled_from([0, 0.01, 0.1]),
    nonnegative=st.booleans(),
    order=st.sampled_from("CF"),
    seed=st.integers(0, 1000),
)
def test_easy_data_reaches_the_minimum_near_the_truth(shape, rank, noise, nonnegative, order, seed):
    X, truth = create_planted(shape, rank, noise, seed, nonnegative)
    constraint = pa.NonNegative() if nonnegative else None
    model = pa.cp(np.asarray(X, order=order), rank, constraints=constraint)
    expected = pa.cp(X, rank, constraints=constraint, init=(None, truth), method="als", tol=1e-10)
    assert model.relative_error(X) <= expected.relative_error(X) * (1 + 1e-4) + 1e-10
    assert compute_min_congruence(model.factors, expected.factors) > 0.999


@pytest.mark.parametrize("weight", [0.7, 3])
def test_a_component_outside_the_subsample_is_found(weight):
    _, factors = create_planted((80, 40, 40), 3)
    factors = [factor / np.linalg.norm(factor, axis=0) for factor in factors]
    factors[0][:, 0] = np.eye(80)[0]  # The subsample never has the first row of a long mode.
    X = add_noise(reconstruct_tensor(factors, np.array([weight, 1, 0.5])), 0.01)
    expected = [factor[:, :2] for factor in factors]
    assert compute_min_congruence(pa.cp(X, 2).factors, expected) > 0.95


@pytest.mark.parametrize("seed", range(8))
def test_surplus_components_of_exact_data_are_spare(seed):
    X, truth = create_planted(rank=2, seed=seed)
    model = pa.cp(X, 3 + seed % 2, seed=seed)
    assert model.report.spare == tuple(range(2, model.rank))
    assert compute_min_congruence([factor[:, :2] for factor in model.factors], truth) > 1 - 1e-9


@pytest.mark.parametrize("dtype", [float, complex])
def test_dominance_uses_the_last_singular_value_of_an_unfolding(dtype):
    X, factors = create_planted(noise=0.2, dtype=dtype)
    weights = np.array([1, 0.9, 1.1])
    model = reconstruct_tensor(factors, weights)
    unfoldings = [np.moveaxis(model, mode, 0).reshape(n, -1) for mode, n in enumerate(X.shape)]
    distance = max(np.linalg.svdvals(unfolding)[2] for unfolding in unfoldings)
    residual, problem = np.linalg.norm(X - model), FitProblem(DenseTensor(X), [Unconstrained()] * 3)
    dominance = compute_dominance(problem, Iterate(weights, factors), residual / np.linalg.norm(X))
    assert dominance == pytest.approx((distance / residual) ** 2, 1e-3)


def test_white_noise_does_not_prolong_the_search():
    X, truth = create_planted((30, 28, 26), 3, noise=0.6)
    model = pa.cp(X, 3)
    assert model.report.start_count <= 4
    assert compute_min_congruence(model.factors, truth) > 0.99
