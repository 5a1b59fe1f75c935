"""Contour plots of excitation-emission matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from polyadic.fluorescence.grids import to_standard_order
from polyadic.fluorescence.intensities import compute_component_eem, find_eem_modes, get_peak_values
from polyadic.kernels.arrays import HostArray
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels, format_items
from polyadic.plot.style import create_figure, get_font_scale, truncate_label, use_style

_MAX_PANELS = 12


@use_style
def plot_eems(
    source: Any,
    model: CPModel | None = None,
    *,
    samples: Sequence[Any] | None = None,
    figsize: tuple[float, float] | None = None,
    figure: Figure | None = None,
) -> Figure:
    """Return contour plots of samples, of components, or of samples beside their residuals.

    Parameters
    ----------
    source
        EEMs as a DataArray, or a model of them, whose components are drawn with a peak of 1.
    model
        A model of ``source``. Each sample then gets a row: measured, fitted and residual.
    samples
        The labels of the samples to draw. By default the first 12, or with ``model`` the four
        with the largest residuals.
    figsize
        The size in inches.
    figure
        An empty figure to draw in, instead of a new one of pyplot's.
    """
    if isinstance(source, CPModel):
        if model is not None or samples is not None:
            raise ValueError("model and samples need EEMs as source, not a model")
        panels, column_count = _create_component_panels(source.to_host()), 4
    else:
        eems = to_standard_order(source, "source")
        eems = eems.expand_dims("sample") if eems.ndim == 2 else eems
        if eems.ndim != 3:
            raise ValueError(f"source must have one mode of samples, but has {eems.dims}")
        if model is None:
            selected = _select_samples(eems, samples, np.arange(len(eems))[:_MAX_PANELS])
            panels, column_count = [(name, eems[k], False) for name, k in selected], 4
        else:
            panels, column_count = _create_residual_panels(eems, model, samples), 3
    column_count = min(column_count, len(panels))
    row_count, scale = -(-len(panels) // column_count), get_font_scale()
    size = figsize or (scale * (0.3 + 2.9 * column_count), scale * (0.3 + 2.3 * row_count))
    figure = create_figure(*size, figure)
    for index, (title, eem, is_residual) in enumerate(panels):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        _draw_contours(axes, eem, is_residual)
        axes.set_title(title)
        axes.set_xlabel("excitation (nm)" if index + column_count >= len(panels) else "")
        axes.set_ylabel("" if index % column_count else "emission (nm)")
    return figure


def _create_component_panels(model: CPModel) -> list[tuple[str, Any, bool]]:
    import xarray

    modes = find_eem_modes(model.labels)[1:]
    coords = {model.labels.dims[k]: model.labels.coords[k] for k in modes}
    eems = [compute_component_eem(model, r) for r in range(min(model.rank, _MAX_PANELS))]
    return [
        (
            f"component {r}",
            xarray.DataArray(eem / (get_peak_values(eem.ravel()) or 1), coords),
            False,
        )
        for r, eem in enumerate(eems)
    ]


def _create_residual_panels(
    eems: Any, model: CPModel, samples: Sequence[Any] | None
) -> list[tuple[str, Any, bool]]:
    match = Labels.from_data(eems, 3).match(model.labels, "the model")
    values = match.permute_array(model.to_host().to_array())
    if values.shape != eems.shape:
        raise ValueError(f"the EEMs have shape {eems.shape}, but the model has {values.shape}")
    fitted = eems.copy(data=values).where(eems.notnull())
    residuals = eems - fitted
    largest = np.argsort(-np.nansum(residuals.values**2, axis=(1, 2)), kind="stable")[:4]
    return [
        (title, array[index], array is residuals)
        for name, index in _select_samples(eems, samples, largest)
        for title, array in ((name, eems), ("fitted", fitted), ("residual", residuals))
    ]


def _select_samples(
    eems: Any, samples: Sequence[Any] | None, default: HostArray
) -> list[tuple[str, int]]:
    """Return the name and the index of each sample to draw."""
    index = eems.get_index(eems.dims[0])
    labels = None if samples is None else np.atleast_1d(samples)
    indices = default if labels is None else index.get_indexer_for(labels)
    if not len(indices) or (indices < 0).any():
        raise ValueError(f"samples must be some of {format_items(index)}, not {samples!r}")
    return [(truncate_label(index[k]), k) for k in indices]


def _draw_contours(axes: Axes, eem: Any, is_residual: bool) -> None:
    emission, excitation = (eem[dim].values for dim in eem.dims)
    finite = eem.values[np.isfinite(eem.values)]
    # A few cells of scatter or noise must not take the whole colour range.
    high = float(np.quantile(abs(finite), 0.999) if len(finite) else 0) or 1.0
    levels = MaxNLocator(12, symmetric=is_residual).tick_values(-high * is_residual, high)
    values = eem.values.clip(levels[0], levels[-1])
    contours = axes.contourf(
        excitation, emission, values, levels, cmap="RdBu_r" if is_residual else None
    )
    axes.figure.colorbar(contours, ax=axes, ticks=MaxNLocator(5), pad=0.02).outline.set_visible(
        False
    )
