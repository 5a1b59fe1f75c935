"""The grid of components by modes."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from polyadic.checks import validate_integer
from polyadic.kernels.arrays import HostArray
from polyadic.model.cp_model import CPModel
from polyadic.plot.images import IMAGE_HEIGHT, ImageAxis
from polyadic.plot.modes import ModeAxis
from polyadic.plot.phase import ComplexPartAxis
from polyadic.plot.profiles import ProfileAxis
from polyadic.plot.style import create_figure, get_color, get_font_scale, use_style
from polyadic.plot.text import format_number
from polyadic.plot.variables import VariableAxis

MAX_COMPONENTS = 12
#: In inches.
_ROW_HEIGHT, _ROW_GAP, _COLUMN_GAP, _LABEL_WIDTH = 1.15, 0.3, 0.6, 0.6


@use_style
def plot_components(
    model: Any,
    components: Sequence[int] | None = None,
    *,
    color_by: str | None = None,
    intervals: Any = None,
    figsize: tuple[float, float] | None = None,
    figure: Figure | None = None,
) -> Figure:
    """Plot a row of panels for each component, with a panel for each mode.

    Merged modes are drawn as an image, and a complex factor as its magnitude and its phase.

    Parameters
    ----------
    model
        A `CPModel`, a `Parafac2Model` or a ``(weights, factors)`` pair.
    components
        The components to draw, numbered from 0; by default the first 12.
    color_by, intervals, figsize
        As in `CPModel.plot`.
    figure
        An empty figure to draw in, instead of a new one of pyplot's.
    """
    offsets = getattr(model, "offsets", None)
    model = CPModel.of(getattr(model, "stacked", model)).to_host()
    selected = range(min(model.rank, MAX_COMPONENTS)) if components is None else components
    selected = [validate_integer("a component", index, 0, model.rank - 1) for index in selected]
    if not selected:
        raise ValueError("components is empty; name at least one, numbered from 0")
    modes, factors, bounds = zip(*_iterate_panels(model, offsets, color_by, intervals), strict=True)
    widths, scale = [mode.width for mode in modes], get_font_scale()
    width = _LABEL_WIDTH + sum(widths) + _COLUMN_GAP * len(modes)
    row_height = IMAGE_HEIGHT + _ROW_GAP if model.merge else _ROW_HEIGHT
    size = figsize or (scale * width, scale * (1 + row_height * len(selected)))
    figure = create_figure(*size, figure)
    grid = figure.subplots(
        len(selected), len(modes), squeeze=False, sharex="col", width_ratios=widths
    )
    for component, panels in zip(selected, grid, strict=True):
        for mode, factor, bound, axes in zip(modes, factors, bounds, panels, strict=True):
            axes.locator_params(axis="y", nbins=3)
            mode.draw_column(axes, factor[:, component], get_color(component))
            if bound is not None and isinstance(mode, ModeAxis):
                lower, upper = bound[..., component]
                mode.draw_interval(axes, lower, upper, get_color(component))
        weight = format_number(model.weights[component])
        panels[0].set_ylabel(f"component {component}\nweight {weight}")
        if figsize is None:
            panels[0].yaxis.set_label_coords(-_COLUMN_GAP / widths[0], 0.5)
    for axes in grid[:-1].flat:
        axes.xaxis.set_visible(False)
    for mode, axes in zip(modes, grid[-1], strict=True):
        mode.set_labels(axes)
    figure.align_xlabels(grid[-1])
    title = f"{len(selected)} of {model.rank} components" if len(selected) < model.rank else ""
    if figsize is None:
        _set_margins(figure, grid, widths, row_height, title)
    else:
        figure.align_ylabels(grid[:, 0])
        figure.suptitle(title).set_visible(bool(title))
    return figure


def _iterate_panels(
    model: CPModel, offsets: HostArray | None, color_by: str | None, intervals: Any
) -> Iterator[tuple[Any, HostArray, Any]]:
    """Yield the axis, the real matrix and the bounds of each column of panels.

    A complex factor has two: its magnitude and its phase.
    """
    index, values = (None, None) if color_by is None else model.labels.find_variable(color_by)
    for mode, (factor, bound) in enumerate(
        zip(model.factors, _get_bounds(model, intervals), strict=True)
    ):
        axis: ModeAxis | VariableAxis | ImageAxis
        is_complex = np.iscomplexobj(factor)
        if mode == index and color_by and values is not None:
            axis, bound = VariableAxis.from_values(color_by, values), None
        elif model.merge and mode == model.merge.mode:
            axis = ImageAxis.from_merge(model.merge)
        elif mode == 1 and offsets is not None:
            axis = ProfileAxis.from_offsets(model.labels, offsets)
        else:
            axis = ModeAxis.from_factor(model.labels, mode, abs(factor) if is_complex else factor)
        if isinstance(axis, ModeAxis):
            factor = _hide_unobserved_rows(model, mode)
        if is_complex:
            yield ComplexPartAxis(axis, is_phase=False), abs(factor), None
            yield ComplexPartAxis(axis, is_phase=True), np.angle(factor, deg=True), None
        else:
            yield axis, factor, bound


def _hide_unobserved_rows(model: CPModel, mode: int) -> HostArray:
    """Return a factor with NaN in the rows that neither data nor a constraint determines."""
    factor = np.array(model.factors[mode])
    if model.report and all(constraint.is_rowwise for constraint in model.constraints[mode]):
        rows = [row for k, row in model.report.unobserved if k == mode]
        factor = np.where(np.isin(np.arange(len(factor)), rows)[:, None], np.nan, factor)
    return factor


def _get_bounds(model: CPModel, intervals: Any) -> list[Any]:
    """Return the lower and upper bounds of each mode's factor as one array, or None."""
    if intervals is None:
        return [None] * len(model.shape)
    if not hasattr(intervals, "upper") or not hasattr(intervals, "model"):
        raise TypeError(
            f"intervals must come from bootstrap_factors, not {type(intervals).__name__}"
        )
    if not all(map(np.array_equal, model.factors, intervals.model.factors, strict=False)):
        raise ValueError("intervals were computed for another model")
    pairs = zip(intervals.lower, intervals.upper, strict=True)
    return [None if lower is None else np.array([lower, upper]) for lower, upper in pairs]


def _set_margins(
    figure: Figure, grid: Any, widths: list[float], row_height: float, title: str
) -> None:
    """Set the margins, in inches. A layout engine would measure every tick of every panel."""
    with warnings.catch_warnings(action="ignore"):  # A missing glyph matters only when drawn.
        heights = [axes.bbox.y0 - axes.xaxis.get_tightbbox().y0 for axes in grid[-1]]
    scale = get_font_scale()
    bottom, top = max(heights) / figure.dpi / scale + 0.1, 0.55 if title else 0.25
    width, height = figure.get_figwidth() / scale, bottom + row_height * len(grid) - _ROW_GAP + top
    figure.set_layout_engine(None)
    figure.set_figheight(scale * height)
    figure.subplots_adjust(
        left=(_LABEL_WIDTH + _COLUMN_GAP - 0.2) / width,
        right=1 - 0.2 / width,
        bottom=bottom / height,
        top=1 - top / height,
        wspace=_COLUMN_GAP * len(widths) / sum(widths),
        hspace=_ROW_GAP / (row_height - _ROW_GAP),
    )
    if title:
        figure.suptitle(title, y=1 - 0.08 / height)
