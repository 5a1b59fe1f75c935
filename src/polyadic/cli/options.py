"""Options that several commands share."""

import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from polyadic.cli.source import InputOptions
    from polyadic.constraints.base import Constraint
    from polyadic.model.labels import Labels

Seed = Annotated[int, Option(description="Seed of the random starts.")]
Rank = Annotated[
    str, Option("--rank", "-r", metavar="N|auto", description="The number of components.")
]
Metadata = Annotated[
    Path | None,
    Option(metavar="FILE", description="A sample sheet, whose columns stay with the results."),
]
Loss = Annotated[
    str,
    Option(
        metavar="gaussian|poisson|bernoulli|huber",
        description="Least squares, or the loss for counts, for 0/1 data or for outliers.",
    ),
]
MergeModes = Annotated[
    str | None,
    Option(metavar="A,B", description="Give these modes one factor: y,x for maps of an image."),
]
Center = Annotated[
    str | None, Option(metavar="MODE", description="Subtract the mean across this mode.")
]
Scale = Annotated[
    str | None, Option(metavar="MODE", description="Give this mode's slabs equal spread.")
]


def _create_mode_option(flag: str, metavar: str, purpose: str) -> object:
    return Option(flag, metavar=metavar, description=f"{purpose} May be repeated.")


@dataclass(frozen=True)
class ConstraintOptions:
    """Constraints on the factors. A mode is a number from 0, a name, or ``all``."""

    nonnegative: Annotated[
        bool, Option("--nonnegative", description="Keep every factor non-negative.")
    ] = False
    nonnegative_mode: Annotated[
        list[str] | None,
        _create_mode_option("--nonnegative-mode", "MODE", "Keep this mode non-negative."),
    ] = None
    smooth: Annotated[
        list[str] | None, _create_mode_option("--smooth", "MODE[=STRENGTH]", "Smooth this mode.")
    ] = None
    l1: Annotated[
        list[str] | None,
        _create_mode_option("--l1", "MODE[=STRENGTH]", "Give this mode exact zeros."),
    ] = None
    unimodal: Annotated[
        list[str] | None,
        _create_mode_option("--unimodal", "MODE", "Give this mode's columns one peak each."),
    ] = None
    orthogonal: Annotated[
        list[str] | None,
        _create_mode_option("--orthogonal", "MODE", "Make this mode's columns orthonormal."),
    ] = None
    simplex: Annotated[
        list[str] | None,
        _create_mode_option("--simplex", "MODE", "Make this mode's rows fractions of one."),
    ] = None

    def build(self, labels: Labels) -> dict[int, list[Constraint]] | None:
        """Return the ``constraints`` argument for data with these labels."""
        import polyadic as pa

        by_mode: dict[int, list[Constraint]] = {}
        entries_by_type = {
            "NonNegative": ["all"] if self.nonnegative else self.nonnegative_mode,
            "Smooth": self.smooth,
            "L1": self.l1,
            "Unimodal": self.unimodal,
            "Orthogonal": self.orthogonal,
            "Simplex": self.simplex,
        }
        for kind, entries in entries_by_type.items():
            for entry in entries or ():
                name, _, strength = entry.partition("=")
                name = name.partition(",")[0] if labels.merge else name  # As in y,x.
                try:
                    constraint = getattr(pa, kind)(*([float(strength)] if strength else []))
                except TypeError:
                    raise ValueError(f"--{kind.lower()} {entry}: give just the mode") from None
                except ValueError as error:
                    raise ValueError(f"--{kind.lower()} {entry}: {error}") from None
                for mode in range(len(labels.dims)) if name == "all" else [parse_mode(name)]:
                    by_mode.setdefault(labels.get_mode_index(mode), []).append(constraint)
        return by_mode or None


@dataclass(frozen=True)
class DeviceOptions:
    """Options for sparse data, GPUs and clusters."""

    absent: Annotated[
        str | None,
        Option(
            metavar="zero|missing",
            description="What a sparse file's absent cells are; a saved model has its own default.",
        ),
    ] = None
    device: Annotated[
        str | None, Option(metavar="cuda[:N]", description="Run on this PyTorch or CuPy device.")
    ] = None
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", description="Run on this Dask cluster.")
    ] = None

    def open_data(
        self, source: InputOptions, path: Path, absent: str = "raise"
    ) -> AbstractContextManager[Any]:
        """Return a context manager for the file's data on the selected device or cluster.

        ``absent`` applies to a table's absent cells if ``--absent`` is not given.
        """
        from polyadic.interop.devices import open_on_device

        path = path if self.scheduler is None else path.expanduser().resolve()
        open_file = partial(source.open, path, self.absent or absent)
        return open_on_device(open_file, self.device, self.scheduler)


def join_metadata(labels: Labels, data: Any, path: Path | None, source: InputOptions) -> Labels:
    """Return ``labels`` with the sample sheet of ``--metadata``, if there is one."""
    if path is None:
        return labels
    from polyadic.io.metadata import join_sheet

    return join_sheet(labels, data.shape, path, source.decimal, source.encoding, source.date_order)


def parse_mode[Text: (str, str | None)](text: Text) -> int | Text:
    """Return a mode index if ``text`` is an integer, and otherwise ``text``."""
    return int(text) if text and text.removeprefix("-").isdecimal() else text


def parse_merge_modes(text: str | None, labels: Labels) -> tuple[int | str, ...] | None:
    """Return the value of ``--merge-modes``, if it is valid for data with these labels."""
    from polyadic.model.mode_merge import resolve_merged_modes

    if text is None:
        return None
    modes = tuple(parse_mode(name.strip()) for name in text.split(","))
    resolve_merged_modes(modes, labels)
    return modes


def merge_labels(labels: Labels, data: Any, merge_modes: tuple[int | str, ...] | None) -> Labels:
    """Return the labels of ``data`` as a fit with ``merge_modes`` sees them."""
    return labels if merge_modes is None else labels.merge_modes(merge_modes, data.shape)


def parse_rank(text: str) -> int | str:
    """Return the value of ``--rank``: a number or ``"auto"``."""
    if text.lower() != "auto" and not text.isdecimal():
        raise ValueError(f"--rank must be a whole number or auto, not {text}")
    return int(text) if text.isdecimal() else "auto"


def is_interactive() -> bool:
    """Return whether standard error is a terminal."""
    return sys.stderr.isatty()
