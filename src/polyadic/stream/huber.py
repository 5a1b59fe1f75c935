"""StreamingCP under the Huber loss: least squares, with the outlier cells imputed by the model.

Clipping residuals, as the loss alone does, would let a slow object leak into the factors. So Huber
weights only find the outliers, and `OutlierFilter` then treats them as missing.

On arrival, a new pattern in a few cells looks like outliers too, and a component that the initial
fit gave to one cell absorbs that cell's outliers. So the first slices are kept, and a fit to all
of them at once competes with the stream's model.
"""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.packed import pack_factors
from polyadic.kernels.contract import reconstruct_array
from polyadic.losses.builtin import HUBER_CONSTANT, Huber
from polyadic.model.labels import Labels
from polyadic.stream.algorithm import PriorGetter
from polyadic.stream.arrays import GrowableArray, Slices, get_values, select_cells
from polyadic.stream.batch_solver import fit_batch
from polyadic.stream.dense_summary import DenseSummary, generate_signs
from polyadic.stream.ghosts import find_ghost_cells, is_merged_image
from polyadic.stream.kernels.outlier_filter import CUTOFF
from polyadic.stream.kernels.slices import SQUARED_NORM
from polyadic.stream.layout import SliceLayout
from polyadic.stream.lighting import compensate_lighting
from polyadic.stream.outlier_filter import (
    OutlierFilter,
    compute_column_medians,
    estimate_scale,
    find_block_outliers,
    solve_robust_scores,
    threshold_z_scores,
)
from polyadic.stream.refit import align_restart
from polyadic.stream.schema import Saved
from polyadic.stream.scoring import SliceFactors, SliceFit
from polyadic.stream.streaming_cp import StreamingCPAlgorithm, StreamingCPState
from polyadic.stream.validation import SliceBatch
from polyadic.tensors.conversion import to_tensor

#: The weight of a slice in the moving average of the thresholds.
_AVERAGING_WEIGHT = 0.05
#: A lasting change of a few cells is learned after at most this many slices.
_MAX_VOTES = 500
#: The initial fit is repeated on the screened slices while its scale falls below this fraction.
_MAX_FIT_COUNT, _MIN_SCALE_RATIO = 6, 0.8
#: Images are refitted at least this often, so that the background follows the light.
_IMAGE_REFIT_INTERVAL = 16
#: The basis images beyond the rank, in which a new pattern of light grows to a component.
_SPARE_IMAGE_COUNT = 3
#: A ghost has been an outlier in this many frames, and in this fraction of the model's memory: a
#: plain object on a textured background looks like one. Tuned on squares planted on vtest.avi.
_MIN_GHOST_AGE, _GHOST_AGE_RATIO = 4, 1 / 8
#: The votes of a pixel that is learned anew.
_RESET_VOTES = 32
#: The most cells of raw slices that are kept, and the numbers of them that updates fit.
_MAX_RAW_CELLS, _REVIEW_LENGTHS = 1 << 20, frozenset(4**k for k in range(3, 10))
#: Such a fit replaces the stream's model below this ratio of their truncated losses. It exceeds 1,
#: since a component that absorbs one cell's outliers raises no loss. Tuned on NYC and Hangzhou.
_ACCEPTANCE_RATIO = 1.03
#: In a batch Huber fit, a slice's scale is at most this many thresholds, since outliers may be the
#: only non-zero cells of a slice. Tuned on Oslo.
_MAX_SCALE_RATIO = 4
#: One start of a slice's scores ignores cells beyond this multiple of the previous model's peak.
_PEAK_RATIO = 2


@dataclass(eq=False, kw_only=True)
class HuberState(StreamingCPState):
    """Adds the outlier filter, and the moving average of the thresholds for `Tracker.model`.

    ``raw`` holds the non-blank slices until they exceed `_MAX_RAW_CELLS`. It is None from then on,
    and for images or a model that does not cover the whole past.
    """

    filter: Annotated[OutlierFilter, Saved("filter")]
    threshold: Annotated[float, Saved("threshold")]
    raw: Annotated[GrowableArray | None, Saved("raw")]


@dataclass(frozen=True)
class HuberAlgorithm(StreamingCPAlgorithm):
    """Learns each slice with the model in place of its outlier cells."""

    supports_sparse = rescores_slices = False
    state_class: ClassVar[type[Any]] = HuberState
    loss = "huber"

    def fit_initial_factors(
        self, data: Slices, layout: SliceLayout, rank: int | str, seed: int
    ) -> list[HostArray]:
        """Alternate screening and least squares, and keep the better of two starts.

        The median slice misjudges a long-tailed signal. A batch Huber fit can learn outliers in
        its spare components, as it would the objects of a video, so images do not try it.
        """
        cells, is_image = get_values(data), is_merged_image(layout)
        median = compute_column_medians(cells)[0]
        flat = SliceLayout(median.shape, Labels.create_empty(1), 0, None, False, layout.dtype)
        factors = SliceFactors(median, flat, None)
        gains = [solve_robust_scores(factors, x, is_image) for x in cells]
        first = self._refine_factors(cells, layout, rank, seed, [np.array(gains), median[:, None]])
        if is_image:
            return first
        start = super().fit_initial_factors(data, layout, rank, seed)
        second = self._refine_factors(cells, layout, rank, seed, start)
        return first if _compute_loss_ratio(cells, first, second) < 1 else second

    def initialize_state(
        self, factors: SliceFactors, fit: SliceFit, max_scale: float = np.inf
    ) -> StreamingCPState:
        cells, model = _restore_missing_cells(fit), factors.reconstruct(fit.data, fit.scores)
        scales = _estimate_scales(cells, model, is_image := is_merged_image(factors.layout))
        scales = scales.clip(None, max_scale)
        outlier_filter = _screen_block(cells, model, scales)
        if is_image:  # Wrong initial pixels are found as ghosts, so they need not be outvoted.
            outlier_filter.votes[outlier_filter.votes > 0] = self._max_votes
        state = super().initialize_state(factors, replace(fit, data=model))
        threshold = HUBER_CONSTANT * float(np.median(scales))
        is_whole = self.keep_history and self.forgetting == 1 and not self.window
        raw = None
        if is_whole and not is_image and cells.size <= _MAX_RAW_CELLS:
            raw = GrowableArray(cells[fit.statistics[:, SQUARED_NORM] > 0])
        return HuberState(**vars(state), filter=outlier_filter, threshold=threshold, raw=raw)

    def compute_scores(
        self, factors: SliceFactors, batch: SliceBatch, get_prior: PriorGetter
    ) -> SliceFit:
        cells, is_image = get_values(batch.data), is_merged_image(factors.layout)
        scores, latest = np.empty((len(cells), factors.rank)), get_prior()[0]
        for index, x in enumerate(cells):
            # A large object would bias least squares, and so would a spike of high leverage.
            start = latest if is_image else _solve_without_peaks(factors, x, latest)
            scores[index] = solve_robust_scores(factors, x, is_image, start)
            latest = latest if is_image else scores[index]
        try:
            return factors.project(cells, scores, batch.is_borrowed)
        except ValueError:  # Too few cells may be observed, so this starts from the prior.
            starts = super().compute_scores(factors, batch, get_prior).scores
        pairs = zip(cells, starts, strict=True)
        scores = np.array([solve_robust_scores(factors, x, is_image, start) for x, start in pairs])
        return factors.impute(cells.copy(), scores)

    def update_state(self, state: StreamingCPState, fit: SliceFit) -> None:
        assert isinstance(state, HuberState)
        cells, factors, accepted = _restore_missing_cells(fit), state.factors, []
        fit.outlier_mask, algorithm = np.zeros(cells.shape, bool), self
        for index, x in enumerate(cells):
            span = slice(index, index + 1)
            scores = fit.scores[index] if state.factors is factors else None
            if scores is None and not is_merged_image(factors.layout):
                model = factors.reconstruct(cells[span], fit.scores[span])
                scores = state.factors.project(model).scores[0]
            data, squared_z, scale = self._screen_slice(state, state.filter, x, scores)
            if fit.statistics[index, SQUARED_NORM]:
                fit.outlier_mask[index] = threshold_z_scores(squared_z)
                state.threshold += _AVERAGING_WEIGHT * (HUBER_CONSTANT * scale - state.threshold)
                self._update_background(state, x, data[0], fit.outlier_mask[index])
            mask = None if fit.missing_mask is None else fit.missing_mask[span]
            part = SliceFit(data, fit.scores[span], fit.statistics[span], fit.partials, mask)
            StreamingCPAlgorithm.update_state(algorithm, state, part)
            algorithm = replace(self, keep_history=True)  # The past is cleared once per block.
            accepted.append(data)
            if state.raw and fit.statistics[index, SQUARED_NORM]:
                state.raw.append(cells[span])
                if state.raw.length in _REVIEW_LENGTHS or state.raw.array.size > _MAX_RAW_CELLS:
                    self._review_raw_slices(state)
        if state.factors is not factors:
            fit.scores[:] = [state.factors.project(data).scores[0] for data in accepted]

    def get_factors(
        self, state: StreamingCPState, scores: HostArray, is_blank: HostArray
    ) -> list[HostArray]:
        assert isinstance(state, HuberState)
        matrices = super().get_factors(state, scores, is_blank)
        if state.raw and state.raw.length and not state.is_initial:
            current = [matrices[0][~is_blank], *matrices[1:]]
            if better := self._refit_raw_slices(state.raw.array, state.factors.layout, current):
                matrices[0][~is_blank], *matrices[1:] = better[0]
        return matrices

    def compute_outlier_mask(self, observed: HostArray, model: HostArray) -> HostArray:
        return find_block_outliers(observed, model)

    def select_slices(
        self,
        state: StreamingCPState,
        order: HostArray,
        outlier_weights: HostArray,
        fit: SliceFit | None,
    ) -> None:
        assert isinstance(state, HuberState)
        if state.raw:
            added = (
                []
                if fit is None
                else [_restore_missing_cells(fit)[fit.statistics[:, SQUARED_NORM] > 0]]
            )
            raw = np.concatenate([state.raw.array, *added])[order]
            state.raw = GrowableArray(raw) if raw.size <= _MAX_RAW_CELLS else None
        if fit is not None:
            pairs = zip(_restore_missing_cells(fit), fit.scores, strict=True)
            rows = [self._screen_slice(state, deepcopy(state.filter), *pair)[0] for pair in pairs]
            fit = replace(fit, data=np.concatenate(rows))
        super().select_slices(state, order, outlier_weights, fit)

    def select_rows(
        self, state: StreamingCPState, layout: SliceLayout, mode: int, rows: HostArray
    ) -> None:
        assert isinstance(state, HuberState)
        shape, arrays = state.factors.layout.shape, vars(state.filter).values()
        state.filter = OutlierFilter(*(select_cells(a[None], shape, mode, rows)[0] for a in arrays))
        state.raw = state.raw and GrowableArray(select_cells(state.raw.array, shape, mode, rows))
        super().select_rows(state, layout, mode, rows)

    def pad_state(self, state: StreamingCPState, old: SliceLayout) -> None:
        assert isinstance(state, HuberState)
        layout, arrays = state.factors.layout, vars(state.filter).values()
        state.filter = OutlierFilter(*(layout.pad_cells(array, old) for array in arrays))
        if state.raw and state.raw.length * layout.cell_count > _MAX_RAW_CELLS:
            state.raw = None
        state.raw = state.raw and GrowableArray(layout.pad_cells(state.raw.array, old, np.nan))
        super().pad_state(state, old)

    def get_loss(self, state: StreamingCPState) -> Huber:
        assert isinstance(state, HuberState)
        return Huber(state.threshold * state.factors.layout.scale)

    def _refine_factors(
        self,
        cells: HostArray,
        layout: SliceLayout,
        rank: int | str,
        seed: int,
        matrices: list[HostArray],
        max_scale: float = np.inf,
    ) -> list[HostArray]:
        """Alternate screening and least squares from ``matrices``, while the scale falls."""
        least_squares = StreamingCPAlgorithm(None, True, forgetting=1, constraints=self.constraints)
        previous_scale = np.inf
        for _ in range(_MAX_FIT_COUNT):
            model = reconstruct_array(matrices).reshape(cells.shape)
            scales = _estimate_scales(cells, model, is_merged_image(layout)).clip(None, max_scale)
            if np.median(scales) > _MIN_SCALE_RATIO * previous_scale:
                break
            _screen_block(cells, model, scales)
            np.copyto(model, np.nan, where=np.isnan(cells))
            matrices = least_squares.fit_initial_factors(model, layout, rank, seed)
            previous_scale = float(np.median(scales))
        return matrices

    def _refit_raw_slices(
        self, cells: HostArray, layout: SliceLayout, current: list[HostArray]
    ) -> tuple[list[HostArray], float] | None:
        """Return a refined batch fit and its limit on the scales, unless ``current`` is better."""
        rank, tensor = current[0].shape[1], to_tensor(layout.unflatten(cells))
        model = fit_batch(tensor, self.constraints, rank, layout.labels, "huber")
        assert isinstance(model.loss, Huber)
        assert model.loss.threshold
        start = [model.factors[0] * model.weights, *model.factors[1:]]
        max_scale = _MAX_SCALE_RATIO * model.loss.threshold
        matrices = self._refine_factors(cells, layout, rank, 0, start, max_scale)
        if _compute_loss_ratio(cells, matrices, current, max_scale) < _ACCEPTANCE_RATIO:
            return align_restart(matrices, current[1:], self.combined_constraints), max_scale
        return None

    def _review_raw_slices(self, state: HuberState) -> None:
        """Restart from a fit to the raw slices if it is accepted; delete them if too many."""
        assert state.raw
        raw, cells, state.raw = state.raw, state.raw.array, None
        is_blank = np.zeros(len(cells), bool)
        current = self.get_factors(state, np.zeros((len(cells), state.factors.rank)), is_blank)
        if better := self._refit_raw_slices(cells, state.factors.layout, current):
            (scores, *matrices), max_scale = better
            factors = state.factors.replace_packed(pack_factors(matrices))
            restarted = self.initialize_state(factors, factors.impute(cells, scores), max_scale)
            vars(state).update(vars(restarted), is_initial=False)
        state.raw = raw if cells.size <= _MAX_RAW_CELLS else None

    def _choose_sizes(self, layout: SliceLayout, rank: int) -> tuple[int, int]:
        size, capacity = super()._choose_sizes(layout, rank)
        if is_merged_image(layout):
            return rank + _SPARE_IMAGE_COUNT, min(capacity, _IMAGE_REFIT_INTERVAL)
        return size, capacity

    @property
    def _max_votes(self) -> int:
        memory_length = min(self.window or _MAX_VOTES, 1 / max(1 - self.forgetting, 1e-9))
        return round(min(max(memory_length, 2 * _MIN_GHOST_AGE), _MAX_VOTES))

    def _screen_slice(
        self,
        state: HuberState,
        outlier_filter: OutlierFilter,
        cells: HostArray,
        scores: HostArray | None,
    ) -> tuple[HostArray, HostArray, float]:
        """Return one slice as a batch without outliers, their squared z-scores, and the scale."""
        factors, is_image = state.factors, is_merged_image(state.factors.layout)
        summary = state.summary
        assert isinstance(summary, DenseSummary)
        if summary.new_cell_mask is not None:  # They have no model yet.
            outlier_filter.votes[summary.new_cell_mask] = 0
        if scores is None or not is_image:  # The variances of pixels hardly affect the scores.
            scores = solve_robust_scores(factors, cells, is_image, scores, outlier_filter.variances)
        data = factors.reconstruct(cells[None], scores[None])
        shape, scale = factors.layout.unmerged.shape, state.threshold / HUBER_CONSTANT
        relit = compensate_lighting(shape, cells, data[0], scale) if is_image else None
        if relit is None:
            scale = estimate_scale(cells, data[0], is_image)
        else:
            data = relit[None]
        return data, outlier_filter.screen_slice(cells, data[0], scale, self._max_votes), scale

    def _update_background(
        self, state: HuberState, frame: HostArray, accepted: HostArray, mask: HostArray
    ) -> None:
        """Before a refit of images, replace the past of the ghost and the outvoted pixels.

        Each takes its value in ``frame``, times the brightness of a past slice relative to now.
        """
        summary, layout, votes = state.summary, state.factors.layout, state.filter.votes
        count = summary.buffered_count + 1
        if count != state.refit_count or not is_merged_image(layout):
            return
        assert isinstance(summary, DenseSummary)
        age = max(_MIN_GHOST_AGE, _GHOST_AGE_RATIO * min(state.merged_count, self._max_votes))
        is_old = votes <= self._max_votes - age
        ghosts = find_ghost_cells(layout.unmerged.shape, frame, accepted, mask, is_old)
        cells = np.concatenate([ghosts, np.flatnonzero(votes == 0)])
        if len(cells := cells[~np.isnan(frame[cells])]):
            stack, step = summary.stack[: summary.basis_size + count - 1], len(frame) // 4096 | 1
            reference = accepted[::step]
            gains = stack[:, ::step] @ reference / (reference @ reference or 1)
            _replace_cells(summary, cells, np.outer(gains, frame[cells]))
            accepted[cells], votes[cells] = frame[cells], min(_RESET_VOTES, self._max_votes)


def _replace_cells(summary: DenseSummary, cells: HostArray, values: HostArray) -> None:
    """Overwrite ``cells`` in the first slices of the stack, and correct their sketches."""
    stack, sketches = summary.stack[: len(values)], summary.sketches
    if sketches is not None:
        changes = (values - stack[:, cells]) * generate_signs(stack.shape[1])[cells]
        np.add.at(sketches[: len(values)].T, cells % sketches.shape[1], changes.T)
    stack[:, cells] = values


def _restore_missing_cells(fit: SliceFit) -> HostArray:
    cells = get_values(fit.data)
    return cells if fit.missing_mask is None else np.where(fit.missing_mask, np.nan, cells)


def _solve_without_peaks(
    factors: SliceFactors, cells: HostArray, latest: HostArray
) -> HostArray | None:
    """Return least-squares scores with the model at ``latest`` in the cells far above its peak."""
    model = factors.reconstruct(cells[None], latest[None])
    limit = _PEAK_RATIO * abs(model).max()
    if not (abs(cells) > limit).any():
        return None
    return np.asarray(factors.project(np.where(abs(cells) <= limit, cells, model)).scores[0])


def _estimate_scales(cells: HostArray, model: HostArray, is_image: bool) -> HostArray:
    return np.array([estimate_scale(*pair, is_image) for pair in zip(cells, model, strict=True)])


def _compute_loss_ratio(
    cells: HostArray, first: list[HostArray], second: list[HostArray], max_scale: float = np.inf
) -> float:
    """Return the ratio of two models' sums of squared residuals, each truncated at `CUTOFF`."""
    models = [reconstruct_array(matrices).reshape(cells.shape) for matrices in (first, second)]
    scales = np.minimum(*(_estimate_scales(cells, m, False) for m in models)).clip(None, max_scale)
    losses = [np.nansum(np.minimum(abs(cells - m), CUTOFF * scales[:, None]) ** 2) for m in models]
    return float(losses[0] / losses[1]) if losses[1] else np.inf


def _screen_block(cells: HostArray, model: HostArray, scales: HostArray) -> OutlierFilter:
    """Copy the inliers of the initial slices into ``model``, and return the filter."""
    outlier_filter = OutlierFilter.calibrate(cells, model, scales)
    for arguments in zip(cells, model, scales, strict=True):
        outlier_filter.screen_slice(*arguments, 2 * len(cells))
    return outlier_filter
