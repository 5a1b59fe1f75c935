import tracemalloc
import warnings

import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from planted import create_planted, hide_cells, reconstruct_tensor

import polyadic as pa

shapes = st.lists(st.integers(3, 6), min_size=2, max_size=5)


def compute_naive_corcondia(X, factors):
    """Solve for the core with one explicit Kronecker product."""
    norms = [np.linalg.norm(factor, axis=0) for factor in factors]
    units = [factor / norm for factor, norm in zip(factors, norms, strict=True)]
    design, rank = units[0] * np.prod(norms, axis=0), len(norms[0])
    for unit in units[1:]:
        design = np.kron(design, unit)
    core = np.linalg.lstsq(design, X.ravel())[0].reshape((rank,) * X.ndim)
    core[np.diag_indices(rank, X.ndim)] -= 1
    return 100 * (1 - (core**2).sum() / rank)


@given(shapes, st.integers(1, 3), st.integers(0, 99))
def test_any_order_agrees_with_the_definition(shape, rank, seed):
    X, factors = create_planted(shape, rank, noise=0.3, seed=seed)
    assert pa.corcondia(X, (None, factors)) == pytest.approx(
        compute_naive_corcondia(X, factors), rel=1e-6
    )


@pytest.mark.parametrize(("shape", "rank"), [((12, 11, 10), 3), ((6, 5, 7, 4), 4), ((3, 9, 8), 5)])
def test_agrees_with_tlviz(shape, rank):
    peer = pytest.importorskip("tlviz.model_evaluation")
    X = create_planted(shape, 3, noise=0.2)[0]
    model = pa.cp(X, rank, max_sweeps=30)
    assert pa.corcondia(X, model) == pytest.approx(peer.core_consistency(tuple(model), X), rel=1e-7)


def test_amino_acids(shared):
    X = scipy.io.loadmat(shared / "data" / "claus.mat")["X"]
    assert pa.corcondia(X, pa.cp(X, 3)) == pytest.approx(99.85, abs=0.01)


@given(st.integers(0, 99))
def test_scale_sign_and_order_of_columns_do_not_matter(seed):
    X, factors = create_planted(noise=0.5, seed=seed)
    rng = np.random.default_rng(seed)
    scales = rng.choice([-1, 1], (3, 3)) * 10 ** rng.uniform(-8, 8, (3, 3))
    order = rng.permutation(3)
    moved = [(factor * scale)[:, order] for factor, scale in zip(factors, scales, strict=True)]
    model = (1 / scales.prod(axis=0)[order], moved)
    assert pa.corcondia(X, model) == pytest.approx(compute_naive_corcondia(X, factors))


@pytest.mark.parametrize("unit", [1e-200, 1e-12, 1e200])
def test_units_do_not_matter(unit):
    X, (A, B, C) = create_planted(noise=0.5)
    assert pa.corcondia(X * unit, (None, [A, B * unit, C])) == pytest.approx(
        compute_naive_corcondia(X, [A, B, C])
    )


def test_missing_cells_take_the_models_values():
    X, factors = create_planted(noise=0.5)
    incomplete, model = hide_cells(X, 0.3), (None, factors)
    observed = ~np.isnan(incomplete)
    expected = pytest.approx(
        compute_naive_corcondia(np.where(observed, X, reconstruct_tensor(factors)), factors)
    )
    entries = pa.SparseTensor(np.array(observed.nonzero()), X[observed], X.shape)
    stored_nan = pa.SparseTensor(np.indices(X.shape).reshape(3, -1), incomplete.ravel(), X.shape)
    assert pa.corcondia(incomplete, model) == expected
    assert pa.corcondia(np.where(observed, X, -9999), model, mask=observed) == expected
    assert pa.corcondia(entries, model, absent="missing") == expected
    assert pa.corcondia(stored_nan, model) == expected


def test_every_input_type_gives_the_same_score():
    X, factors = create_planted(noise=0.5)
    X[abs(X) < 0.5] = 0
    dask = pytest.importorskip("dask.array")
    sparse = pa.SparseTensor(np.array(X.nonzero()), X[X != 0], X.shape)
    for kind in (sparse, dask.from_array(X, (5, 6, 10)), np.asfortranarray(X), X.astype("f4")):
        assert pa.corcondia(kind, (None, factors)) == pytest.approx(
            compute_naive_corcondia(X, factors), rel=1e-5
        )


def test_a_centred_model_is_evaluated_on_centred_data():
    X = create_planted(noise=0.3)[0] + 50
    model = pa.cp(X, 3, center=0)
    factors = [model.factors[0] * model.weights, *model.factors[1:]]
    assert pa.corcondia(X, model) == pytest.approx(
        compute_naive_corcondia(X - X.mean(axis=0), factors)
    )


def test_a_rank_above_a_modes_length_is_explained():
    X, factors = create_planted((2, 9, 8), 4)
    expected = compute_naive_corcondia(X, factors)
    with pytest.warns(pa.FitWarning, match=f"mode 0 .2.*exact fit would score {expected:.1f}"):
        assert pa.corcondia(X, (None, factors)) == pytest.approx(expected)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pa.corcondia(X, (None, [factor[:, :2] for factor in factors]))


@pytest.mark.parametrize("X", [np.ones((2, 3, 4)), np.zeros((2, 3, 4))])
def test_redundant_components_give_a_finite_score(X):
    with pytest.warns(pa.FitWarning, match="dependent"):
        assert np.isfinite(pa.corcondia(X, pa.cp(X, 2)))


def test_the_data_is_not_copied():
    X, factors = create_planted((150, 140, 130), 4)
    pa.corcondia(X, (None, factors))
    tracemalloc.start()
    pa.corcondia(X, (None, factors))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * X.nbytes


def test_invalid_input_is_refused():
    X, factors = create_planted()
    with pytest.raises(ValueError, match="shape"):
        pa.corcondia(X[1:], (None, factors))
    with pytest.raises(ValueError, match="infinity"):
        pa.corcondia(np.where(X > 1, np.inf, X), (None, factors))
    huge = pa.SparseTensor(np.zeros((8, 1), int), [1.0], (60,) * 8)
    with pytest.raises(ValueError, match="memory"):
        pa.corcondia(huge, (None, [np.eye(60)] * 8))
