"""A cube of any kind and size, seen as rows x columns x bands and read a window at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyadic.kernels.arrays import HostArray, get_compute_dtype
from polyadic.model.labels import Labels
from polyadic.tensors.conversion import read_cells, unwrap_array, validate_shape_and_dtype

ALL = slice(None)
_FIRST_CELL = (slice(1),) * 3
_BAND_NAMES = {"band", "bands", "wavelength", "wavelengths", "channel"}
_STRIP_CELLS = 2**22


@dataclass(frozen=True, eq=False)
class Scene:
    """Anything that can be sliced like an array, and which of its three axes holds the bands."""

    data: Any
    band_axis: int

    @classmethod
    def from_cube(cls, cube: Any, band_axis: int | str | None) -> tuple[Scene, Labels]:
        """Check a caller's cube, and return it with its labels, without reading it."""
        if hasattr(cube, "nnz"):
            raise TypeError("a cube must be dense; sparse data has no noise in its empty cells")
        data = unwrap_array(cube)
        shape = tuple(data.shape)
        if len(shape) != 3:
            raise ValueError(f"a cube has rows, columns and bands, but the data's shape is {shape}")
        labels = Labels.from_data(cube, 3)
        validate_shape_and_dtype(shape, read_cells(data, _FIRST_CELL).dtype)
        if band_axis is None:
            band_axis = _infer_band_axis(data, labels)
        return cls(data, labels.get_mode_index(band_axis)), labels

    @property
    def shape(self) -> tuple[int, ...]:
        """Rows, columns and bands."""
        sizes = list(self.data.shape)
        bands = sizes.pop(self.band_axis)
        return (*sizes, bands)

    @property
    def precision(self) -> np.dtype[Any]:
        """The type of the results: float32 gives float32, and all else float64."""
        return get_compute_dtype(read_cells(self.data, _FIRST_CELL).dtype)

    def read(self, rows: slice = ALL, columns: slice = ALL) -> HostArray:
        """Return a float64 copy of a window, with NaN for no data."""
        cells = np.moveaxis(read_cells(self.data, self._make_key(rows, columns)), self.band_axis, 2)
        window = np.array(cells, dtype=np.float64, order="C")
        if np.ma.is_masked(cells):
            window[np.ma.getmaskarray(cells)] = np.nan
        if np.isinf(window).any():
            raise ValueError("the cube holds infinity; replace it, or mark it as missing with NaN")
        return window

    def write(self, rows: slice, columns: slice, window: HostArray) -> None:
        """Store a window."""
        self.data[self._make_key(rows, columns)] = np.moveaxis(window, 2, self.band_axis)

    def iterate_strips(self) -> Iterator[slice]:
        """Yield ranges of rows that are small enough to read."""
        height, width, bands = self.shape
        step = max(1, _STRIP_CELLS // (width * bands))
        return (slice(top, min(top + step, height)) for top in range(0, height, step))

    def _make_key(self, rows: slice, columns: slice) -> tuple[slice, ...]:
        key = [rows, columns]
        key.insert(self.band_axis, ALL)
        return tuple(key)


def _infer_band_axis(data: Any, labels: Labels) -> int:
    """Return the mode that the labels call bands, or that precedes an image; else the last."""
    named_modes = [mode for mode, dim in enumerate(labels.dims) if str(dim).lower() in _BAND_NAMES]
    if named_modes or labels.dims[1:] != ("row", "column"):
        return named_modes[0] if named_modes else 0 if labels.dims[1:] == ("y", "x") else 2
    # The pages of a TIFF are bands, unless a rows x columns x bands array was saved directly.
    # A few components explain far more of the bands than of the rows or the columns.
    side = min(64, data.shape[0], data.shape[2])  # The same for both, or noise would decide.
    steps = [max(size // side, 1) for size in data.shape]
    sample = read_cells(data, tuple(slice(0, side * step, step) for step in steps))
    sample = np.nan_to_num(np.array(sample, float), posinf=0, neginf=0)
    first, last = (
        np.linalg.norm(np.linalg.svdvals(unfolded)[:3])
        for unfolded in (sample.reshape(len(sample), -1), sample.reshape(-1, sample.shape[2]))
    )
    return 0 if first >= last else 2
