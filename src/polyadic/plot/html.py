"""HTML rendering from template strings, with every interpolated value escaped."""

from collections.abc import Iterable, Sequence
from html import escape
from string.templatelib import Template

from polyadic.plot.text import sanitize_label


class Html(str):
    """Markup that needs no escaping."""


def render_html(content: object) -> Html:
    """Return a template string, a list of contents or `Html` as markup, and escape all else."""
    if isinstance(content, Template):
        return Html("".join(p if isinstance(p, str) else render_html(p.value) for p in content))
    if isinstance(content, list):
        return Html("".join(map(render_html, content)))
    return content if isinstance(content, Html) else Html(escape(sanitize_label(content)))


def render_table(titles: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    """Return a table with a header row."""
    head = [t"<th>{title}</th>" for title in titles]
    body = [t"<tr>{[t'<td>{cell}</td>' for cell in row]}</tr>" for row in rows]
    return render_html(t"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>")


def render_properties(pairs: Iterable[tuple[str, object]]) -> Html:
    """Return a table with a row for each name and its value."""
    rows = [t"<tr><th>{name}</th><td>{value}</td></tr>" for name, value in pairs]
    return render_html(t"<table>{rows}</table>")
