"""``polyadic.impute_missing``: filled data, with a standard error for each cell."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyadic.batch.ensemble import Ensemble, EnsembleResult
from polyadic.batch.incomplete import set_exact_error
from polyadic.batch.inputs import refuse_long_table
from polyadic.batch.postprocessing import create_model
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.search import FitResult
from polyadic.checks import MAX_RANK, require_memory, validate_integer
from polyadic.constraints.base import Unconstrained
from polyadic.kernels.arrays import HostArray, get_library_name, is_complex, move_to_device, to_host
from polyadic.kernels.solve import normalize_columns
from polyadic.kernels.threads import single_blas_thread
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels, format_items
from polyadic.model.mode_merge import get_json_attributes
from polyadic.model.report import FitWarning
from polyadic.progress import open_progress_bar
from polyadic.tensors.alignment import align_mask
from polyadic.tensors.cells import create_dense_tensor
from polyadic.tensors.conversion import load_host_array
from polyadic.tensors.coo import to_sparse_tensor
from polyadic.tensors.unwrapping import DEVICE_LIBRARIES, get_order, unwrap_array

#: With fewer observed cells, no held-out cells can calibrate a 95% interval.
MIN_OBSERVED_COUNT = 20
#: The peak memory, in bytes per cell.
BYTES_PER_CELL = 128


@dataclass(frozen=True, eq=False)
class Imputation:
    """The result of `impute_missing`. Its arrays have the type and the labels of the data.

    Attributes
    ----------
    filled
        The data, with an estimate in each missing cell.
    standard_error
        The standard deviation of each estimate's error, measurement noise included, so that
        ``filled ± 1.96 * standard_error`` is a 95% interval. It is 0 at the observed cells.
    model
        One of the models whose mean gives the estimates. Its rank is chosen for prediction, so
        use `cp` for components to interpret.
    """

    filled: Any
    standard_error: Any
    model: CPModel


def impute_missing(
    X: Any,
    rank: int | str | None = None,
    *,
    mask: Any = None,
    merge_modes: Sequence[int | str] | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Imputation:
    """Estimate the missing cells of an array, and their standard errors.

    The estimate is the mean of several variational Bayesian CP models, in which each row of each
    mode has its own noise level. Cross-validation on gaps shaped like the real ones chooses the
    rank and calibrates the standard errors. It also measures how far a cell's residual follows
    those of its neighbours, and the estimate is corrected by that. If no observed cell is negative,
    no estimate is.

    Parameters
    ----------
    X
        A dense array, DataArray or wide DataFrame that fits in memory. NaN means missing.
    rank
        The number of components of each model. By default it is chosen from the data.
    mask
        True at the observed cells.
    merge_modes
        As in `cp`. The results keep the shape of ``X``.
    seed
        The seed of the random starts and of the folds.
    progress
        Show a progress bar on standard error.

    Returns
    -------
    Imputation

    Warns
    -----
    FitWarning
        If a row has no observed cell. It is filled like an average row of its mode.

    References
    ----------
    Zhao, Zhang and Cichocki (2015), "Bayesian CP factorization of incomplete tensors with
    automatic rank determination".

    Examples
    --------
    >>> X = np.einsum("i,j,k->ijk", [1.0, 2, 3, 4], [1, 2, 3, 4], [1, 2, 3, 4])
    >>> X[1, 2, 3] = np.nan
    >>> float(impute_missing(X).filled[1, 2, 3].round())
    24.0
    """
    rank = None if rank is None or rank == "auto" else validate_integer("rank", rank, 1, MAX_RANK)
    seed = validate_integer("seed", seed, 0)
    array, labels = _load_array(X, mask, rank or 0), Labels.from_data(X, get_order(X))
    if merge_modes is not None:
        labels = labels.merge_modes(merge_modes, array.shape, get_json_attributes(X))
    array = labels.merge.merge_array(array) if labels.merge else array
    observed = ~np.isnan(array)
    _validate_observed(observed, labels)
    values = np.ascontiguousarray(np.where(observed, array, 0), np.float64)
    unit = 2.0 ** (math.frexp(abs(values).max())[1] - 1)
    values /= unit
    if not values.any():
        raise ValueError("every observed cell of X is 0, so there is nothing to model")
    with open_progress_bar("Imputing", None, show=progress) as advance, single_blas_thread:
        result = Ensemble(values, observed, seed, advance).fit(rank)
        model = _create_model(result, values, observed, rank, unit, labels)
    estimates = result.mean.clip(0) if values.min() >= 0 else result.mean
    filled, error, is_missing = array.copy(), np.zeros(array.shape, array.dtype), ~observed
    filled[is_missing], error[is_missing] = unit * estimates, unit * result.standard_error
    if labels.merge:
        filled, error = map(labels.merge.unmerge_array, (filled, error))
    return Imputation(_wrap_like(X, filled), _wrap_like(X, error), model)


def _load_array(X: Any, mask: Any, rank: int) -> HostArray:
    """Return the data as floats with NaN at its missing cells, after the checks on its size."""
    if to_sparse_tensor(X, "missing"):
        raise TypeError(
            "impute_missing returns every cell, so X cannot be sparse; convert it to an array "
            "with NaN at the missing cells, or fit cp(X, rank, absent='missing')"
        )
    if get_library_name(X) == "pandas" and X.ndim == 2:
        refuse_long_table(X)
    array, mask = unwrap_array(X), align_mask(mask, X)
    if is_complex(array):
        raise TypeError(
            "impute_missing needs real data, but X is complex; cp(X, rank).to_array() estimates "
            "its missing cells"
        )
    byte_count = BYTES_PER_CELL * math.prod(array.shape) + 40 * rank**2 * sum(array.shape)
    require_memory(
        byte_count, f"imputing an array of shape {tuple(array.shape)}", "impute parts of it"
    )
    if get_library_name(array) in DEVICE_LIBRARIES:
        array, mask = to_host(array), None if mask is None else to_host(mask)
    return load_host_array(array, mask)


def _validate_observed(observed: HostArray, labels: Labels) -> None:
    if (count := int(observed.sum())) < MIN_OBSERVED_COUNT:
        raise ValueError(
            f"X has {count} observed cells, and imputation needs at least {MIN_OBSERVED_COUNT}"
        )
    if sum(size > 1 for size in observed.shape) < 2:
        raise ValueError(
            f"X has shape {observed.shape}, but imputation needs two modes longer than 1; "
            "reshape a single series to days x times of day, for example"
        )
    for mode in range(observed.ndim):
        is_observed = observed.any(tuple(k for k in range(observed.ndim) if k != mode))
        if rows := [labels.get_row_label(mode, int(row)) for row in np.flatnonzero(~is_observed)]:
            message = (
                f"In {labels.get_mode_name(mode)}, row {format_items(rows)} has no observed cell, "
                "so it is filled like an average row."
            )
            warnings.warn(message, FitWarning, stacklevel=3)


def _create_model(
    result: EnsembleResult,
    values: HostArray,
    observed: HostArray,
    rank: int | None,
    unit: float,
    labels: Labels,
) -> CPModel:
    """Return the member of ``result`` in standard form; without ``rank``, its live components."""
    problem = FitProblem(create_dense_tensor(values, observed), [Unconstrained()] * values.ndim)
    factors, norms = zip(*map(normalize_columns, result.iterate.factors), strict=True)
    weights = result.iterate.weights * np.prod(norms, axis=0)
    is_kept = abs(weights) >= (0 if rank else 1e-6 * abs(weights).max())
    fit = FitResult(Iterate(weights[is_kept], [f[:, is_kept] for f in factors]), result.state)
    set_exact_error(problem, fit)
    model = create_model(problem, fit, int(is_kept.sum()), unit, labels)
    assert model.report is not None
    model.report = replace(model.report, notes=())  # They concern components to interpret.
    return model


def _wrap_like(X: Any, array: HostArray) -> Any:
    """Return ``array`` in the container of ``X``, with its labels."""
    library = get_library_name(X)
    if library == "xarray":
        wrapped = X.copy(data=array)
        wrapped.encoding = {}  # A packed integer encoding would round the estimates on writing.
        return wrapped
    if library == "pandas":
        return type(X)(array, X.index, X.columns)
    return move_to_device(array, X) if library in DEVICE_LIBRARIES else array
