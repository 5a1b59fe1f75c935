"""Export of a host model to CSV, MATLAB, NetCDF, OpenFluor, GeoTIFF, ENVI and xarray."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from polyadic.io.atomic import replace_atomically
from polyadic.io.formats.openfluor import write_openfluor
from polyadic.io.optional_imports import import_extra
from polyadic.kernels.arrays import HostArray
from polyadic.model.cp_model import CPModel
from polyadic.model.label_arrays import decode_labels, find_present_values
from polyadic.model.labels import Labels
from polyadic.model.tables import name_columns

if TYPE_CHECKING:
    import xarray

IMAGE_SUFFIXES = (".tif", ".tiff", ".hdr", ".img")
#: Text that a spreadsheet would evaluate as a formula; a signed number is not one.
_FORMULA = re.compile(r"[\t\r]|\s*[=@+-](?<![+-](?=[0-9.]+\Z))")
#: HDF5 reads "/" and "." as paths, and NetCDF forbids control characters and a trailing space.
_INVALID_NETCDF_CHARACTER = re.compile(r"[/\x00-\x1f\x7f]|\A\.| \Z")


def export_model(model: CPModel, path: str | os.PathLike[str]) -> None:
    """Write the weights and labelled factors in the format that the suffix of ``path`` names."""
    if (suffix := validate_export_format(path)) in IMAGE_SUFFIXES:
        from polyadic.io.maps import write_maps

        columns = name_columns("component", model.factors[model.merge.mode if model.merge else 0])
        write_maps(Path(path).expanduser(), split_complex_columns(columns), model.merge)
        return
    with replace_atomically(path) as temporary_path:
        _WRITERS[suffix](model, temporary_path)


def validate_export_format(path: str | os.PathLike[str]) -> str:
    """Return the suffix of ``path``, or raise if there is no writer for it."""
    suffix = Path(path).suffix.lower()
    if suffix not in (*_WRITERS, *IMAGE_SUFFIXES):
        raise ValueError(
            f"cannot export to {path}: end the name in {', '.join(_WRITERS)}, or for maps in .tif "
            "or .hdr (or save as .npz)"
        )
    if suffix in (".tif", ".tiff"):
        import_extra("tifffile", "writing TIFF")
    return suffix


def split_complex_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``columns`` with each complex one as the two columns ``*_real`` and ``*_imag``."""
    result: dict[str, Any] = {}
    for name, values in columns.items():
        if np.iscomplexobj(values):
            result |= {f"{name}_real": np.real(values), f"{name}_imag": np.imag(values)}
        else:
            result[name] = values
    return result


def write_netcdf(dataset: xarray.Dataset, path: Path) -> None:
    """Write NetCDF-4 if its libraries are installed, and otherwise NetCDF-3."""
    # NetCDF has no complex type.
    for name in [str(name) for name, array in dataset.items() if np.iscomplexobj(array)]:
        dataset = dataset.assign(split_complex_columns({name: dataset[name]})).drop_vars(name)
    has_hdf5 = find_spec("h5py") and find_spec("h5netcdf")
    dataset.to_netcdf(path, engine="h5netcdf" if has_hdf5 else "scipy")


def to_xarray(model: CPModel) -> xarray.Dataset:
    """Return the dataset that `CPModel.to_xarray` describes."""
    return _create_dataset(model, model.labels.unmerge_modes())


def _create_dataset(model: CPModel, labels: Labels) -> xarray.Dataset:
    import xarray

    from polyadic.io.labelled import get_dimension_names, get_metadata_coords

    names = [f"factor_{mode}" for mode in range(len(model.factors))]
    dims = get_dimension_names(labels, ("component", "weights", "offset", "spread", *names))
    variables: dict[str, Any] = {"weights": ("component", model.weights.copy())}
    coords: dict[str, Any] = {"component": np.arange(model.rank)}
    merged_modes = model.merge.modes if model.merge else ()
    factor_dims: list[tuple[str, ...]] = [
        (dim,) for k, dim in enumerate(dims) if k not in merged_modes[1:]
    ]
    factors = [factor.copy() for factor in model.factors]
    attrs = [{"mode_name": model.labels.get_mode_name(mode)} for mode in range(len(factors))]
    if merge := model.merge:
        factor_dims[merge.mode] = tuple(dims[k] for k in merge.modes)
        factors[merge.mode] = merge.unmerge_rows(factors[merge.mode])
    for mode, name in enumerate(names):
        variables[name] = ((*factor_dims[mode], "component"), factors[mode], attrs[mode])
    for mode, (dim, zone) in enumerate(
        zip(dims, model.labels.unmerge_modes().time_zones, strict=True)
    ):
        if labels.coords[mode] is not None:
            coords[dim] = (dim, labels.get_zoned_coords(mode), {"time_zone": zone} if zone else {})
    for name, array in _get_preprocessing_arrays(model).items():
        if merge and array.shape[merge.mode] > 1:
            array = merge.unmerge_array(array)
        elif merge:
            array = np.expand_dims(array, merged_modes[1:])
        variables[name] = xarray.DataArray(array.copy(), dims=dims).squeeze()
    coords |= get_metadata_coords(labels, dims, [*variables, *coords])
    summary = {"relative_error": model.report.relative_error} if model.report else {}
    return xarray.Dataset(variables, coords, summary | _get_loss_fields(model))


def _write_netcdf(model: CPModel, path: Path) -> None:
    dataset = _create_dataset(model, escape_netcdf_names(model.labels.unmerge_modes()))
    if model.merge:
        from polyadic.io.maps import create_grid_coords

        if coords := create_grid_coords(model.merge):
            dataset = dataset.assign_coords(coords)
            dataset[f"factor_{model.merge.mode}"].attrs["grid_mapping"] = "spatial_ref"
    write_netcdf(dataset, path)


def escape_netcdf_names(labels: Labels) -> Labels:
    """Return labels that NetCDF can hold: with legal names, and with times in UTC."""
    dims = tuple(dim and _INVALID_NETCDF_CHARACTER.sub("_", dim) for dim in labels.dims)
    metadata: tuple[dict[str, HostArray], ...] = tuple({} for _ in dims)
    for escaped, variables in zip(metadata, labels.metadata, strict=True):
        for name, values in variables.items():
            # The attribute that lists a variable's coordinates separates them with spaces.
            name = re.sub(r"\s", "_", _INVALID_NETCDF_CHARACTER.sub("_", name))
            while name in escaped:
                name += "_"
            escaped[name] = values
    return replace(labels, dims=dims, time_zones=(), metadata=metadata)


def write_table(table: Any, path: str | os.PathLike[str]) -> None:
    """Write a DataFrame and its index as CSV."""
    import pandas

    table = pandas.DataFrame(split_complex_columns(dict(table.items())), table.index)
    header = [*table.index.names, *table]
    table = table.reset_index(allow_duplicates=True)
    cells = table.astype(object).where(table.notna(), None)
    with replace_atomically(path) as temporary_path:
        _write_rows(temporary_path, header, cells.itertuples(index=False, name=None))


def _flatten_merge(model: CPModel, base: int) -> CPModel:
    """Return a model whose merged mode is a plain one, with each row's labels as its metadata.

    Unlabelled rows count from ``base``. Rows with no data are NaN.
    """
    if (merge := model.merge) is None:
        return model
    labels, indices = model.labels.unmerge_modes(), np.indices(merge.shape, np.int32)
    variables = {
        labels.dims[mode] or f"mode_{mode}": format_row_labels(labels, mode, size, base)[
            rows.ravel()
        ]
        for mode, size, rows in zip(merge.modes, merge.shape, indices, strict=True)
    }
    flat = copy(model)
    flat.labels = replace(model.labels, merge=None).replace_metadata(merge.mode, variables)
    flat.factors = [
        merge.mask_rows(f) if k == merge.mode else f for k, f in enumerate(model.factors)
    ]
    return flat


def _write_csv(model: CPModel, path: Path) -> None:
    model = _flatten_merge(model, 0)
    variables = [*dict.fromkeys(name for names in model.labels.metadata for name in names)]
    dtype = np.result_type(*model.factors)
    columns = split_complex_columns(name_columns("component", np.empty((0, model.rank), dtype)))
    header = ["mode", "label", *columns, *variables]
    rows = ([name, label, *values] for name, label, values in _iterate_csv_rows(model, variables))
    _write_rows(path, header, rows)


def _write_rows(path: Path, header: list[str], rows: Iterable[Sequence[Any]]) -> None:
    # Excel needs the byte-order mark to recognise UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_STRINGS)
        for row in chain([header], rows):
            writer.writerow([*map(escape_formula, row), *[None] * (len(header) - len(row))])


def _iterate_csv_rows(model: CPModel, variables: list[str]) -> Iterator[tuple[str, Any, list[Any]]]:
    modes = range(len(model.factors))
    names = [model.labels.get_mode_name(mode) for mode in modes]
    labels = [format_row_labels(model.labels, mode, model.shape[mode]).tolist() for mode in modes]

    def list_values(values: Any) -> list[Any]:
        """Return a vector as a list, with each real part followed by its imaginary part."""
        return list(
            (np.array(values, complex).view(float) if model.is_complex else values).tolist()
        )

    yield "weights", "", list_values(model.weights)
    for mode, metadata in enumerate(model.labels.metadata):
        columns = {
            name: np.where(find_present_values(values), _format_values(values).astype(object), None)  # type: ignore[call-overload]
            for name, values in metadata.items()
        }
        for index, (label, row) in enumerate(zip(labels[mode], model.factors[mode], strict=True)):
            cells = [columns[name][index] if name in columns else None for name in variables]
            yield names[mode], label, list_values(row) + cells
    for name, array in _get_preprocessing_arrays(model).items():
        varying = [[(names[k], label) for label in labels[k]] for k in modes if array.shape[k] > 1]
        for cell, value in zip(product(*varying), array.flat, strict=True):
            label = json.dumps(dict(cell), ensure_ascii=False)
            yield name, label, list_values(np.array([value]))


def escape_formula(cell: Any) -> Any:
    """Return ``cell`` with an apostrophe before text that a spreadsheet would evaluate."""
    return "'" + cell if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _write_matlab(model: CPModel, path: Path) -> None:
    from scipy.io import savemat

    maps = {"maps": model.to_maps()} if model.merge else {}
    model, modes = _flatten_merge(model, 1), range(len(model.factors))
    labels = (
        _to_matlab_labels(format_row_labels(model.labels, mode, model.shape[mode], base=1))
        for mode in modes
    )
    variables = {  # SciPy writes object arrays as cell arrays.
        "weights": model.weights,
        "factors": np.fromiter(model.factors, object),
        "modes": np.fromiter(map(model.labels.get_mode_name, modes), object),
        "labels": np.fromiter(labels, object),
    }
    if any(model.labels.metadata):  # Field names would have to be identifiers.
        variables["metadata"] = np.fromiter(map(_to_matlab_metadata, model.labels.metadata), object)
    savemat(
        path,
        variables | maps | _get_loss_fields(model) | _get_preprocessing_arrays(model),
        appendmat=False,
        oned_as="column",
    )


def _to_matlab_metadata(variables: Mapping[str, HostArray]) -> HostArray:
    """Return a cell array with a row for each variable: its name and its values."""
    cells = np.empty((len(variables), 2), object)
    for row, (name, values) in zip(cells, variables.items(), strict=True):
        row[0], row[1] = name, _to_matlab_labels(_format_values(values))
    return cells


def _to_matlab_labels(rows: HostArray) -> HostArray:
    """Return text as a cell array, and numbers as doubles unless that would round an integer."""
    if rows.dtype.kind == "U":
        return rows.astype(object)
    is_exact = rows.dtype.kind == "f" or -(2**53) <= rows.min() <= rows.max() <= 2**53
    return rows.astype(float) if is_exact else rows


_WRITERS = {
    ".csv": _write_csv,
    ".mat": _write_matlab,
    ".nc": _write_netcdf,
    ".txt": write_openfluor,
}


def format_row_labels(labels: Labels, mode: int, size: int, base: int = 0) -> HostArray:
    """Return a mode's labels as numbers or text; an unlabelled mode counts from ``base``."""
    rows = labels.coords[mode]
    if rows is None:
        return np.arange(size) + base
    if labels.time_zones[mode]:
        return np.array([time.isoformat() for time in labels.get_zoned_coords(mode)])
    return _format_values(rows)


def _format_values(rows: HostArray) -> HostArray:
    """Return numbers unchanged, and anything else as text."""
    if (kind := rows.dtype.kind) in "Mm":
        coarser = (rows.astype(f"{kind}8[{unit}]") for unit in ("D", "s", "ms", "us"))
        rows = next(
            (times for times in coarser if np.array_equal(times, rows, equal_nan=True)), rows
        )
    # astype(str) would truncate a long duration.
    return rows if kind in "iuf" else np.array([str(row) for row in decode_labels(rows)])


def _get_loss_fields(model: CPModel) -> dict[str, Any]:
    return {} if model.loss == "gaussian" else {"loss": model.loss.name}


def _get_preprocessing_arrays(model: CPModel) -> dict[str, HostArray]:
    preprocessing = model.preprocessing
    return {"offset": preprocessing.offset, "spread": preprocessing.spread} if preprocessing else {}
