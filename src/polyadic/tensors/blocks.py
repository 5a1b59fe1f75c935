"""Blocks of an out-of-core array, which are read only while an operation runs on them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.tree import DimensionTree
from polyadic.tensors.base import Tensor
from polyadic.tensors.cells import split_values_and_pattern, to_floats
from polyadic.tensors.dense import DenseTensor
from polyadic.tensors.masked import MaskedTensor

#: The values, with zeros at missing cells, or the 0/1 indicator of the observed cells.
type BlockPart = Literal["values", "pattern"]
#: The rows that a block, or a group of blocks, covers along each mode.
type Region = Sequence[slice | HostArray]
#: One matrix per mode, with a row per index, or None where the operation needs no matrix.
type ModeMatrices = Sequence[Any]
type BlockOperation = Callable[[BlockView], list[PartialResult]]


class PartialResult(NamedTuple):
    """One block's contribution. ``axis_modes`` maps axes of ``array`` to modes of the tensor."""

    array: HostArray
    axis_modes: dict[int, int]
    combine: np.ufunc = np.add


@dataclass(eq=False)
class TensorBlock:
    """The location of a block and its cached partial products. It holds no cells.

    Attributes
    ----------
    key
        Identifies the block in its store.
    region
        Its rows along each mode of the tensor.
    selections, scale
        The ``(mode, rows)`` to take from the cells that are read, and their multiplier.
    """

    key: Any
    region: tuple[slice, ...]
    selections: tuple[tuple[int, HostArray], ...] = ()
    scale: complex = 1.0
    is_complete: bool = field(default=False, init=False)
    parts: dict[BlockPart, _LazyDenseTensor] = field(default_factory=dict, init=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each mode of the block."""
        return tuple(rows.stop - rows.start for rows in self.region)

    def scale_values(self, factor: complex) -> TensorBlock:
        """Return this block times ``factor``."""
        return replace(self, scale=self.scale * factor)

    def take(self, mode: int, rows: HostArray) -> TensorBlock:
        """Return this block of the tensor's slices at sorted ``rows``; it may be empty."""
        extent = self.region[mode]
        start, stop = map(int, rows.searchsorted([extent.start, extent.stop]))
        region = (*self.region[:mode], slice(start, stop), *self.region[mode + 1 :])
        selection = mode, rows[start:stop] - extent.start
        return replace(self, region=region, selections=(*self.selections, selection))

    def apply_operation(
        self,
        operation: BlockOperation,
        read: Callable[[], HostArray],
        matrices: ModeMatrices,
        cache_bytes_per_cell: float,
    ) -> tuple[Region, list[PartialResult]]:
        """Return the region and the results of ``operation``, calling ``read`` at most once."""
        try:
            return self.region, operation(BlockView(self, read, select_rows(matrices, self.region)))
        finally:
            for part in self.parts.values():
                part.release_cells(cache_bytes_per_cell * math.prod(self.shape) / len(self.parts))

    def prepare_cells(self, array: HostArray) -> tuple[HostArray, HostArray | None]:
        """Return the values and pattern of the stored ``array``; None if no cell is missing."""
        for mode, rows in self.selections:
            array = array.take(rows, axis=mode)
        if self.is_complete:
            values, pattern = to_floats(np.asarray(array)), None
        else:
            values, pattern = split_values_and_pattern(array)
            self.is_complete = pattern is None
        is_unscaled = self.scale == 1 and not isinstance(self.scale, complex)
        return (values if is_unscaled else values * self.scale), pattern

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the caches when Dask moves or spills a block."""
        return TensorBlock, (self.key, self.region, self.selections, self.scale)


class BlockView:
    """Access to a block's cells during one operation, with its rows of the ``matrices``."""

    def __init__(
        self, block: TensorBlock, read: Callable[[], HostArray], matrices: ModeMatrices
    ) -> None:
        self.block, self.matrices = block, matrices
        self._load_cells = cache(lambda: block.prepare_cells(read()))

    def get_tensor(self, part: BlockPart | None = None) -> Tensor:
        """Return one ``part`` of the block, or by default the block with its missing cells."""
        if part is None:
            values = self.get_tensor("values")
            if self.block.is_complete:
                return values
            return MaskedTensor(values, self.get_tensor("pattern"))
        load_cells, parts = self._load_cells, self.block.parts

        def read() -> HostArray:
            values, pattern = load_cells()
            if part == "values":
                return values
            return np.ones_like(values.real) if pattern is None else pattern

        if part not in parts:
            parts[part] = _LazyDenseTensor(read())
        parts[part].set_reader(read)
        return parts[part]

    def count_observed(self) -> int:
        """Return the number of observed cells."""
        pattern = self._load_cells()[1]
        return math.prod(self.block.shape) if pattern is None else int(np.count_nonzero(pattern))


def combine_results(
    shape: Sequence[int], contributions: Iterable[tuple[Region, list[PartialResult]]]
) -> list[PartialResult]:
    """Accumulate the results of regions into those of the whole tensor of ``shape``."""
    totals: list[PartialResult] = []
    for region, results in contributions:
        totals = totals or [_allocate_total(result, shape) for result in results]
        for total, (array, modes, combine) in zip(totals, results, strict=True):
            rows = [region[modes[k]] if k in modes else slice(n) for k, n in enumerate(array.shape)]
            if all(isinstance(extent, slice) for extent in rows):
                view = total.array[(*rows, ...)]
                combine(view, array, out=view)
            else:
                index = np.ix_(*(np.r_[extent] for extent in rows))
                total.array[index] = combine(total.array[index], array)
    return totals


def select_rows(matrices: ModeMatrices, region: Region) -> ModeMatrices:
    """Return each mode's matrix restricted to the rows in ``region``."""
    return [m if m is None else m[rows] for m, rows in zip(matrices, region, strict=True)]


def _allocate_total(result: PartialResult, shape: Sequence[int]) -> PartialResult:
    modes = result.axis_modes
    sizes = [shape[modes[k]] if k in modes else n for k, n in enumerate(result.array.shape)]
    return result._replace(array=np.zeros(sizes, np.result_type(result.array, np.float64)))


class _LazyDenseTensor(DenseTensor):
    """A dense tensor that keeps its dimension tree between operations, but not its cells."""

    def __init__(self, array: HostArray) -> None:
        super().__init__(array)
        self._prototype = self._prototype.copy()  # A view would keep the cells alive.
        self._factors: list[Any] = [None] * array.ndim

    def set_reader(self, read: Callable[[], HostArray]) -> None:
        modes = self._modes
        self._read = lambda: np.ascontiguousarray(read().transpose(modes))

    def release_cells(self, max_cache_bytes: float) -> None:
        vars(self).pop("_read", None)
        factor_bytes = sum(factor.nbytes for factor in self._factors if factor is not None)
        if self._tree.nbytes + factor_bytes > max_cache_bytes:
            self._factors = [None] * len(self.shape)
            self._tree = DimensionTree([self.shape[mode] for mode in self._modes], self._axes)

    def mttkrp(self, mode: int, factors: Sequence[HostArray]) -> HostArray:
        # The tree compares factors by identity, but each call passes new slices or copies.
        for k, factor in enumerate(factors):
            if k != mode and not np.array_equal(factor, self._factors[k]):
                self._factors[k] = factor
        return np.asarray(super().mttkrp(mode, self._factors))
