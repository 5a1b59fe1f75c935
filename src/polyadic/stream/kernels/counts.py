"""The steps of online EM for counts, over the non-zero and the missing (NaN) cells of a slice.

The entries of a slice are ``coords``, entries x modes, and ``values``.
"""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.kernels.compiled.vectors import WIDTH, load_vector, store_vector, sum_vector
from polyadic.stream.kernels.slices import SQUARED_NORM, SQUARED_RESIDUAL

#: The relative change of the scores that ends the rounds of coordinate Newton.
_TOLERANCE = 1e-3
#: A factor is raised to this floor, so that a count in a new row is assigned by the other modes.
_MIN_FACTOR, _MIN_RATE = 1e-9, 1e-100
#: A row with under this fraction of the largest exposure is new. Its first counts were assigned
#: without a model, so its slice t gets a weight like t ** _NEW_ROW_DECAY. Tuned on planted counts.
_NEW_ROW_EXPOSURE, _NEW_ROW_DECAY = 0.1, 4.0


@compile_kernel
def list_dense_entries(cells: HostArray, shape: HostArray) -> tuple[HostArray, HostArray]:
    """Return the coordinates and values of the non-zero ``cells`` of a flattened slice."""
    coords, values = np.empty((len(cells), len(shape)), np.uint32), np.empty(len(cells))
    position, count = np.zeros(len(shape), np.int64), 0
    for value in cells:
        if value != 0:
            for mode in range(len(shape)):
                coords[count, mode] = position[mode]
            values[count], count = value, count + 1
        for mode in range(len(shape) - 1, -1, -1):
            position[mode] += 1
            if position[mode] < shape[mode]:
                break
            position[mode] = 0
    return coords[:count], values[:count]


@compile_kernel
def list_sparse_entries(
    all_coords: HostArray, all_values: HostArray, index: int
) -> tuple[HostArray, HostArray]:
    """Return the entries of slice ``index`` of sorted entries, whose mode 0 is time."""
    start = _find_first_entry(all_coords, index)
    count = _find_first_entry(all_coords, index + 1) - start
    coords, values = np.empty((count, len(all_coords) - 1), np.uint32), np.empty(count)
    for mode in range(len(all_coords) - 1):
        for k in range(count):
            coords[k, mode] = all_coords[mode + 1, start + k]
    for k in range(count):
        values[k] = all_values[start + k]
    return coords, values


@compile_kernel
def _find_first_entry(coords: HostArray, index: int) -> int:
    """Return the number of entries before slice ``index``, by bisection."""
    low, high = 0, coords.shape[1]
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if coords[0, middle] < index else (low, middle)
    return low


@compile_kernel
def _stack_factors(packed: HostArray, shape: HostArray, rank: int) -> tuple[HostArray, HostArray]:
    """Return all modes' rows, raised to `_MIN_FACTOR`, and the product of the column sums.

    The rows are padded to whole vectors, since masked stores are slow.
    """
    stacked = np.zeros((len(packed) // rank, -(-rank // WIDTH) * WIDTH))
    masses, origin = np.zeros(rank), 0
    for mode in range(len(shape)):
        for r in range(rank):
            start, total = np.uint64(origin * rank + r * shape[mode]), 0.0
            for i in range(np.uint64(shape[mode])):
                stacked[np.uint64(origin) + i, r] = max(packed[start + i], _MIN_FACTOR)
                total += packed[start + i]
            masses[r] = masses[r] * total if mode else total
        origin += shape[mode]
    return stacked, masses


@compile_kernel
def _compute_terms(stacked: HostArray, shape: HostArray, coords: HostArray) -> HostArray:
    """Return entries x components: the product of each entry's rows of ``stacked``."""
    terms = np.empty((len(coords), stacked.shape[1]))
    for r in range(0, stacked.shape[1], WIDTH):
        for k in range(len(coords)):
            product, origin = load_vector(stacked, coords[k, 0], r), 0
            for mode in range(len(shape) - 1):
                origin += shape[mode]
                product = product * load_vector(stacked, origin + coords[k, mode + 1], r)
            store_vector(terms, k, r, product)
    return terms


@compile_kernel
def fit_slices(
    coords: HostArray,
    values: HostArray,
    starts: HostArray,
    packed: HostArray,
    shape: HostArray,
    gram: HostArray,
    round_count: int,
    scores: HostArray,
    statistics: HostArray,
) -> float:
    """Write the maximum-likelihood ``scores``, and return the lowest value.

    Slice ``t`` has the entries ``starts[t] : starts[t + 1]``. The score of a component with no
    observed cell is NaN, and so are the ``statistics`` of an incomplete slice.
    """
    rank, lowest = len(gram), 0.0
    stacked, full_masses = _stack_factors(packed, shape, rank)
    for t in range(len(scores)):
        start, count = starts[t], starts[t + 1] - starts[t]
        by_entry = _compute_terms(stacked, shape, coords[start : start + count])
        terms, counts, masses = np.empty((rank, count)), np.zeros(count), np.zeros(rank)
        norm = 0.0
        for k in range(count):
            value = values[start + k]
            norm += value * value
            for r in range(rank):
                terms[r, k] = by_entry[k, r]
            if value == value:
                counts[k], lowest = value, min(lowest, value)
            else:
                for r in range(rank):
                    masses[r] += by_entry[k, r]
        for r in range(rank):
            is_observed = masses[r] < full_masses[r] * (1 - 1e-9)
            masses[r] = full_masses[r] - masses[r] if is_observed else 0
        rates, residual = _solve_scores(terms, counts, masses, round_count, scores[t]), norm
        for k in range(count):
            residual -= 2 * counts[k] * rates[k]
        for r in range(rank):
            for s in range(rank):
                residual += scores[t, r] * gram[r, s] * scores[t, s]
        for r in range(rank):
            scores[t, r] = np.nan if norm != norm and not masses[r] else scores[t, r]
        statistics[t, SQUARED_NORM], statistics[t, SQUARED_RESIDUAL] = norm, max(residual, 0.0)
    return lowest


@compile_kernel
def _solve_scores(
    terms: HostArray, counts: HostArray, masses: HostArray, round_count: int, scores: HostArray
) -> HostArray:
    """Minimise ``scores @ masses - counts @ log(scores @ terms)``; return ``scores @ terms``."""
    rank, count = terms.shape
    total, rates = 0.0, np.zeros(count)
    for k in range(count):
        total += counts[k]
    for r in range(rank):
        scores[r] = score = total / (rank * masses[r]) if masses[r] > 0 else 0.0
        for k in range(count):
            rates[k] += score * terms[r, k]
    for _ in range(round_count):
        change = 0.0
        for r in range(rank):
            slope, curvature = -masses[r], 0.0
            for k in range(count):
                ratio = terms[r, k] / (abs(rates[k]) + _MIN_RATE)
                slope += counts[k] * ratio
                curvature += counts[k] * ratio * ratio
            step = slope / curvature if curvature > 0 else -np.inf
            step = max(step, -0.9 * scores[r]) if masses[r] > 0 else 0.0
            scores[r] += step
            change += abs(step) * masses[r]
            for k in range(count):
                rates[k] += step * terms[r, k]
        if change <= _TOLERANCE * total:
            break
    return rates


@compile_kernel
def add_slice(
    coords: HostArray,
    values: HostArray,
    scores: HostArray,
    packed: HostArray,
    shape: HostArray,
    column_sums: HostArray,
    forgetting: float,
    counts: HostArray,
    exposures: HostArray,
) -> float:
    """The E-step: decay the packed ``counts`` and ``exposures``, and add those of one slice.

    Returns the deviance of the slice, if its 1 x R ``scores`` reproduce its total count.
    """
    rank = scores.shape[1]
    stacked, masses = _stack_factors(packed, shape, rank)
    terms, row_count = _compute_terms(stacked, shape, coords), len(stacked)
    # The first half sums the observed counts, and the second the rates of the missing cells.
    sums, ratios = np.zeros((2 * row_count, stacked.shape[1])), np.zeros(len(values))
    for r in range(0, rank, WIDTH):
        score_vector = load_vector(scores, 0, r)
        for k in range(len(values)):
            ratios[k] += sum_vector(load_vector(terms, k, r) * score_vector)
    deviance = 0.0
    for k in range(len(values)):
        ratios[k] = values[k] / (ratios[k] + _MIN_RATE) if values[k] == values[k] else 1.0
        deviance += 2 * values[k] * np.log(ratios[k]) if ratios[k] > 0 and values[k] > 0 else 0.0
    for r in range(0, rank, WIDTH):
        for k in range(len(values)):
            share = ratios[k] * load_vector(terms, k, r)
            offset = 0 if values[k] == values[k] else row_count
            for mode in range(len(shape)):
                row, offset = offset + coords[k, mode], offset + shape[mode]
                store_vector(sums, row, r, load_vector(sums, row, r) + share)
    origin = 0
    for mode in range(len(shape)):
        for r in range(rank):
            start, score = origin * rank + r * shape[mode], scores[0, r]
            total = score * masses[r]
            limit = _NEW_ROW_EXPOSURE * _find_largest(exposures, start, shape[mode])
            for i in range(shape[mode]):
                decay, exposure, row = forgetting, exposures[start + i], origin + i
                if 0 < exposure < limit:
                    decay *= exposure / (exposure + _NEW_ROW_DECAY * total)
                counts[start + i] = decay * counts[start + i] + score * sums[row, r]
                lost = score * column_sums[mode, r] * sums[row_count + row, r] / stacked[row, r]
                exposures[start + i] = decay * exposure + total - lost
        origin += shape[mode]
    return max(deviance, 0.0)


@compile_kernel
def update_factors(
    counts: HostArray,
    exposures: HostArray,
    column_sums: HostArray,
    shape: HostArray,
    prior_count: float,
) -> HostArray:
    """The M-step: return the packed factors, with columns scaled to their ``column_sums``."""
    packed, start = np.empty(len(counts)), 0
    for mode in range(len(shape)):
        for r in range(column_sums.shape[1]):
            largest, total = _find_largest(exposures, start, shape[mode]), 0.0
            first, last = np.uint64(start), np.uint64(start + shape[mode])
            for i in range(first, last):
                packed[i] = prior_count + counts[i] * largest / max(exposures[i], 1e-6 * largest)
                total += packed[i]
            scale = column_sums[mode, r] / total
            for i in range(first, last):
                packed[i] *= scale
            start += shape[mode]
    return packed


@compile_kernel
def _find_largest(values: HostArray, start: int, count: int) -> float:
    """Return the largest of `_MIN_RATE` and ``values[start : start + count]``."""
    largest = _MIN_RATE
    for i in range(start, start + count):
        largest = max(largest, values[i])
    return largest
