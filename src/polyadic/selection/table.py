"""The table of a rank scan."""

import math
from collections.abc import Sequence
from typing import NamedTuple

COLUMN_TITLES = ("rank", "error", "held-out error", "CORCONDIA", "agreement", "degenerate")


class Row(NamedTuple):
    """The diagnostics of the best model of one rank. ``pandas.DataFrame`` takes a list of these.

    Attributes
    ----------
    error
        ``|X - model| / |X|`` over the observed cells.
    held_out_error
        The same on cells that were hidden from a separate fit of that rank.
    corcondia
        See `polyadic.corcondia`.
    agreement
        The fraction of the starts that reached this model; NaN with one start.
    degenerate
        Whether two components grow and cancel each other.
    """

    rank: int
    error: float
    held_out_error: float
    corcondia: float
    agreement: float
    degenerate: bool

    def format_cells(self) -> tuple[str, ...]:
        """Return the row as text, in the order of `COLUMN_TITLES`."""
        return (
            str(self.rank),
            f"{self.error:#.4g}",
            "-" if math.isnan(self.held_out_error) else f"{self.held_out_error:#.4g}",
            format_corcondia(self.corcondia),
            "-" if math.isnan(self.agreement) else f"{self.agreement:.2f}",
            "yes" if self.degenerate else "no",
        )


def format_corcondia(corcondia: float) -> str:
    """Return a CORCONDIA as text. Far below zero its digits are not significant."""
    if math.isnan(corcondia):
        return "-"
    return "below -1000" if corcondia < -1000 else f"{corcondia:.1f}"


def format_table(table: Sequence[Row], selected_rank: int | None) -> str:
    """Return the table in aligned columns, with an arrow at ``selected_rank``."""
    lines = [COLUMN_TITLES, *(row.format_cells() for row in table)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    markers = ["", *("  <-" if row.rank == selected_rank else "" for row in table)]
    return "\n".join(
        "  ".join(map(str.rjust, line, widths, strict=False)) + marker
        for line, marker in zip(lines, markers, strict=True)
    )
