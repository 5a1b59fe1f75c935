"""Sparse data as lists of coordinates and values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from polyadic.checks import MAX_ORDER, require_memory, validate_choice, validate_integer
from polyadic.kernels.arrays import HostArray, get_compute_dtype, get_library_name
from polyadic.kernels.sorting import compute_sort_order, find_run_starts, split_entries
from polyadic.kernels.threads import map_parallel
from polyadic.model.labels import Labels
from polyadic.tensors.unwrapping import unwrap_array


class SparseTensor:
    """A tensor in coordinate (COO) format, which stores only some of its cells.

    Parameters
    ----------
    coords : array_like of int, shape (order, entries)
        The 0-based indices of each entry.
    values : array_like, shape (entries,)
        Entries with the same indices are summed, a stored zero is kept, and NaN marks a
        missing cell.
    shape : sequence of int
        The length of each mode.
    labels : Labels, optional
        The names of the modes and of their rows, as `read_events` returns them.
    absent : {"zero", "missing"}
        The meaning of the cells that are not stored. Fits and trackers follow it.

    Attributes
    ----------
    coords, values : ndarray
        Read-only copies, sorted by index. The coordinates are int32 unless a mode is too long
        for that, and the values are real or complex, in single or double precision.
    scalar_coords : dict
        The label, by mode name, of each mode that `slices` or an integer index removed.

    Examples
    --------
    >>> X = SparseTensor([[0, 1, 0], [2, 0, 2]], [1, 5, 3], shape=(2, 3))
    >>> X
    SparseTensor(shape=(2, 3), nnz=2)
    >>> X.to_array()
    array([[0., 0., 4.],
           [5., 0., 0.]])
    >>> X[1:, :2]
    SparseTensor(shape=(1, 2), nnz=1)
    """

    def __init__(
        self,
        coords: Any,
        values: Any,
        shape: Sequence[int],
        labels: Labels | None = None,
        *,
        absent: str = "zero",
    ) -> None:
        validate_integer("the number of modes", len(shape), 1, MAX_ORDER)
        self.shape = tuple(validate_integer("a mode's length", n, 0, 2**63 - 1) for n in shape)
        self.labels = _validate_labels(labels, self.shape)
        self.absent = validate_choice("absent", absent, ("zero", "missing"))
        self.scalar_coords: dict[str, HostArray] = {}
        values = _validate_values(values)
        indices = _validate_coords(coords, len(values), self.shape)
        self.coords, self.values = _coalesce_entries(indices, values, self.shape)
        self.coords.flags.writeable = self.values.flags.writeable = False

    @property
    def ndim(self) -> int:
        """The number of modes."""
        return len(self.shape)

    @property
    def nnz(self) -> int:
        """The number of stored cells."""
        return len(self.values)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values."""
        return self.values.dtype

    def to_array(self) -> HostArray:
        """Return the dense array, with zero or NaN in the cells that are not stored."""
        size = math.prod(self.shape) * self.dtype.itemsize
        require_memory(size, f"a dense array of shape {self.shape}", "keep the tensor sparse")
        array = np.zeros(self.shape, self.dtype)
        if self.absent == "missing":
            array.fill(np.nan)
        array[tuple(self.coords)] = self.values
        return array

    @classmethod
    def from_coalesced(
        cls,
        coords: HostArray,
        values: HostArray,
        shape: tuple[int, ...],
        labels: Labels | None = None,
        absent: str = "zero",
    ) -> SparseTensor:
        """Adopt entries that are valid, sorted and unique, with no check and no copy."""
        result = object.__new__(cls)
        result.coords, result.values, result.shape, result.absent = coords, values, shape, absent
        result.labels, result.scalar_coords = labels or Labels.create_empty(len(shape)), {}
        coords.flags.writeable = values.flags.writeable = False
        return result

    def slices(self, mode: int | str = 0) -> Iterator[SparseTensor]:
        """Yield the slice at each index of ``mode``, empty ones too, with its labels."""
        mode = self.labels.get_mode_index(mode)
        if self.ndim == 1:
            raise ValueError("a sparse vector has no slices; call to_array() instead")
        other_modes = np.delete(np.arange(self.ndim), mode)[:, None]
        shape, labels = self.shape[:mode] + self.shape[mode + 1 :], self.labels.remove_mode(mode)
        order = np.argsort(self.coords[mode], kind="stable")
        indices, start = self.coords[mode][order], 0
        for index in range(self.shape[mode]):
            stop = int(indices.searchsorted(indices.dtype.type(index), "right"))
            entries, start = order[start:stop], stop
            # A stable sort leaves each slice coalesced.
            coords, values = self.coords[other_modes, entries], self.values[entries]
            result = SparseTensor.from_coalesced(coords, values, shape, labels, self.absent)
            result.scalar_coords = self._get_scalar_coords({mode: index})
            yield result

    def __getitem__(self, key: Any) -> Any:
        """Index with a slice or an integer for each leading mode; labels are kept."""
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > self.ndim or not all(isinstance(k, slice | Integral) for k in keys):
            raise TypeError(f"index a sparse tensor with up to {self.ndim} slices or whole numbers")
        keys += (slice(None),) * (self.ndim - len(keys))
        selection = [range(size)[k] for size, k in zip(self.shape, keys, strict=True)]
        removed = {mode: index for mode, index in enumerate(selection) if isinstance(index, int)}
        ranges = [r if isinstance(r, range) else range(r, r + 1) for r in selection]
        coords, values = self._select_entries(ranges)
        modes = [mode for mode in range(self.ndim) if mode not in removed]
        if not modes:
            return values.sum() if len(values) or self.absent == "zero" else np.nan
        rows = [r if r is None else r[k] for r, k in zip(self.labels.coords, keys, strict=True)]
        labels = replace(self.labels, coords=tuple(rows), metadata=()).select_modes(modes)
        shape = [len(ranges[mode]) for mode in modes]
        result = SparseTensor(coords[modes], values, shape, labels, absent=self.absent)
        result.scalar_coords = self._get_scalar_coords(removed)
        return result

    def _get_scalar_coords(self, indices: dict[int, int]) -> dict[str, HostArray]:
        """Return ``scalar_coords`` after fixing each mode in ``indices`` at its index."""
        labels = self.labels
        return self.scalar_coords | {
            labels.get_mode_name(mode): labels.replace_rows(mode, rows[[index]]).get_zoned_coords(
                mode
            )
            for mode, index in indices.items()
            if (rows := labels.coords[mode]) is not None
        }

    def _select_entries(self, ranges: Sequence[range]) -> tuple[HostArray, HostArray]:
        """Return the entries inside ``ranges``, with indices relative to those ranges."""
        bounds = np.array(sorted([*ranges[0][:1], *ranges[0][-1:]]) or [0, -1], self.coords.dtype)
        bounds[1] += 1
        span = slice(*self.coords[0].searchsorted(bounds))  # A slice costs only its own entries.
        starts, steps, counts = np.array([(r.start, r.step, len(r)) for r in ranges]).T[:, :, None]
        indices, remainders = np.divmod(self.coords[:, span] - starts, steps)
        is_selected = ((remainders == 0) & (indices >= 0) & (indices < counts)).all(axis=0)
        return indices[:, is_selected], self.values[span][is_selected]

    def __repr__(self) -> str:
        return f"SparseTensor(shape={self.shape}, nnz={self.nnz})"


def resolve_absent(data: Any, absent: str) -> str:
    """Return ``"missing"`` if ``data`` declares its absent cells missing, else ``absent``."""
    is_declared = isinstance(data, SparseTensor) and data.absent == "missing"
    return "missing" if is_declared and absent == "zero" else absent


def to_sparse_tensor(data: Any, absent: str = "zero") -> SparseTensor | None:
    """Return SciPy, pydata/sparse, pyttb or PyTorch sparse data as a SparseTensor, else None.

    A fill value other than zero, such as NaN, needs ``absent`` cells to be missing.
    """
    if isinstance(data, SparseTensor):
        return data
    library = get_library_name(data)
    if library == "xarray":
        inner = unwrap_array(data)
        if get_library_name(inner) == "sparse" and (tensor := to_sparse_tensor(inner, absent)):
            tensor.labels = Labels.from_data(data, tensor.ndim)
            return tensor
    if library == "scipy" and hasattr(data, "tocoo"):
        data = data.tocoo(copy=False)
        return SparseTensor(data.coords, data.data, data.shape)
    if library == "sparse":
        if data.fill_value != 0 and absent != "missing":
            raise ValueError(
                f"a sparse tensor must have fill_value 0, not {data.fill_value}; "
                "pass absent='missing' to treat the cells that are not stored as missing"
            )
        data = data.asformat("coo")
        return SparseTensor(data.coords, data.data, data.shape)
    if library == "pyttb" and hasattr(data, "subs"):
        return SparseTensor(data.subs.reshape(-1, data.ndims).T, data.vals.ravel(), data.shape)
    if library == "torch" and str(data.layout) != "torch.strided":
        data = data.detach().to_sparse_coo().coalesce().cpu()
        return SparseTensor(data.indices().numpy(), data.values().numpy(), data.shape)
    return None


def _validate_values(values: Any) -> HostArray:
    array = np.asarray(values)
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"the values of a sparse tensor must be real numbers or complex ones, not {array.dtype}"
        )
    if array.ndim != 1:
        raise ValueError(f"values must have one number for each entry, not shape {array.shape}")
    return array.astype(get_compute_dtype(array.dtype), copy=False)


def _validate_coords(coords: Any, entry_count: int, shape: tuple[int, ...]) -> list[HostArray]:
    rows = [np.asarray(row) for row in coords] if len(coords) == len(shape) else []
    if not rows or any(row.shape != (entry_count,) for row in rows):
        raise ValueError(
            f"coords must have shape ({len(shape)}, {entry_count}): a row for each mode and a "
            "column for each value; transpose it if it has a row for each value"
        )
    for mode, row in enumerate(rows if entry_count else ()):
        if row.dtype.kind not in "iu":
            raise TypeError(f"coords must be whole numbers, not {row.dtype}")
        low, high = int(row.min()), int(row.max())
        if low < 0 or high >= shape[mode]:
            raise ValueError(
                f"index {low if low < 0 else high} is outside mode {mode}, whose length is "
                f"{shape[mode]}; indices start at 0"
            )
    return rows


def _validate_labels(labels: Labels | None, shape: tuple[int, ...]) -> Labels:
    if labels is None:
        return Labels.create_empty(len(shape))
    if len(labels.coords) != len(shape) or any(
        rows is not None and len(rows) != size
        for rows, size in zip(labels.coords, shape, strict=True)
    ):
        raise ValueError(f"the labels do not match the shape {shape}")
    return labels


def _coalesce_entries(
    rows: list[HostArray], values: HostArray, shape: tuple[int, ...]
) -> tuple[HostArray, HostArray]:
    """Return the entries sorted by index, with duplicates summed."""
    coords = np.empty((len(rows), len(values)), np.int32 if max(shape) < 2**31 else np.int64)
    sources, targets = [values, *rows], [np.empty(len(values), values.dtype), *coords]
    order = compute_sort_order(rows, shape)

    def copy_entries(entries: slice) -> None:
        for source, target in zip(sources, targets, strict=True):
            target[entries] = source[entries if order is None else order[entries]]

    map_parallel(copy_entries, split_entries(len(values)))
    is_run_start = find_run_starts(coords)
    if is_run_start.all():
        return coords, targets[0]
    starts = np.flatnonzero(is_run_start)
    return coords.take(starts, axis=1), np.add.reduceat(targets[0], starts)
