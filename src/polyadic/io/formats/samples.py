"""A directory with one labelled matrix per sample, as spectrometers export them."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polyadic.io.contents import FileArray
from polyadic.io.errors import translate_read_errors
from polyadic.io.files import SPREADSHEET_SUFFIXES, TABLE_SUFFIXES, is_zarr
from polyadic.io.tables.delimited import Row, split_rows
from polyadic.io.tables.matrix import (
    Axis,
    detect_delimiter,
    find_matrix_header,
    has_numbers,
    is_monotonic,
    parse_labels,
    parse_matrix,
    validate_labels,
)
from polyadic.io.tables.numbers import NumberParser, get_default_decimal, is_number
from polyadic.io.tables.spreadsheets import read_only_sheet, remove_decimal_point
from polyadic.io.tables.template import MatrixTemplate, read_similar_files
from polyadic.io.tables.text import (
    fold_name,
    get_natural_key,
    normalize_label,
    read_text,
)
from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels

#: The row labels and the column labels.
type Grid = tuple[Axis, ...]
_PARAFAC2_ADVICE = "use fit --model parafac2 (fit_parafac2 in Python)"


class _Sample(NamedTuple):
    values: HostArray
    grid: Grid
    template: MatrixTemplate | None = None


def read_samples(path: Path, decimal: str | None = None, encoding: str | None = None) -> FileArray:
    """Stack the matrices as samples x rows x columns, in the natural order of their names.

    Rows and columns are matched by their labels, in any order and letter case.
    """
    files, main_files = _list_files(path)
    read_file = partial(_read_file, decimal=decimal, encoding=encoding)
    try:
        return _stack_samples(
            files, main_files, _read_files(main_files, decimal, encoding), read_file
        )
    except ValueError:
        has_row_labels = True
        with suppress(ValueError):
            has_row_labels = not _lacks_row_labels(main_files, encoding)
        if has_row_labels:
            raise
    read_file = partial(read_file, has_row_labels=False)
    return _stack_samples(files, main_files, map(read_file, main_files), read_file)


def _stack_samples(
    files: list[Path],
    main_files: list[Path],
    contents: Iterable[_Sample],
    read_file: Callable[[Path], _Sample],
) -> FileArray:
    """Stack the ``contents`` of ``main_files``, and any of the other ``files`` on their grid."""
    samples = dict(zip(main_files, contents, strict=True))
    grid = Counter(sample.grid for sample in samples.values()).most_common(1)[0][0]
    reference = next(file for file, sample in samples.items() if sample.grid == grid)
    matrices = {f.stem: _reindex_sample(samples[f], grid, f, reference) for f in main_files}
    skipped_names = []
    for file in (file for file in files if file not in samples):
        with suppress(ValueError):  # A file of another type may be a sample, a copy or a note.
            if file.stem not in matrices:
                sample = read_file(file)
                matrices[file.stem] = _reindex_sample(sample, grid, file, reference)
                continue
        skipped_names.append(file.name)
    if skipped_names:
        warnings.warn(
            f"left out {skipped_names}: not further samples on the grid of {reference.name}",
            stacklevel=2,
        )
    stems = list(dict.fromkeys(file.stem for file in files if file.stem in matrices))
    coords = (np.array([*map(normalize_label, stems)]), *map(np.array, grid))
    values = np.array([matrices[stem] for stem in stems])
    return FileArray(values, Labels(("sample", "row", "column"), coords))


def is_sample_directory(path: Path) -> bool:
    """Return whether ``path`` is a directory other than a Zarr store."""
    return path.expanduser().is_dir() and not is_zarr(path.expanduser())


def read_ragged_samples(
    path: Path, decimal: str | None = None, encoding: str | None = None
) -> dict[str, FileArray]:
    """Return each matrix by name, on its own grid. Labels take their first spelling."""
    files, main_files = _list_files(path.expanduser())
    read_file = partial(_read_file, decimal=decimal, encoding=encoding)
    if _lacks_row_labels(main_files, encoding):
        read_file = partial(read_file, has_row_labels=False)
    samples = {file.stem: read_file(file) for file in main_files}
    skipped_names = []
    for file in sorted({*files} - {*main_files}):
        with suppress(ValueError):  # A file of another type may be a sample, a copy or a note.
            if file.stem not in samples:
                samples[file.stem] = read_file(file)
                continue
        skipped_names.append(file.name)
    if skipped_names:
        warnings.warn(f"left out {skipped_names}: not further samples", stacklevel=2)
    spellings: tuple[dict[float | str, float | str], ...] = ({}, {})
    matrices = {}
    for stem in dict.fromkeys(file.stem for file in files if file.stem in samples):
        coords = tuple(
            np.array([known.setdefault(key, axis[k]) for key, k in _index_labels(axis).items()])
            for known, axis in zip(spellings, samples[stem].grid, strict=True)
        )
        labels = Labels(("row", "column"), coords)
        matrices[str(normalize_label(stem))] = FileArray(samples[stem].values, labels)
    return matrices


def _lacks_row_labels(files: list[Path], encoding: str | None) -> bool:
    """Return whether a first column has a name, and numbers in no order, which are values."""
    for file in files:
        with translate_read_errors(file.name):
            rows, delimiter = read_rows(file, encoding)
            index, (corner, *_) = find_matrix_header(rows)
            if not corner or is_number(corner):
                return False
            cells = tuple(row[0] for row in rows[index + 1 :] if row and is_number(row[0]))
            numbers = parse_labels(cells, get_default_decimal(delimiter))
            if not numbers or isinstance(numbers[0], str):
                return False
            if not is_monotonic(numbers):
                if len({*numbers}) == len(numbers) and not np.mod(numbers, 1).any():
                    raise ValueError(
                        f"its first column, {corner!r}, could hold IDs or values; sort the rows by "
                        "it if it holds IDs, or else add a first column of row labels"
                    )
                return True
    return False


def _list_files(path: Path) -> tuple[list[Path], list[Path]]:
    """Return a directory's tables in natural order, and those with the most common suffix."""
    files = [
        file
        for file in path.iterdir()
        if file.suffix.lower() in TABLE_SUFFIXES
        and file.is_file()
        and not file.name.startswith((".", "~$"))
    ]
    if not files:
        raise ValueError(
            f"the directory has no matrices in files ending in {', '.join(TABLE_SUFFIXES)}; "
            "for fluorescence scans in subdirectories, use polyadic eem (read_eems in Python)"
        )
    files.sort(key=lambda file: (get_natural_key(file.stem.casefold()), file.name))
    suffix = Counter(file.suffix.lower() for file in files).most_common(1)[0][0]
    return files, [file for file in files if file.suffix.lower() == suffix]


def read_sample(path: Path, decimal: str | None = None, encoding: str | None = None) -> FileArray:
    """Read one labelled matrix."""
    values, grid, _ = _parse_file(path, decimal, encoding)
    return FileArray(values, Labels(("row", "column"), tuple(map(np.array, grid))))


def _read_files(files: list[Path], decimal: str | None, encoding: str | None) -> Iterator[_Sample]:
    """Parse the first file in full, and the others only if they do not match its template."""
    yield (first := _read_file(files[0], decimal, encoding))
    read_file = partial(_read_file, decimal=decimal, encoding=encoding)
    for sample in read_similar_files(files[1:], first.template, read_file):
        yield sample if isinstance(sample, _Sample) else _Sample(sample, first.grid)


def _read_file(
    file: Path, decimal: str | None, encoding: str | None, has_row_labels: bool = True
) -> _Sample:
    with translate_read_errors(file.name):
        return _parse_file(file, decimal, encoding, has_row_labels)


def read_rows(file: Path, encoding: str | None) -> tuple[list[Row], str]:
    """Return the cells of a matrix file, and its delimiter, which is empty for a spreadsheet."""
    if file.suffix.lower() in SPREADSHEET_SUFFIXES:
        sheet = read_only_sheet(file)
        return [[row[0], *map(remove_decimal_point, row[1:])] for row in sheet], ""
    text = read_text(file, encoding)
    delimiter = detect_delimiter(text.splitlines())
    return split_rows(text, delimiter), delimiter


def _parse_file(
    file: Path, decimal: str | None, encoding: str | None, has_row_labels: bool = True
) -> _Sample:
    rows, delimiter = read_rows(file, encoding)
    if not has_row_labels:
        header, *body = rows[find_matrix_header(rows)[0] :]
        body = [row for row in body if has_numbers(["", *row])]
        rows = [
            ["", *header],
            *([str(k), *map(remove_decimal_point, r)] for k, r in enumerate(body)),
        ]
    numbers = NumberParser(decimal, get_default_decimal(delimiter))
    values, row_labels, (corner, *names) = parse_matrix(rows, numbers, is_aligned=delimiter == " ")
    mark = numbers.get_mark()
    grid = (parse_labels(tuple(row_labels), mark), parse_labels(tuple(names), mark))
    validate_labels(grid[0], values, corner)
    validate_labels(grid[1], values.T, corner)
    return _Sample(values, grid, MatrixTemplate.from_file(file, row_labels, names, delimiter, mark))


def _index_labels(labels: Axis) -> dict[float | str, int]:
    """Map each label to its index. Letter case is ignored unless that would merge labels."""
    keys = [fold_name(label) if isinstance(label, str) else label for label in labels]
    return {key: index for index, key in enumerate(keys if len({*keys}) == len(keys) else labels)}


def _reindex_sample(sample: _Sample, grid: Grid, file: Path, reference: Path) -> HostArray:
    """Return the values of ``file`` in the order of ``grid``, the labels of ``reference``."""
    if sample.grid == grid:
        return sample.values
    actual, expected = ([*map(_index_labels, axes)] for axes in (sample.grid, grid))
    for name, own, other in zip(("row", "column"), actual, expected, strict=True):
        if own.keys() == other.keys():
            continue
        if [*map(set, actual)] == [*map(set, expected[::-1])]:
            cause = "is transposed: its rows are the columns of"
        elif len(own) != len(other):
            cause = f"is on another grid: it has {len(own)} {name}s, against {len(other)} in"
        else:
            extra, absent = (
                next(k for k in a if k not in b) for a, b in ((own, other), (other, own))
            )
            cause = f"is on another grid: it has the {name} {extra!r} in place of {absent!r} in"
        is_ragged = any(a.keys() == b.keys() for a, b in zip(actual, expected, strict=True))
        advice = f"; if each sample has its own {name}s, {_PARAFAC2_ADVICE}" if is_ragged else ""
        raise ValueError(f"{file.name} {cause} {reference.name}{advice}")
    return sample.values[np.ix_(*([actual[k][key] for key in expected[k]] for k in (0, 1)))]
