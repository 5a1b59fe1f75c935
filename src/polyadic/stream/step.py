"""The result of one update."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polyadic.checks import require_memory, validate_integer
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import reconstruct_array
from polyadic.stream.algorithm import TrackingAlgorithm
from polyadic.stream.arrays import (
    Slices,
    get_slice,
    get_values,
    replace_values,
    scale_slices,
    sum_by_slice,
)
from polyadic.stream.explanation import (
    Cell,
    Contribution,
    compute_row_deviations,
    is_total_anomaly,
    label_rows,
    rank_rows,
)
from polyadic.stream.incidents import Incident
from polyadic.stream.kernels.slices import ANOMALY, SQUARED_NORM, SQUARED_RESIDUAL
from polyadic.stream.layout import SliceLayout
from polyadic.stream.monitor import Observation
from polyadic.stream.scoring import SliceFactors, SliceFit, compute_relative_errors
from polyadic.stream.season import Expectation
from polyadic.stream.validation import SliceBatch
from polyadic.tensors.coo import SparseTensor


class Step:
    """The result of one update, with one row or value for each of its slices.

    During the warm-up, `ready` is False and the values are NaN. Later updates never change a step.
    It holds a copy of its slices, so on a long stream keep its values and not the step itself.

    Attributes
    ----------
    index
        The index of the first slice of the update, from 0.
    times
        The time labels of the slices, or None if they have none.
    """

    def __init__(
        self,
        index: int,
        batch: SliceBatch,
        fit: SliceFit,
        algorithm: TrackingAlgorithm[Any],
        factors: tuple[SliceFactors, SliceFactors] | None = None,
        observations: Sequence[Observation] = (),
    ) -> None:
        self.index, self.times, self._is_single = index, batch.times, batch.is_single
        self._previous = factors[0] if factors else None
        self._updated = factors[1] if factors else None
        self._layout = factors[0].layout if factors else batch.layout
        self._fit, self._algorithm, self._observations = fit, algorithm, observations
        self._updated_fit: SliceFit | None = None

    @property
    def ready(self) -> bool:
        """Whether the tracker had a model to fit the slices to."""
        return self._updated is not None

    @property
    def scores(self) -> HostArray:
        """Slices x rank: the coefficient of each unit-norm component, in the data's units."""
        norms = np.sqrt(self._updated.squared_norms) if self._updated else 1.0
        return np.asarray(self._get_scores() * (norms * self._layout.scale), self._layout.dtype)

    @property
    def relative_error(self) -> HostArray:
        """``|x - model| / |x|`` on the observed cells, after the update; 0 for a blank slice."""
        return compute_relative_errors(self._get_updated_fit().statistics)

    @property
    def relative_error_before_update(self) -> HostArray:
        """The error against the factors before the update: what ``tracker.history`` keeps."""
        return compute_relative_errors(self._fit.statistics)

    @property
    def anomaly(self) -> HostArray:
        """How unusual the residual, the volume or a row's total was; above 5 is an alert.

        It is a robust z-score. Ordinary slices score from about -3 to 3, and missing ones 0.
        """
        return self._fit.statistics[:, ANOMALY].copy()

    def filled(self) -> Any:
        """Return the slices with the model in their missing cells, which stay NaN in the warm-up.

        Rows are in the tracker's order, so labelled data is returned with labels. A slice with no
        observed cell repeats the last scores. Slices that are kept sparse are returned sparse.
        """
        return self._export(self._fit.data)

    @property
    def reconstruction(self) -> Any:
        """The model of each slice after the update, shaped like `filled` and dense."""
        return self._export(self._reconstruct())

    @property
    def residual(self) -> Any:
        """The slices minus their `reconstruction`; NaN in a missing cell."""
        model = self._reconstruct()
        return self._export(self._get_observed() - model)

    @property
    def outlier_mask(self) -> Any:
        """Where `residual` is beyond four robust standard deviations: a video's foreground.

        It is False in a missing cell, and in the warm-up.
        """
        if (mask := self._fit.outlier_mask) is None:
            model = self._reconstruct()
            mask = np.zeros(model.shape, bool)
            if self.ready:
                mask = self._algorithm.compute_outlier_mask(self._get_observed(), model)
        return self._export(mask)

    @property
    def expected(self) -> Any:
        """The forecast of each slice from those before it, shaped like `filled` and dense.

        It is NaN in the warm-up and for a revised slice.
        """
        cells = np.full(self._require_dense_shape(), np.nan, self._fit.data.dtype)
        for row, (expectation, _) in zip(cells, self._observations, strict=False):
            assert self._previous
            row[:] = expectation.compute_cells(self._previous)
        return self._export(cells)

    @property
    def incidents(self) -> list[Incident]:
        """The incidents that this update began or extended, as they were after it."""
        latest = {record.id: record for _, records in self._observations for record in records}
        return [record.to_incident(self._layout.unmerged) for record in latest.values()]

    def top_rows(self, count: int = 3, slice: int = -1) -> list[Contribution]:
        """Return the rows that deviate most: the first of each mode, then the second, and so on.

        The deviation is that of the row totals if they raised the anomaly score, and otherwise the
        residual before the update.

        Parameters
        ----------
        count
            The maximum number of rows. The shares of all rows of one mode add up to 1.
        slice
            The index of the slice within this step.
        """
        count, layout = validate_integer("count", count, 1), self._layout.unmerged
        data, _, expectation = self._select_slice(slice)
        if self._previous is None:
            return []
        squares = compute_row_deviations(self._previous, data, expectation)[0]
        ranked = [
            (rank, -row.share * layout.shape[mode], mode, row)
            for mode, rows in enumerate(rank_rows(layout, squares, count))
            for rank, row in enumerate(label_rows(layout, mode, rows))
        ]
        return [entry[-1] for entry in sorted(ranked)[:count]]

    def get_top_cells(self, count: int = 3, slice: int = -1) -> list[Cell]:
        """Return the observed cells that are farthest from their expected values.

        These are the values of `expected`. Without a period, and unless the totals raised the
        anomaly score, they are the model's fit to the slice. Of a large sparse slice, only the
        stored entries are ranked.

        Parameters
        ----------
        count
            The maximum number of cells.
        slice
            The index of the slice within this step.
        """
        count, factors = validate_integer("count", count, 1), self._previous
        data, index, expectation = self._select_slice(slice)
        if factors is None:
            return []
        layout = self._layout.unmerged
        if expectation and expectation.siblings and isinstance(data, SparseTensor):
            data = data.to_array().reshape(1, -1)
        is_forecast = expectation and (expectation.siblings or is_total_anomaly(expectation))
        if isinstance(data, np.ndarray) and expectation and is_forecast:
            expected = expectation.compute_cells(factors)
        else:
            expected = factors.reconstruct(data, factors.project(data).scores).ravel()
        observed = get_values(data).ravel()
        errors = abs(observed - expected)
        if self._fit.missing_mask is not None and not layout.sparse:
            errors[self._fit.missing_mask[index]] = 0
        top = np.argsort(-errors, kind="stable")[: min(count, np.count_nonzero(errors))]
        is_sparse = isinstance(data, SparseTensor)
        coords = data.coords[1:, top] if is_sparse else np.unravel_index(top, layout.shape)  # type: ignore[union-attr]
        modes = np.argsort(layout.block_modes).tolist()
        return [
            Cell(
                tuple(layout.labels.get_row_label(mode, rows[mode]) for mode in modes),
                (expected[cell] * layout.scale).item(),
                (observed[cell] * layout.scale).item(),
            )
            for cell, *rows in zip(top, *coords, strict=True)
        ]

    def _select_slice(self, slice: int) -> tuple[Slices, int, Expectation | None]:
        count = len(self._fit.scores)
        index = validate_integer("slice", slice, -count, count - 1) % count
        expectation = self._observations[index][0] if self._observations else None
        return get_slice(self._fit.data, index), index, expectation

    def __repr__(self) -> str:
        last = self.index + len(self._fit.scores) - 1
        span = f"slice {last}" if last == self.index else f"slices {self.index} to {last}"
        if not self.ready:
            return f"Step({span}, warming up)"
        error, anomaly = self.relative_error.mean(), self.anomaly.max()
        return f"Step({span}, relative error {error:.4g}, anomaly {anomaly:.1f})"

    def _export(self, data: Slices) -> Any:
        return export_slices(data, self._layout, self.times, self._is_single)

    def _require_dense_shape(self) -> tuple[int, int]:
        """Return the number of slices and of their cells, if they fit in memory."""
        count, layout = len(self._fit.scores), self._layout
        job = f"a dense result of {count} slices of shape {layout.shape}"
        require_memory(32 * count * layout.cell_count, job, "use step.get_top_cells()")
        return count, layout.cell_count

    def _reconstruct(self) -> HostArray:
        shape, factors = self._require_dense_shape(), self._updated
        if factors is None:
            return np.full(shape, np.nan, self._fit.data.dtype)
        return np.asarray(reconstruct_array([self._get_scores(), *factors.matrices])).reshape(shape)

    def _get_observed(self) -> HostArray:
        """Return the slices as b x cells, with NaN in their missing cells."""
        data, mask = self._fit.data, self._fit.missing_mask
        if mask is not None:
            data = replace_values(data, np.where(mask, np.nan, get_values(data)))
        return data if isinstance(data, np.ndarray) else data.to_array().reshape(data.shape[0], -1)

    def _get_scores(self) -> HostArray:
        return (self._get_updated_fit() if self._algorithm.rescores_slices else self._fit).scores

    def _get_updated_fit(self) -> SliceFit:
        """Return the fit to the updated factors; lazily, since it costs a pass over the data."""
        fit, factors = self._fit, self._updated
        if factors is None or factors is self._previous:
            return fit
        if self._updated_fit is None:
            new = factors.project(fit.data, None if self._algorithm.rescores_slices else fit.scores)
            new.statistics[:, SQUARED_NORM] = fit.statistics[:, SQUARED_NORM]
            if fit.missing_mask is not None:
                squares = abs(get_values(fit.data) - factors.reconstruct(fit.data, new.scores)) ** 2
                new.statistics[:, SQUARED_RESIDUAL] -= sum_by_slice(
                    fit.data, squares * fit.missing_mask
                )
            self._updated_fit = new
        return self._updated_fit


def export_slices(
    data: Slices, layout: SliceLayout, times: HostArray | None, is_single: bool
) -> Any:
    """Return a batch in the caller's units, dtype and mode order, with labels if it has names."""
    dtype = "bool" if data.dtype == bool else layout.dtype
    is_scaled = layout.scale != 1 and dtype != "bool"
    data = layout.to_input_modes(scale_slices(data, layout.scale) if is_scaled else data)
    layout, modes = layout.input_layout, list(range(data.ndim))
    modes = modes[1:] if is_single else layout.to_block_order(modes)
    labels = layout.labels if is_single else layout.get_block_labels(times)
    if isinstance(data, SparseTensor):
        shape = [data.shape[mode] for mode in modes]
        return SparseTensor(data.coords[modes], data.values.astype(dtype), shape, labels)
    array = (data[0] if is_single else data.transpose(modes)).astype(dtype)
    if None in labels.dims:
        return array
    import xarray

    coords = {dim: labels.get_zoned_coords(mode) for mode, dim in enumerate(labels.dims)}
    return xarray.DataArray(array, {d: c for d, c in coords.items() if c is not None}, labels.dims)
