"""Core consistency (CORCONDIA; Bro and Kiers, 2003)."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polyadic.batch.scoring import prepare_model_input
from polyadic.checks import require_memory
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import compute_hadamard, reconstruct_array
from polyadic.kernels.solve import compute_gram
from polyadic.model.cp_model import CPModel
from polyadic.model.matching import normalize_model
from polyadic.model.report import FitWarning
from polyadic.selection.table import format_corcondia
from polyadic.tensors.base import Tensor, rescale_tensor
from polyadic.tensors.masked import MaskedTensor


class CoreConsistency(NamedTuple):
    """A model's CORCONDIA, and its score on data that it fits exactly."""

    value: float
    ceiling: float


def corcondia(X: Any, model: Any, *, mask: Any = None, absent: str | None = None) -> float:
    """Return the core consistency (CORCONDIA): 100 if the components do not interact in ``X``.

    ``100 (1 - |G - I|^2 / R)``, where ``G`` is the least-squares Tucker core for the model's
    factors and ``I`` is the superdiagonal tensor of ones. The columns are first scaled to norm
    one, with all the weight in the first mode, so their scale and order do not matter. Above
    about 80 the CP structure is appropriate; near or below zero the rank is too high.

    Parameters
    ----------
    X
        The data, of any order and kind. Missing cells take the model's values. Modes are matched
        to the model's by name, and rows by label.
    model
        A `CPModel`, a `Parafac2Model` or a ``(weights, factors)`` pair.
    mask, absent
        As in `polyadic.cp`, but ``absent`` is by default the model's.

    Warns
    -----
    FitWarning
        If the rank exceeds a mode's length, or a factor's columns are dependent. Many cores
        then fit equally well and the smallest is used; the warning gives the highest score
        that is still possible.

    References
    ----------
    Bro and Kiers (2003), "A new efficient method for determining the number of components in
    PARAFAC models".

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> model = CPModel(None, [rng.random((size, 3)) for size in (6, 7, 8)])
    >>> round(corcondia(model.to_array(), model))
    100
    """
    if hasattr(model, "stacked"):
        from polyadic.parafac2.scoring import evaluate_model, match_columns

        if mask is not None or absent is not None:
            raise ValueError("mask and absent do not apply to a PARAFAC2 model; use NaN")
        score, model = evaluate_model(model, match_columns(model, X))[1], model.stacked
    else:
        model = CPModel.of(model)
        score = compute_core_consistency(prepare_model_input(model, X, mask, absent), model)
    if note := format_ceiling_note(model, score):
        warnings.warn(note, FitWarning, stacklevel=2)
    return score.value


def compute_core_consistency(tensor: Tensor, model: CPModel) -> CoreConsistency:
    """Return the CORCONDIA of ``model``, from one projection of the data."""
    if model.loss != "gaussian":
        raise ValueError(
            f"CORCONDIA is defined for least squares, not for the {model.loss} loss; "
            "compare ranks with select_rank(X, loss=...) instead"
        )
    tensor, scale = rescale_tensor(tensor)
    weights, factors = normalize_model(model)
    factors[0] = factors[0] * (weights / scale)
    require_memory(
        32 * math.prod(min(size, model.rank) for size in model.shape),
        f"the core of a model of rank {model.rank} and order {len(factors)}",
        "evaluate a model of this size by its held-out error instead",
    )
    bases, singular_values, right_vectors = zip(*map(compute_truncated_svd, factors), strict=True)
    # G - I has two orthogonal parts: the pseudo-inverses applied to the residual, and the part
    # of I that lies in the null space of a factor.
    attainable = compute_hadamard(list(map(compute_gram, right_vectors))).sum().real
    ceiling = 100 * float(attainable) / model.rank
    if not all(map(len, singular_values)):
        return CoreConsistency(0.0, 0.0)
    deviation = _project_residual(tensor, factors, bases)
    for mode, values in enumerate(singular_values):
        deviation = deviation / values.reshape(-1, *[1] * (len(singular_values) - 1 - mode))
    return CoreConsistency(
        ceiling - 100 * float(np.vdot(deviation, deviation).real) / model.rank, ceiling
    )


def format_ceiling_note(model: CPModel, score: CoreConsistency) -> str | None:
    """Return a note that explains ``score`` if its ceiling is below 100, and otherwise None."""
    if score.ceiling > 100 - 1e-6:
        return None
    mode = int(np.argmin(model.shape))
    name = model.labels.get_mode_name(mode)
    cause = (
        f"Rank {model.rank} exceeds the length of {name} ({model.shape[mode]})"
        if model.rank > model.shape[mode]
        else f"At rank {model.rank} a factor's columns are linearly dependent"
    )
    return (
        f"{cause}, so many cores fit equally well and CORCONDIA is only a rough guide: with the "
        f"smallest core it is {format_corcondia(score.value)}, where an exact fit would score "
        f"{score.ceiling:.1f}."
    )


def compute_truncated_svd(factor: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """Return ``U, s, V'`` of ``factor``, truncated to its numerical rank."""
    left, values, right = np.linalg.svd(factor, full_matrices=False)
    is_nonzero = values > 1e-13 * values.max(initial=0)
    return left[:, is_nonzero], values[is_nonzero], right[is_nonzero]


def _project_residual(
    tensor: Tensor, factors: Sequence[HostArray], bases: Sequence[HostArray]
) -> HostArray:
    """Contract every mode of data minus model, which is zero at missing cells, with its basis."""
    data = tensor.project(dict(enumerate(bases)))
    reconstruction = reconstruct_array(
        [basis.conj().T @ factor for basis, factor in zip(bases, factors, strict=True)]
    )
    if not isinstance(tensor, MaskedTensor):
        return np.asarray(data - reconstruction)
    # The pattern times a rank-one term is the pattern with each mode's rows rescaled.
    on_pattern = np.zeros_like(reconstruction)
    for component in range(factors[0].shape[1]):
        weights, columns = normalize_model(CPModel(None, [f[:, [component]] for f in factors]))
        scaled = {mode: basis * columns[mode].conj() for mode, basis in enumerate(bases)}
        on_pattern += weights[0] * tensor.pattern.project(scaled)
    return np.asarray(data - (reconstruction - on_pattern if tensor.marks_missing else on_pattern))
