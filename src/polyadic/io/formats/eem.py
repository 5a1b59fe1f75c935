"""One file from a spectrofluorometer: excitation-emission matrices, or absorbance spectra."""

import re
from collections import Counter
from itertools import chain, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polyadic.fluorescence.grids import are_wavelengths, interpolate_axis
from polyadic.io.contents import format_option
from polyadic.io.files import SPREADSHEET_SUFFIXES
from polyadic.io.formats.samples import read_rows
from polyadic.io.tables.arrow import create_text_column
from polyadic.io.tables.delimited import MAX_TITLE_ROWS, Row, split_rows, trim_row
from polyadic.io.tables.matrix import detect_delimiter, has_numbers, parse_matrix
from polyadic.io.tables.numbers import NumberParser, get_default_decimal, is_number
from polyadic.io.tables.template import MatrixTemplate
from polyadic.io.tables.text import normalize_label, read_text
from polyadic.kernels.arrays import HostArray

#: A Cary Eclipse names each pair of columns after the sample and the excitation wavelength.
_CARY_HEADER = re.compile(r"(.*)[_ ]EX[_ ](\d+(?:[.,]\d+)?)\s*", re.IGNORECASE)
#: A wavelength as a label: 250, "250 nm", "Ex 250", or "X250" as R writes it.
_WAVELENGTH_LABEL = re.compile(r"(?:e[xm][a-z]*|x)?[\W_]*(\d[\d.,e+-]*)\s*(?:nm)?", re.IGNORECASE)
#: In nm. Cells this close to the diagonal hold Rayleigh scatter on both of its sides.
_DIAGONAL_WIDTH = 20
#: The orientation follows the intensities if they differ by this many standard errors.
_MIN_ORIENTATION_SCORE = 4


class Scan(NamedTuple):
    """An EEM or a spectrum. ``name`` is None unless its file has one for each of several."""

    name: str | None
    values: HostArray
    axes: tuple[HostArray, ...]


class Export(NamedTuple):
    """The scans of a file, with rows and columns as they are stored."""

    scans: list[Scan]
    template: MatrixTemplate | None = None
    has_emission_rows: bool = False


def read_export(file: Path, decimal: str | None, encoding: str | None) -> Export:
    """Parse a file. It has no scans if it holds notes or a sample sheet."""
    if file.suffix.lower() in SPREADSHEET_SUFFIXES:
        rows, delimiter = read_rows(file, encoding)
    else:
        text = read_text(file, encoding)
        lines = text.splitlines()
        # Most lines of an instrument's file may be its log.
        data_lines = [line for line in lines if line.lstrip(' \t,;"')[:3].isdecimal()]
        if len(data_lines) < 2:
            return Export([])
        rows = split_rows(text, delimiter := detect_delimiter(data_lines))
    numbers = NumberParser(decimal, get_default_decimal(delimiter))
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        if len(row) > 2 and _CARY_HEADER.fullmatch(row[0]) and _CARY_HEADER.fullmatch(row[2]):
            return Export(_parse_cary(row, rows[index + 1 :], numbers), has_emission_rows=True)
    data_rows = [trim_row(row) for row in rows if has_numbers(row) and _is_wavelength(row[0])]
    cells = [cell for row in data_rows[:20] for cell in row[1:] if cell]
    if len(data_rows) < 2 or sum(map(is_number, cells)) < 0.75 * len(cells):
        return Export([])
    if max(map(len, data_rows)) == 2:
        wavelengths, values = _parse_rows(data_rows, 2, numbers).T
        if len(np.unique(wavelengths)) <= len(wavelengths) / 2:
            raise ValueError("its scans have no excitation wavelengths; export it as a matrix")
        return Export([Scan(None, values, (wavelengths,))] if are_wavelengths(wavelengths) else [])
    values, row_labels, (_, *names) = parse_matrix(rows, numbers, is_aligned=delimiter == " ")
    axes = [_parse_wavelengths(labels) for labels in (row_labels, names)]
    if axes[0] is None:
        raise ValueError("its first column must hold wavelengths in nm, each used once")
    if axes[1] is not None:
        template = MatrixTemplate.from_file(file, row_labels, names, delimiter, numbers.get_mark())
        return Export([Scan(None, values, (axes[0], axes[1]))], template)
    if 2 * sum(map(is_number, names)) > len(names):
        raise ValueError("its first row must hold wavelengths in nm, each used once")
    columns = dict(zip(map(normalize_label, names), values.T, strict=True))
    if "Abs" in columns:  # An Aqualog writes its detectors' signals beside the absorbance.
        return Export([Scan(None, columns["Abs"], (axes[0],))])
    return Export([Scan(name, column, (axes[0],)) for name, column in columns.items()])


def sort_wavelengths(scan: Scan) -> Scan:
    """Return ``scan`` with every axis ascending."""
    values, axes = scan.values, list(scan.axes)
    for mode, axis in enumerate(axes):
        if (axis[1:] < axis[:-1]).any():
            values, axes[mode] = values.take(axis.argsort(), mode), np.sort(axis)
    return Scan(scan.name, values, tuple(axes))


def detect_emission_rows(scan: Scan) -> bool:
    """Return whether the rows are emission, which lies at longer wavelengths than excitation."""
    rows, columns = scan.axes
    differences = np.sign([rows.min() - columns.min(), rows.max() - columns.max()])
    shift, is_finite = rows[:, None] - columns, np.isfinite(scan.values)
    sides = [scan.values[is_finite & (sign * shift > _DIAGONAL_WIDTH)] for sign in (1, -1)]
    sizes = np.array([side.size for side in sides])
    if sizes.min() <= 0.2 * sizes.max() > 0:
        return bool(sizes[0] > sizes[1])
    if sizes.all():
        contrast = sides[0].mean() - sides[1].mean()
        if contrast**2 > _MIN_ORIENTATION_SCORE**2 * sum(s.var() / s.size for s in sides):
            return bool(contrast > 0)
    if not differences.sum():
        raise ValueError(
            "neither its wavelengths nor its intensities show which axis is emission; set "
            f"{format_option('rows')} to emission or excitation"
        )
    return bool(differences.sum() > 0)


def _parse_cary(header: Row, rows: list[Row], numbers: NumberParser) -> list[Scan]:
    """Parse pairs of columns, emission wavelength and intensity, for one or more samples."""
    width = 2 * ((len(trim_row(header)) + 1) // 2)
    # The second row has units, and a log follows the data.
    body = (row for row in rows[1:] if any(row))
    table = _parse_rows([*takewhile(lambda row: any(map(is_number, row)), body)], width, numbers)
    samples: dict[str, dict[float, Scan]] = {}
    counts = Counter[tuple[str, float]]()
    for cell, emission, values in zip(header[::2], table.T[::2], table.T[1::2], strict=False):
        if not (match := _CARY_HEADER.fullmatch(cell)):
            raise ValueError(f"the column {cell!r} is not a scan of an EEM; remove it")
        name, excitation = key = normalize_label(match[1]), float(match[2].replace(",", "."))
        counts[key] += 1
        is_measured = np.isfinite(emission)
        if not are_wavelengths(emission[is_measured]):
            raise ValueError(f"the column {cell!r} must hold wavelengths in nm, each used once")
        scan = sort_wavelengths(Scan(None, values[is_measured], (emission[is_measured],)))
        name += f" ({counts[key]})" if counts[key] > 1 else ""
        samples.setdefault(name, {})[excitation] = scan
    scans = []
    for name, columns in samples.items():
        grid = max((column.axes[0] for column in columns.values()), key=len)
        matrix = np.array([interpolate_axis(c.values, c.axes[0], grid) for c in columns.values()])
        scans.append(
            Scan(name if len(samples) > 1 else None, matrix.T, (grid, np.array([*columns])))
        )
    return scans


def _parse_rows(rows: list[Row], width: int, numbers: NumberParser) -> HostArray:
    cells = list(chain.from_iterable(row[:width] + [""] * (width - len(row)) for row in rows))
    return numbers.parse_column(create_text_column(cells)).reshape(len(rows), width)


def _is_wavelength(label: str) -> bool:
    return bool(_WAVELENGTH_LABEL.fullmatch(label.strip()))


def _parse_wavelengths(labels: Row) -> HostArray | None:
    matches = [_WAVELENGTH_LABEL.fullmatch(label.strip()) for label in labels]
    texts = [match[1] for match in matches if match and is_number(match[1])]
    # No wavelength has a thousands separator, so either mark is a decimal one.
    wavelengths = np.array([float(text.replace(",", ".")) for text in texts])
    return wavelengths if len(texts) == len(labels) and are_wavelengths(wavelengths) else None
