"""CPTransformer in scikit-learn pipelines."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from planted import create_planted
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator

import polyadic as pa
from polyadic.interop.transformer import CPTransformer

ROWS = create_planted((20, 2, 3), 2)[0].reshape(20, 6)


def test_a_grid_search_finds_the_rank():
    X, factors = create_planted((40, 6, 5), rank=3, noise=0.01)
    X[0, 0, 0] = np.nan
    pipeline = make_pipeline(CPTransformer(), LinearRegression())
    search = GridSearchCV(pipeline, {"cptransformer__rank": [1, 3]}, cv=3)
    search.fit(X, factors[0] @ [1, -2, 3])
    assert search.best_params_ == {"cptransformer__rank": 3}
    assert search.best_score_ > 0.99


def test_flattened_samples_constraints_and_inverse_transform():
    X = create_planted((20, 6, 5), nonnegative=True)[0].reshape(20, 30)
    step = CPTransformer(3, shape=(6, 5), constraints=pa.NonNegative())
    pipeline = make_pipeline(FunctionTransformer(), clone(step).set_output(transform="pandas"))
    scores = pipeline.fit(X[:15]).transform(X[15:])
    assert list(scores) == ["cptransformer0", "cptransformer1", "cptransformer2"]
    assert (scores >= 0).all(axis=None)
    np.testing.assert_allclose(pipeline[-1].inverse_transform(scores), X[15:], atol=1e-3 * X.max())
    centred = CPTransformer(3, shape=(6, 5), center=True).fit(X[:15] + 9)
    np.testing.assert_allclose(
        centred.inverse_transform(centred.transform(X + 9)), X + 9, rtol=1e-3
    )
    with pytest.raises(ValueError, match="cannot be folded"):
        step.fit(X[:, 1:])


def test_passes_check_estimator():
    results = check_estimator(CPTransformer(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 30


@pytest.mark.parametrize("shape", [None, (2, 3)])
def test_reordered_named_columns_are_refused(shape):
    frame = pd.DataFrame(ROWS, columns=list("abcdef"))
    transformer = CPTransformer(shape=shape).fit(frame)
    assert transformer.feature_names_in_.tolist() == list("abcdef")
    with pytest.raises(ValueError, match="same order"):
        transformer.transform(frame[list("fedcba")])


@pytest.mark.parametrize(
    ("container", "shape"), [(pd.DataFrame, None), (pd.DataFrame, (2, 3)), (xr.DataArray, (2, 3))]
)
def test_numeric_columns_are_matched_by_label(container, shape):
    frame = pd.DataFrame(ROWS, columns=400.5 + np.arange(6))
    transformer = CPTransformer(shape=shape)
    expected = transformer.fit_transform(container(frame))
    reordered = frame.iloc[:, [1, 2, 3, 4, 5, 0]]
    np.testing.assert_allclose(transformer.transform(container(reordered)), expected)
    with pytest.raises(ValueError, match=r"missing: 400\.5"):
        transformer.transform(container(frame.rename(columns={400.5: 399.5})))


@pytest.mark.parametrize("shape", [None, (2, 3)])
def test_nullable_and_masked_cells_are_missing(shape):
    rows = ROWS.copy()
    rows[3, 4] = np.nan
    expected = CPTransformer(shape=shape).fit_transform(rows)
    masked = np.ma.masked_equal(np.nan_to_num(rows, nan=-9999), -9999)
    for X in (pd.DataFrame(rows).convert_dtypes(), masked):
        np.testing.assert_allclose(CPTransformer(shape=shape).fit_transform(X), expected, atol=1e-6)
