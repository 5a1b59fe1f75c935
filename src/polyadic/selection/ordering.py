"""A canonical order of the rows, so that a scan does not depend on the order in which they came."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polyadic.batch.compression import MAX_COPY_CELLS
from polyadic.batch.inputs import ignores_row_order
from polyadic.constraints.composition import ModeConstraints
from polyadic.kernels.arrays import HostArray, to_host
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.tensors.base import Tensor, rescale_tensor
from polyadic.tensors.dense import DenseTensor
from polyadic.tensors.masked import MaskedTensor
from polyadic.tensors.sparse import CooTensor


class CanonicalOrder:
    """A copy of the data as ``tensor`` and ``labels``, with each mode's rows sorted by content.

    A mode keeps its order if a constraint depends on it, and all do if the data is too large to
    copy.
    """

    def __init__(self, tensor: Tensor, constraints: ModeConstraints, labels: Labels) -> None:
        self.tensor, self.labels, self._original_labels = tensor, labels, labels
        self._orders = [np.arange(size) for size in tensor.shape]
        if not (tensor.is_resident and tensor.norm and tensor.stored_cell_count <= MAX_COPY_CELLS):
            return
        for mode, keys in enumerate(_compute_row_keys(rescale_tensor(tensor)[0])):
            if ignores_row_order(constraints[mode]):
                order = self._orders[mode] = keys.argsort(kind="stable")
                coords = labels.coords[mode]
                self.labels = self.labels.replace_rows(
                    mode, order if coords is None else coords[order]
                )
        self.tensor = _permute_rows(tensor, self._orders)

    def restore_model(self, model: CPModel) -> CPModel:
        """Return a fit of ``tensor`` as one of the original data."""
        assert model.report is not None
        rows = ((mode, int(self._orders[mode][row])) for mode, row in model.report.unobserved)
        pairs = zip(model.factors, self._orders, strict=True)
        factors = [self.tensor.to_device(to_host(f)[order.argsort()]) for f, order in pairs]
        report = replace(model.report, unobserved=tuple(sorted(rows)))
        restored = model.replace_factors(model.weights, factors, report)
        restored.labels = self._original_labels
        return restored


def _compute_row_keys(tensor: Tensor) -> list[HostArray]:
    """Return for each row its norm plus its inner product with the other modes' keys.

    The second term separates rows of equal norm, as in scaled data or counts.
    """
    norms = [tensor.compute_row_norms(mode) for mode in range(len(tensor.shape))]
    keys = norms
    for _ in range(2):
        columns = [tensor.to_device(key[:, None] / np.linalg.norm(key)) for key in keys]
        keys = [n + to_host(tensor.mttkrp(k, columns))[:, 0].real / 2 for k, n in enumerate(norms)]
    return keys


def _permute_rows(tensor: Tensor, orders: Sequence[HostArray]) -> Tensor:
    """Return a copy whose row ``i`` of mode ``k`` is row ``orders[k][i]`` of ``tensor``."""
    if isinstance(tensor, MaskedTensor):
        return tensor.create_like(
            *(_permute_rows(t, orders) for t in (tensor.values, tensor.pattern))
        )
    if isinstance(tensor, CooTensor):
        pairs = zip(orders, tensor.coords, strict=True)
        coords = np.array([order.argsort()[rows] for order, rows in pairs], np.int32)
        indices = np.lexsort(coords[::-1])
        return CooTensor(coords.take(indices, axis=1), tensor.entries[indices], tensor.shape)
    assert isinstance(tensor, DenseTensor)
    return DenseTensor(tensor.array[tuple(map(tensor.to_device, np.ix_(*orders)))])
