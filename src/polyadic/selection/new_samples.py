"""Scores of new samples, and a test of whether the model describes them."""

from dataclasses import replace
from typing import Any

import numpy as np

from polyadic.batch.scoring import merge_samples, prepare_model_input
from polyadic.checks import validate_float
from polyadic.fluorescence.intensities import find_eem_modes, is_eem_model
from polyadic.kernels.arrays import HostArray, to_double, to_host
from polyadic.kernels.solve import compute_gram, multiply_gram
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.model.matching import normalize_model
from polyadic.model.tables import create_dataframe, name_columns
from polyadic.selection.influence import compute_influence
from polyadic.tensors.alignment import insert_mode, reorder_data
from polyadic.tensors.base import Tensor
from polyadic.tensors.unwrapping import get_order


def score_samples(
    X: Any,
    model: CPModel,
    mode: int | str = 0,
    *,
    threshold: float = 2.5,
    mask: Any = None,
    absent: str | None = None,
) -> Any:
    """Return the scores and residuals of new samples, and flag those that the model misses.

    A sample's expected residual is the fit's relative error times the RMS of the fitted values:
    those of the training samples, or its own if they are larger. An interferent or a shifted
    spectrum raises the residual above that. Under the Bernoulli loss, the residual is the root
    mean deviance, and that of the fit is expected.

    Parameters
    ----------
    X
        Samples with the model's other modes, or one sample. EEMs may lack or exceed the model's
        outermost wavelengths, since those depend on the scatter mask.
    model
        A fitted `CPModel`.
    mode
        The mode that holds the samples, by number or by name.
    threshold
        The ``residual_ratio`` above which a sample is flagged.
    mask, absent
        As in `CPModel.transform`.

    Returns
    -------
    pandas.DataFrame
        A row per sample, with ``component_0``, ... as `CPModel.transform` gives them, the
        ``residual`` (RMS over the observed cells), its ``residual_ratio`` to the expected one,
        ``is_flagged`` and the metadata of ``X``. A sample with no observed cell is flagged.
    """
    threshold = validate_float("threshold", threshold, 0)
    if not isinstance(model, CPModel) or model.report is None:
        raise ValueError("model must come from a batch fit, whose error sets the expected residual")
    mode = model.labels.get_mode_index(mode)
    X, mask, _ = merge_samples(model, X, mode, mask, absent)
    if get_order(X) == len(model.shape) - 1 and mask is None:
        labels = Labels.from_data(X, get_order(X))
        X = insert_mode(reorder_data(X, model.labels.remove_mode(mode).match(labels, "X")), mode)
    elif is_eem_model(model) and mask is None:
        X = _select_wavelengths(X, model.labels)
    tensor = prepare_model_input(model, X, mask, absent, new_mode=mode)
    labels = Labels.from_data(X, len(model.shape))
    labels = labels.select_modes(model.labels.match_modes(labels, "the data", skip_mode=mode))
    scores = to_double(to_host(model.transform(X, mode, mask=mask, absent=absent)))
    model = model.to_host()
    factors = [*model.factors[:mode], np.nan_to_num(scores), *model.factors[mode + 1 :]]
    fitted = CPModel(model.weights, factors, loss=model.loss if model.loss.has_link else "gaussian")
    residuals = compute_influence(tensor, fitted, labels, mode).residual
    ratios = residuals / _compute_expected_residuals(tensor, model, factors, mode)
    columns = {
        "residual": residuals,
        "residual_ratio": ratios,
        "is_flagged": ~(ratios <= threshold),
    }
    return create_dataframe(labels, mode, name_columns("component", scores) | columns)


def fit_maps(X: Any, model: CPModel, *, mask: Any = None, absent: str | None = None) -> CPModel:
    """Return ``model`` with the maps of a new scene, whose grid may have any size.

    The factor of the merged modes is `CPModel.transform` of ``X``, and the other factors stay. The
    result has the labels, georeferencing and no-data pixels of ``X``, for `CPModel.to_maps` and
    `CPModel.export`. ``mask`` and ``absent`` are as in `CPModel.transform`.

    Examples
    --------
    >>> from polyadic import cp
    >>> cube = np.random.default_rng(0).random((6, 5, 8))
    >>> fit_maps(cube[:3], cp(cube, 2, merge_modes=(0, 1))).to_maps().shape
    (3, 5, 2)
    """
    if not isinstance(model, CPModel) or model.merge is None:
        raise ValueError("model must be a CPModel that was fitted with merge_modes")
    modes, mode = model.merge.modes, model.merge.mode
    order = len(model.labels.unmerge_modes().dims)
    if get_order(X) != order:
        raise ValueError(f"X has {get_order(X)} modes, but the model's data had {order}")
    X, mask, _ = merge_samples(model, X, mode, mask, absent)
    scores = to_host(model.transform(X, mode, mask=mask, absent=absent))
    has_data, model = ~np.isnan(scores[:, 0]), model.to_host()
    factors = [*model.factors[:mode], np.nan_to_num(scores), *model.factors[mode + 1 :]]
    result = model.replace_factors(model.weights, factors)
    merge = replace(X.labels.merge, modes=modes)
    merge = merge if has_data.all() else replace(merge, has_data=has_data)
    result.labels = replace(model.labels, merge=merge)
    return result


def _compute_expected_residuals(
    tensor: Tensor, model: CPModel, factors: list[HostArray], mode: int
) -> HostArray:
    """Return the residual of a typical training sample, for each row of ``factors[mode]``."""
    assert model.report is not None
    counts = np.maximum(tensor.count_observed(mode), 1)
    if model.loss.has_link and model.report.deviance is not None:
        return np.sqrt(model.report.deviance / model.shape[mode] / counts)
    # Mean squares of fitted values on the observed cells, in units of the largest weight.
    unit = float(abs(normalize_model(model)[0]).max()) or 1.0
    device_factors = [tensor.to_device(factor.astype(tensor.factor_dtype)) for factor in factors]
    grams = to_host(tensor.compute_row_grams(mode, device_factors))
    training, new = (rows * (model.weights / unit) for rows in (model.factors[mode], factors[mode]))
    training_squares = (grams * compute_gram(training)).sum(axis=(-2, -1)).real / len(training)
    squares = np.maximum(np.vecdot(new, multiply_gram(new, grams)).real, training_squares) / counts
    error = np.clip(model.report.relative_error, 10 * np.finfo(tensor.dtype).eps ** 0.5, 0.999)
    return np.asarray(unit * error * np.sqrt(squares / (1 - error**2) + 1e-300))


def _select_wavelengths(X: Any, expected: Labels) -> Any:
    """Return labelled EEMs on the model's wavelengths, if they have most of them."""
    import xarray

    labels, indexers = Labels.from_data(X, 3), {}
    for mode in find_eem_modes(expected)[1:]:
        dim, rows = expected.dims[mode], np.asarray(expected.coords[mode])
        actual = labels.coords[labels.dims.index(dim)] if dim in labels.dims else None
        if actual is not None and np.isin(rows, actual).mean() > 0.5 and {*rows} != {*actual}:
            indexers[dim] = rows
    if not indexers:
        return X
    coords: dict[Any, Any] = {}
    for mode, dim in enumerate(labels.dims):
        coords |= {name: (dim, values) for name, values in labels.metadata[mode].items()}
        coords |= {} if labels.coords[mode] is None else {dim: labels.get_zoned_coords(mode)}
    return xarray.DataArray(np.asarray(X), coords, labels.dims).reindex(indexers)
