"""A dense pattern of zeros and ones, with an MTTKRP that is several times faster than BLAS."""

from collections.abc import Sequence

import numpy as np

from polyadic.kernels.arrays import Array, HostArray, is_complex
from polyadic.kernels.contract import compute_khatri_rao, compute_scratch_size
from polyadic.tensors.dense import DenseTensor

#: Lookup is used from this many cells times columns, and up to this many additions per cell.
#: These were tuned on the tuning set of ``benchmarks/imputation.py``.
MIN_LOOKUP_WORK, MAX_LOOKUPS_PER_CELL = 1 << 18, 0.6


class BinaryTensor(DenseTensor):
    """An array of zeros and ones. Each mode is encoded for lookup on its second MTTKRP."""

    def __init__(self, array: Array) -> None:
        super().__init__(array)
        self._encodings: dict[int, tuple[int, HostArray] | None] = {}
        self._requested_modes = set[int]()

    def mttkrp(self, mode: int, factors: Sequence[Array]) -> Array:
        last, is_repeated = factors[mode - 1], mode in self._requested_modes
        self._requested_modes.add(mode)
        is_large = self.cell_count * last.shape[1] >= MIN_LOOKUP_WORK
        if not (is_repeated and is_large and isinstance(last, np.ndarray)) or is_complex(last):
            return super().mttkrp(mode, factors)
        from polyadic.tensors.kernels.lookup import compute_lookup_mttkrp

        if mode not in self._encodings:
            self._encodings[mode] = self._encode_cells(mode)
        if (encoding := self._encodings[mode]) is None:
            return super().mttkrp(mode, factors)
        encoded_mode, codes = encoding
        others = [factor for k, factor in enumerate(factors) if k not in (mode, encoded_mode)]
        fiber_count = self.cell_count // (self.shape[mode] * self.shape[encoded_mode])
        if others[1:] and fiber_count * last.shape[1] > compute_scratch_size(self.cell_count):
            return super().mttkrp(mode, factors)
        rows = compute_khatri_rao(others) if others else np.ones((last.shape[1], 1))
        return compute_lookup_mttkrp(codes, factors[encoded_mode].T, rows, self.dtype).T

    def _encode_cells(self, mode: int) -> tuple[int, HostArray] | None:
        """Return the other mode that needs the fewest lookups and its codes, if they are few."""
        from polyadic.tensors.kernels.lookup import count_lookups, encode_pattern

        count, encoded_mode = min(
            (count_lookups(size, self.cell_count // size), k)
            for k, size in enumerate(self.shape)
            if k != mode
        )
        if count > MAX_LOOKUPS_PER_CELL * self.cell_count:
            return None
        pattern = np.moveaxis(self.array != 0, (mode, encoded_mode), (0, -1))
        return encoded_mode, encode_pattern(pattern)
