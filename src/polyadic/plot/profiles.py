"""How the varying mode of a PARAFAC2 model is drawn: as a curve for each sample."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes

from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels
from polyadic.plot.modes import ModeAxis, get_curve_positions, select_extreme_indices
from polyadic.plot.style import MUTED_COLOR

#: Of more samples, this many are drawn, evenly spaced.
MAX_CURVES = 50


@dataclass(frozen=True, eq=False)
class ProfileAxis(ModeAxis):
    """The axis of stacked profiles; ``rows`` has the slice of each sample that is drawn."""

    rows: tuple[slice, ...]

    @classmethod
    def from_offsets(cls, labels: Labels, offsets: HostArray) -> ProfileAxis:
        """Use the row labels if they are ordered in every sample, and otherwise row numbers."""
        rows, coords = [slice(*pair) for pair in pairwise(offsets)], labels.coords[1]
        sizes = np.diff(offsets)
        parts = [
            get_curve_positions(None if coords is None else coords[part], size)
            for part, size in zip(rows, sizes, strict=True)
        ]
        is_ordered = all(part is not None for part in parts)
        positions = np.concatenate(parts if is_ordered else list(map(np.arange, sizes)))  # type: ignore[arg-type]
        drawn = tuple(rows[:: -(-len(rows) // MAX_CURVES)])
        return cls(labels, 1, int(sizes.max()), positions, drawn)

    def draw_column(self, axes: Axes, values: HostArray, color: str) -> None:
        assert self.positions is not None
        axes.axhline(0, color=MUTED_COLOR, linewidth=0.6, zorder=1)
        alpha = max(len(self.rows) ** -0.3, 0.3)
        for part in self.rows:
            indices = select_extreme_indices(values[part]) + part.start
            axes.plot(self.positions[indices], values[indices], color=color, lw=0.8, alpha=alpha)
        axes.margins(x=0.02)
