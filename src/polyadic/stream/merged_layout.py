"""The layout of a stream with ``merge_modes``: the factors see one mode, the caller several."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels
from polyadic.model.mode_merge import resolve_merged_modes
from polyadic.stream.layout import SliceLayout


@dataclass(eq=False, kw_only=True)
class MergedLayout(SliceLayout):
    """A dense layout whose ``shape`` and ``labels`` are those after the merge.

    Attributes
    ----------
    input_layout
        The layout before the merge.
    modes
        The ascending indices of the merged modes in an input block.
    attrs
        The JSON attributes of the first input, such as its georeferencing.
    """

    input_layout: SliceLayout = field()
    modes: tuple[int, ...]
    attrs: Mapping[str, Any]

    @classmethod
    def create(cls, source: SliceLayout, merge_modes: Any, attrs: Mapping[str, Any]) -> SliceLayout:
        """Return ``source`` with the modes ``merge_modes`` of its blocks as one."""
        labels, shape = source.get_block_labels(), source.to_block_order([1, *source.shape])
        if source.time_mode in (modes := resolve_merged_modes(merge_modes, labels)):
            raise ValueError(
                f"merge_modes={merge_modes!r} includes the time mode, {source.time_mode}; mode "
                f"numbers count it, so the modes of a slice are {tuple(source.block_modes)}"
            )
        labels = labels.merge_modes(modes, shape)
        assert labels.merge
        time_mode = source.time_mode - sum(mode < source.time_mode for mode in modes[1:])
        merged_shape = labels.merge.merge_shape(shape)
        changes: dict[str, Any] = {
            "shape": merged_shape[:time_mode] + merged_shape[time_mode + 1 :],
            "labels": replace(labels, merge=None).remove_mode(time_mode),
            "time_mode": time_mode,
        }
        values = {name: getattr(source, name) for name in SliceLayout.__match_args__} | changes
        return cls(**values, input_layout=source, modes=modes, attrs=attrs)

    def __post_init__(self) -> None:
        source = self.input_layout
        source = source if source.scale == self.scale else replace(source, scale=self.scale)
        super().__post_init__()
        merged = [source.block_modes.index(mode) for mode in self.modes]
        later = [k for k in range(merged[0], len(source.shape)) if k not in merged]
        #: The modes of an input slice, in the order in which its cells are stored.
        self.permutation = (*range(merged[0]), *merged, *later)
        self._merged_span = slice(merged[0], merged[0] + len(merged))
        self.input_layout = self.unmerged = source
        if self.permutation == tuple(range(len(source.shape))):
            self.plain_shape = source.plain_shape
            return
        shape = tuple(source.shape[k] for k in self.permutation)
        labels = source.labels.select_modes(self.permutation)
        self.unmerged, self.plain_shape = replace(source, shape=shape, labels=labels), None
        self.unmerged.block_modes = [source.block_modes[k] for k in self.permutation]

    def replace_input(self, source: SliceLayout) -> SliceLayout:
        is_same = source is self.input_layout
        return self if is_same else self.create(source, self.modes, self.attrs)

    def merge_cells(self, data: HostArray) -> HostArray:
        """Return b x cells slices of the input in the stored order; a view if it is the same."""
        modes = [0, *(k + 1 for k in self.permutation)]
        return np.ascontiguousarray(self.input_layout.unflatten(data).transpose(modes)).reshape(
            data.shape
        )

    def to_input_modes(self, data: Any) -> Any:
        return self.unmerged.unflatten(data).transpose(0, *np.argsort(self.permutation) + 1)

    def get_block_labels(self, times: HostArray | None = None) -> Labels:
        source = self.input_layout
        shape = source.to_block_order([1, *source.shape])
        return source.get_block_labels(times).merge_modes(self.modes, shape, self.attrs)

    def pad_rows(self, packed: HostArray, old: SliceLayout, fill: float = 0) -> HostArray:
        padded, span = super().pad_rows(packed, old, fill), self._merged_span
        shape, old_shape = self.unmerged.shape[span], old.unmerged.shape[span]
        rows = np.arange(math.prod(shape)).reshape(shape)[*map(slice, old_shape)].ravel()
        target = self.unpack(padded)[span.start]
        target[:] = fill
        target[rows] = old.unpack(packed)[span.start]
        return padded

    def pad_cells(self, flat: HostArray, old: SliceLayout, fill: float = 0) -> HostArray:
        return self.unmerged.pad_cells(flat, old.unmerged, fill)

    def get_factor_rows(self, mode: int, rows: HostArray) -> tuple[int, HostArray]:
        span, mode = self._merged_span, self.permutation.index(mode)
        if mode not in range(span.start, span.stop):
            return mode if mode < span.start else mode - len(self.modes) + 1, rows
        cells = np.arange(self.shape[span.start]).reshape(self.unmerged.shape[span])
        return span.start, cells.take(rows, mode - span.start).ravel()
