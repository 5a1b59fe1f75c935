"""The extent of the gaps in data with missing cells."""

import numpy as np

from polyadic.tensors.base import Tensor
from polyadic.tensors.masked import MaskedTensor

#: This many random cells are read. Between these numbers of them are compared with neighbours.
SAMPLE_COUNT, MIN_ANCHOR_COUNT, MAX_ANCHOR_COUNT = 1 << 15, 20, 500


def estimate_gap_lengths(tensor: Tensor) -> list[int]:
    """Return the typical length of a gap along each mode: 1 for cells missing at random.

    It is twice the largest lag at which the autocorrelation of the pattern exceeds one half.
    Sparse data has no fast lookup of cells, and counts as missing at random.
    """
    shape, lengths = tensor.shape, [1] * len(tensor.shape)
    if not (isinstance(tensor, MaskedTensor) and tensor.is_compressible):
        return lengths
    # The correlation is estimated at the rarer of the two states.
    state = tensor.observed_fraction < 0.5
    frequency = min(tensor.observed_fraction, 1 - tensor.observed_fraction)
    coords, pattern = tensor.pattern.sample_cells(SAMPLE_COUNT, 0)
    anchors = coords[:, pattern == state]
    if anchors.shape[1] < MIN_ANCHOR_COUNT:
        return lengths
    anchors = anchors[:, :: 1 + anchors.shape[1] // MAX_ANCHOR_COUNT]
    lags = [(k, 1 << n) for k, size in enumerate(shape) for n in range((size // 2).bit_length())]
    neighbors = np.repeat(anchors[:, None], len(lags), axis=1)
    for index, (mode, lag) in enumerate(lags):
        neighbors[mode, index] = (anchors[mode] + lag) % shape[mode]
    is_equal = tensor.pattern.get_values(neighbors.reshape(len(shape), -1)) == state
    for (mode, lag), agreement in zip(lags, is_equal.reshape(len(lags), -1).mean(1), strict=True):
        if lengths[mode] == lag and agreement > (1 + frequency) / 2:
            lengths[mode] = 2 * lag
    return [size if 2 * n > size else n for n, size in zip(lengths, shape, strict=True)]
