"""``polyadic.cp``: validation of the options, and the warnings."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from polyadic.batch.fitting import Fitter
from polyadic.batch.inputs import FitInput, prepare_input
from polyadic.batch.loss_inputs import suggest_count_loss
from polyadic.batch.merged_rows import suggest_merge
from polyadic.batch.options import FitOptions
from polyadic.batch.weighted_fitting import WeightedFitter
from polyadic.checks import MAX_RANK, validate_choice, validate_float, validate_integer
from polyadic.kernels.threads import single_blas_thread
from polyadic.losses.base import Loss
from polyadic.model.cp_model import CPModel
from polyadic.model.report import FitWarning
from polyadic.progress import open_progress_bar
from polyadic.tensors.base import Tensor


def cp(
    X: Any,
    rank: int | str,
    *,
    loss: Loss | str = "gaussian",
    cell_weights: Any = None,
    constraints: Any = None,
    merge_modes: Sequence[int | str] | None = None,
    mask: Any = None,
    absent: str = "zero",
    center: int | str | None = None,
    scale: int | str | None = None,
    init: Any = "auto",
    n_starts: int | None = FitOptions.n_starts,
    method: str = FitOptions.method,
    max_sweeps: int = FitOptions.max_sweeps,
    tol: float = FitOptions.tol,
    seed: int = FitOptions.seed,
    progress: bool = False,
    callback: Callable[[int, float], object] | None = None,
) -> CPModel:
    """Fit a CP model: ``X[i, j, k] ~ sum_r weights[r] A[i, r] B[j, r] C[k, r]``, at any order.

    The method is alternating least squares (ALS) with Nesterov extrapolation. By default, many
    starts compete by successive halving on a Tucker core, and the best is polished on ``X``.
    Where the observed cells do not determine the missing ones, variational Bayes shrinks the fit.

    Parameters
    ----------
    X
        Dense, sparse, on-disk, Dask or GPU data, with or without labels. NaN means missing.
        A matrix gives its truncated SVD. Complex data gives complex factors and real weights,
        under the Gaussian loss and no constraint but `Fixed`. In each mode after the first, a
        column's first entry above half its largest magnitude is real and positive.
    rank
        The number of components, or ``"auto"`` to let `select_rank` choose.
    loss
        ``"gaussian"`` (least squares), ``"poisson"`` for counts, ``"bernoulli"`` for zeros and
        ones, ``"huber"`` for data with outliers, or a `Loss`.
    cell_weights
        Non-negative weights that broadcast against ``X``, such as ``1 / variance``. The fit
        minimises ``sum(cell_weights * loss)``.
    constraints
        A constraint or a list of them for every mode, or a dict from mode to either.
        The key ``"all"`` means every mode.
    merge_modes
        Modes to fit as one, by index or by name, such as an image's rows and columns. The merged
        mode takes the position of the first, and mode numbers in the other options are those of
        the model. See `CPModel.to_maps`. Its rows with no observed cell count as no data.
    mask
        True at the observed cells.
    absent
        What the absent cells of sparse data are: ``"zero"`` or ``"missing"``.
    center, scale
        A mode to subtract the mean across, and a mode whose slabs are each scaled to unit
        spread. The model remembers both, and `CPModel.to_array` undoes them. With missing
        cells, the means are estimated together with the factors.
    init
        ``"auto"``, ``"svd"``, ``"random"``, a model or ``(weights, factors)``.
    n_starts
        The number of starts, the first from ``init`` and the rest at random. By default it is up
        to 64 with ``init="auto"`` and ``method="auto"``, and otherwise 1.
    method
        ``"auto"`` compresses and extrapolates, and ends on the real data. ``"als"`` is the
        textbook iteration.
    max_sweeps
        The most sweeps in any stage of the fit.
    tol
        Stop once the error falls by less than this fraction of itself per sweep. Sweeps that
        follow a fit of the compressed data use ten times it. 0 runs exactly ``max_sweeps``.
    seed
        The seed of the random starts.
    progress
        Show a progress bar on standard error.
    callback
        Called as ``callback(sweep, relative_error)`` after each sweep on the real data. A true
        result stops the fit.

    Returns
    -------
    CPModel
        The model, with a `FitReport` as ``report``.

    Warns
    -----
    FitWarning
        If the fit hits ``max_sweeps``, has degenerate or hidden components or an unobserved row,
        or if ``rank="auto"`` finds no clear rank.

    References
    ----------
    Kolda and Bader (2009), "Tensor decompositions and applications".

    Examples
    --------
    >>> import numpy as np
    >>> X = np.einsum("i,j,k->ijk", [1, 2], [3, 4], [1, 0, 0])
    >>> model = cp(X, rank=1)
    >>> model.factors[1].round(6)
    array([[0.6],
           [0.8]])
    """
    options = FitOptions(
        validate_choice("method", method, ("auto", "als")),
        None if n_starts is None else validate_integer("n_starts", n_starts, 1),
        validate_integer("max_sweeps", max_sweeps, 1),
        validate_float("tol", tol, 0),
        validate_integer("seed", seed, 0),
    )
    if callback is not None and not callable(callback):
        raise TypeError("callback must be a function of (sweep, relative_error)")
    if not (isinstance(rank, str) and rank == "auto"):
        rank = validate_integer("rank", rank, 1, MAX_RANK)
    data = prepare_input(
        X,
        mask,
        absent,
        center,
        scale,
        constraints=constraints,
        cell_weights=cell_weights,
        merge_modes=merge_modes,
        loss=loss,
    ).drop_unobserved_rows()
    notes, is_rank_unclear = [], False
    if isinstance(rank, str):
        data, scan = _scan_ranks(data, init, progress)
        rank, init = scan.model.rank, scan.model if init == "auto" else init
        notes = [scan.reason, *(scan.notes if scan.has_artifacts else ())]
        is_rank_unclear = not scan.clear or scan.has_artifacts
    else:
        init = data.prepare_init(init, rank)
    with open_progress_bar("Fitting", None, show=progress) as advance, single_blas_thread:

        def report_sweep(sweep: int, error: float) -> object:
            advance(f"relative error {error:.6f}")
            return callback and callback(sweep, error)

        options = replace(options, callback=report_sweep if progress else callback)

        def fit_tensor(tensor: Tensor, start: str | CPModel) -> CPModel:
            if data.is_least_squares:
                fitter = Fitter(tensor, data.constraints, rank, labels=data.labels)
                return fitter.fit(rank, options, start)
            if tensor.is_complex:
                fitter = WeightedFitter(tensor, data.constraints, rank, data.weights, data.labels)
                return fitter.fit(rank, options, start)
            from polyadic.batch.loss_fitting import LossFitter  # It loads Numba.

            arguments = data.constraints, rank, data.loss, data.weights, data.labels
            return LossFitter(tensor, *arguments).fit(rank, options, start)

        model = fit_tensor(data.tensor, init)
        if options.tol:
            data, model = data.refine_centering(model, fit_tensor)
    if data.is_least_squares and not data.tensor.is_complex:
        notes += suggest_count_loss(data.tensor)
    notes += suggest_merge(data.tensor, model)
    model = data.restore_model(model)
    assert model.report is not None
    model.report = report = replace(model.report, notes=(*notes, *model.report.notes))
    is_truncated = options.tol and report.stop_reason == "max_sweeps"
    if is_rank_unclear or is_truncated or report.degenerate or report.hidden or report.unobserved:
        warnings.warn(" ".join(report.notes), FitWarning, stacklevel=2)
    return model


def _scan_ranks(data: FitInput, init: Any, progress: bool) -> tuple[FitInput, Any]:
    from polyadic.selection.scan import scan_input

    if not isinstance(init, str):
        raise ValueError("a model given as init has a rank already, so rank cannot be 'auto'")
    data.prepare_init(init, 1)
    data, scan = scan_input(data, progress=progress)
    if scan.rank is None:
        raise ValueError(f"{scan.reason} Give the rank yourself.")
    return data, scan
