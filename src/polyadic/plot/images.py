"""How merged modes are drawn: as an image."""

import math
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from polyadic.kernels.arrays import HostArray
from polyadic.model.mode_merge import ModeMerge
from polyadic.plot.style import MUTED_COLOR, truncate_label

#: The height of an image's panel in inches.
IMAGE_HEIGHT = 2.0
#: A longer side is subsampled to at most this many pixels.
_MAX_PIXELS = 1200
#: A mode with text labels gets a tick for each row if it has at most this many.
_MAX_TICKS = 12
#: This fraction of the pixels may exceed the colour scale, so that a few do not flatten the rest.
_SATURATED_FRACTION = 0.002
_COLORBAR_WIDTH = 0.45
_HORIZONTAL_DIMS = ("x", "column", "lon", "longitude")
_NORTHWARD_DIMS = ("y", "lat", "latitude")


@dataclass(frozen=True, eq=False)
class ImageAxis:
    """The image of a merged mode. ``axes`` are the merged modes that run down and across it.

    Any further merged modes are drawn as a grid of such images.
    """

    merge: ModeMerge
    axes: tuple[int, int]

    @classmethod
    def from_merge(cls, merge: ModeMerge) -> ImageAxis:
        """Put the two longest modes on the axes, with x or longitude across."""
        down, across = sorted(np.argsort(merge.shape, stable=True)[-2:].tolist())
        is_transposed = str(merge.labels.dims[down]).lower() in _HORIZONTAL_DIMS
        return cls(merge, (across, down) if is_transposed else (down, across))

    @property
    def width(self) -> float:
        """The width of a panel in inches."""
        height, width = np.multiply(self._grid_shape, [self.merge.shape[k] for k in self.axes])
        return float(np.clip(IMAGE_HEIGHT * width / height, 1, 4)) + _COLORBAR_WIDTH

    def draw_column(self, axes: Axes, values: HostArray, color: str | None = None) -> None:
        """Draw a value per merged row, with grey for no data, and a colour bar."""
        image = self._create_image(values)
        present = image[~np.isnan(image)]
        high = np.quantile(abs(present), 1 - _SATURATED_FRACTION) if present.size else 0
        peak = float(high or abs(present).max(initial=0) or 1)
        is_signed = present.min(initial=0) < -0.02 * peak
        colormap = mpl.colormaps["RdBu_r" if is_signed else "viridis"]
        mappable = axes.imshow(
            image,
            colormap.with_extremes(bad=MUTED_COLOR),
            vmin=-peak if is_signed else 0,
            vmax=peak,
            aspect="equal" if 0.2 < image.shape[1] / image.shape[0] < 5 else "auto",
            origin="lower" if self._is_south_first else "upper",
        )
        axes.set(anchor="W", xticks=[], yticks=[], frame_on=False)
        self._set_row_ticks(axes.yaxis, self.axes[0])
        bar = axes.figure.colorbar(mappable, axes.inset_axes((1.03, 0, 0.04, 1)))
        bar.set_ticks(MaxNLocator(3))
        bar.outline.set_visible(False)

    def set_labels(self, axes: Axes) -> None:
        """Put the names of the merged modes under a panel."""
        dims = zip(self.merge.labels.dims, self.merge.modes, strict=True)
        names = [truncate_label(dim or f"mode {mode}", 14) for dim, mode in dims]
        down, across = (names[k] for k in self.axes)
        others = [name for k, name in enumerate(names) if k not in self.axes]
        axes.set_xlabel(f"{down} (down) by {across}" + "".join(f", per {n}" for n in others))
        self._set_row_ticks(axes.xaxis, self.axes[1], rotation=90)

    @property
    def _grid_shape(self) -> tuple[int, int]:
        count = self.merge.row_count // math.prod(self.merge.shape[k] for k in self.axes)
        return (row_count := math.isqrt(count)), -(-count // row_count)

    @property
    def _is_south_first(self) -> bool:
        dim, rows = self.merge.labels.dims[self.axes[0]], self.merge.labels.coords[self.axes[0]]
        is_northward = str(dim).lower() in _NORTHWARD_DIMS and rows is not None
        return bool(is_northward and rows.dtype.kind == "f" and rows[0] < rows[-1])  # type: ignore[union-attr, index]

    def _create_image(self, values: HostArray) -> HostArray:
        tiles = np.moveaxis(self.merge.unmerge_rows(values), self.axes, (-2, -1))
        step = -(-max(tiles.shape[-2:]) * self._grid_shape[1] // _MAX_PIXELS)
        tiles = tiles[..., ::step, ::step]
        grid = np.full((math.prod(self._grid_shape), *tiles.shape[-2:]), np.nan)
        grid[: math.prod(tiles.shape[:-2])] = tiles.reshape(-1, *tiles.shape[-2:])
        grid = grid.reshape(*self._grid_shape, *tiles.shape[-2:]).swapaxes(1, 2)
        return grid.reshape(grid.shape[0] * grid.shape[1], -1)

    def _set_row_ticks(self, axis: Any, mode: int, **style: Any) -> None:
        rows = self.merge.labels.coords[mode]
        has_names = rows is not None and rows.dtype.kind == "U" and len(rows) <= _MAX_TICKS
        if rows is not None and has_names and self._grid_shape == (1, 1):
            axis.set_ticks(range(len(rows)), [truncate_label(row, 6) for row in rows], **style)
