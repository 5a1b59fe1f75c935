"""Several modes of the data, such as an image's rows and columns, as one mode of the model."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from polyadic.kernels.arrays import Array, HostArray, get_namespace, move_to_device

if TYPE_CHECKING:
    from polyadic.model.labels import Labels


@dataclass(frozen=True, eq=False)
class ModeMerge:
    """The modes of the data that ``merge_modes`` turned into one mode.

    The merged mode has the index ``modes[0]``. Its rows are the cells of the grid that the merged
    modes span, in C order.

    Attributes
    ----------
    modes
        The ascending indices of the merged modes in the data.
    shape, labels
        The lengths and the labels of those modes.
    attrs
        The data's attributes that JSON can hold, such as its georeferencing.
    has_data
        For each row, whether it has an observed cell; None if all do. The other rows are zero in
        the factor, and NaN in every unmerged array.
    """

    modes: tuple[int, ...]
    shape: tuple[int, ...]
    labels: Labels
    attrs: Mapping[str, Any] = field(default_factory=dict)
    has_data: HostArray | None = None

    @property
    def mode(self) -> int:
        """The index of the merged mode."""
        return self.modes[0]

    @property
    def row_count(self) -> int:
        """The length of the merged mode."""
        return prod(self.shape)

    def get_permutation(self, data_order: int) -> tuple[int, ...]:
        """Return the data's modes in the order in which the merged ones are adjacent."""
        later = (k for k in range(self.mode, data_order) if k not in self.modes)
        return (*range(self.mode), *self.modes, *later)

    def merge_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape that data of ``shape`` has after the merge."""
        sizes = [size for k, size in enumerate(shape) if k not in self.modes]
        sizes.insert(self.mode, prod(shape[k] for k in self.modes))
        return tuple(sizes)

    def unmerge_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Invert `merge_shape`."""
        sizes = (*shape[: self.mode], *self.shape, *shape[self.mode + 1 :])
        return tuple(sizes[k] for k in np.argsort(self.get_permutation(len(sizes))))

    def merge_array(self, array: Array) -> Array:
        """Return a NumPy, PyTorch, CuPy or Dask array merged, as a view if its strides allow."""
        permuted = get_namespace(array).permute_dims(array, self.get_permutation(array.ndim))
        return permuted.reshape(self.merge_shape(array.shape))

    def merge_coords(self, coords: Sequence[HostArray] | HostArray) -> list[HostArray]:
        """Return the indices of cells after the merge, from an array of them for each mode."""
        merged = [rows for k, rows in enumerate(coords) if k not in self.modes]
        cells = tuple(coords[k] for k in self.modes)
        merged.insert(self.mode, np.ravel_multi_index(cells, self.shape))
        return merged

    def unmerge_array(self, array: Array) -> Array:
        """Invert `merge_array`."""
        shape = (*array.shape[: self.mode], *self.shape, *array.shape[self.mode + 1 :])
        inverse = tuple(np.argsort(self.get_permutation(len(shape))).tolist())
        return get_namespace(array).permute_dims(array.reshape(shape), inverse)

    def unmerge_rows(self, rows: Array) -> Array:
        """Return floats with a row per cell, such as a factor, in the shape ``(*shape, ...)``."""
        return self.mask_rows(rows).reshape((*self.shape, *rows.shape[1:]))

    def mask_rows(self, array: Array, axis: int = 0) -> Array:
        """Return ``array`` with NaN at each index of ``axis`` that has no data."""
        if self.has_data is None:
            return array
        has_data = self.has_data.reshape(-1, *[1] * (array.ndim - 1 - axis))
        return get_namespace(array).where(move_to_device(has_data, array), array, np.nan)

    def get_row_label(self, index: int) -> tuple[Any, ...]:
        """Return the label in each merged mode of the row ``index``."""
        cell = np.unravel_index(index, self.shape)
        return tuple(self.labels.get_row_label(k, int(row)) for k, row in enumerate(cell))

    def select_modes(self, modes: Sequence[int], order: int) -> ModeMerge | None:
        """Return the merge in the tensor that has only ``modes`` of this one's ``order`` modes."""
        if self.mode not in modes:
            return None
        data_modes = self.get_permutation(order + len(self.modes) - 1)
        others = [k for k in data_modes if k not in self.modes]
        groups = [*((k,) for k in others[: self.mode]), self.modes]
        groups += [(k,) for k in others[self.mode :]]
        selected = [k for mode in modes for k in groups[mode]]
        selected = sorted(selected) if list(modes) == sorted(modes) else selected
        return replace(self, modes=tuple(map(selected.index, self.modes)))

    def match_rows(self, other: ModeMerge, name: str) -> HostArray | None:
        """Return the index in ``other`` of each row, or None if no row moves."""
        match = self.labels.match(other.labels, name)
        if tuple(other.shape[k] for k in match.modes) != self.shape:
            raise ValueError(
                f"the merged modes of {name} have shape {other.shape}, but {self.shape} is expected"
            )
        if match.is_identity:
            return None
        return np.asarray(
            match.permute_array(np.arange(self.row_count).reshape(other.shape))
        ).ravel()


def resolve_merged_modes(merge_modes: Any, labels: Labels) -> tuple[int, ...]:
    """Return the ascending indices of the modes that ``merge_modes`` gives by index or by name."""
    if isinstance(merge_modes, str) or not isinstance(merge_modes, Iterable):
        raise TypeError(
            f"merge_modes must be two or more modes, such as (0, 1) or ('y', 'x'), "
            f"not {merge_modes!r}"
        )
    keys = tuple(merge_modes)
    try:
        modes = sorted({labels.get_mode_index(key) for key in keys})
    except (TypeError, ValueError) as error:
        raise type(error)(f"merge_modes={keys!r}: {error}") from None
    if len(modes) < max(len(keys), 2):
        raise ValueError(f"merge_modes must name two or more different modes, not {keys!r}")
    if len(modes) == len(labels.dims):
        raise ValueError(
            f"merge_modes={keys!r} names every mode of the data; at least one must remain"
        )
    return tuple(modes)


def get_json_attributes(data: Any) -> dict[str, Any]:
    """Return the attributes of ``data`` that JSON can hold, and those of its CF grid mapping."""
    attrs, coords = dict(getattr(data, "attrs", {})), getattr(data, "coords", None)
    mapping_name = attrs.get("grid_mapping", "spatial_ref")
    if isinstance(coords, Mapping) and mapping_name in coords:
        attrs = coords[mapping_name].attrs | attrs
    result = {}
    for name, value in attrs.items():
        with suppress(TypeError, ValueError):
            is_numpy = isinstance(value, np.ndarray | np.generic)
            result[str(name)] = json.loads(json.dumps(value.tolist() if is_numpy else value))
    return result
