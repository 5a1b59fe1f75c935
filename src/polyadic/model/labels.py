"""Mode names and row labels, and the matching of two labelled objects."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from polyadic.checks import validate_integer
from polyadic.kernels.arrays import Array, HostArray, get_namespace
from polyadic.model.label_arrays import (
    get_time_zone,
    to_comparable_labels,
    to_label_array,
    to_metadata_array,
)
from polyadic.model.mode_merge import ModeMerge, resolve_merged_modes

#: The names that xarray, h5netcdf and `polyadic.read` generate for unnamed modes.
_GENERATED_NAME = re.compile(r"(dim|phony_dim|mode)_\d+")
#: Other names for the modes of an image file.
_ALIASES = {"y": "row", "x": "column"}


class LabelMatch(NamedTuple):
    """The permutation that puts one labelled object in the order of a reference.

    Attributes
    ----------
    modes
        Mode ``k`` of the reference is mode ``modes[k]`` of the object.
    rows
        Row ``i`` of mode ``k`` of the reference is row ``rows[k][i]`` of the object; ``rows[k]``
        is None if the order is already the same.
    """

    modes: tuple[int, ...]
    rows: tuple[HostArray | None, ...]

    @property
    def is_identity(self) -> bool:
        """Whether the object is already in the order of the reference."""
        return list(self.modes) == sorted(self.modes) and all(r is None for r in self.rows)

    def permute_array(self, array: Array) -> Array:
        """Return an unlabelled NumPy, PyTorch, CuPy or Dask array in the reference's order."""
        array = get_namespace(array).permute_dims(array, self.modes)
        for mode, indices in enumerate(self.rows):
            if indices is not None:
                array = array[(slice(None),) * mode + (indices,)]
        return array


@dataclass(frozen=True, eq=False)
class Labels:
    """The name, row labels and time zone of each mode; each may be None.

    Attributes
    ----------
    dims
        The mode names.
    coords
        The row labels. Time-zone-aware times are stored as UTC ``datetime64``.
    time_zones
        The zone of such times, as ``"Europe/Oslo"`` or ``"UTC+01:00"``.
    metadata
        For each mode, further variables with a value per row, such as each sample's group. A
        missing value is NaN, NaT or empty text.
    merge
        The `ModeMerge` behind a merged mode, or None. That mode has row labels only while it holds
        a selection of its rows: their indices.
    """

    dims: tuple[str | None, ...]
    coords: tuple[HostArray | None, ...]
    time_zones: tuple[str | None, ...] = ()
    metadata: tuple[Mapping[str, HostArray], ...] = ()
    merge: ModeMerge | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "time_zones", tuple(self.time_zones) or (None,) * len(self.dims))
        object.__setattr__(self, "metadata", tuple(self.metadata) or ({},) * len(self.dims))

    @classmethod
    def create_empty(cls, order: int) -> Labels:
        """Return the labels of ``order`` unlabelled modes."""
        return cls((None,) * order, (None,) * order)

    @classmethod
    def from_data(cls, data: Any, order: int) -> Labels:
        """Return the labels of an xarray, pandas or polyadic object with ``order`` modes.

        The default index of pandas, ``RangeIndex(0, n)``, counts as unlabelled.
        """
        metadata: tuple[dict[str, HostArray], ...] = ()
        if hasattr(data, "iloc"):
            names = [axis.name for axis in data.axes]
            axes = [None if _is_default_index(axis) else axis for axis in data.axes]
        elif isinstance(getattr(data, "labels", None), Labels):
            return data.labels  # type: ignore[no-any-return]
        elif hasattr(data, "dims") and hasattr(data, "indexes"):
            names = data.dims
            axes = [data[dim] if dim in data.coords else None for dim in names]
            others = {str(k): v for k, v in data.coords.variables.items() if k not in names}
            metadata = tuple(
                {k: to_metadata_array(v) for k, v in others.items() if v.dims == (dim,)}
                for dim in names
            )
        else:
            return cls.create_empty(order)
        return cls(
            tuple(None if name is None else str(name) for name in names),
            tuple(None if axis is None else to_label_array(axis) for axis in axes),
            tuple(map(get_time_zone, axes)),
            metadata,
        )

    @classmethod
    def from_factors(cls, factors: Sequence[Any]) -> Labels:
        """Return the row labels of factor matrices, which pandas and xarray objects have."""
        if all(isinstance(factor, np.ndarray) for factor in factors):
            return cls.create_empty(len(factors))
        parts = [cls.from_data(factor, 2) for factor in factors]
        fields = [(part.dims[0], part.coords[0], part.time_zones[0]) for part in parts]
        dims, coords, time_zones = zip(*fields, strict=True)
        return cls(dims, coords, time_zones)

    def get_mode_index(self, key: int | str) -> int:
        """Return the index of a mode given by name or by a possibly negative index."""
        order = len(self.dims)
        if not isinstance(key, str):
            name = "a mode of the merged data" if self.merge else "a mode"
            return validate_integer(name, key, -order, order - 1) % order
        if key in _ALIASES and key not in (dims := self.unmerge_modes().dims):
            key = _ALIASES[key] if _ALIASES[key] in dims else key
        if self.merge and key in self.merge.labels.dims:
            return self.merge.mode
        if key not in self.dims:
            names = ", ".join(repr(dim) for dim in self.dims if dim is not None)
            known = f"the modes are {names}" if names else "these modes have no names"
            raise ValueError(f"there is no mode {key!r}: {known}; give a number below {order}")
        return self.dims.index(key)

    def get_mode_name(self, mode: int) -> str:
        """Return the name of a mode for a message or an axis."""
        return self.dims[mode] or f"mode {mode}"

    def format_shape(self, shape: Sequence[int]) -> str:
        """Return the length and the name of each mode, with merged modes in parentheses."""
        sizes = [f"{n} {dim}" if dim else str(n) for n, dim in zip(shape, self.dims, strict=True)]
        if merge := self.merge:
            sizes[merge.mode] = f"({merge.labels.format_shape(merge.shape)})"
        return " x ".join(sizes)

    def get_row_label(self, mode: int, index: int) -> Any:
        """Return the label of a row, or ``index`` if the mode is unlabelled."""
        coords = self.coords[mode]
        if self.merge and mode == self.merge.mode:
            return self.merge.get_row_label(index if coords is None else coords[index])
        if coords is None:
            return int(index)
        if self.time_zones[mode]:
            return self.replace_rows(mode, coords[[index]]).get_zoned_coords(mode)[0]
        return coords[index] if coords.dtype.kind in "mM" else coords[index].item()

    def get_zoned_coords(self, mode: int) -> Any:
        """Return ``coords[mode]``, as a ``DatetimeIndex`` in its time zone if it has one."""
        if self.time_zones[mode] is None or self.coords[mode] is None:
            return self.coords[mode]
        import pandas as pd

        return pd.DatetimeIndex(self.coords[mode], tz="UTC").tz_convert(self.time_zones[mode])

    def find_time_modes(self) -> list[int]:
        """Return the modes named "time", followed by those labelled with dates."""
        named = [k for k, dim in enumerate(self.dims) if (dim or "").lower() == "time"]
        kinds = [None if rows is None else rows.dtype.kind for rows in self.coords]
        return named + [k for k, kind in enumerate(kinds) if kind == "M"]

    def select_modes(self, modes: Iterable[int]) -> Labels:
        """Return the labels of ``modes``, in that order."""
        indices = list(modes)
        return Labels(
            tuple(self.dims[k] for k in indices),
            tuple(self.coords[k] for k in indices),
            tuple(self.time_zones[k] for k in indices),
            tuple(self.metadata[k] for k in indices),
            self.merge and self.merge.select_modes(indices, len(self.dims)),
        )

    def merge_modes(
        self, merge_modes: Any, shape: Sequence[int], attrs: Mapping[str, Any] | None = None
    ) -> Labels:
        """Return the labels of data of ``shape`` after ``merge_modes`` become one mode."""
        modes = resolve_merged_modes(merge_modes, self)
        parts = self.select_modes(modes)
        others = self.select_modes(k for k in range(len(self.dims)) if k not in modes)
        name = "_".join(map(str, parts.dims)) if all(parts.dims) else None
        while name and name in others.dims:
            name += "_"
        merge = ModeMerge(modes, tuple(shape[k] for k in modes), parts, attrs or {})
        return replace(others.insert_mode(merge.mode, name, None), merge=merge)

    def unmerge_modes(self) -> Labels:
        """Invert `merge_modes`; without a merged mode, return these labels."""
        if (merge := self.merge) is None:
            return self
        labels, parts = self.remove_mode(merge.mode), merge.labels
        for k, mode in enumerate(merge.modes):
            labels = labels.insert_mode(mode, parts.dims[k], parts.coords[k], parts.time_zones[k])
            labels = labels.replace_metadata(mode, parts.metadata[k])
        return labels

    def remove_mode(self, mode: int) -> Labels:
        """Return the labels of the other modes."""
        return self.select_modes(k for k in range(len(self.dims)) if k != mode)

    def insert_mode(
        self, mode: int, dim: str | None, rows: HostArray | None, time_zone: str | None = None
    ) -> Labels:
        """Return these labels with a new mode at index ``mode``."""
        order = len(self.dims)
        zones, metadata = (*self.time_zones, time_zone), (*self.metadata, {})
        extended = Labels((*self.dims, dim), (*self.coords, rows), zones, metadata)
        labels = extended.select_modes([*range(mode), order, *range(mode, order)])
        if merge := self.merge:
            index = [k for k in range(order + len(merge.modes)) if k not in merge.modes[1:]][mode]
            merge = replace(merge, modes=tuple(k + (k >= index) for k in merge.modes))
        return replace(labels, merge=merge) if merge else labels

    def replace_rows(self, mode: int, rows: HostArray | None) -> Labels:
        """Return these labels with ``rows`` for ``mode``, without its metadata."""
        coords = (*self.coords[:mode], rows, *self.coords[mode + 1 :])
        return replace(self.replace_metadata(mode, {}), coords=coords)

    def replace_metadata(self, mode: int, variables: Mapping[str, HostArray]) -> Labels:
        """Return these labels with ``variables`` as the metadata of ``mode``."""
        return replace(
            self, metadata=(*self.metadata[:mode], variables, *self.metadata[mode + 1 :])
        )

    def find_variable(self, name: str) -> tuple[int, HostArray]:
        """Return the mode and the values of a metadata variable."""
        for mode, variables in enumerate(self.metadata):
            if name in variables:
                return mode, variables[name]
        names = [repr(name) for variables in self.metadata for name in variables]
        known = f"the variables are {format_items(names)}" if names else "the data had no metadata"
        raise ValueError(f"there is no variable {name!r}: {known}")

    def fill_missing(self, other: Labels, name: str) -> Labels:
        """Return these labels, with the names, rows and metadata that they lack from ``other``."""
        other = other.select_modes(self.match_modes(other, name))
        sources = [other if rows is None else self for rows in self.coords]
        metadata = list(self.metadata)
        for mode in (mode for mode, variables in enumerate(other.metadata) if variables):
            rows = self.match_rows(mode, other.coords[mode], name)
            added = {k: v if rows is None else v[rows] for k, v in other.metadata[mode].items()}
            metadata[mode] = {**added, **metadata[mode]}
        return Labels(
            tuple(dim or other_dim for dim, other_dim in zip(self.dims, other.dims, strict=True)),
            tuple(source.coords[mode] for mode, source in enumerate(sources)),
            tuple(source.time_zones[mode] for mode, source in enumerate(sources)),
            tuple(metadata),
            self.merge or other.merge,
        )

    def match(self, other: Labels, name: str, *, skip_mode: int | None = None) -> LabelMatch:
        """Match the modes of ``other`` to these by name, and its rows by label.

        Modes and rows that either side leaves unlabelled are matched by position, so the caller
        checks the shapes.

        Parameters
        ----------
        other
            The labels of the object to reorder.
        name
            What an error message calls that object, such as ``"mask"``.
        skip_mode
            A mode of these labels whose name and rows may differ, such as that of new samples.

        Raises
        ------
        ValueError
            If the modes or the labels of a mode differ by more than their order.
        """
        modes = self.match_modes(other, name, skip_mode=skip_mode)
        merged_mode = self.merge.mode if self.merge else None
        rows = [
            None
            if mode in (skip_mode, merged_mode)
            else self.match_rows(mode, other.coords[source], name)
            for mode, source in enumerate(modes)
        ]
        if self.merge and other.merge and merged_mode != skip_mode:
            rows[self.merge.mode] = self.merge.match_rows(other.merge, name)
        return LabelMatch(modes, tuple(rows))

    def match_modes(
        self, other: Labels, name: str, *, skip_mode: int | None = None
    ) -> tuple[int, ...]:
        """Return the index in ``other`` of each of these modes. See `match`."""
        order = len(self.dims)
        if len(other.dims) != order:
            raise ValueError(f"{name} has {len(other.dims)} modes, but {order} are expected")
        expected, actual = self.dims, other.dims
        if self.merge and other.merge:  # The name depends on the order of the merged modes.
            expected, actual = (
                (*dims[:mode], "merged modes", *dims[mode + 1 :])
                for dims, mode in [(expected, self.merge.mode), (actual, other.merge.mode)]
            )
        if expected == actual:
            return tuple(range(order))
        if set(expected) != set(actual):  # Generated names only number the axes of one array.
            expected, actual = drop_generated_names(expected), drop_generated_names(actual)
        shared = {d for d in expected if d and expected.count(d) == actual.count(d) == 1}
        remaining = (k for k, dim in enumerate(actual) if dim not in shared)
        modes = tuple(actual.index(dim) if dim in shared else next(remaining) for dim in expected)
        for mode, source in enumerate(modes):
            if mode != skip_mode and len({expected[mode], actual[source]} - {None}) > 1:
                raise ValueError(
                    f"{name} has the modes {other.dims}, but {self.dims} are expected; rename "
                    f"{actual[source]!r}, or remove the labels to match by position"
                )
        return modes

    def match_rows(self, mode: int, rows: HostArray | None, name: str) -> HostArray | None:
        """Return the index in ``rows`` of each label of ``mode``, or None if no row moves."""
        labels = self.coords[mode]
        if labels is None or rows is None:
            return None
        expected, actual = to_comparable_labels(labels, rows)
        if np.array_equal(expected, actual, equal_nan=expected.dtype.kind in "fmM"):
            return None
        expected_order, actual_order = expected.argsort(), actual.argsort()
        missing, unknown = labels[~np.isin(expected, actual)], rows[~np.isin(actual, expected)]
        if len(missing) or len(unknown):
            groups = {"missing": missing, "unknown": unknown}
            cause = "; ".join(f"{k}: {format_items(v)}" for k, v in groups.items() if len(v))
        elif len(rows) != len(labels) or len(np.unique(expected)) < len(labels):
            cause = "repeated labels make the order ambiguous"
        else:
            return actual_order[expected_order.argsort()]
        raise ValueError(
            f"{name} has different labels in {self.get_mode_name(mode)} ({cause}); "
            "reindex it, or remove the labels to match by position"
        )


def format_items(items: Sequence[object] | HostArray) -> str:
    """Join up to six items for a message, and count the others."""
    shown = ", ".join(map(str, items[:6]))
    return f"{shown} and {len(items) - 6} more" if len(items) > 6 else shown


def _is_default_index(index: Any) -> bool:
    return type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)


def drop_generated_names(dims: Sequence[str | None]) -> tuple[str | None, ...]:
    """Return ``dims`` with None for each name that a library generated."""
    return tuple(None if dim and _GENERATED_NAME.fullmatch(dim) else dim for dim in dims)
