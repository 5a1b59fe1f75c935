"""Sample sheets: tables with a row per sample, joined to a mode by its labels."""

import csv
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress, count
from pathlib import Path
from typing import Any

import numpy as np

from polyadic.io.errors import translate_read_errors
from polyadic.io.files import SPREADSHEET_SUFFIXES, validate_input_path
from polyadic.io.tables.dates import DateParser, is_date
from polyadic.io.tables.delimited import DELIMITERS, MAX_TITLE_ROWS, Row, split_rows, trim_row
from polyadic.io.tables.numbers import (
    MISSING_TOKENS,
    NumberParser,
    get_default_decimal,
    is_number,
    normalize_cell,
)
from polyadic.io.tables.spreadsheets import read_only_sheet
from polyadic.io.tables.text import fold_name, iterate_file_blocks, normalize_label
from polyadic.kernels.arrays import HostArray
from polyadic.model.label_arrays import decode_labels
from polyadic.model.labels import Labels, format_items

#: What a spreadsheet or a typist may add to a label: a file's suffix, or a zero fraction.
_LABEL_SUFFIX = re.compile(r"\.(csv|tsv|txt|dat|asc|xlsx?)$|(?<=\d)[.,]0+$")


def add_metadata(
    X: Any,
    path: str | os.PathLike[str],
    *,
    decimal: str | None = None,
    encoding: str | None = None,
    date_order: str | None = None,
) -> Any:
    """Return a DataArray with the columns of a sample sheet as non-index coordinates.

    A model of the result keeps them as its metadata.

    Parameters
    ----------
    X : xarray.DataArray
        The data.
    path : str or path-like
        Delimited text or a spreadsheet with a header. One column must hold the labels of one mode,
        in any order; for a first mode without labels, the rows are taken in order. A long
        table gives each mode the columns that have one value per label of that mode.
    decimal, encoding, date_order : str, optional
        As in `read`.
    """
    from polyadic.io.labelled import get_metadata_coords

    if not hasattr(X, "assign_coords"):
        raise TypeError(f"X must be an xarray.DataArray, not {type(X).__name__}")
    labels = join_sheet(Labels.from_data(X, X.ndim), X.shape, path, decimal, encoding, date_order)
    return X.assign_coords(get_metadata_coords(labels, X.dims))


def join_sheet(
    labels: Labels,
    shape: Sequence[int],
    path: str | os.PathLike[str],
    decimal: str | None = None,
    encoding: str | None = None,
    date_order: str | None = None,
) -> Labels:
    """Return ``labels`` with the sheet's columns added to the metadata of the mode it describes."""
    with translate_read_errors(path):
        header, rows, delimiter = _read_sheet(validate_input_path(path), encoding)
        for names, sheet in _split_long_table(labels, header, rows) or [(header, rows)]:
            columns = {k: [row[k] for row in sheet] for k in range(len(names))}
            mode, key_column, indices = _match_rows(labels, shape, names, columns)
            variables = dict(labels.metadata[mode])
            for k, cells in columns.items():
                if k != key_column and names[k]:
                    numbers = NumberParser(decimal, get_default_decimal(delimiter))
                    cells = [cells[index] if index >= 0 else "" for index in indices]
                    variables[names[k]] = _parse_column(
                        names[k], cells, numbers, DateParser(date_order)
                    )
            if absent := [labels.get_row_label(mode, i) for i, k in enumerate(indices) if k < 0]:
                warnings.warn(f"{path} has no row for {format_items(absent)}", stacklevel=3)
            labels = labels.replace_metadata(mode, variables)
    return labels


def _split_long_table(labels: Labels, header: Row, rows: list[Row]) -> list[tuple[Row, list[Row]]]:
    """Return a sample sheet for each mode that has metadata, or none if the table is not long.

    A long table has a column for two or more modes, in which labels repeat. Each other column
    belongs to the first mode within whose labels it is constant.
    """
    folded = [*map(fold_name, header)]
    keys = [folded.index(fold_name(dim)) for dim in labels.dims if dim and fold_name(dim) in folded]
    rows = [[*map(normalize_label, row)] for row in rows]
    rows = [row for row in rows if all(row[key] for key in keys)]
    if len(keys) < 2 or any(len({row[key] for row in rows}) == len(rows) for key in keys):
        return []
    sheets, remaining = [], [k for k, name in enumerate(header) if name and k not in keys]
    for key in keys:
        by_label = {row[key]: row for row in rows}
        selected = [k for k in remaining if all(row[k] == by_label[row[key]][k] for row in rows)]
        remaining = [k for k in remaining if k not in selected]
        if selected:
            names, *sheet = ([r[k] for k in (key, *selected)] for r in (header, *by_label.values()))
            sheets.append((names, sheet))
    if not sheets:
        raise ValueError(
            "none of its columns has one value per label of "
            f"{format_items([header[key] for key in keys])}, so it holds no metadata"
        )
    return sheets


def _read_sheet(path: Path, encoding: str | None) -> tuple[Row, list[Row], str]:
    """Return the header, the rows below it at the same width, and the delimiter."""
    rows, delimiter = max(_split_sheet(path, encoding), key=_score_split, default=([], ""))
    width = max(map(len, rows), default=0)
    # A title or a row of group names has fewer cells, or gaps. The first name may be blank.
    is_header = (len(row) > max(width // 2, 1) and all(row[1:]) for row in rows[:MAX_TITLE_ROWS])
    index = next(compress(count(), is_header), 0)
    if len(rows) < index + 2:
        raise ValueError("a sample sheet needs a header, and a row for each sample")
    header, *rows = (row + [""] * (width - len(row)) for row in rows[index:])
    header = [*map(normalize_label, header)]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"it has several columns named {repeated[0]!r}; rename one")
    return header, rows, delimiter


def _split_sheet(path: Path, encoding: str | None) -> Iterator[tuple[list[Row], str]]:
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        yield [*filter(None, map(trim_row, read_only_sheet(path)))], ""
        return
    text = b"".join(iterate_file_blocks(path, encoding)).decode()
    for delimiter in DELIMITERS:
        with suppress(ValueError, csv.Error):
            yield [*filter(None, map(trim_row, split_rows(text, delimiter)))], delimiter


def _score_split(split: tuple[list[Row], str]) -> tuple[int, bool]:
    """Count the rows with several cells. A comma or a space also occurs within cells."""
    rows, delimiter = split
    return sum(len(row) > 1 for row in rows) // (1 + (delimiter == " ")), delimiter not in ", "


def _match_rows(
    labels: Labels, shape: Sequence[int], header: Row, columns: dict[int, Row]
) -> tuple[int, int | None, list[int]]:
    """Return the mode, the column with its labels, and each label's row or -1."""
    keys = {k: [*map(_to_key, cells)] for k, cells in columns.items()}
    candidates = []
    for mode, coords in enumerate(labels.coords):
        names = [] if coords is None else [*map(_to_key, decode_labels(coords).astype(str))]
        for k, cells in keys.items():
            fraction = len({*names} & {*cells}) / shape[mode]
            is_named = fold_name(header[k]) == fold_name(labels.dims[mode] or "")
            if fraction >= 0.5 or (fraction and is_named):
                candidates.append(((is_named, fraction, -mode, -k), mode, k, names))
    if not candidates:
        if labels.coords[0] is None and len(columns[0]) == shape[0]:
            return 0, None, [*range(shape[0])]
        expected = labels.coords[0]
        raise ValueError(
            f"none of its columns holds the labels of a mode; {labels.get_mode_name(0)} has "
            + (f"{shape[0]} unlabelled rows" if expected is None else format_items(expected))
        )
    _, mode, k, names = max(candidates)
    counts = Counter(keys[k])
    if len({*names}) < len(names):  # Only their letter case or suffix tells some labels apart.
        names, keys[k] = (
            [str(labels.get_row_label(mode, i)) for i in range(shape[mode])],
            columns[k],
        )
        counts = Counter(keys[k])
    if repeated := [name for name in names if counts[name] > 1]:
        raise ValueError(f"it has several rows for {format_items(repeated)}; keep one of each")
    rows = {key: index for index, key in enumerate(keys[k])}
    return mode, k, [rows.get(name, -1) for name in names]


def _to_key(label: str) -> str:
    return _LABEL_SUFFIX.sub("", fold_name(label))


def _parse_column(name: str, cells: Row, numbers: NumberParser, dates: DateParser) -> HostArray:
    """Return numbers or dates if the cells are those, and otherwise text."""
    present = [cell for cell in cells if normalize_cell(cell) not in MISSING_TOKENS]
    texts = [cell for cell in present if not is_number(cell)]
    if len(texts) < len(present) / 4:
        if texts:
            message = (
                f"{name}: {format_items([*map(repr, texts)])} among its numbers is read as missing"
            )
            warnings.warn(message, stacklevel=4)
        return numbers.parse_cells([cell if is_number(cell) else "" for cell in cells])
    if present and all(map(is_date, present)):
        return dates.parse_cells(cells)
    # "None" and "-" are common names of a control group.
    texts = ["" if text in ("NA", "N/A", "#N/A") else text for text in map(normalize_label, cells)]
    if len({*map(fold_name, texts)}) < len({*texts}):
        warnings.warn(f"{name}: values that differ in letter case are kept apart", stacklevel=4)
    return np.array(texts)
