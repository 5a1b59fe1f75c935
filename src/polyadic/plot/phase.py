"""How a complex factor is drawn: as a panel of magnitudes and a panel of phases."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from polyadic.kernels.arrays import HostArray
from polyadic.plot.images import ImageAxis
from polyadic.plot.modes import ModeAxis
from polyadic.plot.variables import VariableAxis


@dataclass(frozen=True, eq=False)
class ComplexPartAxis:
    """The magnitude of a factor, or its phase in degrees, along the mode's own ``axis``."""

    axis: ModeAxis | VariableAxis | ImageAxis
    is_phase: bool

    @property
    def width(self) -> float:
        """The width of a panel in inches."""
        return max(self.axis.width, 1.5)

    def draw_column(self, axes: Axes, values: HostArray, color: str) -> None:
        """Draw magnitudes as the mode's axis does, and phases as points, since they wrap."""
        if self.is_phase and isinstance(self.axis, ModeAxis):
            x = np.arange(len(values)) if self.axis.positions is None else self.axis.positions
            size = 12 if len(values) <= 60 else 2
            axes.scatter(x, values, size, color, linewidths=0, rasterized=len(values) > 3000)
            axes.set(ylim=(-200, 200), yticks=[-180, 0, 180])
        else:
            self.axis.draw_column(axes, values, color)

    def set_labels(self, axes: Axes) -> None:
        """Put the mode's labels and the name of the part under a panel."""
        self.axis.set_labels(axes)
        axes.set_xlabel(
            f"{axes.get_xlabel()}\n{'phase (degrees)' if self.is_phase else 'magnitude'}"
        )
