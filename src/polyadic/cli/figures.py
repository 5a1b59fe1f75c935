"""The figure that a command writes."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def validate_figure_output(path: Path | None, *inputs: Path | None) -> None:
    """Before any work, refuse a figure of an unknown format, or that is one of the inputs."""
    from polyadic.io.atomic import validate_output_path

    validate_output_path(path, *inputs)
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"cannot write a figure to {path}: name a .png, .svg or .pdf file")


def write_figure(path: Path, plot: Callable[..., Figure], *arguments: object) -> None:
    """Save ``plot(*arguments, figure=...)``, without pyplot and so without a display."""
    from matplotlib.figure import Figure

    from polyadic.io.atomic import replace_atomically

    with replace_atomically(path) as temporary_path:
        plot(*arguments, figure=Figure()).savefig(temporary_path, dpi=150)
