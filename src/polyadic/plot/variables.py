"""Scores against a metadata variable."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

from polyadic.kernels.arrays import HostArray
from polyadic.model.cp_model import CPModel
from polyadic.model.label_arrays import find_present_values
from polyadic.plot.modes import set_x_ticks
from polyadic.plot.style import create_figure, get_color, truncate_label, use_style

#: Of more groups, only the first get a tick label.
_MAX_GROUP_TICKS = 30
#: The fractional parts of its multiples spread points evenly without a random generator.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True, eq=False)
class VariableAxis:
    """A variable in place of a mode's rows. ``values`` index ``groups`` if it has any."""

    name: str
    values: HostArray
    groups: list[str]

    @classmethod
    def from_values(cls, name: str, values: HostArray) -> VariableAxis:
        """Treat text, booleans and two distinct numbers as groups, in order of appearance."""
        is_present = find_present_values(values)
        if values.dtype.kind == "m":
            values = values / np.timedelta64(1, "s")
        if values.dtype.kind not in "Ub" and len(np.unique(values[is_present])) > 2:
            return cls(name, values, [])
        names = np.where(is_present, [truncate_label(value, 200) for value in values], "missing")
        groups = sorted(dict.fromkeys(names.tolist()), key=lambda group: group == "missing")
        indices = {group: index for index, group in enumerate(groups)}
        return cls(name, np.array([indices[name] for name in names]), groups)

    @property
    def width(self) -> float:
        """The width of a panel in inches."""
        return min(1.2 + 0.45 * len(self.groups), 5.0) if self.groups else 3.0

    def draw_column(self, axes: Axes, scores: HostArray, color: str) -> None:
        """Draw the scores as points; each group has a colour, and a line at its median."""
        size = mpl.rcParams["lines.markersize"] ** 2 * (0.4 if len(scores) > 150 else 0.8)
        style: dict[str, Any] = {"alpha": 0.75, "linewidths": 0, "rasterized": len(scores) > 3000}
        if not self.groups:
            is_present = find_present_values(self.values)
            x = self.values[is_present]
            axes.scatter(x, scores[is_present], size, np.unique_inverse(x)[1], **style)
            return
        x = self.values + 0.5 * (np.arange(len(scores)) * _GOLDEN_RATIO % 1 - 0.5)
        indices = np.arange(len(self.groups))
        colors = to_rgba_array([*map(get_color, indices.tolist())])[self.values]
        axes.scatter(x, scores, size, colors, **style)
        medians = [np.median(scores[self.values == index]) for index in indices]
        axes.hlines(medians, indices - 0.35, indices + 0.35, mpl.rcParams["text.color"])

    def set_labels(self, axes: Axes) -> None:
        """Put the variable's name and values under a panel."""
        axes.set_xlabel(truncate_label(self.name, 40))
        if not self.groups:
            set_x_ticks(axes, self.values[find_present_values(self.values)])
            return
        names = [truncate_label(group, 18) for group in self.groups[:_MAX_GROUP_TICKS]]
        is_crowded = len(self.groups) * max(map(len, names)) > 12 * self.width
        rotation, alignment = (40, "right") if is_crowded else (0, "center")
        axes.set_xticks(range(len(names)), names, rotation=rotation, ha=alignment)


@use_style
def plot_variable(model: CPModel, name: str, *, figure: Figure | None = None) -> Figure:
    """Plot the scores of up to 12 components against the metadata variable ``name``."""
    mode, values = model.labels.find_variable(name)
    variable, count = VariableAxis.from_values(name, values), min(model.rank, 12)
    column_count = min(count, max(int(11 / (variable.width + 0.5)), 1))
    row_count = -(-count // column_count)
    figure = create_figure(column_count * (variable.width + 0.5), 2.2 * row_count, figure)
    grid = figure.subplots(row_count, column_count, squeeze=False)
    for axes, component in zip_longest(grid.flat, range(count)):
        if component is None:
            axes.remove()
            continue
        variable.draw_column(axes, model.factors[mode][:, component], get_color(component))
        variable.set_labels(axes)
        axes.set_title(f"component {component}")
    return figure
