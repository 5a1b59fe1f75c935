"""Complex data and merged modes give one result on every kind of data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from planted import create_planted, hide_cells

import polyadic as pa


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_complex_fit_and_diagnostics(make, kind, absent, missing_fraction):
    X = hide_cells(create_planted((12, 11, 10), 2, 0.05, dtype=complex)[0], missing_fraction)
    data, expected = make(kind, X), pa.cp(X, 2, n_starts=1)
    model = pa.cp(data, 2, absent=absent, n_starts=1)
    assert_allclose(model.to_host().to_array(), expected.to_array(), atol=0.01)
    assert_allclose(pa.corcondia(data, model), pa.corcondia(X, model.to_host(), absent="zero"))
    assert_allclose(np.asarray(model.transform(data)), expected.factors[0], atol=1e-3)
    error = model.relative_error(make(kind, X.real))
    assert_allclose(error, expected.relative_error(X.real), rtol=1e-3)


def test_merged_fit(make, kind, absent):
    X = create_planted((5, 6, 4, 7), 2, 0.05)[0]
    X[1, :, 2] = np.nan
    expected = pa.cp(X, 2, merge_modes=(0, 2), n_starts=1)
    model = pa.cp(data := make(kind, X), 2, merge_modes=(0, 2), absent=absent, n_starts=1)
    assert_allclose(np.asarray(model.to_array()), expected.to_array(), atol=0.01)
    assert_allclose(model.relative_error(data), expected.report.relative_error, rtol=1e-4)
