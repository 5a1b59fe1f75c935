"""The command line: arguments and terminal output, no numerics."""

import io
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from polyadic import __version__
from polyadic.cli.groups import expand_option_groups

#: Each is a function of that name in the module of that name.
COMMANDS = (
    "demo",
    "info",
    "eem",
    "fit",
    "transform",
    "rank",
    "track",
    "impute",
    "forecast",
    "denoise",
    "report",
    "export",
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit. Bad input gives one line on standard error and status 1."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may not encode every label.
        sys.stdout.reconfigure(errors="backslashreplace")
    app = typer.Typer(
        description="Fast CP (PARAFAC) tensor decomposition, in batch and on streams.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_add_version_option)  # It also keeps the name of a single loaded command.
    for name in [name for name in arguments[:1] if name in COMMANDS] or COMMANDS:
        command = getattr(import_module(f"polyadic.cli.{name}"), name)
        app.command(name)(expand_option_groups(command))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_message("warning", message)
            app(args=list(arguments), prog_name="polyadic")
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        _print_message("error", str(error) or type(error).__name__)
        sys.exit(1)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"polyadic {__version__}")
        raise typer.Exit


def _add_version_option(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, description="Print the version.")
    ] = False,
) -> None:
    pass


def _print_message(kind: str, message: object) -> None:
    from polyadic.plot.text import sanitize_label

    print(f"{kind}: {' '.join(sanitize_label(message).split())}", file=sys.stderr)
