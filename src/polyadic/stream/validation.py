"""Validation of a caller's data, and its conversion to the layout of the stream."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyadic.checks import MAX_ORDER, require_memory
from polyadic.kernels.arrays import HostArray, get_compute_dtype
from polyadic.model.label_arrays import get_time_zone, to_comparable_labels, to_label_array
from polyadic.model.labels import Labels
from polyadic.model.mode_merge import get_json_attributes
from polyadic.stream.arrays import Slices
from polyadic.stream.history import find_label_dtype
from polyadic.stream.layout import SliceLayout
from polyadic.stream.merged_layout import MergedLayout
from polyadic.tensors.conversion import validate_shape_and_dtype
from polyadic.tensors.coo import SparseTensor, resolve_absent, to_sparse_tensor
from polyadic.tensors.unwrapping import read_cells, unwrap_array

#: Sparse slices of up to this many cells are made dense, which is faster.
MAX_DENSIFIED_CELLS = 1 << 16
#: The peak bytes per cell while a dense batch is converted, imputed and fitted.
_BYTES_PER_CELL = 32
_BLOCK_REMEDY = "if the first update was a block, pass it to fit() or set order"
#: For each mode of a slice, the stream's index of each given row; None if the order is the same.
type _RowIndices = list[HostArray | None]


@dataclass(eq=False, slots=True)
class SliceBatch:
    """The slices of one call: time first, in double precision, and divided by ``layout.scale``.

    ``is_single`` says that the input had no time mode. ``is_borrowed`` says that ``data`` is a view
    of the caller's array, which must be copied before it is kept. ``is_incomplete`` is True only
    if a cell is already known not to be finite.
    """

    data: Slices
    layout: SliceLayout
    is_single: bool
    times: HostArray | None = None
    is_borrowed: bool = False
    is_incomplete: bool = False


@dataclass(slots=True)
class SliceValidator:
    """The options of a tracker that determine which input it accepts. Reading changes no state."""

    time_axis: int | str
    order: int | None
    absent: str
    supports_sparse: bool
    grow: bool
    merge_modes: Any

    def read_next(self, x: Any, layout: SliceLayout) -> SliceBatch:
        """Call `read`, unless ``x`` is a plain slice that needs at most a cast."""
        if type(x) is np.ndarray and x.shape == layout.plain_shape and self.absent == "zero":
            if x.dtype is layout.compute_dtype and x.flags.carray:
                return SliceBatch(x.reshape(1, -1), layout, True, None, True)
            if x.dtype.kind in "biuf":
                return SliceBatch(x.astype(layout.compute_dtype, "C").reshape(1, -1), layout, True)
        elif type(x) is SparseTensor and layout.sparse and layout.scale == 1:
            is_labelled = any(x.labels.dims) or any(c is not None for c in x.labels.coords)
            is_plain = x.shape == layout.shape and x.dtype is layout.compute_dtype
            is_plain &= resolve_absent(x, self.absent) == "zero"
            if is_plain and not (is_labelled or x.scalar_coords):
                return SliceBatch(_add_time_mode(x), layout, True)
        return self.read(x, layout)

    def read(self, x: Any, layout: SliceLayout | None, *, is_block: bool = False) -> SliceBatch:
        """Validate and copy a slice or block. The batch has a new layout if ``x`` extends it."""
        batch = self._read_input(x, layout and layout.input_layout, is_block)
        if layout:
            batch.layout = layout.replace_input(batch.layout)
        elif self.merge_modes:
            attrs = get_json_attributes(x)
            batch.layout = MergedLayout.create(batch.layout, self.merge_modes, attrs)
        if isinstance(batch.layout, MergedLayout):
            batch.data = batch.layout.merge_cells(np.asarray(batch.data))
        return batch

    def _read_input(self, x: Any, layout: SliceLayout | None, is_block: bool) -> SliceBatch:
        data = to_sparse_tensor(x, self.absent) or _read_dense(x)
        labels = Labels.from_data(x, data.ndim)
        if self.absent == "missing" and not isinstance(data, SparseTensor):
            raise ValueError("absent='missing' is for sparse data; mark missing cells with NaN")
        layout, absent = (
            layout or self._infer_layout(data, labels, is_block),
            resolve_absent(data, self.absent),
        )
        if data.dtype.kind == "c" and not layout.is_complex:
            raise ValueError(
                f"the slice is {data.dtype}, but this stream began with real data; pass complex "
                "data from the first slice on, or pass x.real"
            )
        if absent == "missing" and layout.sparse:
            raise ValueError("the slice has absent='missing', but earlier slices had absent='zero'")
        if is_single := data.ndim == len(layout.shape):
            modes = [0, *(k + 1 for k in layout.labels.match_modes(labels, "the slice"))]
            data, labels = _add_time_mode(data), labels.insert_mode(0, *_get_time_label(x, layout))
        elif data.ndim == len(layout.shape) + 1:
            expected = layout.get_block_labels()
            modes = list(expected.match_modes(labels, "the block", skip_mode=layout.time_mode))
            modes.insert(0, modes.pop(layout.time_mode))
        else:
            raise self._create_shape_error(data.shape, layout)
        labels, given_shape = labels.select_modes(modes), data.shape[is_single:]
        name, zone = layout.time_name or labels.dims[0], layout.time_zone or labels.time_zones[0]
        if (name, zone) != (layout.time_name, layout.time_zone):
            layout = replace(layout, time_name=name, time_zone=zone)
        sizes = [data.shape[mode] for mode in modes[1:]]
        indices, layout = self._match_rows(sizes, labels.coords[1:], layout, given_shape)
        if isinstance(data, SparseTensor):
            slices = _convert_sparse(data, modes, indices, layout, absent)
        else:
            slices = _convert_dense(data.transpose(modes), indices, layout)
        return SliceBatch(slices, layout, is_single, labels.coords[0])

    def _infer_layout(self, data: Slices, labels: Labels, is_block: bool) -> SliceLayout:
        is_block = is_block or data.ndim == self.order or self._has_time_mode(labels)
        order, shape = data.ndim + (not is_block), data.shape
        if not 2 <= order <= MAX_ORDER or order != (self.order or order):
            raise ValueError(
                f"this tracker takes streams of {self.order or f'2 to {MAX_ORDER}'} modes, time "
                f"included, but a {'block' if is_block else 'slice'} of shape {shape} makes {order}"
            )
        name = self.time_axis if isinstance(self.time_axis, str) else None
        if is_block:
            mode = labels.get_mode_index(self.time_axis)
            labels, shape = labels.remove_mode(mode), shape[:mode] + shape[mode + 1 :]
        elif not -order <= (mode := 0 if name else int(self.time_axis)) < order:
            raise ValueError(f"time_axis={mode} is out of range for a stream of {order} modes")
        sparse = isinstance(data, SparseTensor) and resolve_absent(data, self.absent) == "zero"
        sparse &= self.supports_sparse and (self.grow or math.prod(shape) > MAX_DENSIFIED_CELLS)
        sparse &= data.dtype.kind != "c"
        dtype = get_compute_dtype(data.dtype).name
        return SliceLayout(shape, labels, mode % order, name, sparse, dtype)

    def _has_time_mode(self, labels: Labels) -> bool:
        """Return whether the labels of a first update show that it is a block."""
        axis, order = self.time_axis, len(labels.dims)
        if isinstance(axis, str):
            return axis in labels.dims
        is_candidate = not self.order and order >= 2 and -order <= axis < order
        return is_candidate and axis % order in labels.find_time_modes()

    def _match_rows(
        self, sizes: list[int], coords: Any, layout: SliceLayout, given_shape: tuple[int, ...]
    ) -> tuple[_RowIndices, SliceLayout]:
        """Return the stream's index of each row, and the layout with any new rows."""
        indices: _RowIndices = [None] * len(sizes)
        labels = layout.labels
        for mode, (known, given) in enumerate(zip(labels.coords, coords, strict=True)):
            if known is not None and given is not None:
                indices[mode], rows = self._match_labels(known, given, labels.get_mode_name(mode))
                sizes[mode] = len(rows)
                labels = labels if rows is known else labels.replace_rows(mode, rows)
            elif sizes[mode] != layout.shape[mode]:
                can_grow = self.grow and known is None and sizes[mode] > layout.shape[mode]
                if not can_grow or _find_time_axes(given_shape, layout):
                    raise self._create_shape_error(given_shape, layout)
        is_same = tuple(sizes) == layout.shape
        return indices, layout if is_same else replace(layout, shape=tuple(sizes), labels=labels)

    def _match_labels(
        self, known: HostArray, given: HostArray, name: str
    ) -> tuple[HostArray | None, HostArray]:
        """Return the stream's index of each given label, and ``known`` with the new labels."""
        if known is given or np.array_equal(*(keys := to_comparable_labels(known, given))):
            return None, known
        if any(len(np.unique(key)) < len(key) for key in keys):
            raise ValueError(f"the labels of {name} repeat, so its rows cannot be matched by label")
        _, first, inverse = np.unique(np.concatenate(keys), return_index=True, return_inverse=True)
        indices = first[inverse[len(known) :]]
        if not (is_new := indices >= len(known)).any():
            return indices, known
        if (dtype := find_label_dtype(known, given[is_new])) is None:
            raise ValueError(
                f"the labels of {name} were {known.dtype}, but these are {given.dtype}"
            )
        if not self.grow:
            remedy = f"{_BLOCK_REMEDY}; otherwise, " if len(known) == 1 else ""
            raise ValueError(
                f"{name} has the new label {str(given[is_new][0])!r}; "
                f"{remedy}OnlineCP and StreamingCP take new rows with grow=True"
            )
        indices[is_new] = len(known) + np.arange(is_new.sum())
        return indices, np.concatenate([known.astype(dtype), given[is_new].astype(dtype)])

    def _create_shape_error(self, shape: tuple[int, ...], layout: SliceLayout) -> ValueError:
        if axes := _find_time_axes(shape, layout):
            remedy = f"its time axis seems to be {axes[0]}: move that axis, or set time_axis"
        elif len(shape) == len(layout.shape) - 1:
            remedy = _BLOCK_REMEDY
        else:
            remedy = "check time_axis" + ("" if self.grow else "; new rows need grow=True")
        block_shape = ", ".join(layout.to_block_order(["n", *map(str, layout.shape)]))
        return ValueError(
            f"expected a slice of shape {layout.shape}, or a block of shape ({block_shape}) "
            f"for time_axis={self.time_axis!r}, but got shape {shape}; {remedy}"
        )


def _read_dense(x: Any) -> HostArray:
    shape = tuple((x := unwrap_array(x)).shape)
    byte_count = _BYTES_PER_CELL * math.prod(shape)
    require_memory(byte_count, f"a block of shape {shape}", "pass fewer slices")
    array = np.asarray(x := read_cells(x, (...,)))
    # A slice of a stream of vectors has one mode, which no batch fit accepts.
    shape = (1, *shape) if len(shape) == 1 else shape
    validate_shape_and_dtype(shape, array.dtype, allow_complex=True)
    return np.where(np.ma.getmaskarray(x), np.nan, array) if np.ma.is_masked(x) else array


def _convert_dense(array: HostArray, indices: _RowIndices, layout: SliceLayout) -> Slices:
    if all(index is None for index in indices):
        array = np.array(array, layout.compute_dtype, order="C")
    else:
        rows = [
            np.arange(n) if i is None else i for i, n in zip(indices, layout.shape, strict=True)
        ]
        given, array = array, np.full((len(array), *layout.shape), np.nan, layout.compute_dtype)
        array[np.ix_(np.arange(len(array)), *rows)] = given
    if layout.scale != 1:
        with np.errstate(over="ignore"):
            array /= layout.scale
    if layout.sparse:
        return SparseTensor(np.nonzero(array), array[array != 0], array.shape)
    return array.reshape(len(array), -1)


def _convert_sparse(
    data: SparseTensor, modes: list[int], indices: _RowIndices, layout: SliceLayout, absent: str
) -> Slices:
    time, *others = (data.coords[mode] for mode in modes)
    coords = [time, *(c if i is None else i[c] for c, i in zip(others, indices, strict=True))]
    shape = (data.shape[modes[0]], *layout.shape)
    values = data.values.astype(layout.compute_dtype) / layout.scale
    if 0 in shape:
        raise ValueError(f"the data has no cells: its shape is {data.shape}")
    if layout.sparse:
        is_sorted = modes == sorted(modes) and all(index is None for index in indices)
        if is_sorted and shape == data.shape and layout.scale == 1:
            return SparseTensor.from_coalesced(data.coords, values, shape)
        return SparseTensor(coords, values, shape)
    remedy = "OnlineCP and StreamingCP keep such slices sparse if absent='zero' and no merge_modes"
    require_memory(_BYTES_PER_CELL * math.prod(shape), f"a dense block of shape {shape}", remedy)
    array = np.full(shape, 0.0 if absent == "zero" else np.nan, layout.compute_dtype)
    array[tuple(coords)] = values
    return array.reshape(shape[0], -1)


def _add_time_mode(data: Slices) -> Slices:
    if isinstance(data, SparseTensor):
        coords = np.concatenate([np.zeros_like(data.coords[:1]), data.coords])
        return SparseTensor.from_coalesced(coords, data.values.copy(), (1, *data.shape))
    return data[None]


def _get_time_label(x: Any, layout: SliceLayout) -> tuple[str | None, HostArray | None, str | None]:
    """Return the name, label and zone of the scalar coordinate left by indexing along time."""
    scalars = getattr(x, "scalar_coords", {})
    if hasattr(x, "indexes"):
        scalars = {name: coord for name, coord in x.coords.items() if coord.ndim == 0}
    names = [name for name in scalars if layout.time_name in (name, None)]
    if len(names) != 1:
        return None, None, None
    label = scalars[names[0]]
    name = None if str(names[0]).startswith("mode ") else str(names[0])  # See `get_mode_name`.
    return name, to_label_array(label).reshape(1), get_time_zone(label)


def _find_time_axes(shape: tuple[int, ...], layout: SliceLayout) -> list[int]:
    return [k for k in range(len(shape)) if shape[:k] + shape[k + 1 :] == layout.shape]
