"""The E-step of a Poisson fit, which divides each count among the components."""

import math
from typing import Protocol

import numpy as np

from polyadic.batch.loss_problem import LossProblem
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.simd import allocate_aligned
from polyadic.kernels.threads import map_parallel
from polyadic.losses.auxiliary import LogRatio
from polyadic.losses.kernels.poisson import add_expected_counts
from polyadic.tensors.cell_weights import get_weight_values
from polyadic.tensors.loss_pass import LossQuery
from polyadic.tensors.masked import MaskedTensor
from polyadic.tensors.sparse import CooTensor, find_true_coords
from polyadic.tensors.sparse_loss import EntryMatrix

#: The non-zero cells of an array are listed if it has at most this many cells.
MAX_LISTED_CELLS = 1 << 25
#: Of other data, a search reads this many cells.
PROBED_CELLS = 1 << 21
#: The float32 lanes of one AVX2 register, and the highest rank that the kernel is compiled for.
REGISTER_WIDTH, MAX_KERNEL_RANK = 8, 128


class CountSource(Protocol):
    """Counts, already multiplied by their cell weights."""

    #: Their sum.
    total: float
    #: The type of the factors that `compute_expected_counts` takes.
    dtype: type[np.floating]

    def compute_expected_counts(self, factors: HostArray) -> tuple[float, HostArray]:
        """Return ``sum(weights data log(data / model))``, and each row's count per component.

        ``factors`` has the rows of all modes, stacked; so has the result.
        """


class TensorCounts:
    """The data of a problem, of any kind, through its loss pass."""

    dtype: type[np.floating] = np.float64

    def __init__(self, problem: LossProblem) -> None:
        self._tensor, self.total = problem.tensor, problem.totals.data
        self._query = LossQuery(LogRatio(), 1, None, problem.device_weights, problem.precision)

    def compute_expected_counts(self, factors: HostArray) -> tuple[float, HostArray]:
        by_mode = np.split(factors, np.cumsum(self._tensor.shape[:-1]))
        log_ratio, *gradients = self._tensor.compute_loss(self._query, by_mode)
        return float(log_ratio), -np.concatenate(gradients) * factors


class ListedCounts:
    """A list of the non-zero counts, for the compiled float32 kernel."""

    dtype: type[np.floating] = np.float32

    def __init__(
        self, coords: HostArray, values: HostArray, shape: tuple[int, ...], offset: float = 0.0
    ) -> None:
        self._matrix = matrix = EntryMatrix(coords, shape)
        self.total, self.entry_count = float(values.sum(dtype=np.float64)), len(values)
        # The kernel sees counts of mean 1, so that no ratio overflows.
        self._unit, self._offset = self.total / len(values), offset
        self._values = (values / self._unit).astype(np.float32)
        indices = np.indices(shape[matrix.split :]).reshape(len(shape) - matrix.split, -1)
        origins = np.cumsum(shape)[matrix.split - 1 : -1]
        self._column_rows = np.ascontiguousarray(indices.T + origins, np.uint32)

    def compute_expected_counts(self, factors: HostArray) -> tuple[float, HostArray]:
        (row_count, rank), first = factors.shape, slice(self._matrix.shape[0])
        width = REGISTER_WIDTH * math.ceil(rank / REGISTER_WIDTH)
        padded = allocate_aligned(row_count, width, np.float32)
        padded[:, :rank] = factors
        padded[first] /= self._unit

        def process_runs(runs: tuple[HostArray, HostArray, HostArray]) -> tuple[float, HostArray]:
            counts = allocate_aligned(row_count, width, np.float32)
            tables = allocate_aligned(2 * len(self._column_rows), width, np.float32)
            arguments = self._values, *runs, self._column_rows, tables, (np.float32(0),) * width
            return add_expected_counts(counts, padded, *arguments), counts

        log_ratios, counts = zip(
            *map_parallel(process_runs, self._matrix.split_runs()), strict=True
        )
        total = sum(counts[1:], counts[0])[:, :rank] * self._unit
        return sum(log_ratios) * self._unit + self._offset, total

    def sample_entries(self, count: int, rng: np.random.Generator) -> ListedCounts:
        """Return an unbiased estimate of the counts that has about ``count`` entries.

        A count below a threshold becomes the threshold or zero (Duffield, Lund and Thorup, 2005).
        """
        probe, threshold = rng.choice(self._values, 1 << 14), self.entry_count / count
        for _ in range(20):
            threshold *= np.minimum(probe / threshold, 1).mean() * self.entry_count / count
        kept = np.flatnonzero(rng.random(self.entry_count, np.float32) * threshold < self._values)
        values = np.maximum(self._values[kept], threshold, dtype=np.float64)
        raised = float((values * np.log(values / self._values[kept])).sum()) * self._unit
        coords, shape = self._matrix.coords.take(kept, axis=1), self._matrix.shape
        return ListedCounts(coords, values * self._unit, shape, self._offset - raised)


def list_counts(
    problem: LossProblem, rng: np.random.Generator | None = None
) -> ListedCounts | None:
    """Return the non-zero counts of ``problem``, unless they are too many or not on the host.

    With ``rng``, return instead those among `PROBED_CELLS` random cells, as an unbiased estimate.
    """
    tensor = problem.tensor.values if isinstance(problem.tensor, MaskedTensor) else problem.tensor
    scales = None
    if isinstance(tensor, CooTensor):
        coords, values = tensor.coords, tensor.entries
    elif (array := tensor.get_host_array()) is not None and array.size <= MAX_LISTED_CELLS:
        is_positive = array > 0
        coords, values = find_true_coords(is_positive), array[is_positive]
    elif rng is None:
        return None
    else:
        step = math.ceil(tensor.cell_count / PROBED_CELLS)  # One cell is drawn from each stratum.
        cells = np.arange(0, tensor.cell_count, step)
        cells = (cells := cells + rng.integers(step, size=len(cells)))[cells < tensor.cell_count]
        coords = np.array(np.unravel_index(cells, tensor.shape), np.int32)
        is_positive = (values := tensor.get_values(coords)) > 0
        coords, values = coords.compress(is_positive, axis=1), values[is_positive]
        scales = np.full(len(values), float(step))
    weights, offset = get_weight_values(problem.cell_weights, coords, scales), 0.0
    if weights is not None:
        values = values * weights.astype(np.float64)
        offset = -float((values * np.log(np.where(weights > 0, weights, 1), dtype=float)).sum())
    return ListedCounts(coords, values, tensor.shape, offset) if values.any() else None
