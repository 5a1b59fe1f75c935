"""The cells of a huge tensor at which a model's loss matters, found without visiting them all."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import compute_hadamard

#: The cells that are evaluated at a time, which stay in the second-level cache.
CHUNK_CELLS = 1 << 16
#: A block of candidates crosses this many fibres with as many indices, so draws are cheap.
BLOCK_SIDE = 8
#: `find_large_cells` may test this many cells for each that it may return.
MAX_TEST_RATIO = 256
#: The candidates per sampled cell. Each has a priority of at least this fraction of the mean loss,
#: so that a model cannot grow unobserved where it is small. Tuned on flights by number and month.
CANDIDATE_RATIO, DEFENSIVE_FRACTION = 8, 0.3


def find_large_cells(
    factors: Sequence[HostArray], radius: float, max_count: int
) -> HostArray | None:
    """Return the sorted coordinates of all cells where ``abs(model) > radius``.

    This is branch and bound over the modes: a tuple of leading indices is extended only if the
    peaks of the remaining columns could take it beyond ``radius``. Returns None if more than
    ``max_count`` tuples remain at a mode, or if testing them costs `MAX_TEST_RATIO` times that.
    """
    peaks = [abs(factor).max(axis=0) for factor in factors]
    coords, products = np.zeros((0, 1), np.int32), np.ones((1, len(peaks[0])))
    for mode, factor in enumerate(factors):
        is_last, tail = mode == len(factors) - 1, np.prod(peaks[mode + 1 :], axis=0)
        bounds = abs(products) * tail
        rows = np.flatnonzero(abs(factor) @ bounds.max(axis=0, initial=0) > radius)
        if len(products) * len(rows) > MAX_TEST_RATIO * max_count:
            return None
        left, right = (products, factor[rows].T) if is_last else (bounds, abs(factor[rows].T))
        step, found, count = CHUNK_CELLS // (len(rows) + 1) + 1, [np.zeros(0, np.intp)], 0
        for start in range(0, len(left), step):
            is_large = abs(left[start : start + step] @ right) > radius
            found.append(np.flatnonzero(is_large) + start * len(rows))
            if (count := count + len(found[-1])) > max_count:
                return None
        parents, children = np.divmod(np.concatenate(found), len(rows) or 1)
        coords = np.vstack([coords[:, parents], rows[children]], dtype=np.int32)
        products = products if is_last else products[parents] * factor[rows[children]]
    return coords


class CellSampler:
    """Draws cells in proportion to a model's loss, with weights that make sums over them unbiased.

    This is local case-control sampling (Fithian and Hastie, 2014). A model is large near the
    entries at ``coords``, so half the candidates lie on the fibres through an entry. All other
    indices follow an equal mixture of the entries' indices and the uniform distribution. Priority
    sampling (Duffield, Lund and Thorup, 2007) then thins the candidates.
    """

    def __init__(self, coords: HostArray, shape: tuple[int, ...]) -> None:
        # One more entry keeps the distributions defined if there is none.
        self._coords = coords = np.pad(coords, [(0, 0), (0, 1)])
        self._marginals = [
            (np.bincount(indices, minlength=size) / len(indices) + 1 / size) / 2
            for indices, size in zip(coords, shape, strict=True)
        ]
        self._multipliers = np.random.default_rng(0).integers(1 << 62, size=len(shape)) * 2 + 1
        self._fibers = [
            np.unique(self._hash_fibers(coords, mode), return_counts=True)
            for mode in range(len(shape))
        ]

    def draw_cells(
        self,
        factors: Sequence[HostArray],
        compute_values: Callable[[HostArray], HostArray],
        count: int,
        rng: np.random.Generator,
    ) -> tuple[HostArray, HostArray]:
        """Return the coordinates and weights of ``count`` cells, which may repeat."""
        modes, shape = range(len(factors)), (-1, BLOCK_SIDE, factors[0].shape[1])
        chunk_count = math.ceil(count * CANDIDATE_RATIO / CHUNK_CELLS / len(modes))
        parts, pending_count, threshold, floor = list[list[HostArray]](), 0, 0.0, 0.0
        for mode in chunk_count * list(modes):
            fibers, indices, scales = self._draw_blocks(mode, rng)
            left = compute_hadamard([factors[k][fibers[k]] for k in modes if k != mode])
            model = left.reshape(shape) @ factors[mode][indices].reshape(shape).mT
            sizes = abs(compute_values(model.ravel())) * scales.ravel()
            sizes += (floor := floor or DEFENSIVE_FRACTION * float(sizes.mean()) + 1e-100)
            priorities = sizes / (1 - rng.random(CHUNK_CELLS))
            cells = np.flatnonzero(priorities > threshold)
            coords = fibers.take(cells // BLOCK_SIDE, axis=1)
            coords[mode] = indices[cells // BLOCK_SIDE**2 * BLOCK_SIDE + cells % BLOCK_SIDE]
            parts.append([coords, sizes[cells], priorities[cells]])
            if (pending_count := pending_count + len(cells)) > 2 * count:
                kept, threshold = _keep_highest_priorities(parts, count, threshold)
                parts, pending_count = [kept], count
        (coords, sizes, _), threshold = _keep_highest_priorities(parts, count, threshold)
        # The balance heuristic of Veach and Guibas (1995): any mode could have drawn a cell.
        density = sum(
            self._compute_density(coords, k) * self._marginals[k][coords[k]] for k in modes
        )
        return coords, np.maximum(threshold / sizes, 1) / (density * chunk_count * CHUNK_CELLS)

    def _draw_blocks(
        self, mode: int, rng: np.random.Generator
    ) -> tuple[HostArray, HostArray, HostArray]:
        """Return fibres along ``mode``, indices in it, and the inverse density of each pair."""
        count, coords = CHUNK_CELLS // BLOCK_SIDE, self._coords
        pairs = zip(coords, self._marginals, strict=True)
        draws = [(rng.choice(row, count), rng.integers(len(p), size=count)) for row, p in pairs]
        fibers = np.array([np.where(rng.random(count) < 0.5, *d) for d in draws], coords.dtype)
        indices = fibers[mode].copy()
        fibers[:, ::2] = rng.choice(coords, count // 2, axis=1)
        rows = self._compute_density(fibers, mode).reshape(-1, BLOCK_SIDE, 1)
        return (
            fibers,
            indices,
            1 / (rows * self._marginals[mode][indices].reshape(-1, 1, BLOCK_SIDE)),
        )

    def _compute_density(self, coords: HostArray, mode: int) -> HostArray:
        """Return the probability of drawing the fibre along ``mode`` through each cell."""
        (keys, counts), queries = self._fibers[mode], self._hash_fibers(coords, mode)
        positions = keys.searchsorted(queries) % len(keys)
        shares = counts[positions] * (keys[positions] == queries) / self._coords.shape[1]
        marginals = [p[indices] for p, indices in zip(self._marginals, coords, strict=True)]
        return np.asarray(shares + compute_hadamard(marginals, skip=mode)) / 2

    def _hash_fibers(self, coords: HostArray, mode: int) -> HostArray:
        """Return a 64-bit hash of each cell's indices in the modes other than ``mode``."""
        return np.sum([coords[k] * m for k, m in enumerate(self._multipliers) if k != mode], axis=0)


def _keep_highest_priorities(
    parts: list[list[HostArray]], count: int, threshold: float
) -> tuple[list[HostArray], float]:
    """Join ``parts``, whose last array is the priority; return the top ``count`` and the cutoff."""
    arrays = [np.concatenate(pieces, axis=-1) for pieces in zip(*parts, strict=True)]
    if len(arrays[-1]) > count:
        threshold = float(np.partition(arrays[-1], -count - 1)[-count - 1])
    return [array.compress(arrays[-1] > threshold, axis=-1) for array in arrays], threshold
