"""Compiled loops over the stored cells of a sparse tensor."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise, product
from operator import iadd

import numpy as np
from numpy.typing import DTypeLike

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.kernels.compiled.simd import (
    add_lanes,
    add_to_row,
    allocate_aligned,
    broadcast_lanes,
    multiply_row,
    prefetch_row,
    set_row,
)
from polyadic.kernels.threads import get_thread_count, map_parallel

#: The most columns whose running sums fit in the registers of any processor with AVX2.
MAX_PANEL_WIDTH = 32
#: The fewest entries for which another thread repays its dispatch.
MIN_THREAD_ENTRIES = 1 << 15
_GRAM_BATCH_SIZE = 48
_PREFETCH_DISTANCE = 12


class RowSortedEntries:
    """A tensor's entries, grouped by their index along one mode.

    The entries are split into equal chunks for the threads. A row that spans two chunks continues
    in an overflow row past the end of the result, which balances the load without locks.

    ``coords`` is int32 of shape (order, entries), sorted along mode 0.
    """

    def __init__(self, coords: HostArray, values: HostArray, mode: int, size: int) -> None:
        counts = np.zeros(size + 1, np.int64)
        _count_keys(coords[mode], counts[1:])
        bounds = counts.cumsum()
        self._size, self._indices, self._values = size, coords[1:], values
        if mode:
            self._indices, self._values = np.empty_like(coords[1:]), np.empty_like(values)
            sources = [values, *coords[:mode], *coords[mode + 1 :]]
            copies = zip(sources, [self._values, *self._indices], strict=True)
            jobs = [partial(_scatter_by_key, coords[mode], bounds, *copy) for copy in copies]
            _run_jobs(jobs, len(values))
            self._indices.flags.writeable = self._values.flags.writeable = False
        chunk_bounds = _compute_chunk_bounds(len(values))
        self._starts = np.union1d(bounds, chunk_bounds)
        self._rows = bounds.searchsorted(self._starts[:-1], "right") - 1
        self._chunk_runs = self._starts.searchsorted(chunk_bounds)
        self._split_rows = self._rows[self._chunk_runs[1:-1]]
        self._rows[self._chunk_runs[1:-1]] = size + np.arange(len(self._split_rows))

    def mttkrp(self, others: Sequence[Sequence[HostArray]], rank: int) -> HostArray:
        """Return the MTTKRP with the other modes' factors, each split into panels."""
        parts = []
        for factors in zip(*others, strict=True):
            width = factors[0].shape[1]
            out = allocate_aligned(self._size + len(self._split_rows), width)
            self._run_kernel(_add_sorted_mttkrp, out, self._values, factors, (0,) * width)
            parts.append(self._merge_overflow_rows(out))
        return _join_panels(parts, rank)

    def compute_row_grams(self, others: Sequence[Sequence[HostArray]], rank: int) -> HostArray:
        """Return, for each row, the Gram matrix of the Khatri-Rao rows at its entries."""
        out = np.zeros((self._size + len(self._split_rows), rank, rank))
        panels, width = list(zip(*others, strict=True)), others[0][0].shape[1]
        for (a, left), (b, right) in product(enumerate(panels), repeat=2):
            origin = a * width, b * width
            self._run_kernel(_fill_gram_blocks, out, origin, left, right, (0,) * width)
        return self._merge_overflow_rows(out)

    def _run_kernel(self, kernel: Callable[..., None], out: HostArray, *inputs: object) -> None:
        jobs = [
            partial(kernel, out, self._rows[a:b], self._starts[a : b + 1], self._indices, *inputs)
            for a, b in pairwise(self._chunk_runs)
        ]
        _run_jobs(jobs, len(self._values))

    def _merge_overflow_rows(self, out: HostArray) -> HostArray:
        np.add.at(out, self._split_rows, out[self._size :].copy())
        return out[: self._size]


def compute_unsorted_mttkrp(
    coords: HostArray,
    values: HostArray,
    mode: int,
    shape: Sequence[int],
    others: Sequence[Sequence[HostArray]],
    rank: int,
) -> HostArray:
    """Return the MTTKRP of entries in any order, using one output buffer per thread."""
    indices, thread_count = (*coords[:mode], *coords[mode + 1 :], coords[mode]), get_thread_count()

    def compute_partial(factors: tuple[HostArray, ...], thread: int) -> HostArray:
        start, stop = (len(values) * k // thread_count for k in (thread, thread + 1))
        out = allocate_aligned(shape[mode], factors[0].shape[1])
        _add_unsorted_mttkrp(out, start, stop, indices, values, factors, (0,) * out.shape[1])
        return out

    partials = (
        map_parallel(partial(compute_partial, f), range(thread_count))
        for f in zip(*others, strict=True)
    )
    return _join_panels([reduce(iadd, results) for results in partials], rank)


def split_into_panels(factor: HostArray) -> list[HostArray]:
    """Split a factor's columns into aligned matrices, padded to one of a few widths."""
    rows, rank = factor.shape
    width = 8 * math.ceil(rank / math.ceil(rank / MAX_PANEL_WIDTH) / 8)
    result = []
    for start in range(0, rank, width):
        result.append(allocate_aligned(rows, width))
        result[-1][:, : rank - start] = factor[:, start : start + width]
    return result


def evaluate_model(coords: HostArray, factors: Sequence[HostArray]) -> HostArray:
    """Return ``sum_r prod_k factors[k][coords[k], r]`` for each column of ``coords``."""
    uniform = _to_uniform_tuple(factors, np.result_type(np.float64, *factors))
    out = np.zeros(coords.shape[1], uniform[0].dtype)
    spans = pairwise(_compute_chunk_bounds(len(out)))
    _run_jobs([partial(_evaluate_entries, out, *span, coords, uniform) for span in spans], len(out))
    return out


def compute_complex_mttkrp(
    coords: HostArray, values: HostArray, mode: int, size: int, factors: Sequence[HostArray]
) -> HostArray:
    """Return the MTTKRP with conjugated factors, which the SIMD kernels cannot compute."""
    others = _to_uniform_tuple([f.conj() for k, f in enumerate(factors) if k != mode], complex)
    out = np.zeros((size, others[0].shape[1]), complex)
    _add_entry_products(out, coords, values, mode, others)
    return out


def _to_uniform_tuple(factors: Sequence[HostArray], dtype: DTypeLike) -> tuple[HostArray, ...]:
    """The items of a tuple must all have one Numba type."""
    return tuple(np.require(factor, dtype, ["C", "A", "W"]) for factor in factors)


def _join_panels(parts: Sequence[HostArray], rank: int) -> HostArray:
    return np.ascontiguousarray((np.hstack(parts) if parts[1:] else parts[0])[:, :rank])


def _compute_chunk_bounds(entry_count: int) -> HostArray:
    chunk_count = min(max(entry_count // MIN_THREAD_ENTRIES, 1), 4 * get_thread_count())
    return np.arange(chunk_count + 1) * entry_count // chunk_count


def _run_jobs(jobs: Sequence[Callable[[], None]], entry_count: int) -> None:
    if entry_count < 2 * MIN_THREAD_ENTRIES:
        for job in jobs:
            job()
    else:
        map_parallel(lambda job: job(), jobs)


@compile_kernel
def _count_keys(keys: HostArray, counts: HostArray) -> None:
    for key in keys:
        counts[key] += 1


@compile_kernel
def _scatter_by_key(
    keys: HostArray, bounds: HostArray, source: HostArray, target: HostArray
) -> None:
    """Move ``source`` into ``target`` in the stable order of ``keys``: a counting sort."""
    cursors = bounds.copy()
    for entry in range(len(keys)):
        target[cursors[keys[entry]]] = source[entry]
        cursors[keys[entry]] += 1


@compile_kernel
def _add_sorted_mttkrp(
    out: HostArray,
    rows: HostArray,
    starts: HostArray,
    indices: HostArray,
    values: HostArray,
    factors: tuple[HostArray, ...],
    width: tuple[int, ...],
) -> None:
    last = np.uint64(len(values) - 1)
    for run in range(len(rows)):
        total = broadcast_lanes(0.0, width)
        # Unsigned indices skip Numba's negative-index check.
        for entry in range(np.uint64(starts[run]), np.uint64(starts[run + 1])):
            term = broadcast_lanes(values[entry], width)
            ahead = min(entry + np.uint64(_PREFETCH_DISTANCE), last)
            for mode in range(len(factors)):
                prefetch_row(term, factors[mode], indices[mode, ahead])
                term = multiply_row(term, factors[mode], indices[mode, entry])
            total = add_lanes(total, term)
        add_to_row(total, out, rows[run])


@compile_kernel
def _add_unsorted_mttkrp(
    out: HostArray,
    start: int,
    stop: int,
    indices: tuple[HostArray, ...],
    values: HostArray,
    factors: tuple[HostArray, ...],
    width: tuple[int, ...],
) -> None:
    last, rows = np.uint64(len(values) - 1), indices[-1]
    for entry in range(np.uint64(start), np.uint64(stop)):
        term = broadcast_lanes(values[entry], width)
        ahead = min(entry + np.uint64(_PREFETCH_DISTANCE), last)
        prefetch_row(term, out, rows[ahead])
        for mode in range(len(factors)):
            prefetch_row(term, factors[mode], indices[mode][ahead])
            term = multiply_row(term, factors[mode], indices[mode][entry])
        add_to_row(term, out, rows[entry])


@compile_kernel
def _fill_gram_blocks(
    out: HostArray,
    rows: HostArray,
    starts: HostArray,
    indices: HostArray,
    origin: tuple[int, int],
    left: tuple[HostArray, ...],
    right: tuple[HostArray, ...],
    width: tuple[int, ...],
) -> None:
    """Fill the block of each Gram matrix that begins at ``origin``, from two panels."""
    (top, left_edge), size, last = origin, len(width), indices.shape[1] - 1
    height, length = min(size, out.shape[1] - top), min(size, out.shape[1] - left_edge)
    left_rows, right_rows = np.empty((_GRAM_BATCH_SIZE, size)), np.empty((_GRAM_BATCH_SIZE, size))
    block = np.empty((size, size))
    for run in range(len(rows)):
        for first in range(starts[run], starts[run + 1], _GRAM_BATCH_SIZE):
            count = min(_GRAM_BATCH_SIZE, starts[run + 1] - first)
            for entry in range(first, first + count):
                ahead = min(entry + _PREFETCH_DISTANCE, last)
                left_row = right_row = broadcast_lanes(1.0, width)
                for mode in range(len(left)):
                    prefetch_row(left_row, left[mode], indices[mode, ahead])
                    left_row = multiply_row(left_row, left[mode], indices[mode, entry])
                    right_row = multiply_row(right_row, right[mode], indices[mode, entry])
                set_row(left_row, left_rows, entry - first)
                set_row(right_row, right_rows, entry - first)
            for r in range(0, height, 2):  # Two accumulators hide the latency of an addition.
                even = odd = broadcast_lanes(0.0, width)
                for k in range(count):
                    weight = broadcast_lanes(left_rows[k, r], width)
                    even = add_lanes(even, multiply_row(weight, right_rows, k))
                    weight = broadcast_lanes(left_rows[k, r + 1], width)
                    odd = add_lanes(odd, multiply_row(weight, right_rows, k))
                if first == starts[run]:
                    set_row(even, block, r)
                    set_row(odd, block, r + 1)
                else:
                    add_to_row(even, block, r)
                    add_to_row(odd, block, r + 1)
        for r in range(height):
            for s in range(length):
                out[rows[run], np.uint64(top + r), np.uint64(left_edge + s)] = block[r, s]


@compile_kernel
def _add_entry_products(
    out: HostArray, coords: HostArray, values: HostArray, mode: int, others: tuple[HostArray, ...]
) -> None:
    terms = np.empty_like(out[0])
    for entry in range(len(values)):
        terms[:] = values[entry]
        for k in range(len(others)):
            factor, row = others[k], np.uint64(coords[k + (k >= mode), entry])
            for r in range(len(terms)):
                terms[r] *= factor[row, r]
        for r in range(len(terms)):
            out[np.uint64(coords[mode, entry]), r] += terms[r]


@compile_kernel
def _evaluate_entries(
    out: HostArray, start: int, stop: int, coords: HostArray, factors: tuple[HostArray, ...]
) -> None:
    for entry in range(np.uint64(start), np.uint64(stop)):
        total = 0.0
        for r in range(factors[0].shape[1]):
            term = 1.0
            for mode in range(len(factors)):
                term *= factors[mode][np.uint64(coords[mode, entry]), r]
            total += term
        out[entry] = total
