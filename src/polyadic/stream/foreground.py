"""The foreground mask of every frame of a stream, those of the warm-up included."""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.packed import pack_factors
from polyadic.stream.ghosts import find_pixel_modes
from polyadic.stream.layout import SliceLayout
from polyadic.stream.outlier_filter import find_block_outliers, solve_robust_scores
from polyadic.stream.scoring import SliceFactors
from polyadic.stream.step import Step
from polyadic.stream.tracker import Tracker
from polyadic.stream.warmup import WarmupBuffer


class MaskSequence:
    """Converts the steps of a tracker with ``loss="huber"`` to one mask per frame, in order.

    A pixel is foreground if any of its colour channels is an outlier. The frames of the warm-up
    wait for the first model.
    """

    def __init__(self) -> None:
        #: The layout and the cells of each waiting frame; None for the cells of a blank one.
        self._waiting: list[tuple[SliceLayout, HostArray | None]] = []

    def add_step(self, step: Step) -> Iterator[HostArray]:
        """Yield the masks that ``step`` completes."""
        layout, masks = step._layout, step._fit.outlier_mask
        if masks is not None:
            yield from (_to_pixel_mask(mask, layout) for mask in masks)
            return
        for cells in step._get_observed():
            self._waiting.append((layout, cells if (abs(cells) > 0).any() else None))
        if step._updated:
            yield from self._pop_masks(step._updated)

    def finish(self, tracker: Tracker) -> Iterator[HostArray]:
        """Yield the masks of a stream that has ended in the warm-up, from a batch fit."""
        if self._waiting and isinstance(buffer := tracker._state, WarmupBuffer):
            data, layout = buffer.concatenate(tracker._get_layout())
            matrices = tracker._algorithm.fit_initial_factors(
                data, layout, tracker.rank, tracker.seed
            )
            yield from self._pop_masks(SliceFactors(pack_factors(matrices[1:]), layout, None))

    def _pop_masks(self, factors: SliceFactors) -> Iterator[HostArray]:
        layout, waiting, self._waiting = factors.layout, self._waiting, []
        for frame_layout, cells in waiting:
            if frame_layout.unmerged.shape != layout.unmerged.shape:  # The tracker dropped it.
                continue
            mask = np.zeros(layout.cell_count, bool)
            if cells is not None:
                data = cells[None] * (frame_layout.scale / layout.scale)
                scores = solve_robust_scores(factors, data[0], is_image=True)
                mask = find_block_outliers(data, factors.reconstruct(data, scores[None]))[0]
            yield _to_pixel_mask(mask, layout)


def _to_pixel_mask(cells: HostArray, layout: SliceLayout) -> HostArray:
    mask = layout.to_input_modes(cells[None])[0]
    for mode in {*range(mask.ndim)} - {*find_pixel_modes(mask.shape)}:
        mask = reduce(np.logical_or, np.moveaxis(mask, mode, 0))
    return np.asarray(mask)
