"""``polyadic.fit_parafac2``: validation of the options, and the warnings."""

import warnings
from typing import Any

from polyadic.batch.options import FitOptions
from polyadic.checks import MAX_RANK, validate_float, validate_integer
from polyadic.constraints.composition import ModeConstraints, resolve_constraints
from polyadic.kernels.threads import single_blas_thread
from polyadic.model.report import FitWarning
from polyadic.parafac2.fitting import INFEASIBILITY_NOTE, fit_samples
from polyadic.parafac2.model import Parafac2Model
from polyadic.parafac2.samples import Samples, prepare_samples


def fit_parafac2(
    X: Any,
    rank: int,
    *,
    varying_mode: int | str = 1,
    modes: Any = None,
    value: Any = None,
    constraints: Any = None,
    n_starts: int | None = None,
    max_sweeps: int = FitOptions.max_sweeps,
    tol: float = FitOptions.tol,
    seed: int = FitOptions.seed,
) -> Parafac2Model:
    """Fit a PARAFAC2 model: ``X_k ~ B_k diag(weights * A[k]) C'``, with ``B_k' B_k`` constant.

    Each sample has its own profiles ``B_k``, so its rows may shift or differ in number. The method
    is direct fitting with Nesterov extrapolation. Several starts compete by successive halving on
    compressed data, and the best is polished on ``X``.

    Parameters
    ----------
    X
        A list or dict of matrices with the same columns, a three-way array or its file, a
        directory of matrices, or a long table. NaN means missing. A row of an array or table that
        has no observed cell is padding, and is not part of its sample.
    rank
        The number of components, at most the length of the shortest sample.
    varying_mode
        The mode that shifts or differs in length. The first of the other two holds the samples.
        A list's modes are its samples (0), their rows (1) and their columns (2).
    modes, value
        The columns of a long table, as in `read_table`.
    constraints
        As in `cp`, with modes numbered as in ``X``. The varying mode takes only `NonNegative`.
    n_starts
        The number of starts; by default 8, or 4 for large data.
    max_sweeps, tol, seed
        As in `cp`.

    Warns
    -----
    FitWarning
        If the fit hits ``max_sweeps``, or has degenerate components or an unobserved row or column.

    References
    ----------
    Kiers, ten Berge and Bro (1999), "PARAFAC2 - Part I. A direct fitting algorithm for the
    PARAFAC2 model".

    Examples
    --------
    >>> import numpy as np
    >>> model = fit_parafac2([np.outer([0, 1, 2], [3, 4]), np.outer([5, 1], [3, 4])], rank=1)
    >>> model.to_arrays()[1].round(6)
    array([[15., 20.],
           [ 3.,  4.]])
    """
    rank = validate_integer("rank", rank, 1, MAX_RANK)
    options = create_options(n_starts, seed, max_sweeps, tol)
    samples = prepare_samples(X, varying_mode, modes, value)
    with single_blas_thread:
        model = fit_samples(samples, resolve_mode_constraints(constraints, samples), rank, options)
    report = model.report
    assert report is not None
    is_truncated = options.tol and report.stop_reason == "max_sweeps"
    is_infeasible = any(note.startswith(INFEASIBILITY_NOTE) for note in report.notes)
    if is_truncated or is_infeasible or report.degenerate or report.unobserved:
        warnings.warn(" ".join(report.notes), FitWarning, stacklevel=2)
    return model


def create_options(
    n_starts: int | None,
    seed: int,
    max_sweeps: int = FitOptions.max_sweeps,
    tol: float = FitOptions.tol,
) -> FitOptions:
    """Return the validated options of `fit_parafac2`."""
    return FitOptions(
        n_starts=None if n_starts is None else validate_integer("n_starts", n_starts, 1),
        max_sweeps=validate_integer("max_sweeps", max_sweeps, 1),
        tol=validate_float("tol", tol, 0),
        seed=validate_integer("seed", seed, 0),
    )


def resolve_mode_constraints(constraints: Any, samples: Samples) -> ModeConstraints:
    """Return the constraints of the model's modes, from those given for the input's modes."""
    resolved = resolve_constraints(constraints, samples.input_labels)
    return tuple(resolved[mode] for mode in samples.input_modes)
