"""The shape and labels that the slices of a stream share."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.packed import unpack_factors
from polyadic.model.labels import Labels
from polyadic.stream.arrays import Slices
from polyadic.stream.kernels.slices import choose_unfolding
from polyadic.stream.schema import Saved


@dataclass(eq=False)
class SliceLayout:
    """The format of a stream, as its first data determines it. New rows create a new layout.

    Attributes
    ----------
    shape, labels
        Those of one slice.
    time_mode, time_name, time_zone
        The index of time among the modes of a block, its name, and the zone of its labels.
    sparse
        Whether slices are kept as coordinates and values.
    dtype
        The name of the dtype of the results.
    scale
        The power of two by which the data is divided, so that its squares are finite.
    """

    shape: Annotated[tuple[int, ...], Saved("shape")]
    labels: Annotated[Labels, Saved("labels")]
    time_mode: Annotated[int, Saved("time_mode")]
    time_name: Annotated[str | None, Saved("time_name")]
    sparse: Annotated[bool, Saved("sparse")]
    dtype: Annotated[str, Saved("dtype")]
    scale: Annotated[float, Saved("scale")] = 1.0
    time_zone: Annotated[str | None, Saved("time_zone")] = None

    def __post_init__(self) -> None:
        self.cell_count, self.row_count = math.prod(self.shape), sum(self.shape)
        self.is_complex = self.dtype.startswith("complex")
        #: The dtype of the slices, the factors and the scores inside a tracker.
        self.compute_dtype = np.dtype(np.complex128 if self.is_complex else np.float64)
        self.shape_array = np.array(self.shape, np.int64)
        #: The length per component of the MTTKRP partials of a dense slice.
        self.partial_length = 0 if self.sparse else sum(choose_unfolding(self.shape_array)[1:])
        #: The layout of the caller's data.
        self.input_layout: SliceLayout = self
        #: The shape of a dense input whose cells need no conversion but a cast; None if all do.
        self.plain_shape = None if self.sparse or self.scale != 1 else self.shape
        #: The same flat cells with the modes of the input. Alerts refer to its rows.
        self.unmerged: SliceLayout = self
        #: The index of each mode among the modes of an input block.
        self.block_modes = [k + (k >= self.time_mode) for k in range(len(self.shape))]

    def get_mode_key(self, mode: int) -> int | str:
        """Return the name of a mode of the slice, or else its index in an input block."""
        return self.labels.dims[mode] or self.block_modes[mode]

    def replace_input(self, source: SliceLayout) -> SliceLayout:
        """Return the layout whose ``input_layout`` is ``source``."""
        return source

    def to_input_modes(self, data: Slices) -> Any:
        """Return slices with the modes of the input, time first."""
        return self.unflatten(data)

    def get_factor_rows(self, mode: int, rows: HostArray) -> tuple[int, HostArray]:
        """Return the factor, and its rows, that hold ``rows`` of a mode of an input slice."""
        return mode, rows

    def select_rows(self, mode: int, rows: HostArray) -> tuple[SliceLayout, HostArray]:
        """Keep ``rows`` of a mode of an input slice; also return the mask of ``unmerged`` rows."""
        source, unmerged = self.input_layout, self.unmerged
        coords, shape = source.labels.coords[mode], list(source.shape)
        shape[mode], row_mask = len(rows), np.ones(unmerged.row_count, bool)
        labels = source.labels.replace_rows(mode, None if coords is None else coords[rows])
        mode_mask = unmerged.unpack(row_mask)[unmerged.block_modes.index(source.block_modes[mode])]
        mode_mask[:, 0] = np.isin(np.arange(len(mode_mask)), rows)
        return self.replace_input(replace(source, shape=tuple(shape), labels=labels)), row_mask

    def get_block_labels(self, times: HostArray | None = None) -> Labels:
        """Return the labels of a block, in the caller's mode order."""
        return self.labels.insert_mode(self.time_mode, self.time_name, times, self.time_zone)

    def to_block_order[Item](self, time_first: list[Item]) -> list[Item]:
        """Reorder one item per mode from time-first order to the caller's mode order."""
        time, *others = time_first
        return [*others[: self.time_mode], time, *others[self.time_mode :]]

    def unflatten(self, data: Slices) -> Any:
        """Return slices with all of their modes, time first."""
        return data.reshape(-1, *self.shape) if isinstance(data, np.ndarray) else data

    def unpack(self, packed: HostArray) -> list[HostArray]:
        """Return views of packed factors as I x R matrices."""
        return unpack_factors(packed, self.shape, len(packed) // self.row_count)

    def sum_by_row(self, cells: HostArray) -> HostArray:
        """Return the sums of a flat slice over each row of each mode, concatenated."""
        array, modes = cells.reshape(self.shape), range(len(self.shape))
        return np.concatenate([array.sum(tuple(k for k in modes if k != n)) for n in modes])

    def get_cell_mask(self, row_mask: HostArray) -> HostArray:
        """Return which cells lie in a row of ``row_mask``, which is ordered like `sum_by_row`."""
        mask = np.zeros((), bool)
        for mode_mask in self.unpack(row_mask):
            mask = np.logical_or.outer(mask, mode_mask[:, 0])
        return mask.reshape(-1)

    def pad_rows(self, packed: HostArray, old: SliceLayout, fill: float = 0) -> HostArray:
        """Extend an array packed for the layout ``old``, with ``fill`` in the new rows."""
        padded = np.full(len(packed) // old.row_count * self.row_count, fill, packed.dtype)
        for target, source in zip(self.unpack(padded), old.unpack(packed), strict=True):
            target[: len(source)] = source
        return padded

    def pad_cells(self, flat: HostArray, old: SliceLayout, fill: float = 0) -> HostArray:
        """Extend flat slices of the layout ``old``, with ``fill`` in the new cells."""
        padded = np.full((*flat.shape[:-1], *self.shape), fill, flat.dtype)
        index: Any = ..., *map(slice, old.shape)
        padded[index] = flat.reshape(*flat.shape[:-1], *old.shape)
        return padded.reshape(*flat.shape[:-1], self.cell_count)
