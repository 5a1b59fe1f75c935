"""The cells of a spreadsheet, as text."""

import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import reduce
from pathlib import Path
from typing import Any

from polyadic.checks import require_memory
from polyadic.io.optional_imports import import_extra
from polyadic.io.tables.delimited import Row
from polyadic.io.tables.text import format_excerpt

#: The text of cells, by row index and column index.
type Cells = dict[tuple[int, int], str]

#: The end of a formula in a worksheet's XML, with its cached value if it has one.
_FORMULA_END = re.compile(
    rb"</?(?:\w+:)?f(?:>|\s[^<>]*/>)\s*<(?:(?:\w+:)?v>([^<]*)|(?:\w+:)?v ?/|/(?:\w+:)?c>)"
)
_LAST_DECLARED_CELL = re.compile(rb'dimension ref="\w+:([A-Z]+)(\d+)"')
_FILLED_CELL = re.compile(rb'c r="([A-Z]+)(\d+)"[^<>]*(?<!/)>')
_RECALCULATION_FLAG = re.compile(rb'fullCalcOnLoad="(?:1|true)"')
_ZERO_PADDED_FORMAT = re.compile(rb'formatCode="00+"')


class _FloatText(str):
    """The text of a numeric cell, whose point can only be a decimal point."""


class _UncalculatedText(str):
    """The address of a formula cell that has no cached value."""


def read_sheets(path: Path, sheet: str | None = None) -> dict[str, list[Row]]:
    """Return the rows of the named sheet, or of each one that is not empty.

    Pass the cells that are used to `validate_formulas`.
    """
    calamine = import_extra("python_calamine", "reading spreadsheets")
    is_uncalculated, is_zero_padded = _inspect_workbook(path)
    sheets: dict[str, list[Row]] = {}
    with calamine.CalamineWorkbook.from_path(str(path)) as book:
        if sheet is not None and sheet not in book.sheet_names:
            raise ValueError(f"it has no sheet {sheet!r}, only {book.sheet_names}")
        for name in book.sheet_names if sheet is None else [sheet]:
            cells = book.get_sheet_by_name(name, load_merged_cells=False)
            rows = [[*map(_format_cell, row)] for row in cells.to_python()]
            if is_uncalculated or is_zero_padded:
                overrides = dict(_iterate_overrides(path, name, is_uncalculated))
                rows = _replace_cells(rows, cells.start, overrides) if overrides else rows
            sheets |= {name: rows} if rows else {}
    return sheets


def read_only_sheet(path: Path, sheet: str | None = None) -> list[Row]:
    """Return the rows of the named sheet, or of the only one that is not empty."""
    rows = select_only_sheet(read_sheets(path, sheet))
    validate_formulas(cell for row in rows for cell in row)
    return rows


def select_only_sheet[Content](sheets: dict[str, Content]) -> Content:
    """Return the only value of ``sheets``, or name the option that selects one."""
    if len(sheets) != 1:
        raise ValueError(
            f"it must have one sheet with the table, not {len(sheets)}: {[*sheets]}; "
            "choose one with --variable (sheet= in read_events, variable= in read)"
        )
    return next(iter(sheets.values()))


def validate_formulas(cells: Iterable[str]) -> None:
    """Raise ValueError if one of ``cells`` is a formula that has no cached value."""
    if address := next((cell for cell in cells if isinstance(cell, _UncalculatedText)), None):
        raise ValueError(
            f"the formula in cell {format_excerpt(address)} has never been calculated; open the "
            "file in a spreadsheet program and save it, or write values instead of formulas"
        )


def remove_decimal_point(cell: str) -> str:
    """Format a sheet's number 1.234 as 1234e-3, which is the same under either decimal mark."""
    if not isinstance(cell, _FloatText):
        return cell
    sign, digits, exponent = Decimal(cell).as_tuple()
    return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"


def _format_cell(cell: Any) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return str(int(cell)) if cell.is_integer() else _FloatText(cell)


def _inspect_workbook(path: Path) -> tuple[bool, bool]:
    """Return whether an .xlsx file has only uncalculated formulas, and a format such as ``000``.

    Calamine reports neither, and openpyxl is too slow to run on every file.
    """
    if path.suffix.lower() not in (".xlsx", ".xlsm") or not zipfile.is_zipfile(path):
        return False, False
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist() if ".xml" in member.filename)
        require_memory(4 * size, "reading it", "save the table as CSV or Parquet")

        def read_members(prefix: str) -> Iterator[bytes]:
            return (archive.read(name) for name in archive.namelist() if name.startswith(prefix))

        is_zero_padded = any(map(_ZERO_PADDED_FORMAT.search, read_members("xl/styles")))
        # Libraries that cannot calculate set this flag, and cache no value or a zero.
        is_flagged = any(map(_RECALCULATION_FLAG.search, read_members("xl/workbook")))
        placeholders, are_cached = {None, b"", b"0"} if is_flagged else {None}, []
        for xml in read_members("xl/worksheets/"):
            _validate_extent(xml)
            if b"f>" in xml and _FORMULA_END.search(xml):
                values = (match[1] for match in _FORMULA_END.finditer(xml))
                # The type "str" marks cached text, which may be empty.
                are_cached.append(b't="str"' in xml or not placeholders.issuperset(values))
    return bool(are_cached) and not any(are_cached), is_zero_padded


def _validate_extent(xml: bytes) -> None:
    """Refuse a sheet whose cells span more than fits in memory; calamine would abort."""

    def count_cells(addresses: list[tuple[bytes, bytes]]) -> int:
        letters = max((column for column, _ in addresses), key=lambda name: (len(name), name))
        width = reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0)
        return width * max(int(row) for _, row in addresses)

    declared = _LAST_DECLARED_CELL.findall(xml[:4096])
    # The declared range also covers empty cells that only have a format.
    if declared and count_cells(declared) > len(xml) and (filled := _FILLED_CELL.findall(xml)):
        require_memory(40 * count_cells(filled), "reading it", "delete cells far from the table")


def _iterate_overrides(
    path: Path, name: str, is_uncalculated: bool
) -> Iterator[tuple[tuple[int, int], str]]:
    """Yield the indices and text of a sheet's uncalculated formulas and zero-padded integers."""
    openpyxl = import_extra("openpyxl", "reading a spreadsheet's formulas and number formats")
    with path.open("rb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):
        book = openpyxl.load_workbook(file, read_only=True, data_only=not is_uncalculated)
        for sheet in (sheet for sheet in book.worksheets if sheet.title == name):
            sheet.reset_dimensions()  # Some writers declare too few rows.
            for cell in (cell for row in sheet.iter_rows() for cell in row):
                if cell.data_type == "f":
                    yield (cell.row - 1, cell.column - 1), _UncalculatedText(cell.coordinate)
                elif type(cell.value) in (int, float) and not cell.number_format.strip("0"):
                    text = _format_cell(cell.value)
                    if text.isdigit():
                        yield (cell.row - 1, cell.column - 1), text.zfill(len(cell.number_format))


def _replace_cells(rows: list[Row], start: tuple[int, int] | None, overrides: Cells) -> list[Row]:
    """Return ``rows``, which begin at the cell ``start``, extended to hold ``overrides``."""
    top, left = start or (0, 0)
    cells = {(i, j): cell for i, row in enumerate(rows, top) for j, cell in enumerate(row, left)}
    cells |= overrides
    row_range, column_range = (range(min(k), max(k) + 1) for k in zip(*cells, strict=True))
    require_memory(8 * len(row_range) * len(column_range), "reading it", "remove stray cells")
    return [[cells.get((i, j), "") for j in column_range] for i in row_range]
