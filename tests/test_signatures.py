"""Tools such as joblib's cache call `inspect.signature`, which evaluates deferred annotations."""

import inspect

import pytest

import polyadic as pa


@pytest.mark.parametrize("name", [n for n in pa.__all__ if n not in ("FitWarning", "__version__")])
def test_public_signatures_can_be_inspected(name):
    public = getattr(pa, name)
    methods = inspect.getmembers(public, inspect.isfunction) if inspect.isclass(public) else []
    for function in (public, *(method for key, method in methods if not key.startswith("_"))):
        assert isinstance(inspect.signature(function), inspect.Signature)
