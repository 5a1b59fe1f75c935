"""Where a slice deviates: its rows and cells, for `Step` and for incidents."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import compute_hadamard
from polyadic.stream.arrays import Slices, get_values
from polyadic.stream.kernels.seasonal_state import (
    DEVIATIONS,
    RESIDUAL_ANOMALY,
    TOTAL_ANOMALY,
)
from polyadic.stream.layout import SliceLayout
from polyadic.stream.scoring import SliceFactors
from polyadic.stream.season import Expectation
from polyadic.tensors.coo import SparseTensor


class Contribution(NamedTuple):
    """A mode and a row, by name and label where they have them, and its share of a deviation."""

    mode: int | str
    row: Any
    share: float


class Cell(NamedTuple):
    """A cell's label or index in each mode of the slice, and its expected and observed values."""

    labels: tuple[Any, ...]
    expected: Any
    observed: Any


def is_total_anomaly(expectation: Expectation | None) -> bool:
    """Return whether the totals of a slice explain its anomaly score better than its residual."""
    if expectation is None:
        return False
    return bool(expectation.report[TOTAL_ANOMALY] > max(expectation.report[RESIDUAL_ANOMALY], 0))


def compute_row_deviations(
    factors: SliceFactors, data: Slices, expectation: Expectation | None
) -> tuple[HostArray, float]:
    """Return the squared deviation of one slice in each row of each mode, and a signed direction.

    The deviation is that of the row totals if they raised the score, and otherwise the residual.
    """
    totals = np.zeros(1) if expectation is None else expectation.report[DEVIATIONS : -factors.rank]
    direction = float(totals @ abs(totals))
    if is_total_anomaly(expectation) and len(totals) > 1:
        return totals[1:] ** 2, direction
    scores = factors.project(data).scores
    values, model = get_values(data), factors.reconstruct(data, scores)
    if not is_total_anomaly(expectation) and values.size:
        errors = (abs(values) - abs(model) if factors.layout.is_complex else values - model).ravel()
        direction = float(errors[abs(errors).argmax()])
        if expectation and expectation.siblings:  # A low rank misplaces a missing row.
            direction = float(totals @ abs(totals))
    if not isinstance(data, SparseTensor):
        return factors.layout.unmerged.sum_by_row(abs(values - model) ** 2), direction
    # The residual of a row is the model's squared norm there, corrected at the stored entries.
    grams, residuals = [scores.T @ scores, *factors.grams[:-1]], []
    for mode, factor in enumerate(factors.matrices, 1):
        correction = np.bincount(data.coords[mode], values * (values - 2 * model), len(factor))
        residuals.append(np.vecdot(factor @ compute_hadamard(grams, mode), factor) + correction)
    return np.asarray(np.maximum(np.concatenate(residuals), 0)), direction


def rank_rows(layout: SliceLayout, squares: HostArray, count: int) -> list[list[tuple[int, float]]]:
    """Return the index and share of the ``count`` largest of ``squares`` in each mode."""
    ranked = []
    for column in layout.unpack(squares):
        shares = column[:, 0] / (column.sum() or 1)
        rows = np.argsort(-shares, kind="stable")[: min(count, np.count_nonzero(shares))]
        ranked.append(list(zip(rows.tolist(), shares[rows].tolist(), strict=True)))
    return ranked


def label_rows(layout: SliceLayout, mode: int, rows: Sequence[Sequence[Any]]) -> list[Contribution]:
    """Return (index, share) pairs of a mode of the slice with its name and labels."""
    name = layout.get_mode_key(mode)
    return [Contribution(name, layout.labels.get_row_label(mode, i), share) for i, share in rows]
