"""A matrix with labels in its first row and first column."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import numpy as np

from polyadic.checks import require_memory
from polyadic.io.tables.arrow import create_text_column
from polyadic.io.tables.delimited import DELIMITERS, Row, split_line, trim_row
from polyadic.io.tables.numbers import MISSING_TOKENS, NumberParser, is_number, normalize_cell
from polyadic.io.tables.spreadsheets import remove_decimal_point
from polyadic.io.tables.text import fold_name, format_excerpt, normalize_label
from polyadic.kernels.arrays import HostArray

type Axis = tuple[float | str, ...]

#: Numbers that are identifiers: a float would lose their leading zeros, their last digits
#: or a letter (plate 1, well E2). Programs write an exponent with its sign.
_IDENTIFIER = re.compile(r"[+-]?(0\d+|\d{16,})|\d+[eE]\d+")
_DIGITS = re.compile(r"\d+")
#: First cells that show a row to be a header.
_CORNER_NAMES = {"", "id", "index", "label", "name", "row", "sample"}
_TOTAL = re.compile(r"\b(sub)?total|\bsum\b")
#: How far rounding may take a total from the sum of its terms: in a last row, and one named so.
_TOTAL_TOLERANCE, _NAMED_TOTAL_TOLERANCE = 0.01, 0.25


def detect_delimiter(lines: Sequence[str]) -> str:
    """Return the delimiter that yields the most numbers and least text in the middle lines."""
    lines = [line for line in lines if any(map(str.isalnum, line))]
    middle_lines = lines[max(len(lines) // 2 - 2, 0) :][:4]

    def score_delimiter(delimiter: str) -> int:
        cells = (cell for line in middle_lines for cell in split_line(line, delimiter)[1:20])
        return sum(3 if is_number(cell) else -1 for cell in cells if cell)

    return max(DELIMITERS, key=score_delimiter)


def has_numbers(row: Row) -> bool:
    """Return whether any cell after the row's label is a number."""
    return any(map(is_number, row[1:]))


def find_matrix_header(rows: list[Row]) -> tuple[int, Row]:
    """Return the index of the header, below any titles, and its cells from the corner on."""
    trimmed = [*map(trim_row, rows)]
    numeric = [k for k, row in enumerate(trimmed) if has_numbers(row)]
    if not numeric:
        raise ValueError(
            "it has no matrix: a row of column labels, then rows of a label and numbers"
        )
    width = max(len(trimmed[k]) for k in numeric)
    # The first full row of numbers is either a header of numeric labels, or data.
    first, *below = (k for k in numeric if len(trimmed[k]) == width)
    above = [k for k in range(first) if len(trimmed[k]) >= max(width - 1, 2)]
    corner, *cells = trimmed[first]
    is_ordered = all(map(is_number, cells)) and is_monotonic(parse_labels(tuple(cells), "."))
    has_corner_name = below and is_number(rows[below[0]][0]) and not is_number(corner)
    if (not corner or has_corner_name) and (is_ordered or first - 1 not in above):
        return first, trimmed[first]

    def score_header(k: int) -> tuple[bool, ...]:
        names = [normalize_cell(name) for name in trimmed[k][1:]]
        is_units = len({*names}) < len(names) or all(n[:1] in "[(" for n in names)
        is_name_row = not is_units and not {*names} <= MISSING_TOKENS
        fits = len(trimmed[k]) <= len(rows[first])
        return fits, is_name_row, len(trimmed[k]) >= width, bool(trimmed[k + 1])

    candidates = [k for k in above if len({*map(is_number, trimmed[k])}) == 1]
    if not candidates and first - 1 not in above:
        return first, trimmed[first]
    best_score = max(map(score_header, candidates), default=None)
    index, *rivals = [k for k in candidates if score_header(k) == best_score] or [first - 1, first]
    header = trimmed[index]
    # R, and any export that is aligned with spaces, omits the corner cell.
    data_lengths = (len(rows[k]) for k in numeric if k > index and len(trimmed[k]) >= width - 1)
    if len(header) < width and header[0] and min(data_lengths) > len(rows[index]):
        may_be_title = first == index + 1 and not any(map(is_number, [corner, *header]))
        header, rivals = ["", *header], [first] if may_be_title and is_ordered else rivals
    if rivals:
        raise ValueError(
            f"its header could be the row {format_excerpt(rows[index][0])} or the row "
            f"{format_excerpt(rows[rivals[0]][0])}; remove the title or the units, or give the "
            "column of labels a name"
        )
    return index, header


def parse_matrix(
    rows: list[Row], numbers: NumberParser, is_aligned: bool
) -> tuple[HostArray, Row, Row]:
    """Return the values, the row labels and the header. ``is_aligned`` forbids short rows."""
    index, header = find_matrix_header(rows)
    width = len(header)
    body = _remove_annotations(rows[index + 1 :], width)
    for row in body:
        if len(row) > width or (len(row) < width and is_aligned):
            raise ValueError(
                f"the row {format_excerpt(row[0])} has {len(row)} cells, but the header has {width}"
            )
    require_memory(32 * len(body) * width, "reading it", "check that it is a matrix")
    cells = list(chain.from_iterable(row[1:] + [""] * (width - len(row)) for row in body))
    values = numbers.parse_column(create_text_column(cells)).reshape(len(body), width - 1)
    return values, [row[0] for row in body], header


@lru_cache(4)
def parse_labels(cells: tuple[str, ...], decimal: str) -> Axis:
    """Return labels as floats if all are quantities, else as text.

    Some programs write points in labels beside decimal commas, so ``decimal`` is only a default.
    """
    labels = tuple(map(normalize_label, cells))
    if not all(map(is_number, labels)) or any(map(_IDENTIFIER.fullmatch, labels)):
        return labels
    texts = [*map(remove_decimal_point, cells)]
    return tuple(NumberParser(default_decimal=decimal).parse_cells(texts).tolist())


def validate_labels(labels: Axis, values: HostArray, corner: str) -> None:
    """Reject labels that suggest a missing header, a stray row or a total of ``values``' rows."""
    names = [label for label in labels if isinstance(label, str) and not is_number(label)]
    if "" in names or 0 < 2 * len(names) <= len(labels):
        name = format_excerpt("" if "" in names else names[0])
        raise ValueError(f"the label {name} is not like the others; remove its row or column")
    if len({*labels}) < len(labels) or (is_number(corner) and not is_monotonic(labels)):
        raise ValueError("its first row and first column must hold labels, each used once")
    for index, label in enumerate(map(str, labels) if names and len(labels) > 2 else ()):
        is_named = bool(_TOTAL.search(fold_name(label)))
        if is_named or index == len(labels) - 1:
            row = np.nan_to_num(values[index])
            tolerance = _NAMED_TOTAL_TOLERANCE if is_named else _TOTAL_TOLERANCE
            is_sum = np.allclose(np.nansum(values, axis=0) - row, row, rtol=tolerance, atol=0)
            if is_sum and np.count_nonzero(row) > 1 - is_named:
                raise ValueError(f"{format_excerpt(label)} is the total of the others; remove it")


def validate_header(corner: str, labels: HostArray, names: HostArray, values: HostArray) -> None:
    """Reject a header of a text ``corner`` and numeric ``names`` if it may be a row of data.

    It may be if the corner is numbered like the row ``labels``. Beside labels that are not
    numbered, it may be if the names are neither an even grid nor far from the ``values``.
    """
    patterns = {_DIGITS.sub("0", fold_name(label)) for label in labels.tolist()}
    if len(patterns) == 1 and "0" in (pattern := patterns.pop()):
        is_like_data = _DIGITS.sub("0", fold_name(corner)) == pattern
    else:
        low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
        margin = max(high - low, abs(high) / 2)
        is_grid = len(names) > 3 and np.allclose(np.diff(names), names[1] - names[0])
        is_like_data = low - margin <= names.min() and names.max() <= high + margin and not is_grid
    if is_like_data and fold_name(corner) not in _CORNER_NAMES:
        raise ValueError(
            f"it seems to have no header above the row {format_excerpt(corner)}; add one or, if "
            "that row is the header, leave its first cell empty"
        )


def is_monotonic(labels: Axis) -> bool:
    """Return whether labels only increase or only decrease."""
    return list(labels) in (sorted(labels), sorted(labels, reverse=True))


def _remove_annotations(rows: list[Row], width: int) -> list[Row]:
    """Return the data rows, trimmed: without blank rows, units above them, or notes below."""
    trimmed = [*map(trim_row, rows)]
    label_types = Counter(is_number(row[0]) for row in trimmed if len(row) == width)
    if label_types[True] > label_types[False]:
        # Among numeric labels, a text label marks an annotation unless its row is full of data.
        data = [
            k
            for k, row in enumerate(trimmed)
            if row and (is_number(row[0]) or (len(row) >= width and has_numbers(row)))
        ]
        return [row for row in trimmed[data[0] : data[-1] + 1] if row]
    last = max((k for k, row in enumerate(trimmed) if has_numbers(row)), default=None)
    if last is None:
        raise ValueError("it has no rows of numbers below its header")
    # Among text labels, a note is a short row that has no delimiter or follows a blank row.
    is_single_spaced = all(trimmed[:last])
    stop = [*trimmed, []].index([], last) if is_single_spaced else len(rows)
    return [
        row
        for k, row in enumerate(trimmed)
        if row and (k <= last or len(row) >= width or (k < stop and len(rows[k]) > 1))
    ]
