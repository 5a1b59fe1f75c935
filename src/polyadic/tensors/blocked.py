"""Out-of-core and distributed tensors: each method is a map-reduce over blocks.

The block operations are module-level functions so that a cluster can pickle them.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from operator import methodcaller
from typing import Any

import numpy as np

from polyadic.checks import require_memory
from polyadic.kernels.arrays import HostArray
from polyadic.tensors.base import Tensor
from polyadic.tensors.blocks import BlockOperation, BlockPart, BlockView, PartialResult
from polyadic.tensors.dense import DenseTensor
from polyadic.tensors.loss_pass import LossQuery
from polyadic.tensors.masked import MaskedTensor
from polyadic.tensors.spectrum import SKETCH_CELLS, compute_array_vectors, create_sketch_bases
from polyadic.tensors.stores import BlockStore

#: The most cells of a partly compressed copy.
_MAX_PROJECTION_CELLS = 4 * SKETCH_CELLS


def create_blocked_tensor(store: BlockStore, dtype: np.dtype[Any]) -> Tensor:
    """Return a store as a Tensor, after one pass that finds its norm and counts its cells."""
    results = store.reduce_blocks(_compute_norm_and_count, [None] * len(store.shape))
    norm, observed_count = (float(result.array) for result in results)
    values = BlockedTensor(store, "values", dtype, norm)
    if observed_count == math.prod(store.shape):
        return values
    pattern = BlockedTensor(store, "pattern", np.finfo(dtype).dtype, math.sqrt(observed_count))
    return BlockedMaskedTensor(values, pattern)


class BlockedTensor(Tensor):
    """The values of a store's blocks, or their pattern of observed cells."""

    is_resident = False

    def __init__(
        self, store: BlockStore, part: BlockPart, dtype: np.dtype[Any], norm: float
    ) -> None:
        self._store, self._part = store, part
        self.shape, self.dtype, self.norm = store.shape, dtype, norm
        self._singular_vectors: dict[int, dict[int, HostArray]] = {}
        #: The last pass of `_compute_bases`, and its bases; `project` continues from it, once.
        self._projection: tuple[Mapping[int, HostArray], HostArray] = {}, np.empty(0)

    def reduce_blocks(
        self, operation: BlockOperation, matrices: Mapping[int, HostArray]
    ) -> list[HostArray]:
        """Return the results of ``operation``, combined over all blocks."""
        by_mode = [matrices.get(mode) for mode in range(len(self.shape))]
        return [result.array for result in self._store.reduce_blocks(operation, by_mode)]

    def mttkrp(self, mode: int, factors: Sequence[HostArray]) -> HostArray:
        operation = partial(_compute_mttkrp, self._part, mode)
        return self.reduce_blocks(operation, _omit_mode(factors, mode))[0]

    def project(self, bases: Mapping[int, HostArray]) -> HostArray:
        (applied, array), self._projection = self._projection, ({}, np.empty(0))
        if applied and all(bases.get(mode) is basis for mode, basis in applied.items()):
            return DenseTensor(array, norm=0.0).project(
                {k: bases[k] for k in bases.keys() - applied}
            )
        shape = self._get_projected_shape(bases)
        require_memory(16 * math.prod(shape), f"an array of shape {shape}", "lower the rank")
        widths = {mode: basis.shape[1] for mode, basis in bases.items()}
        return self.reduce_blocks(partial(_compute_projections, self._part, [widths]), bases)[0]

    def compute_singular_vectors(self, mode: int, count: int, *, exact: bool = False) -> HostArray:
        if exact:
            return super().compute_singular_vectors(mode, count, exact=True)
        if count not in self._singular_vectors:  # Callers need every mode.
            self._singular_vectors = {count: self._compute_bases(count)}
        return self._singular_vectors[count][mode]

    def _compute_bases(self, count: int) -> dict[int, HostArray]:
        """Return every mode's vectors, from three passes.

        The first mode, which shrinks a block most, is sketched at random. The others are computed
        after projection on its vectors, and it is then recomputed after projection on theirs.
        """
        first = int(np.argmax(self.reduce_blocks(_get_block_shape, {})[0]))
        bases, widths = create_sketch_bases(self.shape, count)
        others = sorted(bases.keys() - {first}, key=lambda mode: -self.shape[mode])
        if self.cell_count / self.shape[first] * count <= _MAX_PROJECTION_CELLS:
            bases |= self._sketch_vectors(bases, {first: widths[first]}, count)
            current = DenseTensor(self.project({first: bases[first]}), norm=0.0)
            for mode in others:
                bases[mode] = current.compute_singular_vectors(mode, count)
                current = DenseTensor(current.project({mode: bases[mode]}), norm=0.0)
        else:
            bases = self._sketch_vectors(bases, dict(enumerate(widths)), count)
            full = {own: {k: v.shape[1] for k, v in bases.items() if k != own} for own in others}
            cell_count = sum(self.shape[k] * math.prod(full[k].values()) for k in others)
            if cell_count <= _MAX_PROJECTION_CELLS:
                bases |= self._sketch_vectors(bases, full, count)
        shrinking = {mode: bases[mode] for mode in others if self.shape[mode] > count}
        if shrinking and math.prod(self._get_projected_shape(shrinking)) <= _MAX_PROJECTION_CELLS:
            self._projection = shrinking, self.project(shrinking)
            bases[first] = compute_array_vectors(self._projection[1], first, count)
        return bases

    def _sketch_vectors(
        self, bases: Mapping[int, HostArray], widths: Mapping[int, Mapping[int, int]], count: int
    ) -> dict[int, HostArray]:
        """Return the vectors of each mode in ``widths``, after projection on the other bases."""
        operation = partial(_compute_projections, self._part, list(widths.values()))
        sketches = zip(widths, self.reduce_blocks(operation, bases), strict=True)
        return {mode: compute_array_vectors(sketch, mode, count) for mode, sketch in sketches}

    def _get_projected_shape(self, bases: Mapping[int, HostArray]) -> list[int]:
        return [bases[k].shape[1] if k in bases else size for k, size in enumerate(self.shape)]

    def scale_values(self, factor: complex) -> BlockedTensor:
        store = self._store.map_blocks(methodcaller("scale_values", factor), self.shape)
        return BlockedTensor(
            store, self._part, np.result_type(self.dtype, factor), self.norm * abs(factor)
        )

    def compute_row_norms(self, mode: int) -> HostArray:
        return self.reduce_blocks(partial(_compute_row_norms, self._part, mode), {})[0]

    def compute_residual(self, factors: Sequence[HostArray]) -> float:
        operation = partial(_compute_residual, self._part)
        return float(self.reduce_blocks(operation, dict(enumerate(factors)))[0])

    def compute_loss(self, query: LossQuery, factors: Sequence[HostArray]) -> list[HostArray]:
        """Run the pass over the observed cells; a last column tells each block its rows."""
        indexed = {k: np.column_stack([f, np.arange(len(f))]) for k, f in enumerate(factors)}
        return self.reduce_blocks(partial(_compute_loss, query), indexed)

    def take(self, mode: int, rows: HostArray) -> Tensor:
        shape = (*self.shape[:mode], len(rows), *self.shape[mode + 1 :])
        store = self._store.map_blocks(methodcaller("take", mode, np.asarray(rows)), shape)
        return create_blocked_tensor(store, self.dtype)

    def get_values(self, coords: HostArray) -> HostArray:
        indices = {mode: np.arange(size) for mode, size in enumerate(self.shape)}
        operation = partial(_get_values, self._part, coords, self.factor_dtype)
        return self.reduce_blocks(operation, indices)[0]


class BlockedMaskedTensor(MaskedTensor):
    """Blocks with missing cells, whose values and pattern come from the same read."""

    values: BlockedTensor
    pattern: BlockedTensor

    def compute_normal_equations(
        self, mode: int, factors: Sequence[HostArray], grams: Sequence[HostArray] | None = None
    ) -> tuple[HostArray, HostArray]:
        operation = partial(_compute_normal_equations, mode)
        gram, rhs = self.values.reduce_blocks(operation, _omit_mode(factors, mode))
        return gram, rhs

    def compute_moment_equations(
        self, mode: int, factors: Sequence[HostArray], moments: Sequence[HostArray]
    ) -> tuple[HostArray, HostArray]:
        operation = partial(_compute_moment_equations, mode, factors[0].shape[1])
        stacked = [np.hstack(pair) for pair in zip(factors, moments, strict=True)]
        grams, rhs = self.values.reduce_blocks(operation, _omit_mode(stacked, mode))
        return grams, rhs

    def compute_residual(self, factors: Sequence[HostArray]) -> float:
        operation = partial(_compute_residual, None)
        return float(self.values.reduce_blocks(operation, dict(enumerate(factors)))[0])

    def compute_loss(self, query: LossQuery, factors: Sequence[HostArray]) -> list[HostArray]:
        return self.values.compute_loss(query, factors)

    def take(self, mode: int, rows: HostArray) -> Tensor:
        return self.values.take(mode, rows)


def _omit_mode(factors: Sequence[HostArray], mode: int) -> dict[int, HostArray]:
    return {k: factor for k, factor in enumerate(factors) if k != mode}


def _compute_norm_and_count(view: BlockView) -> list[PartialResult]:
    norm, count = view.get_tensor("values").norm, view.count_observed()
    return [PartialResult(np.array(norm), {}, np.hypot), PartialResult(np.array(count), {})]


def _get_block_shape(view: BlockView) -> list[PartialResult]:
    return [PartialResult(np.array(view.block.shape), {}, np.maximum)]


def _compute_mttkrp(part: BlockPart, mode: int, view: BlockView) -> list[PartialResult]:
    return [PartialResult(view.get_tensor(part).mttkrp(mode, view.matrices), {0: mode})]


def _compute_normal_equations(mode: int, view: BlockView) -> list[PartialResult]:
    gram, rhs = view.get_tensor().compute_normal_equations(mode, view.matrices)
    row_grams = np.broadcast_to(gram, (*rhs.shape, rhs.shape[1]))
    return [PartialResult(row_grams, {0: mode}), PartialResult(rhs, {0: mode})]


def _compute_moment_equations(mode: int, rank: int, view: BlockView) -> list[PartialResult]:
    """Each matrix of ``view`` holds ``rank`` columns of a factor, and then its moments."""
    parts: dict[BlockPart, slice] = {"pattern": slice(rank, None), "values": slice(rank)}
    return [
        PartialResult(
            view.get_tensor(part).mttkrp(
                mode, [None if m is None else m[:, columns] for m in view.matrices]
            ),
            {0: mode},
        )
        for part, columns in parts.items()
    ]


def _compute_projections(
    part: BlockPart, projections: Sequence[Mapping[int, int]], view: BlockView
) -> list[PartialResult]:
    """Project once per item of ``projections``, which maps modes to their column counts."""
    tensor, results = view.get_tensor(part), []
    longest = int(np.argmax(tensor.shape))

    @cache  # The first product dominates the cost, and all projections but one share it.
    def project_longest_mode(width: int) -> Tensor:
        return DenseTensor(tensor.project({longest: view.matrices[longest][:, :width]}), norm=0.0)

    for widths in projections:
        bases = {mode: view.matrices[mode][:, :width] for mode, width in widths.items()}
        kept_modes = {mode: mode for mode in range(len(tensor.shape)) if mode not in widths}
        is_shared = longest in bases and 4 * widths[longest] <= tensor.shape[longest]
        source = project_longest_mode(bases.pop(longest).shape[1]) if is_shared else tensor
        results.append(PartialResult(source.project(bases), kept_modes))
    return results


def _compute_row_norms(part: BlockPart, mode: int, view: BlockView) -> list[PartialResult]:
    return [PartialResult(view.get_tensor(part).compute_row_norms(mode), {0: mode}, np.hypot)]


def _compute_residual(part: BlockPart | None, view: BlockView) -> list[PartialResult]:
    return [
        PartialResult(np.array(view.get_tensor(part).compute_residual(view.matrices)), {}, np.hypot)
    ]


def _compute_loss(query: LossQuery, view: BlockView) -> list[PartialResult]:
    region = [slice(int(matrix[0, -1]), int(matrix[-1, -1]) + 1) for matrix in view.matrices]
    weights = tuple(
        array[tuple(r if n > 1 else slice(1) for r, n in zip(region, array.shape, strict=True))]
        for array in query.weights
    )
    factors = [matrix[:, :-1] for matrix in view.matrices]
    sums = view.get_tensor().compute_loss(query._replace(weights=weights), factors)
    modes = [query.mode, *query.get_gradient_modes(len(factors)), query.mode]
    return [
        PartialResult(np.asarray(array), {} if mode is None else {0: mode})
        for array, mode in zip(sums, modes, strict=False)
    ]


def _get_values(
    part: BlockPart, coords: HostArray, dtype: np.dtype[Any], view: BlockView
) -> list[PartialResult]:
    """Return the cells at ``coords``, or 0 outside the block, whose indices are its matrices."""
    inside = np.arange(coords.shape[1])
    for rows, indices in zip(coords, view.matrices, strict=True):
        inside = inside[(rows[inside] >= indices[0]) & (rows[inside] <= indices[-1])]
    values = np.zeros(coords.shape[1], dtype)
    if len(inside):
        origin = np.array([indices[:1] for indices in view.matrices])
        values[inside] = view.get_tensor(part).get_values(coords[:, inside] - origin)
    return [PartialResult(values, {})]
