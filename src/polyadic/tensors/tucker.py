"""Compressed data: a Tucker core, with or without its bases."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import compute_hadamard
from polyadic.kernels.solve import compute_gram
from polyadic.tensors.base import Tensor
from polyadic.tensors.dense import DenseTensor


class CoreTensor(DenseTensor):
    """The coordinates of data in orthonormal bases, with errors measured against the data.

    ``discarded_norm`` is the norm of the part outside the bases.
    """

    def __init__(self, array: HostArray, discarded_norm: float) -> None:
        super().__init__(array)
        self.discarded_norm = discarded_norm
        self.norm = math.hypot(self.norm, discarded_norm)

    def compute_residual(
        self, factors: Sequence[HostArray], observed: DenseTensor | None = None
    ) -> float:
        return math.hypot(super().compute_residual(factors, observed), self.discarded_norm)

    def scale_values(self, factor: complex) -> CoreTensor:
        return CoreTensor(self.array * factor, self.discarded_norm * abs(factor))


class TuckerTensor(Tensor):
    """A core times its bases: full-length factors, and so any constraint, at the core's cost."""

    is_compressible = False

    def __init__(self, core: CoreTensor, bases: Mapping[int, HostArray]) -> None:
        self.core, self.bases = core, bases
        self.shape = tuple(len(bases[k]) if k in bases else n for k, n in enumerate(core.shape))
        self.dtype, self.norm = core.dtype, core.norm
        self._reduced: dict[int, tuple[HostArray, HostArray]] = {}

    def reduce_factor(self, mode: int, factor: HostArray) -> HostArray:
        """Return a factor in the coordinates of the core."""
        if mode not in self.bases:
            return factor
        # The core's dimension tree identifies factors by identity, so these are cached.
        if self._reduced.get(mode, (None,))[0] is not factor:
            self._reduced[mode] = factor, self.bases[mode].conj().T @ factor
        return self._reduced[mode][1]

    def expand_factor(self, mode: int, factor: HostArray) -> HostArray:
        """Return a factor of the core in the coordinates of the data."""
        return (factor.T @ self.bases[mode].T).T if mode in self.bases else factor

    def mttkrp(self, mode: int, factors: Sequence[HostArray]) -> HostArray:
        reduced = [f if k == mode else self.reduce_factor(k, f) for k, f in enumerate(factors)]
        return self.expand_factor(mode, self.core.mttkrp(mode, reduced))

    def project(self, bases: Mapping[int, HostArray]) -> HostArray:
        maps = {mode: basis.conj().T for mode, basis in self.bases.items()}
        return self.core.project(
            maps | {k: self.reduce_factor(k, basis) for k, basis in bases.items()}
        )

    def compute_residual(self, factors: Sequence[HostArray]) -> float:
        bases = self.bases
        reduced = [bases[k].conj().T @ f if k in bases else f for k, f in enumerate(factors)]
        grams, outside = list(map(compute_gram, factors)), 0.0
        # The model's part outside the bases is a sum of orthogonal terms, one for each basis.
        for mode, basis in self.bases.items():
            remainder = factors[mode] - basis @ reduced[mode]
            outside += (compute_hadamard(grams, skip=mode) * compute_gram(remainder)).sum().real
            grams[mode] = compute_gram(reduced[mode])
        return math.hypot(self.core.compute_residual(reduced), math.sqrt(max(outside, 0)))

    def scale_values(self, factor: complex) -> TuckerTensor:
        return TuckerTensor(self.core.scale_values(factor), self.bases)

    def compute_row_norms(self, mode: int) -> HostArray:
        unfolding = np.moveaxis(self.core.array, mode, 0).reshape(self.core.shape[mode], -1)
        rows = self.expand_factor(mode, np.asarray(np.linalg.qr(unfolding.T, mode="r")).T)
        return np.asarray(np.linalg.norm(rows, axis=1))

    def compute_singular_vectors(self, mode: int, count: int, *, exact: bool = False) -> HostArray:
        return self.expand_factor(
            mode, self.core.compute_singular_vectors(mode, count, exact=exact)
        )


def split_core(tensor: Tensor) -> tuple[Tensor, list[HostArray]]:
    """Return the core and the bases of a Tucker tensor; any other tensor is its own core."""
    if isinstance(tensor, TuckerTensor):
        return tensor.core, [tensor.bases[mode] for mode in sorted(tensor.bases)]
    return tensor, []
