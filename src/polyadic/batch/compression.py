"""Compression of the data to a small Tucker core, by a sequentially truncated HOSVD."""

import math

import numpy as np

from polyadic.batch.problem import FitProblem, Iterate
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import compute_scratch_size
from polyadic.tensors.base import Tensor
from polyadic.tensors.dense import DenseTensor
from polyadic.tensors.tucker import CoreTensor, TuckerTensor

#: The most cells that a core, or a partly compressed copy, may have.
MAX_COPY_CELLS = 1 << 25
#: A larger copy is not moved from a GPU to the host; the GPU makes another pass instead.
MAX_TRANSFER_CELLS = 1 << 21
#: A vector is left out if its squared singular value is below this fraction of that at the rank.
MIN_RELATIVE_ENERGY = 0.01


class CompressedProblem:
    """``problem`` on a Tucker approximation of ``tensor``, with up to ``width`` vectors per mode.

    Unconstrained modes are fitted in the coordinates of the core, and the others at full length.
    If ``rank`` is given, vectors far weaker than the first ``rank`` are left out.
    """

    def __init__(
        self, problem: FitProblem, tensor: Tensor, width: int, rank: int | None = None
    ) -> None:
        core, bases = _compute_hosvd(tensor, width, rank or width)
        outer = {k: basis for k, basis in bases.items() if problem.constraints[k].is_unconstrained}
        inner = {k: basis for k, basis in bases.items() if k not in outer}
        self.problem = FitProblem(TuckerTensor(core, inner) if inner else core, problem.constraints)
        self.cell_count, self._outer = core.cell_count, TuckerTensor(core, outer)

    def expand_iterate(self, iterate: Iterate) -> Iterate:
        """Return a model of the compressed problem as one of the data."""
        factors = [self._outer.expand_factor(*pair) for pair in enumerate(iterate.factors)]
        return Iterate(iterate.weights, factors)

    def reduce_iterate(self, iterate: Iterate) -> Iterate:
        """Return a model of the data as one of the compressed problem."""
        factors = [self._outer.reduce_factor(*pair) for pair in enumerate(iterate.factors)]
        return Iterate(iterate.weights, factors)


def _compute_hosvd(
    tensor: Tensor, width: int, rank: int
) -> tuple[CoreTensor, dict[int, HostArray]]:
    """Return the core, and an orthonormal basis for each mode that is longer than ``width``."""
    modes = sorted(range(len(tensor.shape)), key=lambda mode: -tensor.shape[mode])
    modes = [mode for mode in modes if tensor.shape[mode] > width]
    max_cells = min(compute_scratch_size(tensor.cell_count), MAX_COPY_CELLS) * tensor.is_resident
    if not isinstance(tensor.to_device(np.zeros(0)), np.ndarray):
        max_cells = min(max_cells, MAX_TRANSFER_CELLS)
    bases: dict[int, HostArray] = {}
    pending: dict[int, HostArray] = {}
    current = tensor
    for mode in modes:
        bases[mode] = pending[mode] = current.compute_singular_vectors(mode, width)
        if _count_projected_cells(current, pending) <= max_cells or mode == modes[-1]:
            current, pending = DenseTensor(current.project(pending)), {}
            current, bases[mode] = _drop_weak_vectors(current, mode, bases[mode], rank)
    # The first basis may come from a random sketch, so it is recomputed given the others.
    others = {mode: bases[mode] for mode in modes[1:]}
    if (
        others
        and tensor.sketches_vectors(modes[0], width)
        and _count_projected_cells(tensor, others) <= max_cells
    ):
        current = DenseTensor(tensor.project(others))
        bases[modes[0]] = current.compute_singular_vectors(modes[0], width)
        current = DenseTensor(current.project({modes[0]: bases[modes[0]]}))
        current, bases[modes[0]] = _drop_weak_vectors(current, modes[0], bases[modes[0]], rank)
    core = np.array(current.get_host_array(), tensor.factor_dtype, order="C")
    discarded = tensor.norm**2 - current.norm**2
    rounding = 100 * np.finfo(tensor.dtype).eps * tensor.norm**2
    return CoreTensor(core, math.sqrt(discarded) if discarded > rounding else 0.0), bases


def _drop_weak_vectors(
    projected: Tensor, mode: int, basis: HostArray, rank: int
) -> tuple[Tensor, HostArray]:
    """Return ``projected`` and the ``basis`` of its ``mode`` with only the vectors that matter."""
    if basis.shape[1] <= rank + 1:
        return projected, basis
    energies = projected.compute_row_norms(mode) ** 2
    count = max(int((energies > MIN_RELATIVE_ENERGY * energies[rank - 1]).sum()), rank + 1)
    if count == len(energies):
        return projected, basis
    return projected.take(mode, np.arange(count)), basis[:, :count]


def _count_projected_cells(tensor: Tensor, bases: dict[int, HostArray]) -> int:
    return math.prod(bases[k].shape[1] if k in bases else n for k, n in enumerate(tensor.shape))
