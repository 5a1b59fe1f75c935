"""StreamingCP's summary of sparse slices: the model itself represents the past."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import compute_hadamard, reconstruct_array
from polyadic.kernels.solve import solve_normal_equations
from polyadic.stream.arrays import Slices, concatenate_slices, get_slice, scale_slices, select_cells
from polyadic.stream.dense_summary import MergeWeights, Refit
from polyadic.stream.schema import Saved
from polyadic.stream.scoring import SliceFactors, SliceFit
from polyadic.tensors.base import Tensor
from polyadic.tensors.conversion import to_tensor


@dataclass(eq=False)
class SparseSummary:
    """The counterpart of `DenseSummary` whose basis slices are the components of the model."""

    basis_size: Annotated[int, Saved("basis_size")]
    buffer: Annotated[list[Slices], Saved("buffer")] = field(default_factory=list)
    buffered_count: Annotated[int, Saved("buffered_count")] = 0

    def append(self, fit: SliceFit, index: int) -> None:
        self.buffer.append(get_slice(fit.data, index))
        self.buffered_count += 1

    def merge(
        self, weights: MergeWeights, factors: SliceFactors, refit: Refit | None
    ) -> tuple[HostArray, SliceFactors]:
        if not self.buffer:
            return np.eye(self.basis_size), factors
        data, old = concatenate_slices(self.buffer, factors.layout.shape), factors.matrices
        if refit is not None:
            past = weights.past if weights.unmixed is None else weights.unmixed
            buffered = to_tensor(scale_slices(data, weights.buffer))
            factors = refit(ModelPrefixedTensor([past, *old], buffered), factors)
        self.buffer, self.buffered_count = [], 0
        rotation = _project_components(old, factors)
        return np.concatenate([rotation, factors.project(data).scores]), factors

    def select_rows(self, shape: tuple[int, ...], mode: int, rows: HostArray) -> None:
        self.buffer = [select_cells(data, shape, mode, rows) for data in self.buffer]

    def resize(self, size: int, capacity: int, old: SliceFactors, new: SliceFactors) -> HostArray:
        self.basis_size = size
        return _project_components(old.matrices, new)

    def compute_gram_root(self, weighted_coefficients: HostArray) -> HostArray:
        return np.asarray(np.linalg.qr(weighted_coefficients, "r"))

    def contract_basis(self, factors: SliceFactors) -> HostArray:
        return np.asarray(factors.grams[-1])


def _project_components(old: list[HostArray], new: SliceFactors) -> HostArray:
    """Return the least-squares scores of each ``old`` component on the ``new`` ones."""
    cross_gram = compute_hadamard([a.T @ b for a, b in zip(old, new.matrices, strict=True)])
    return np.asarray(solve_normal_equations(new.grams[-1], cross_gram))


class ModelPrefixedTensor(Tensor):
    """The slices of a CP ``model``, which are never formed, followed along mode 0 by ``tail``."""

    is_compressible = False

    def __init__(self, model: Sequence[HostArray], tail: Tensor) -> None:
        self._model, self._tail, self._split = model, tail, len(model[0])
        self._grams = [factor.T @ factor for factor in model]
        self.shape = (self._split + tail.shape[0], *tail.shape[1:])
        self.norm = math.sqrt(max(compute_hadamard(self._grams).sum(), 0) + tail.norm**2)
        self._cross_grams: dict[int, tuple[HostArray, HostArray]] = {}

    def mttkrp(self, mode: int, factors: Sequence[HostArray]) -> HostArray:
        for k, (own, factor) in enumerate(zip(self._model, factors, strict=True)):
            if k != mode and self._cross_grams.get(k, (None,))[0] is not factor:
                self._cross_grams[k] = factor, own.T @ factor[: len(own)]
        cross_grams = [self._cross_grams[k][1] for k in range(len(factors)) if k != mode]
        head = self._model[mode] @ compute_hadamard(cross_grams)
        tail = self._tail.mttkrp(mode, [factors[0][self._split :], *factors[1:]])
        return np.asarray(head + tail if mode else np.concatenate([head, tail]))

    def project(self, bases: Mapping[int, HostArray]) -> HostArray:
        factors = [bases[k][: len(f)].T @ f if k in bases else f for k, f in enumerate(self._model)]
        head = reconstruct_array(factors)
        tail = self._tail.project({k: b if k else b[self._split :] for k, b in bases.items()})
        return np.asarray(head + tail if 0 in bases else np.concatenate([head, tail]))

    def scale_values(self, factor: complex) -> ModelPrefixedTensor:
        model = [self._model[0] * factor, *self._model[1:]]
        return ModelPrefixedTensor(model, self._tail.scale_values(factor))

    def compute_row_norms(self, mode: int) -> HostArray:
        factor, tail = self._model[mode], self._tail.compute_row_norms(mode)
        head = np.sqrt(abs(np.vecdot(factor @ compute_hadamard(self._grams, mode), factor)))
        return np.asarray(np.hypot(head, tail) if mode else np.concatenate([head, tail]))
