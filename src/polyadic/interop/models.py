"""Conversion of a host model to TensorLy and pyttb."""

import warnings
from typing import Any

import numpy as np

from polyadic.io.optional_imports import import_extra
from polyadic.model.cp_model import CPModel


def to_tensorly(model: CPModel) -> Any:
    """Return a copy as a ``CPTensor`` in TensorLy's current backend."""
    tensorly = import_extra("tensorly", "to_tensorly")
    weights, *factors = (tensorly.tensor(array.copy()) for array in _get_arrays(model))
    return tensorly.cp_tensor.CPTensor((weights, factors))


def to_pyttb(model: CPModel) -> Any:
    """Return a copy as a ``ktensor``."""
    if model.is_complex:
        raise TypeError("pyttb has no complex tensors; use to_tensorly, or the factors themselves")
    pyttb = import_extra("pyttb", "to_pyttb")
    weights, *factors = (np.array(array, np.float64, order="F") for array in _get_arrays(model))
    return pyttb.ktensor(factors, weights)


def _get_arrays(model: CPModel) -> list[Any]:
    if model.preprocessing:
        advice = "apply model.preprocessing.undo to the array that they reconstruct"
        warnings.warn(f"these factors describe centred or scaled data; {advice}", stacklevel=4)
    if model.loss.has_link:
        advice = "apply model.loss.compute_mean to the array that they reconstruct"
        warnings.warn(f"these factors are under the {model.loss} link; {advice}", stacklevel=4)
    return [model.weights, *model.factors]
