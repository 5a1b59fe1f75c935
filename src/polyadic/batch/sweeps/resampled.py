"""ALS sweeps of many resamples of one array at once."""

from collections.abc import Sequence

import numpy as np

from polyadic.batch.solver import Evaluation, Parameters
from polyadic.constraints.base import Constraint
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.rows import solve_rows
from polyadic.kernels.compiled.solvers import run_hals
from polyadic.kernels.solve import NULL, compute_left_vectors

#: Factors with the weights in the first, and how often each sample was drawn.
type Resample = tuple[list[HostArray], HostArray]
#: A compressed resample has this many more rows than the model has components.
_EXTRA_CORE_ROWS = 8


class ResampledSweeper:
    """Minimises ``sum_i count[i] |X[i] - model[i]|^2``, with other counts for each point.

    No resample is formed, so each pass over ``X`` is one matrix product for all points. Every
    constraint is fixed or has a ``hals_floor``. If cells are missing, each entry has a Gaussian
    prior with its column's mean square as variance, and the noise has the relative size ``error``.
    The parameters are the packed factors, the counts or the compressed resample, and its squared
    norm. Within a sweep, a factor is component x point x row.
    """

    thread_count = 1

    def __init__(self, array: HostArray, constraints: Sequence[Constraint], error: float) -> None:
        is_observed = ~np.isnan(array)
        self._data = np.where(is_observed, array, 0)
        self._squares = (self._data**2).reshape(len(array), -1).sum(axis=1)
        self._noise = (
            0.0 if is_observed.all() else error**2 * self._squares.sum() / is_observed.sum()
        )
        # Scatter is missing from every sample alike, so the mask is often constant along a mode.
        for mode in range(array.ndim):
            first = is_observed.take([0], mode)
            is_observed = first if (is_observed == first).all() else is_observed
        self._mask = is_observed.astype(float)
        self._floors = {k: c.hals_floor for k, c in enumerate(constraints) if not c.is_fixed}
        self._basis: HostArray | None = None

    def compress_samples(self, rank: int) -> None:
        """From now on, project each resample on its leading sample space, where that is valid."""
        matrix, width = self._data.reshape(len(self._data), -1), rank + _EXTRA_CORE_ROWS
        if self._floors.get(0) == -np.inf and len(self._mask) == 1 and len(matrix) > 4 * width:
            self._basis = compute_left_vectors(matrix, width)

    def pack(self, model: Resample) -> Parameters:
        (first, *others), counts = model
        squared_norm, samples = np.array(counts @ self._squares + 1e-300), counts
        if self._basis is not None:
            roots = np.sqrt(counts)[:, None]
            projection = (np.linalg.qr(roots * self._basis)[0] * roots).T
            first, samples = projection @ first, projection @ self._data.reshape(len(first), -1)
        return [np.vstack([first, *others]).T.copy(), samples, squared_norm]

    def unpack(self, parameters: Parameters) -> Resample:
        return [factor.T for factor in self._split_factors(parameters[0])], parameters[1]

    def sweep(self, points: Sequence[Parameters]) -> list[tuple[Parameters, Evaluation]]:
        packed = np.stack([point[0] for point in points], axis=1)
        factors, mask = self._split_factors(packed), self._mask
        outers = [
            _multiply_pairs(f, f, n) if k else f
            for k, (f, n) in enumerate(zip(factors, mask.shape, strict=True))
        ]
        gram = _contract_trailing(mask, outers[1:])
        if self._basis is None:
            if 0 in self._floors:
                self._update_factor(
                    0, gram, _contract_trailing(self._data, factors[1:]), factors[0]
                )
            weighted = factors[0] * np.array([point[1] for point in points])
            partial_data = _contract_leading(self._data, weighted)
        else:
            product, cores = _compute_khatri_rao(factors[1:]), [point[1] for point in points]
            rhs = np.stack([product[:, k] @ core.T for k, core in enumerate(cores)], axis=1)
            self._update_factor(0, gram, rhs, weighted := factors[0])
            for k, core in enumerate(cores):
                np.matmul(weighted[:, k], core, out=product[:, k])
            partial_data = product.reshape(*product.shape[:2], *self._data.shape[1:])
        partial_mask = _contract_leading(mask, _multiply_pairs(weighted, factors[0], len(mask)))
        for mode in self._floors.keys() - {0}:
            gram = _contract_others(partial_mask, outers, mode)
            rhs, factor = _contract_others(partial_data, factors, mode), factors[mode]
            self._update_factor(mode, gram, rhs, factor)
            outers[mode] = _multiply_pairs(factor, factor, mask.shape[mode])
            costs = np.vecdot(gram, outers[mode]).sum(0) - 2 * np.vecdot(rhs, factor).sum(0)
        errors = np.sqrt((1 + costs / [point[2] for point in points]).clip(1e-16)).tolist()
        return [
            ([packed[:, index], *point[1:]], Evaluation(error, error, 1e-15 / error))
            for index, (point, error) in enumerate(zip(points, errors, strict=True))
        ]

    def _split_factors(self, packed: HostArray) -> list[HostArray]:
        return np.split(packed, -np.cumsum(self._data.shape[:0:-1])[::-1], axis=-1)

    def _update_factor(self, mode: int, gram: HostArray, rhs: HostArray, factor: HostArray) -> None:
        """Solve for ``factor`` in place; ``gram`` is R^2 x point x row, with one row if shared."""
        rank, size = len(factor), self._data.shape[mode]
        diagonal, gram = slice(None, None, rank + 1), gram.copy()
        gram[diagonal] += self._noise * size / (np.vecdot(factor, factor)[..., None] + 1e-100)
        if self._floors[mode] == 0:
            grams = np.broadcast_to(gram, (rank**2, *factor.shape[1:])).reshape(rank**2, -1).copy()
            rows = factor.reshape(rank, -1).copy()
            run_hals(grams, np.ascontiguousarray(rhs).reshape(rank, -1), rows, np.zeros(rank), 0.0)
            factor[:] = rows.reshape(factor.shape)
        elif gram.shape[2] == 1:
            gram[diagonal] = gram[diagonal] * (1 + 10 * NULL) + 1e-290
            inverses = np.linalg.inv(gram.T.reshape(-1, rank, rank))
            np.matmul(inverses, rhs.swapaxes(0, 1), out=factor.swapaxes(0, 1))
        else:
            stack = gram.reshape(rank**2, -1).T.reshape(-1, rank, rank).copy()
            rows = solve_rows(stack, rhs.reshape(rank, -1).T.copy(), 10 * NULL)
            factor[:] = rows.T.reshape(factor.shape)


def _multiply_pairs(left: HostArray, right: HostArray, mask_size: int) -> HostArray:
    """Return the product of each pair of components, summed over rows if the mask has one."""
    if mask_size == 1:
        products = (left.swapaxes(0, 1) @ right.transpose(1, 2, 0)).transpose(1, 2, 0)
    else:
        products = left[:, None] * right
    return np.asarray(products.reshape(len(left) ** 2, -1, mask_size))


def _compute_khatri_rao(factors: Sequence[HostArray]) -> HostArray:
    """Return a new array with the Kronecker product of the factors, by component and point."""
    product = factors[0].copy()
    for factor in factors[1:]:
        product = np.einsum("rpj,rpk->rpjk", product, factor).reshape(*factor.shape[:2], -1)
    return product


def _contract_trailing(array: HostArray, factors: Sequence[HostArray]) -> HostArray:
    """Contract every mode of ``array`` but the first."""
    product, leading = _compute_khatri_rao(factors), factors[0].shape[:2]
    matrix = array.reshape(len(array), -1)
    return np.asarray((product.reshape(-1, matrix.shape[1]) @ matrix.T).reshape(*leading, -1))


def _contract_leading(array: HostArray, factor: HostArray) -> HostArray:
    """Contract the first mode of ``array``."""
    product = factor.reshape(-1, len(array)) @ array.reshape(len(array), -1)
    return np.asarray(product.reshape(*factor.shape[:2], *array.shape[1:]))


def _contract_others(partial: HostArray, factors: Sequence[HostArray], mode: int) -> HostArray:
    """Finish `_contract_leading` for every other mode than ``mode``."""
    leading = partial.shape[:2]
    for factor in factors[:mode:-1]:
        partial = np.matvec(partial.reshape(*leading, -1, factor.shape[2]), factor)
    for factor in factors[1:mode]:
        partial = np.vecmat(factor, partial.reshape(*leading, factor.shape[2], -1))
    return partial
