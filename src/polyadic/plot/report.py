"""One self-contained HTML page about a model."""

import base64
import io
import math
import os
import warnings
from collections.abc import Iterator
from importlib.resources import files
from itertools import batched
from typing import TYPE_CHECKING, Any

import matplotlib as mpl
from matplotlib.figure import Figure

from polyadic import __version__
from polyadic.batch.scoring import prepare_model_input
from polyadic.fluorescence.intensities import compute_fmax, is_eem_model
from polyadic.io.atomic import replace_atomically
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.model.report import FitReport
from polyadic.parafac2.model import Parafac2Model
from polyadic.plot import notebook
from polyadic.plot.components import MAX_COMPONENTS, plot_components
from polyadic.plot.convergence import plot_convergence
from polyadic.plot.fluorescence import plot_eems
from polyadic.plot.html import Html, render_html, render_properties, render_table
from polyadic.plot.outliers import plot_outliers
from polyadic.plot.text import format_number
from polyadic.plot.variables import plot_variable
from polyadic.selection.associations import compute_associations
from polyadic.selection.consistency import compute_core_consistency, format_ceiling_note
from polyadic.selection.influence import Outliers, compute_influence
from polyadic.selection.table import format_corcondia
from polyadic.tensors.base import Tensor
from polyadic.tensors.merging import merge_like

if TYPE_CHECKING:
    from polyadic.stream.tracker import Tracker

_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MAX_TABLE_ROWS, _MAX_VARIABLE_FIGURES = 500, 6


def write_report(
    path: str | os.PathLike[str],
    source: Any,
    X: Any = None,
    *,
    title: str | None = None,
    mode: int | str | None = None,
    mask: Any = None,
    absent: str | None = None,
) -> None:
    """Write one HTML page that needs no other file, script or network connection.

    Parameters
    ----------
    path
        The page to write.
    source
        A model, or a tracker, whose page also has its timeline and alerts.
    X
        The data, which adds the explained variance, CORCONDIA and outliers. The page holds those
        figures and the model, not the data.
    title
        The page's heading.
    mode
        The mode in which to look for outliers: by default the first, or a tracker's time mode.
    mask, absent
        As in `polyadic.cp`, but ``absent`` is by default the model's.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     page = pathlib.Path(directory, "report.html")
    ...     write_report(page, ([2.0], [[[1.0], [0.0]], [[0.6], [0.8]]]))
    ...     page.read_text("utf-8")[:15]
    '<!DOCTYPE html>'
    """
    if isinstance(source, Parafac2Model):
        if not (mode is None and mask is None and absent is None):
            raise ValueError("mode, mask and absent do not apply to a PARAFAC2 model")
        _write_parafac2_report(path, source, X, title)
        return
    tracker = source if hasattr(source, "replace_slice") else None  # Importing Tracker loads Numba.
    model = CPModel.of(source if tracker is None else tracker.model).to_host()
    if X is None and not (mode is None and mask is None and absent is None):
        raise ValueError("mode, mask and absent describe the data, so give the data too")
    summary = [("components", str(model.rank)), *notebook.get_model_properties(model)]
    sections = [_render_components(model)]
    if tracker is not None:
        from polyadic.plot.alerts import summarize_tracker

        summary += summarize_tracker(tracker)
        sections.insert(0, _render_timeline(tracker))
    if X is not None:
        mode = (0 if tracker is None else tracker.time_mode) if mode is None else mode
        X, mask, _ = merge_like(model.labels, X, mask, None, absent or model.absent)
        tensor = prepare_model_input(model, X, mask, absent)
        summary += _compute_data_properties(tensor, model)
        labels = model.labels.fill_missing(Labels.from_data(X, len(model.shape)), "X")
        model = model.replace_factors(model.weights, model.factors, model.report)
        model.labels = labels
        outliers = compute_influence(tensor, model, labels, labels.get_mode_index(mode))
        sections.append(_render_outliers(outliers))
    if is_eem_model(model):
        sections.append(_render_fluorescence(model))
    _write_page(path, title or f"CP model of rank {model.rank}", model, summary, sections)


def _write_parafac2_report(
    path: str | os.PathLike[str], model: Parafac2Model, X: Any, title: str | None
) -> None:
    from polyadic.parafac2.scoring import evaluate_model, match_columns

    summary = [("components", str(model.rank)), *notebook.get_model_properties(model.stacked)]
    if X is not None:
        error, (value, _) = evaluate_model(model, match_columns(model, X))
        summary.append(("explained", f"{1 - error**2:.2%} of the sum of squares"))
        summary.append(("CORCONDIA", f"{format_corcondia(value)}: {_interpret_corcondia(value)}"))
    title = title or f"PARAFAC2 model of rank {model.rank}"
    _write_page(path, title, model.stacked, summary, [_render_components(model)])


def _write_page(
    path: str | os.PathLike[str],
    title: str,
    model: CPModel,
    summary: list[tuple[str, str]],
    sections: list[Html],
) -> None:
    """Write the page, ending with the sections that need only the model."""
    notes = [t"<aside>{note}</aside>" for note in (model.report.notes if model.report else ())]
    if any(model.labels.metadata) and not model.is_complex:
        sections.append(_render_associations(model))
    if model.report and (model.report.sweeps > 5 or not model.report.converged):
        sections.append(_render_convergence(model.report))
    style = Html(files("polyadic.plot").joinpath("report.css").read_text("utf-8"))
    page = t"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">
<title>{title}</title><style>{style}</style></head>
<body><h1>{title}</h1>{render_properties(summary)}{notes}{sections}
<footer>Made with polyadic {__version__}.</footer></body></html>"""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(render_html(page), "utf-8")


def _compute_data_properties(tensor: Tensor, model: CPModel) -> Iterator[tuple[str, str]]:
    # The tensor is already preprocessed, so it is compared with the factors alone.
    components = CPModel(*model, loss=model.loss)
    error = components.relative_error(tensor)
    if model.loss == "gaussian":
        yield "explained", f"{1 - error**2:.2%} of the sum of squares (relative error {error:.4g})"
    else:
        yield "deviance", f"{components.compute_deviance(tensor):.6g}"
    fit_error = model.report.relative_error if model.report else error
    if not math.isclose(error, fit_error, rel_tol=0.01, abs_tol=1e-4):
        yield (
            "caution",
            f"the fit's own error was {fit_error:.4g}, so this is other data, or it was read with "
            "other options, such as for missing or absent cells",
        )
    if not tensor.is_complete:
        yield "missing", f"{1 - tensor.observed_fraction:.1%} of the cells"
    try:
        score = compute_core_consistency(tensor, model)
    except ValueError as cause:
        yield "CORCONDIA", f"not computed: {cause}"
        return
    interpretation = f"{format_corcondia(score.value)}: {_interpret_corcondia(score.value)}"
    yield "CORCONDIA", format_ceiling_note(model, score) or interpretation


def _interpret_corcondia(corcondia: float) -> str:
    if corcondia >= 80:
        return "the components do not interact, as the model assumes (100 is perfect)"
    if corcondia >= 50:
        return "the components interact somewhat (100 is perfect)"
    return (
        "the components interact, or are nearly alike in some mode, so read them as a summary "
        "rather than as separate sources"
    )


def _render_components(model: CPModel | Parafac2Model) -> Html:
    groups = batched(range(min(model.rank, 3 * MAX_COMPONENTS)), MAX_COMPONENTS, strict=False)
    figures = (plot_components(model, group, figure=Figure()) for group in groups)
    return _render_section(
        "Components",
        "The model writes the data as a sum of components. Each row is one of them: its profile "
        "along every mode. Their product, times the weight, is its part of the data.",
        *(_render_figure(figure, "Components") for figure in figures),
        notebook.render_component_table(model if isinstance(model, CPModel) else model.stacked),
    )


def _render_timeline(tracker: Tracker) -> Html:
    from polyadic.plot.alerts import render_alert_table
    from polyadic.plot.timeline import plot_timeline

    return _render_section(
        "Timeline",
        "How strong each component is in each slice, and how well the slice is fitted. The anomaly "
        "score says how unusual a slice was when it arrived; red marks are alerts. If the scores "
        "repeat, their median cycle is on the right, in a band that holds four cycles in five.",
        _render_figure(
            plot_timeline(tracker, figure=Figure()), "Scores, error and alerts over time"
        ),
        render_alert_table(tracker),
    )


def _render_fluorescence(model: CPModel) -> Html:
    fmax = compute_fmax(model).iloc[:_MAX_TABLE_ROWS, : model.rank]
    rows = [[label, *map(format_number, values)] for label, *values in fmax.itertuples(name=None)]
    return _render_section(
        "Fluorescence",
        "Each component as an excitation-emission matrix, and its Fmax: the intensity at its peak "
        f"in each sample, in the units of the data (for up to {_MAX_TABLE_ROWS} samples).",
        _render_figure(plot_eems(model, figure=Figure()), "Contours of the components"),
        render_table([fmax.index.name, *(f"Fmax {r}" for r in range(model.rank))], rows),
    )


def _render_associations(model: CPModel) -> Html:
    tests = compute_associations(model).sort_values("p_value", kind="stable")
    if tests.empty:
        return Html()
    names = list(dict.fromkeys(tests["variable"]))[:_MAX_VARIABLE_FIGURES]
    figures = [plot_variable(model, name, figure=Figure()) for name in names]
    rows = [
        [row.variable, row.component, row.test, row.count, f"{row.effect:.2f}"]
        + [f"{p_value:.2g}" for p_value in (row.p_value, row.adjusted_p_value)]
        for row in tests.head(_MAX_TABLE_ROWS).itertuples()
    ]
    return _render_section(
        "Metadata",
        "How each component relates to each variable, the strongest first. Groups are compared by "
        "the Kruskal-Wallis test, whose effect is the fraction of the variance of the ranks that "
        "they explain; numbers get Spearman's rank correlation. The adjusted p-values control the "
        f"false discovery rate over all {len(tests)} tests (Benjamini-Hochberg). The tests assume "
        "independent samples.",
        *(_render_figure(figure, "Scores against a variable") for figure in figures),
        render_table(["variable", "component", "test", "n", "effect", "p", "adjusted p"], rows),
    )


def _render_outliers(outliers: Outliers) -> Html:
    labels, mode = outliers.labels, outliers.mode
    rows = list(outliers.format_flagged_rows())
    return _render_section(
        "Outliers",
        "The residual of each pixel. Bright ones hold something that the components do not."
        if labels.merge and labels.merge.mode == mode
        else "Each point is one slice of the data. Those high up are fitted badly; those far right "
        "have a large influence on the model. Check those beyond a dashed line, above all beyond "
        "both.",
        _render_figure(plot_outliers(outliers, figure=Figure()), "Residual against leverage"),
        render_table([labels.get_mode_name(mode), "leverage", "residual"], rows)
        if rows
        else Html(),
    )


def _render_convergence(report: FitReport) -> Html:
    return _render_section(
        "Convergence",
        "The error over the last stage of the fit. It has converged if the error stopped falling.",
        _render_figure(plot_convergence(report, figure=Figure()), "Error by sweep"),
    )


def _render_section(heading: str, explanation: str, *content: Html) -> Html:
    return render_html(t"<section><h2>{heading}</h2><p>{explanation}</p>{list(content)}</section>")


def _render_figure(figure: Figure, description: str) -> Html:
    """Embed a figure as SVG whose text the browser draws, so that any script is legible."""
    svg = io.BytesIO()
    settings: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "polyadic"}
    with mpl.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None})
    data = Html(base64.b64encode(svg.getvalue()).decode())
    return render_html(t'<img src="data:image/svg+xml;base64,{data}" alt="{description}">')
