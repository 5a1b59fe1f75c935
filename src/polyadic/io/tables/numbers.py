"""Numbers with either decimal mark."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from polyadic.checks import validate_choice
from polyadic.io.contents import AmbiguousError, format_option
from polyadic.io.tables.arrow import (
    Column,
    arrow,
    cast_to_floats,
    concatenate_columns,
    factorize_column,
)
from polyadic.io.tables.text import format_excerpt
from polyadic.kernels.arrays import HostArray

#: The spellings of a missing number or date, in lower case.
MISSING_TOKENS = frozenset(
    {"", "-", "--", ".", "?", "\\n", "n/a", "na", "nan", "nat", "none", "null", "<na>"}
    | {"#div/0!", "#n/a", "#name?", "#null!", "#num!", "#ref!", "#value!"}
)
_NUMBER = r"[+-]?(?=[{0}]?\d)([1-9]\d{{0,2}}([{1} ']\d{{3}})+|\d*)([{0}]\d*)?(e[+-]?\d+)?"
#: By decimal mark: the pattern of a number, and its translation to Python's syntax.
_PATTERNS = {marks[0]: re.compile(_NUMBER.format(*marks), re.ASCII) for marks in (".,", ",.")}
_TRANSLATIONS = {mark: str.maketrans(mark, ".", other + " '") for mark, other in (".,", ",.")}


def normalize_cell(cell: str) -> str:
    """Return a number or a date stripped, in lower case, and with ASCII digits and signs."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    return cell.strip().lower()


@lru_cache(4096)  # The matrices of a directory all have the same labels.
def is_number(cell: str) -> bool:
    """Return whether a cell is a number under either decimal mark."""
    return any(pattern.fullmatch(normalize_cell(cell)) for pattern in _PATTERNS.values())


def get_first_text(column: Column) -> str:
    """Return the first cell that is not missing, as normalised text; or "" if there is none."""
    texts = (normalize_cell(str(cell.as_py())) for cell in column)
    return next((text for text in texts if text not in MISSING_TOKENS), "")


def get_default_decimal(delimiter: str) -> str:
    """Return the decimal mark that is conventional with ``delimiter``."""
    return "," if delimiter == ";" else "."


@dataclass
class NumberParser:
    """Parses the numbers of one table, and records ``decimal`` once a number determines it.

    Numbers that are valid under both marks, such as ``1,234``, must use the default mark.
    """

    decimal: str | None = None
    default_decimal: str = "."

    def __post_init__(self) -> None:
        if self.decimal is not None:
            validate_choice("decimal", self.decimal, list(_PATTERNS))

    def get_mark(self) -> str:
        """Return the decimal mark if it is known, else the default."""
        return self.decimal or self.default_decimal

    def parse_column(self, column: Column) -> HostArray:
        """Return a column as floats, with NaN for missing cells."""
        with suppress(ValueError):
            values = cast_to_floats(column, self.get_mark())
            if not np.isinf(values).any():
                return values
        cells, codes = factorize_column(column)
        return self.parse_cells(cells)[codes]

    def parse_columns(self, columns: Sequence[Column]) -> HostArray:
        """Return columns x rows. Text columns are parsed together, under one decimal mark."""
        if all(column.type == arrow.string() for column in columns):
            return self.parse_column(concatenate_columns(columns)).reshape(len(columns), -1)
        return np.array([self.parse_column(column) for column in columns])

    def parse_cells(self, cells: Sequence[str]) -> HostArray:
        """Return strings as floats, with NaN for missing cells."""
        texts = [normalize_cell(cell) for cell in cells]
        self._infer_mark([text for text in texts if text not in MISSING_TOKENS])
        table = _TRANSLATIONS[self.get_mark()]
        values = np.array(
            [np.nan if text in MISSING_TOKENS else float(text.translate(table)) for text in texts]
        )
        for index in np.flatnonzero(np.isinf(values)).tolist():
            raise ValueError(f"{format_excerpt(cells[index])} is too large a number")
        return values

    def _infer_mark(self, texts: list[str]) -> None:
        mismatches = {
            mark: next((text for text in texts if not _PATTERNS[mark].fullmatch(text)), "")
            for mark in self.decimal or _PATTERNS
        }
        valid_marks = [mark for mark, text in mismatches.items() if not text]
        if len(valid_marks) == 1:
            self.decimal = valid_marks[0]
        elif valid_marks:
            other_mark = "." if self.default_decimal == "," else ","
            if text := next((text for text in texts if other_mark in text), None):
                raise AmbiguousError(
                    f"the {other_mark!r} in {format_excerpt(text)} could mark decimals or "
                    f"thousands; set {format_option('decimal')} to the decimal mark"
                )
        elif text := next((text for text in texts if not is_number(text)), None):
            raise ValueError(
                f"{format_excerpt(text)} is not a number; correct it or leave it blank"
            )
        else:
            causes = (f"{format_excerpt(text)} rules out {m!r}" for m, text in mismatches.items())
            raise ValueError(f"no decimal mark fits all its numbers: {' and '.join(causes)}")
