"""The progress bar of every long job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def open_progress_bar(
    title: str, total: int | None, *, show: bool
) -> Iterator[Callable[[str], None]]:
    """Yield ``advance(note)``, which moves a bar on standard error by one step if ``show``."""
    if not show:
        yield lambda note: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, note="")
        yield lambda note: bar.update(task, advance=1, note=note)
