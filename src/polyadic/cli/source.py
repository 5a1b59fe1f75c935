"""The input options that every command shares."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from polyadic.io.contents import FileArray
    from polyadic.tensors.coo import SparseTensor

_EVENT_OPTIONS = ("value", "aggregate", "time", "every", "measurements")
_ARRAY_OPTIONS = ("missing", "keep_excluded", "colour", "downscale", "index_base")


def _make_option(help_text: str, *flags: str, metavar: str | None = None) -> Any:
    return typer.Option(*flags, help=help_text, metavar=metavar)


@dataclass(frozen=True)
class InputOptions:
    """How to read a file: as an array, or, given ``modes``, as a table."""

    variable: Annotated[str | None, _make_option("The array or sheet to read.")] = None
    missing: Annotated[float | None, _make_option("A stored value for 'not measured'.")] = None
    keep_excluded: Annotated[
        bool, _make_option("Keep a PLS Toolbox dataset's excluded rows.", "--keep-excluded")
    ] = False
    colour: Annotated[bool, _make_option("Keep a video's colours.", "--colour", "--color")] = False
    downscale: Annotated[int | None, _make_option("Divide a video's sides by this.")] = None
    decimal: Annotated[str | None, _make_option("The decimal mark, if ambiguous: . or ,")] = None
    encoding: Annotated[str | None, _make_option("The text encoding, such as cp1251.")] = None
    index_base: Annotated[int | None, _make_option("First index of a .tns file: 0 or 1.")] = None
    modes: Annotated[str | None, _make_option("Columns that become modes.", metavar="A,B")] = None
    value: Annotated[str | None, _make_option("Column to aggregate; else count rows.")] = None
    measurements: Annotated[
        bool,
        _make_option(
            "The rows are measurements: read a dense array. --value may list columns.",
            "--measurements",
        ),
    ] = False
    aggregate: Annotated[str | None, _make_option("sum (the default), mean, min or max.")] = None
    time: Annotated[str | None, _make_option("Column of times: the first mode.")] = None
    every: Annotated[str | None, _make_option("Time bin: 30s, 5min, 1h, 1d, 1w, 1mo.")] = None
    date_order: Annotated[str | None, _make_option("dmy, mdy or ymd, as in 1/2/2024.")] = None

    def validate_options(self) -> dict[str, Any]:
        """Return the options that were given, or raise if one does not apply to the file."""
        options = {k: v for k, v in asdict(self).items() if v is not None and v is not False}
        for name in _EVENT_OPTIONS if self.modes is None else _ARRAY_OPTIONS:
            if name in options:
                target = "a file read without --modes" if self.modes is None else "an event table"
                raise ValueError(f"--{name.replace('_', '-')} does not apply to {target}")
        return options

    def open(self, path: str | Path, absent: str | None = None) -> FileArray | SparseTensor:
        """Return the file's tensor, lazily if it is large; ``absent`` is for `read_events`."""
        options = self.validate_options()
        if self.modes is None:
            from polyadic.io.files import open_file

            return open_file(path, **options)
        options["sheet"] = options.pop("variable", None)
        is_sparse = absent == "missing" and self.value and not (self.time or self.aggregate)
        if self.measurements or is_sparse:
            return self._open_measurements(path, options)
        from polyadic.io.events import read_events

        return read_events(path, absent=absent, **options)

    def _open_measurements(
        self, path: str | Path, options: dict[str, Any]
    ) -> FileArray | SparseTensor:
        from polyadic.io.contents import FileArray
        from polyadic.io.long_table import read_measurements

        if self.value is None or self.time or self.every:
            raise ValueError(
                "measurements need --value, and any time column in --modes, not --time"
            )
        if not options.pop("measurements", False):
            return read_measurements(path, **options)
        options["value"] = self.value.split(",") if "," in self.value else self.value
        tensor = read_measurements(path, **options)
        return FileArray(tensor.to_array(), tensor.labels)
