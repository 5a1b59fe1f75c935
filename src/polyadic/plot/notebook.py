"""HTML for models, scans and trackers in a notebook. The report uses the same tables."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from polyadic.model.cp_model import CPModel
from polyadic.plot.html import Html, render_html, render_properties, render_table
from polyadic.plot.text import format_number
from polyadic.selection.table import COLUMN_TITLES

if TYPE_CHECKING:
    from polyadic.selection.scan import RankScan
    from polyadic.stream.tracker import Tracker

_MAX_TABLE_ROWS = 30


def render_model_html(model: CPModel) -> str:
    """Return a host model's summary, and a table of where each component peaks."""
    properties = render_properties(get_model_properties(model))
    notes = _render_paragraphs(model.report.notes if model.report else ())
    title = t"<b>CP model of rank {model.rank}</b>"
    return _render_cell_output(title, properties, notes, render_component_table(model))


def render_scan_html(scan: RankScan) -> str:
    """Return a scan's reason and table, with the recommended rank in bold."""
    rows = [
        [t"<b>{cell}</b>" if row.rank == scan.rank else cell for cell in row.format_cells()]
        for row in scan.table
    ]
    reason, notes = _render_paragraphs([scan.reason]), _render_paragraphs(scan.notes)
    return _render_cell_output(reason, render_table(COLUMN_TITLES, rows), notes)


def render_tracker_html(tracker: Tracker) -> str:
    """Return a tracker's state, and its worst alerts."""
    from polyadic.plot.alerts import (  # A model's table needs no Numba.
        render_alert_table,
        summarize_tracker,
    )

    if not tracker.ready:
        return _render_cell_output(_render_paragraphs(repr(tracker).splitlines()))
    return _render_cell_output(
        render_properties(summarize_tracker(tracker)), render_alert_table(tracker)
    )


def get_model_properties(model: CPModel) -> list[tuple[str, str]]:
    """Return a model's shape, constraints, preprocessing and fit summary as (name, text) pairs."""
    names = [model.labels.get_mode_name(mode) for mode in range(len(model.shape))]
    sizes = zip(names, model.shape, strict=True)
    properties = [("modes", ", ".join(f"{name} ({size:,})" for name, size in sizes))]
    types = [" and ".join(type(item).__name__ for item in mode) for mode in model.constraints]
    if any(types):
        by_mode = [f"{name}: {text}" for name, text in zip(names, types, strict=True) if text]
        summary = f"{types[0]} in every mode" if len(set(types)) == 1 else "; ".join(by_mode)
        properties.append(("constraints", summary))
    if model.loss != "gaussian":
        properties.append(("loss", model.loss.name))
    if model.preprocessing:
        properties.append(("preprocessing", "the data was centred or scaled before the fit"))
    if model.report:
        properties.append(("fit", repr(model.report).splitlines()[0]))
    return properties


def render_component_table(model: CPModel) -> Html:
    """Return each component's weight, and the row at which it peaks in each mode."""
    modes = range(len(model.shape))
    peaks = [np.abs(factor[:, :_MAX_TABLE_ROWS]).argmax(axis=0) for factor in model.factors]
    shares = model.report.explained_variance if model.report else ()
    rows: list[list[object]] = [
        [
            r,
            f"{format_number(weight)} ({shares[r]:.1%})" if shares else format_number(weight),
            *(model.labels.get_row_label(k, peaks[k][r]) for k in modes),
        ]
        for r, weight in enumerate(model.weights[:_MAX_TABLE_ROWS])
    ]
    if model.rank > _MAX_TABLE_ROWS:
        rows.append([f"and {model.rank - _MAX_TABLE_ROWS} more"])
    titles = [f"peak in {model.labels.get_mode_name(mode)}" for mode in modes]
    return render_table(
        ["component", "weight (variance explained)" if shares else "weight", *titles], rows
    )


def _render_paragraphs(lines: Iterable[str]) -> Html:
    return render_html([t"<p>{line}</p>" for line in lines])


def _render_cell_output(*content: object) -> str:
    """Return a notebook cell's output, with MathJax disabled so that ``$x$`` stays text."""
    return str(render_html(t'<div class="tex2jax_ignore mathjax_ignore">{list(content)}</div>'))
