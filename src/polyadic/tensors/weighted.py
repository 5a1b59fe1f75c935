"""Complex data with cell weights. Real data has them through the loss pass."""

import math
from collections.abc import Sequence

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import compute_hadamard
from polyadic.tensors.base import Tensor
from polyadic.tensors.dense import DenseTensor
from polyadic.tensors.masked import MaskedTensor


class WeightedTensor(MaskedTensor):
    """An array whose normal equations minimise ``sum(W |X - model|^2) / mean_weight``.

    A pattern of observed cells is the 0/1 case, so the values are ``W X`` and the pattern is ``W``.
    """

    def __init__(self, tensor: Tensor, weights: HostArray) -> None:
        array = (tensor.values if isinstance(tensor, MaskedTensor) else tensor).get_host_array()
        if array is None:
            raise TypeError("cell_weights for complex data needs X as a dense array in memory")
        masks = [tensor.pattern.get_host_array()] if isinstance(tensor, MaskedTensor) else []
        pattern = np.broadcast_to(compute_hadamard([weights, *masks]), tensor.shape).astype(float)
        if np.isnan(pattern[masks[0] != 0] if masks else pattern).any():
            raise ValueError("cell_weights holds NaN at an observed cell; use 0 to exclude a cell")
        pattern = np.nan_to_num(pattern, copy=False)
        self.mean_weight = float(pattern.mean()) / tensor.observed_fraction
        pattern /= self.mean_weight
        super().__init__(DenseTensor(array * pattern), DenseTensor(pattern))
        self.source, self._weights = tensor, weights
        self._cells, self._roots = DenseTensor(array, tensor.norm), DenseTensor(np.sqrt(pattern))
        self.norm = DenseTensor(array * self._roots.array).norm
        self.dtype, self.is_compressible = tensor.dtype, False
        self.observed_fraction = min(tensor.observed_fraction, math.nextafter(1, 0))

    def compute_residual(self, factors: Sequence[HostArray]) -> float:
        return self._cells.compute_residual(factors, self._roots)

    def count_observed(self, mode: int) -> HostArray:
        return self.source.count_observed(mode)

    def scale_values(self, factor: complex) -> WeightedTensor:
        return WeightedTensor(self.source.scale_values(factor), self._weights)
