"""Estimation of the means together with the factors, for centred data with missing cells."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.model.cp_model import CPModel
from polyadic.tensors.base import Tensor
from polyadic.tensors.conversion import to_tensor

MAX_ROUNDS = 50
#: The means have converged once they move by less than this fraction of the residual.
TOLERANCE = 0.01


def refine_centering(
    array: HostArray, mode: int, model: CPModel, refit: Callable[[Tensor, CPModel], CPModel]
) -> tuple[CPModel, HostArray]:
    """Return a model of ``array - shift``, and the ``shift``, which is constant along ``mode``.

    The mean of a fibre's observed cells includes the mean of the signal in those cells. Each round
    removes the model's estimate of that part, and refits (Bro and Smilde, 2003, section 3).
    """
    assert model.report is not None
    observed, report = ~np.isnan(array), model.report
    counts = observed.sum(mode, keepdims=True)
    shift = np.zeros(counts.shape, array.dtype)
    for _ in range(MAX_ROUNDS):
        assert model.report is not None
        if model.report.stop_reason in ("callback", "exact"):
            break
        fitted = CPModel(*model).to_array()
        residual = np.where(observed, array - shift - fitted, 0)
        step = residual.sum(mode, keepdims=True) / counts.clip(1)
        step += fitted.mean(mode, keepdims=True) * (counts > 0)
        if (abs(step) ** 2 * counts).sum() <= TOLERANCE**2 * np.vdot(residual, residual).real:
            break
        shift += step
        model = refit(to_tensor(array - shift), model)
        assert model.report is not None
        model.report = replace(
            model.report,
            start_count=report.start_count,
            matching_start_count=report.matching_start_count,
        )
    return model, shift
