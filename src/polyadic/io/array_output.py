"""Writing a whole labelled array, as an array file or as a table."""

import csv
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from polyadic.io.atomic import replace_atomically, validate_output_path
from polyadic.io.contents import FileArray
from polyadic.io.cubes import create_cube, list_output_files
from polyadic.io.encoding import Encoding
from polyadic.io.export import (
    IMAGE_SUFFIXES,
    escape_formula,
    escape_netcdf_names,
    format_row_labels,
    write_netcdf,
)

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_ANY_ORDER_SUFFIXES = (*_DELIMITERS, ".nc", ".npz", ".npy", ".mat")


def validate_array_outputs(paths: list[Path], order: int, *inputs: Path) -> None:
    """Raise an error unless an array with ``order`` modes can be written to each of ``paths``."""
    suffixes, files = _ANY_ORDER_SUFFIXES + IMAGE_SUFFIXES * (order == 3), list[Path]()
    for path in paths:
        if (suffix := path.suffix.lower()) not in suffixes:
            raise ValueError(
                f"cannot write an array with {order} modes to {path}: "
                f"end the name in {', '.join(suffixes)}"
            )
        for file in list_output_files(path) if suffix in IMAGE_SUFFIXES else [path]:
            validate_output_path(file, *inputs)
            if file.resolve() in files:
                raise ValueError(f"{file} would be written twice; give each output a distinct name")
            files.append(file.resolve())


def write_array(path: Path, array: FileArray, *, is_wide: bool) -> None:
    """Write the floating-point values and the labels of ``array``, atomically.

    A table has a row per cell or, if ``is_wide``, a column for each index of the last mode.
    """
    suffix = path.suffix.lower()
    # MATLAB stores the real and the imaginary parts apart, so they cannot be memory-mapped.
    is_complex_matlab = suffix == ".mat" and np.iscomplexobj(array.data)
    if suffix not in (*_DELIMITERS, ".nc", ".npz") and not is_complex_matlab:
        source = replace(array, stored=array.data, encoding=Encoding())
        if suffix == ".mat" and not array.is_georeferenced:  # Keeps the last mode's own name.
            source = replace(source, format="MATLAB")
        with create_cube(path, source, array.ndim - 1, is_residual=True) as writer:
            writer.stored[...] = array.data
        return
    with replace_atomically(path) as temporary_path:
        if suffix == ".nc":
            _write_netcdf(temporary_path, array)
        elif suffix == ".npz":
            with temporary_path.open("wb") as file:
                np.savez(file, allow_pickle=False, **_get_variables(array))
        elif is_complex_matlab:
            from polyadic.io.formats.matlab import write_variables

            write_variables(temporary_path, _get_variables(array))
        else:  # Excel needs the byte-order mark to recognise UTF-8.
            with temporary_path.open("w", encoding="utf-8-sig", newline="") as file:
                rows = _iterate_table_rows(array, is_wide)
                csv.writer(file, delimiter=_DELIMITERS[suffix]).writerows(rows)


def _write_netcdf(path: Path, array: FileArray) -> None:
    from polyadic.io.labelled import to_data_array

    name = (array.name or "data").rpartition("/")[2]
    attrs = {k: v for k, v in array.attrs.items() if k in ("units", "long_name", "standard_name")}
    labelled = FileArray(array.data, escape_netcdf_names(array.labels), name, attrs=attrs)
    write_netcdf(to_data_array(labelled).to_dataset(), path)


def _get_variables(array: FileArray) -> dict[str, Any]:
    labels = array.labels
    vectors: dict[str, Any] = {
        labels.dims[mode] or f"mode_{mode}": rows
        for mode, rows in enumerate(labels.coords)
        if rows is not None
    }
    return vectors | {array.name or "data": array.data}


def _iterate_table_rows(array: FileArray, is_wide: bool) -> Iterator[list[Any]]:
    labels = [
        [escape_formula(label) for label in format_row_labels(array.labels, mode, size).tolist()]
        for mode, size in enumerate(array.shape)
    ]
    columns, cells = (
        labels.pop() if is_wide else [escape_formula(array.name or "value")],
        array.data,
    )
    if np.iscomplexobj(cells):
        columns = [f"{column}_{part}" for column in columns for part in ("real", "imag")]
        cells = np.stack([cells.real, cells.imag], axis=-1)
    names = [array.labels.dims[mode] or f"mode_{mode}" for mode in range(len(labels))]
    yield [*map(escape_formula, names), *columns]
    for key, values in zip(product(*labels), cells.reshape(-1, len(columns)), strict=True):
        yield [*key, *(str(value).removesuffix(".0") for value in values)]
