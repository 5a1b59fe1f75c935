"""The data of a PARAFAC2 fit, and its conversion from the caller's input."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from polyadic.checks import require_memory
from polyadic.kernels.arrays import HostArray, to_host
from polyadic.model.label_arrays import to_label_array
from polyadic.model.labels import Labels
from polyadic.tensors.coo import SparseTensor

type Modes = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Samples:
    """Matrices with the same columns, stacked: sample ``k`` is ``offsets[k]:offsets[k + 1]``.

    Attributes
    ----------
    values
        A float64 matrix, with NaN at the missing cells.
    labels
        Those of the samples, the stacked rows and the columns.
    input_modes
        The mode of the input that each of those three came from.
    """

    values: HostArray
    offsets: HostArray
    labels: Labels
    input_modes: Modes = (0, 1, 2)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of samples, of stacked rows and of columns."""
        return len(self), *self.values.shape

    @property
    def input_labels(self) -> Labels:
        """The labels in the mode order of the input."""
        return self.labels.select_modes(np.argsort(self.input_modes).tolist())

    def count_observed_rows(self) -> HostArray:
        """Return each sample's number of rows that have an observed cell."""
        is_observed = ~np.isnan(self.values).all(axis=1)
        return np.diff(np.append(0, is_observed.cumsum())[self.offsets])

    def format_name(self, index: int) -> str:
        """Return the name of a sample for a message."""
        return f"sample {self.labels.get_row_label(0, index)!r}"

    def select_samples(self, indices: HostArray) -> Samples:
        """Return the samples at ``indices``, in that order."""
        rows = np.concatenate([np.arange(*self.offsets[k : k + 2]) for k in indices])
        labels = _select_labels(_select_labels(self.labels, 0, indices), 1, rows)
        offsets = create_offsets(np.diff(self.offsets)[indices])
        return replace(self, values=self.values[rows], offsets=offsets, labels=labels)


def create_offsets(row_counts: Any) -> HostArray:
    """Return the first stacked row of each sample, followed by the total."""
    return np.cumsum([0, *row_counts], dtype=np.int64)


def split_rows(stacked: HostArray, offsets: HostArray) -> list[HostArray]:
    """Return a view of each sample's rows."""
    return [stacked[start:stop] for start, stop in pairwise(offsets.tolist())]


def repeat_rows(per_sample: HostArray, offsets: HostArray) -> HostArray:
    """Return each sample's entry once for each of its rows."""
    return np.repeat(per_sample, np.diff(offsets), axis=0)


def prepare_samples(
    X: Any,
    varying_mode: int | str = 1,
    modes: Any = None,
    value: Any = None,
    *,
    is_reversed: bool = False,
) -> Samples:
    """Return the validated samples of any input of `polyadic.fit_parafac2`.

    If ``is_reversed``, the column mode of a tensor comes before its sample mode.
    """
    X = read_input(X, modes, value)
    if isinstance(X, Samples):
        return X
    if isinstance(X, Mapping):
        samples = _stack_matrices(list(X.values()), to_label_array(list(X)), varying_mode)
    elif isinstance(X, Sequence):
        samples = _stack_matrices(X, None, varying_mode)
    elif len(shape := getattr(X, "shape", ())) == 3:
        samples = _stack_tensor(X, varying_mode, is_reversed)
    else:
        raise ValueError(
            "X must be a list or dict of matrices, a three-way array, a directory, or a long table "
            f"with modes and value, not a {type(X).__name__} of shape {tuple(shape)}"
        )
    if not samples.values.size:
        raise ValueError("X has no observed cell")
    if len(rows := np.flatnonzero(np.isinf(samples.values).any(axis=1))):
        name = samples.format_name(int(samples.offsets.searchsorted(rows[0], "right")) - 1)
        raise ValueError(f"{name} contains infinity; mark missing cells with NaN")
    return samples


def read_input(X: Any, modes: Any, value: Any) -> Any:
    """Return the contents of a long table, directory or file, and any other ``X`` unchanged."""
    if (modes is None) != (value is None):
        raise ValueError("a long table needs both modes and value")
    if modes is not None:
        from polyadic.io.long_table import read_measurements

        return read_measurements(X, modes, value)
    if not isinstance(X, str | os.PathLike):
        return X
    from polyadic.io.files import open_file
    from polyadic.io.formats.samples import is_sample_directory, read_ragged_samples

    return read_ragged_samples(Path(X)) if is_sample_directory(Path(X)) else open_file(X)


def _order_modes(labels: Labels, varying_mode: int | str) -> Modes:
    """Return the input's sample mode, varying mode and column mode."""
    varying = labels.get_mode_index(varying_mode)
    first, last = (mode for mode in range(3) if mode != varying)
    return first, varying, last


def _stack_matrices(
    matrices: Sequence[Any], names: HostArray | None, varying_mode: int | str
) -> Samples:
    if not matrices:
        raise ValueError("X has no samples")
    labels = Labels.from_data(matrices[0], 2)
    labels = labels.insert_mode(0, None if "sample" in labels.dims else "sample", names)
    if (modes := _order_modes(labels, varying_mode))[0]:
        raise ValueError(f"varying_mode of a list of matrices must be 1 or 2, not {varying_mode!r}")
    reference, blocks, row_labels = labels.remove_mode(0), [], []
    row_axis, column_axis = modes[1] - 1, modes[2] - 1
    for index, matrix in enumerate(matrices):
        name = f"sample {labels.get_row_label(0, index)!r}"
        block, own = _to_float_array(matrix, 2, name), Labels.from_data(matrix, 2)
        match = reference.match(own, name, skip_mode=row_axis)
        block = block if match.is_identity else match.permute_array(block)
        blocks.append(block.transpose(row_axis, column_axis))
        row_labels.append(own.coords[match.modes[row_axis]])
        if blocks[-1].shape[1] != blocks[0].shape[1]:
            raise ValueError(
                f"{name} has {blocks[-1].shape[1]} columns, but the first has "
                f"{blocks[0].shape[1]}; only the length of varying_mode={varying_mode!r} may differ"
            )
    coords = None
    if any(rows is not None for rows in row_labels):
        pairs = zip(row_labels, blocks, strict=True)
        coords = np.concatenate([np.arange(len(b)) if r is None else r for r, b in pairs])
    labels = labels.select_modes(modes).replace_rows(1, coords)
    values = np.ascontiguousarray(np.concatenate(blocks))
    return Samples(values, create_offsets(map(len, blocks)), labels, modes)


def _stack_tensor(X: Any, varying_mode: int | str, is_reversed: bool) -> Samples:
    """Stack the slices of a tensor, without the rows that have no observed cell."""
    labels = Labels.from_data(X, 3)
    modes = _order_modes(labels, varying_mode)[:: -1 if is_reversed else 1]
    sample_count, row_count, column_count = (X.shape[mode] for mode in modes)
    if isinstance(X, SparseTensor) and X.absent == "missing":
        is_observed = ~np.isnan(X.values)
        sample, row, column = X.coords[list(modes)][:, is_observed].astype(np.int64)
        keys, stacked_row = np.unique(sample * row_count + row, return_inverse=True)
        require_memory(8 * len(keys) * column_count, "PARAFAC2 of X", "use fewer columns")
        values = np.full((len(keys), column_count), np.nan)
        values[stacked_row, column] = X.values[is_observed]
    else:
        require_memory(24 * sample_count * row_count * column_count, "PARAFAC2 of X", "crop it")
        array = _to_float_array(X.to_array() if isinstance(X, SparseTensor) else X, 3, "X")
        values = array.transpose(modes).reshape(sample_count * row_count, column_count)
        keys = np.flatnonzero(~np.isnan(values).all(axis=1))
        values = np.ascontiguousarray(values[keys])
    labels = labels.select_modes(modes)
    if labels.coords[1] is None:
        labels = labels.replace_rows(1, np.arange(row_count))
    offsets = keys.searchsorted(np.arange(sample_count + 1) * row_count).astype(np.int64)
    return Samples(values, offsets, _select_labels(labels, 1, keys % max(row_count, 1)), modes)


def _to_float_array(data: Any, order: int, name: str) -> HostArray:
    if isinstance(data, np.ma.MaskedArray) and data.dtype.kind in "biuf":
        data = np.ma.filled(data.astype(np.float64), np.nan)
    elif hasattr(data, "iloc") and data.ndim == 2:
        if others := [key for key, dtype in data.dtypes.items() if dtype.kind not in "biuf"]:
            raise ValueError(f"the column {others[0]!r} of {name} is not numeric; drop or index it")
        data = data.to_numpy(np.float64, na_value=np.nan)
    array = data.toarray() if hasattr(data, "toarray") else data
    array = np.asarray(to_host(array) if hasattr(array, "__dlpack__") else array)
    if array.dtype.kind not in "biuf" or array.ndim != order:
        raise ValueError(
            f"{name} must have real numbers in {order} modes, not {array.dtype} in {array.ndim}"
        )
    return array.astype(np.float64, copy=False)


def _select_labels(labels: Labels, mode: int, rows: HostArray) -> Labels:
    coords, variables = labels.coords[mode], labels.metadata[mode]
    labels = labels.replace_rows(mode, None if coords is None else coords[rows])
    return labels.replace_metadata(mode, {name: v[rows] for name, v in variables.items()})
