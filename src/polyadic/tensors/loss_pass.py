"""The elementwise loss pass: what it computes, and its implementation for an array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polyadic.kernels.arrays import (
    Array,
    HostArray,
    cast_array,
    disable_autocast,
    get_namespace,
    move_to_device,
    to_host,
)
from polyadic.kernels.contract import compute_khatri_rao, find_balanced_split
from polyadic.kernels.threads import get_thread_count, map_parallel, split_evenly
from polyadic.kernels.tree import contract_partial
from polyadic.losses.base import Loss

#: A tile and its temporaries stay in the second-level cache. Tuned on NYC taxi counts at rank 10.
TILE_CELLS, MAX_TILE_WIDTH = 1 << 16, 1 << 12
#: The cells of a tile on a GPU: enough to hide the launch of a kernel.
DEVICE_TILE_CELLS = 1 << 24
#: The fewest cells for which another thread repays its dispatch.
MIN_THREAD_CELLS = 1 << 17


@dataclass(eq=False)
class ZeroSample:
    """Zeros drawn by their loss under ``factors``. The first pass draws and stores ``cells``."""

    factors: Sequence[HostArray]
    seed: int = 0
    cells: tuple[Any, HostArray] | None = None


class LossQuery(NamedTuple):
    """The sums over the observed cells that a loss pass returns, as a list of float64 arrays.

    The first is the weighted loss: per row of ``mode``, or in total if that is None. With
    ``order`` 1 or 2, its gradients with respect to the factors of `gradient_modes` follow. With
    ``order`` 2, the last is the Hessian of each row of ``mode``, as its upper triangle.

    Attributes
    ----------
    weights
        Arrays that broadcast against the data, with equally many modes. Their product is the
        weight of a cell.
    dtype
        The precision of the elementwise arithmetic.
    zero_sample
        If given, sparse data sums over this sample instead of all its zeros.
    """

    loss: Loss
    order: int = 0
    mode: int | None = None
    weights: tuple[Array, ...] = ()
    dtype: type[np.floating] = np.float64
    zero_sample: ZeroSample | None = None

    def get_gradient_modes(self, mode_count: int) -> list[int]:
        """Return the modes whose gradients are in the result: ``mode``, or else all."""
        return [k for k in range(mode_count) if self.order and self.mode in (k, None)]


def compute_weighted_terms(
    query: LossQuery, data: Array, model: Array, weights: Array | None
) -> list[Array]:
    """Return each cell's weighted loss and derivatives."""
    loss, data = query.loss, cast_array(data, model.dtype)
    data = np.ascontiguousarray(data) if isinstance(data, np.ndarray) else data
    if loss.is_nonnegative and not loss.accepts_zero:
        model = model.clip(1e-100, None)
    if weights is None:
        return loss.compute_terms(data, model, query.order)
    weights = cast_array(weights, model.dtype)
    if loss.accepts_zero:
        return [term * weights for term in loss.compute_terms(data, model, query.order)]
    xp = get_namespace(model)
    observed = xp.broadcast_to(weights > 0, model.shape)
    terms = []
    for values in loss.compute_terms(data[observed], model[observed], query.order):
        terms.append(term := xp.zeros_like(model))
        term[observed] = values
        term *= weights
    return terms


def compute_pair_products(factor: Array) -> Array:
    """Return the products of the columns ``r <= s``, in the order of ``np.triu_indices``."""
    left, right = (move_to_device(indices, factor) for indices in np.triu_indices(factor.shape[1]))
    return factor[:, left] * factor[:, right]


def finish_mttkrp(partial: Array, factors: Sequence[Array], axis: int) -> HostArray:
    """Return an MTTKRP from ``partial``, which is R x (the cells of the modes of ``factors``)."""
    return to_host(contract_partial(partial, factors[:axis], factors[axis + 1 :])).T


def compute_array_loss(
    array: Array, axes: Sequence[int], query: LossQuery, factors: Sequence[HostArray]
) -> list[HostArray]:
    """Run a loss pass over a C-ordered or constant array, whose ``axes[k]`` is mode ``k``.

    The array is viewed as a matrix, so that the model is ``left.T @ right`` for two Khatri-Rao
    products. Each tile of it is formed, compared with the data, and contracted while in cache.
    A GPU array stays on its device if the loss supports that.
    """
    array = array if query.loss.supports_devices else to_host(array)
    xp, shape = get_namespace(array), tuple(array.shape)
    modes, split = tuple(np.argsort(axes).tolist()), find_balanced_split(shape)
    factors = [move_to_device(factor.astype(np.float64, copy=False), array) for factor in factors]
    groups = [[factors[k] for k in group] for group in (modes[:split], modes[split:])]
    left, right = (_to_precision(compute_khatri_rao(group), query.dtype) for group in groups)
    matrix = array.reshape(left.shape[1], right.shape[1])
    weights = [
        _WeightMatrix(xp.permute_dims(move_to_device(part, array), modes), shape, split)
        for part in query.weights
    ]
    # Each output contracts one term with the other side's table: (term, side, table).
    sides = [0, 1] if query.mode is None else [int(axes[query.mode] >= split)]
    other = (right, left)[sides[0]]
    outputs = [(0, sides[0], xp.ones_like(other[:1]))]
    outputs += [(1, side, (right, left)[side]) for side in sides if query.order]
    if query.order == 2:
        outputs.append((2, sides[0], compute_pair_products(other.T).T))

    def process_tiles(tiles: Sequence[tuple[slice, slice]]) -> list[Array]:
        sums = [
            xp.zeros((len(table), matrix.shape[side]), dtype=xp.float64, device=array.device)
            for _, side, table in outputs
        ]
        for rows, columns in tiles:
            parts = [weight.get_tile(rows, columns) for weight in weights]
            weight = math.prod(parts[1:], start=parts[0]) if parts else None
            model = left[:, rows].T @ right[:, columns]
            terms = compute_weighted_terms(query, matrix[rows, columns], model, weight)
            for total, (term, side, table) in zip(sums, outputs, strict=True):
                if side:
                    total[:, columns] += table[:, rows] @ terms[term]
                else:
                    total[:, rows] += table[:, columns] @ terms[term].T
        return sums

    with disable_autocast(array):
        partials = map_parallel(process_tiles, _split_into_tiles(matrix))
    values, *sums = (sum(parts[1:], parts[0]) for parts in zip(*partials, strict=True))

    def finish(partial: Array, mode: int, group: Sequence[Array]) -> HostArray:
        return finish_mttkrp(partial, group, axes[mode] - split * (axes[mode] >= split))

    if query.mode is None:
        by_side = [(k, int(axes[k] >= split)) for k in query.get_gradient_modes(len(axes))]
        gradients = (finish(sums[side], k, groups[side]) for k, side in by_side)
        return [to_host(values).sum(), *gradients]
    group = groups[sides[0]]
    tables = [group, list(map(compute_pair_products, group))] if query.order == 2 else [group]
    row_values = finish(values, query.mode, [xp.ones_like(factor[:, :1]) for factor in group])
    return [row_values[:, 0], *map(finish, sums, [query.mode] * 2, tables, strict=False)]


def _to_precision(table: Array, dtype: type[np.floating]) -> Array:
    """Cast ``table``, and zero the entries whose products would be subnormal, which is slow."""
    xp = get_namespace(table)
    table = xp.where(abs(table) < float(np.finfo(dtype).tiny) ** 0.5, 0.0, table)
    return cast_array(table.reshape(-1), getattr(xp, dtype.__name__)).reshape(table.shape)


def _split_into_tiles(matrix: Array) -> list[list[tuple[slice, slice]]]:
    """Return the tiles of ``matrix``, in one list per thread."""
    (height, width), is_numpy = matrix.shape, isinstance(matrix, np.ndarray)
    tile_cells = TILE_CELLS if str(matrix.device) == "cpu" else DEVICE_TILE_CELLS
    column_step = max(min(width, MAX_TILE_WIDTH), tile_cells // height)
    row_step = tile_cells // min(column_step, width)
    tiles = [
        (slice(row, row + row_step), slice(column, column + column_step))
        for row in range(0, height, row_step)
        for column in range(0, width, column_step)
    ]
    part_count = min(max(height * width // MIN_THREAD_CELLS, 1), get_thread_count())
    return [tiles[span] for span in split_evenly(len(tiles), part_count if is_numpy else 1)]


class _WeightMatrix:
    """Weights that broadcast against ``shape``, as the matrix that has ``split`` row modes."""

    def __init__(self, weights: Array, shape: tuple[int, ...], split: int) -> None:
        self._matrix = weights.reshape(math.prod(weights.shape[:split]), -1)
        self._indices = [
            None
            if weights.shape[group] == shape[group]
            else move_to_device(
                np.broadcast_to(
                    np.arange(size).reshape(weights.shape[group]), shape[group]
                ).ravel(),
                weights,
            )
            for size, group in zip(self._matrix.shape, np.s_[:split, split:], strict=True)
        ]

    def get_tile(self, rows: slice, columns: slice) -> Array:
        row_indices, column_indices = self._indices
        tile = self._matrix[
            rows if row_indices is None else slice(None),
            columns if column_indices is None else slice(None),
        ]
        if row_indices is not None and len(tile) > 1:
            tile = tile[row_indices[rows]]
        if column_indices is not None and tile.shape[1] > 1:
            tile = get_namespace(tile).take(tile, column_indices[columns], axis=1)
        return tile
