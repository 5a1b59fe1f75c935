"""Conversion of the caller's data and starting model to what a fit works on."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyadic.batch.centering import refine_centering
from polyadic.batch.diagnostics import format_unobserved_notes
from polyadic.batch.fitting import Fitter, validate_number_type
from polyadic.batch.loss_inputs import CellWeights, prepare_cell_weights, validate_preprocessing
from polyadic.batch.merged_rows import (
    restore_merged_rows,
    scatter_rows,
    select_array_rows,
    select_tensor_rows,
)
from polyadic.batch.options import FitOptions
from polyadic.batch.problem import validate_complex_loss
from polyadic.checks import validate_choice
from polyadic.constraints.base import Constraint
from polyadic.constraints.composition import ModeConstraints, resolve_constraints
from polyadic.constraints.orthogonal import Orthogonal
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.threads import single_blas_thread
from polyadic.losses.base import Loss
from polyadic.losses.builtin import resolve_loss
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels, format_items
from polyadic.model.preprocessing import Preprocessing
from polyadic.tensors.base import Tensor
from polyadic.tensors.conversion import load_host_array, to_tensor
from polyadic.tensors.coo import resolve_absent
from polyadic.tensors.merging import merge_inputs
from polyadic.tensors.unwrapping import get_order, is_ragged

#: With fewer rows, a matrix of small integers could pass for a long table by chance.
_MIN_LONG_TABLE_ROWS = 8


@dataclass(frozen=True, eq=False)
class FitInput:
    """The validated, merged, centred and scaled data of a fit, and the options that refer to it.

    ``centered`` holds the array and the mode of means that are from the observed cells only.
    """

    tensor: Tensor
    labels: Labels
    constraints: ModeConstraints
    loss: Loss
    weights: CellWeights
    absent: str
    preprocessing: Preprocessing | None = None
    centered: tuple[HostArray, int] | None = None

    @property
    def is_least_squares(self) -> bool:
        """Whether the loss is Gaussian and the cell weights are uniform."""
        return self.loss == "gaussian" and self.weights.array is None

    def prepare_init(self, init: Any, rank: int) -> str | CPModel:
        """Return the name of a start, or a model with the modes and rows of ``tensor``."""
        if isinstance(init, str):
            return validate_choice("init", init, ("auto", "svd", "random"))
        weights, factors = model = CPModel.of(init).to_host()
        if model.is_complex and not self.tensor.is_complex:
            raise ValueError("init is complex but X is real; pass X.astype(complex)")
        merge, shape = self.labels.merge, list(self.tensor.shape)
        if len(factors) == len(shape):
            pairs = zip(*self.labels.match(model.labels, "init"), strict=True)
            factors = [factors[k] if rows is None else factors[k][rows] for k, rows in pairs]
        if merge:
            shape[merge.mode] = merge.row_count
        if (actual := tuple(map(len, factors)), model.rank) != (tuple(shape), rank):
            advice = "; both need the same merge_modes" if bool(merge) != bool(model.merge) else ""
            raise ValueError(
                f"init has shape {actual} and rank {model.rank}, "
                f"but the fit needs shape {tuple(shape)} and rank {rank}{advice}"
            )
        if merge and (rows := self.labels.coords[merge.mode]) is not None:
            factors[merge.mode] = factors[merge.mode][rows]
        return CPModel(weights, factors)

    def drop_unobserved_rows(self) -> FitInput:
        """Return merged data without its empty rows, such as bad bands."""
        if self.labels.merge is None or self.tensor.is_complete:
            return self
        tensor, labels, weights, kept_rows = self.tensor, self.labels, self.weights, {}
        for mode, constraints in enumerate(self.constraints):
            if mode != self.labels.merge.mode and ignores_row_order(constraints):
                tensor, rows = select_tensor_rows(tensor, mode)
                if rows is not None:
                    labels, weights = _select_rows(labels, weights, mode, rows)
                    kept_rows[mode] = rows
        # Joint centring needs the array that the means were taken from.
        if not kept_rows or (self.centered and not tensor.is_complete):
            return self
        fields = tensor, labels, self.constraints, self.loss, weights, self.absent
        return _ReducedInput(*fields, source=self, kept_rows=kept_rows)

    def refine_centering(
        self, model: CPModel, refit: Callable[[Tensor, CPModel], CPModel] | None = None
    ) -> tuple[FitInput, CPModel]:
        """Return the data and ``model`` with the means estimated jointly; `self` if they stand."""
        if self.centered is None or self.preprocessing is None or not self.is_least_squares:
            return self, model
        array, mode = self.centered
        model, shift = refine_centering(array, mode, model, refit or self._refit_model)
        if not shift.any():
            return self, model
        preprocessing = replace(self.preprocessing, offset=self.preprocessing.offset + shift)
        array = array - shift
        tensor, centered = to_tensor(array), (array, mode)
        return replace(self, tensor=tensor, preprocessing=preprocessing, centered=centered), model

    def _refit_model(self, tensor: Tensor, start: CPModel) -> CPModel:
        fitter = Fitter(tensor, self.constraints, start.rank, labels=self.labels)
        return fitter.fit(start.rank, FitOptions(), start)

    def restore_model(self, model: CPModel) -> CPModel:
        """Return a fit of ``tensor`` as a model of the caller's data."""
        model.preprocessing, model.absent = self.preprocessing, self.absent
        return restore_merged_rows(model)


@dataclass(frozen=True, eq=False, kw_only=True)
class _ReducedInput(FitInput):
    """The part of ``source`` that has the ``kept_rows`` of some modes."""

    source: FitInput
    kept_rows: Mapping[int, HostArray]

    def prepare_init(self, init: Any, rank: int) -> str | CPModel:
        if isinstance(start := self.source.prepare_init(init, rank), str):
            return start
        factors = [f[self.kept_rows.get(k, slice(None))] for k, f in enumerate(start.factors)]
        return CPModel(start.weights, factors)

    def restore_model(self, model: CPModel) -> CPModel:
        assert model.report is not None
        factors, labels, unobserved = list(model.factors), self.source.labels, []
        for mode, rows in self.kept_rows.items():
            size = self.source.tensor.shape[mode]
            factors[mode] = scatter_rows(factors[mode], rows, size)
            unobserved += [(mode, row) for row in np.setdiff1d(range(size), rows).tolist()]
        notes = (*model.report.notes, *format_unobserved_notes(unobserved, labels))
        report = replace(
            model.report, unobserved=(*model.report.unobserved, *unobserved), notes=notes
        )
        restored = model.replace_factors(model.weights, factors, report)
        restored.labels = labels
        return self.source.restore_model(restored)


def prepare_input(
    X: Any,
    mask: Any = None,
    absent: str = "zero",
    center: int | str | None = None,
    scale: int | str | None = None,
    *,
    constraints: Any = None,
    cell_weights: Any = None,
    merge_modes: Any = None,
    loss: Loss | str = "gaussian",
) -> FitInput:
    """Return the `FitInput` for these arguments of `polyadic.cp`."""
    validate_preprocessing(loss := resolve_loss(loss), center, scale)
    _refuse_other_inputs(X)
    labels = Labels.from_data(X, get_order(X))
    if merge_modes is not None:
        labels = labels.merge_modes(merge_modes, tuple(np.shape(X)))
    mode_constraints, merged_mode = resolve_constraints(constraints, labels), None
    if merge_modes is not None and (merge := labels.merge):
        merged_mode = merge.mode if ignores_row_order(mode_constraints[merge.mode]) else None
        X, mask, cell_weights = merge_inputs(
            X, mask, cell_weights, merge_modes, absent, may_reorder=merged_mode is not None
        )
        labels = X.labels
    weights, mask = prepare_cell_weights(cell_weights, X, mask)
    modes = [None if mode is None else labels.get_mode_index(mode) for mode in (center, scale)]
    resolved_absent, preprocessing, rows = resolve_absent(X, absent), None, None
    if modes != [None, None]:
        X, mask = load_host_array(X, mask), None
    if merged_mode is not None:
        X, mask, rows = select_array_rows(X, mask, merged_mode)
    if modes != [None, None]:
        preprocessing = Preprocessing.learn(X, *modes)
        X = preprocessing.apply(X)
    # BLAS threads spin long after the norm is computed, and would slow the work that follows.
    with single_blas_thread:
        tensor = to_tensor(X, mask=mask, absent=absent)
    validate_number_type(tensor, mode_constraints, labels)
    if tensor.is_complex:
        validate_complex_loss(loss)
    if merged_mode is not None and rows is None:
        tensor, rows = select_tensor_rows(tensor, merged_mode)
    if merged_mode is not None and rows is not None:
        labels, weights = _select_rows(labels, weights, merged_mode, rows)
    centered = None if modes[0] is None or tensor.is_complete else (X, modes[0])
    return FitInput(
        tensor, labels, mode_constraints, loss, weights, resolved_absent, preprocessing, centered
    )


def _select_rows(
    labels: Labels, weights: CellWeights, mode: int, rows: HostArray
) -> tuple[Labels, CellWeights]:
    """Return the labels and weights of ``rows``; unlabelled rows are labelled by their indices."""
    if weights.array is not None and weights.array.shape[mode] > 1:
        weights = weights._replace(array=weights.array.take(rows, mode))
    coords = labels.coords[mode]
    return labels.replace_rows(mode, rows if coords is None else coords[rows]), weights


def ignores_row_order(constraints: Sequence[Constraint]) -> bool:
    """Return whether a mode with these constraints may have its rows permuted."""
    return all(c.is_rowwise or isinstance(c, Orthogonal) for c in constraints)


def _refuse_other_inputs(X: Any) -> None:
    """Refuse what is not a tensor but is the input of another function."""
    if isinstance(X, str | os.PathLike):
        raise TypeError(f"X must be an array, not the path {str(X)!r}; open it with pa.read first")
    if is_ragged(X):
        raise ValueError("the matrices in X differ in shape; fit them with pa.fit_parafac2")
    if hasattr(X, "columns") and hasattr(X, "iloc"):
        refuse_long_table(X)


def refuse_long_table(table: Any) -> None:
    """Refuse a DataFrame in which columns of repeated values together identify each row."""
    if len(table) < _MIN_LONG_TABLE_ROWS or table.columns.inferred_type != "string":
        return
    counts = table.nunique()
    keys = counts[counts <= len(table) // 2]
    if len(keys) == len(counts):
        keys = keys.iloc[:-1]
    is_grid = len(keys) == len(counts) - 1 or math.prod(keys.tolist()) <= 20 * len(table)
    if 2 <= len(keys) <= 8 and is_grid and not table.duplicated(list(keys.index)).any():
        raise ValueError(
            f"X looks like a long table with the key columns {format_items(list(keys.index))}; "
            "make a tensor of it with pa.read_table(X, modes, value), or pass X.to_numpy() to "
            "factorise the table itself"
        )
