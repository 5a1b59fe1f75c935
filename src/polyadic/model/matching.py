"""Matching of the components of two CP models."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polyadic.kernels.arrays import Array, HostArray, is_complex, to_double, to_host
from polyadic.kernels.contract import compute_hadamard
from polyadic.kernels.solve import compute_signs
from polyadic.model.cp_model import CPModel, normalize_factor


def factor_match_score(
    model: Any, other: Any, *, skip_mode: int | str | None = None, weighted: bool = False
) -> float:
    """Return the factor match score (FMS) of two models, from 0 to 1.

    A pair of components scores ``|cos(a, a') cos(b, b') cos(c, c') ...|`` (Tucker's congruence).
    The result is the mean over the best one-to-one assignment, so it does not depend on the order
    or scale of the components. If the ranks differ, unassigned components are ignored.

    Parameters
    ----------
    model, other
        Each a `CPModel` or a ``(weights, factors)`` pair. Modes are matched by name and rows by
        label.
    skip_mode
        A mode of ``model`` to ignore, such as that of the samples if they differ.
    weighted
        Whether to multiply each pair's score by the ratio of its smaller to its larger weight.

    References
    ----------
    Acar, Dunlavy, Kolda and Mørup (2011), "Scalable tensor factorizations for incomplete data".

    Examples
    --------
    >>> factors = [np.random.default_rng(0).random((size, 2)) for size in (4, 5, 6)]
    >>> swapped = [3 * factor[:, ::-1] for factor in factors]
    >>> round(factor_match_score((None, factors), (None, swapped)), 9)
    1.0
    """
    model, other = CPModel.of(model), CPModel.of(other)
    scores = compute_congruence(_get_reference_factors(model, other, skip_mode), other.factors)
    if weighted:
        weights, other_weights = abs(normalize_model(model)[0]), abs(normalize_model(other)[0])
        larger = np.maximum.outer(weights, other_weights)
        scores *= np.minimum.outer(weights, other_weights) / np.where(larger > 0, larger, 1)
    return float(scores[assign_components(scores)].mean())


def align(model: Any, reference: Any, *, skip_mode: int | str | None = None) -> CPModel:
    """Return ``model`` with its components in the order and with the signs of ``reference``.

    The order is the assignment that maximises `factor_match_score`, with unassigned components
    last. The result represents the same tensor as ``model``. A constrained mode keeps its signs.
    Complex columns are rotated in phase.

    Parameters
    ----------
    model, reference
        Each a `CPModel` or a ``(weights, factors)`` pair. Modes are matched by name and rows by
        label.
    skip_mode
        A mode of ``reference`` to ignore.

    Examples
    --------
    >>> factors = [np.random.default_rng(0).random((size, 2)) for size in (4, 5, 6)]
    >>> swapped = CPModel([1.0, 2.0], [factor[:, ::-1] for factor in factors])
    >>> align(swapped, (None, factors)).weights
    array([2., 1.])
    """
    source = CPModel.of(model)
    order, factors = align_factors(
        _get_reference_factors(CPModel.of(reference), source, skip_mode),
        list(map(to_host, source.factors)),
        [mode for mode, constraints in enumerate(source.constraints) if not constraints],
    )
    return source.replace_factors(to_host(source.weights)[order], factors)


def align_factors(
    reference: Sequence[Array | None], factors: Sequence[HostArray], sign_free_modes: Sequence[int]
) -> tuple[HostArray, list[HostArray]]:
    """Return the column order, and copies of ``factors`` in the order and signs of ``reference``.

    A mode whose reference is None is not compared. Signs or phases change only in
    ``sign_free_modes``; the one that agrees least compensates for the others, so that
    ``(weights[order], result)`` represents the same tensor.
    """
    cosines = _compute_mode_cosines(reference, factors)
    rows, columns = assign_components(abs(compute_hadamard(list(cosines.values()))))
    order = np.concatenate([columns, np.setdiff1d(np.arange(factors[0].shape[1]), columns)])
    dtype = np.result_type(*factors, *(np.complex64 for c in cosines.values() if is_complex(c)))
    aligned = [f[:, order].astype(dtype) if dtype.kind == "c" else f[:, order] for f in factors]
    for index, pair in enumerate(zip(rows, columns, strict=True) if sign_free_modes else ()):
        agreements = np.array([cosines[k][pair] if k in cosines else 0 for k in sign_free_modes])
        signs, weakest = compute_signs(agreements), abs(agreements).argmin()
        signs[weakest] *= signs.prod().conj()
        for mode, sign in zip(sign_free_modes, signs, strict=True):
            aligned[mode][:, index] *= sign
    return order, aligned


def compute_congruence(reference: Sequence[Array | None], factors: Sequence[Array]) -> HostArray:
    """Return the absolute product over modes of the column cosines, reference rank by rank.

    A mode whose reference is None is not compared.
    """
    return np.asarray(abs(compute_hadamard([*_compute_mode_cosines(reference, factors).values()])))


def assign_components(scores: HostArray) -> tuple[HostArray, HostArray]:
    """Return the ascending rows and the columns of the assignment with the highest total score."""
    best = scores.argmax(axis=1)
    if len(set(best.tolist())) == len(best):  # It is optimal, and SciPy is slow to import.
        return np.arange(len(best)), best
    from scipy.optimize import linear_sum_assignment

    rows, columns = linear_sum_assignment(scores, maximize=True)
    return rows, columns


def normalize_model(model: CPModel) -> tuple[HostArray, list[HostArray]]:
    """Return the weights and factors on the host, in double precision, with unit columns."""
    factors, norms = zip(*map(normalize_factor, model.factors), strict=True)
    return compute_hadamard([to_host(model.weights).astype(np.float64), *norms]), list(factors)


def _compute_mode_cosines(
    reference: Sequence[Array | None], factors: Sequence[Array]
) -> dict[int, HostArray]:
    return {
        mode: _compute_cosines(expected, factor)
        for mode, (expected, factor) in enumerate(zip(reference, factors, strict=True))
        if expected is not None
    }


def _compute_cosines(factor: Array, other: Array) -> HostArray:
    left, right = to_double(to_host(factor)), to_double(to_host(other)).conj()
    squares = [np.einsum("ir,ir->r", matrix, matrix.conj()).real for matrix in (left, right)]
    if all(values.min() > 1e-100 and values.max() < 1e100 for values in squares):
        cosines = left.T @ right / np.sqrt(np.outer(*squares))  # This copies no factor.
    else:
        cosines = normalize_factor(left)[0].T @ normalize_factor(right)[0]
    return np.asarray(cosines / np.maximum(abs(cosines), 1))


def _get_reference_factors(
    reference: CPModel, model: CPModel, skip_mode: int | str | None
) -> list[HostArray | None]:
    """Return the factors of ``reference`` in the mode and row order of ``model``."""
    skipped = None if skip_mode is None else reference.labels.get_mode_index(skip_mode)
    name = "the other model"
    try:
        modes, rows = reference.labels.match(model.labels, name, skip_mode=skipped)
        factors: list[HostArray | None] = [None] * len(modes)
        for mode in set(range(len(modes))) - {skipped}:
            if reference.shape[mode] != model.shape[modes[mode]]:
                raise ValueError(f"the models have the shapes {reference.shape} and {model.shape}")
            factor, indices = to_host(reference.factors[mode]), rows[mode]
            factors[modes[mode]] = factor if indices is None else factor[indices.argsort()]
    except ValueError as error:
        raise ValueError(f"{error}; to ignore one mode, name it in skip_mode") from None
    return factors
