"""``polyadic info``."""

from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from polyadic.cli.source import InputOptions

if TYPE_CHECKING:
    from polyadic.io.contents import FileArray
    from polyadic.io.encoding import Encoding
    from polyadic.kernels.arrays import HostArray
    from polyadic.model.labels import Labels
    from polyadic.tensors.coo import SparseTensor

#: Output lines, each a heading and a text.
type Lines = Iterator[tuple[str, str]]
#: The statistics of a larger array are computed from its first cells, up to this many.
_MAX_SAMPLE_CELLS = 2**25


def info(
    file: Annotated[Path, typer.Argument(help="Data, a saved model or a checkpoint.")],
    source: InputOptions,
) -> None:
    """Show how a file is read: its shape, labels, encoding and values."""
    from polyadic.plot.text import sanitize_label

    for heading, text in _describe_file(file, source):
        print(f"{heading:<10} {sanitize_label(text)}")


def _describe_file(file: Path, source: InputOptions) -> Lines:
    from polyadic.io.archive import is_archive
    from polyadic.io.contents import FileArray, SeveralArraysError, format_option, format_variables

    if source == InputOptions() and is_archive(file):
        yield from _describe_archive(file)
        return
    try:
        data = source.open(file)
    except SeveralArraysError as error:
        yield "variables", format_variables(error.variables)
        yield "reading", f"none yet; choose one with {format_option('variable')}"
        return
    yield from _describe_dense(data) if isinstance(data, FileArray) else _describe_sparse(data)


def _describe_archive(file: Path) -> Lines:
    from polyadic.io.serialization import load
    from polyadic.model.cp_model import CPModel

    saved = load(file)
    is_model = isinstance(saved, CPModel)
    for index, line in enumerate(repr(saved).split("\n")):
        yield ("" if index else "model" if is_model else "checkpoint"), line
    if is_model or saved.ready:
        model = saved if is_model else saved.model
        yield from _describe_modes(model.shape, model.labels)
        for mode, constraints in enumerate(model.constraints):
            if constraints:
                names = ", ".join(type(constraint).__name__ for constraint in constraints)
                yield "constraint", f"{model.labels.get_mode_name(mode)}: {names}"


def _describe_dense(array: FileArray) -> Lines:
    import numpy as np

    from polyadic.io.contents import format_variables

    if array.variables:
        yield "variables", format_variables(array.variables)
    if array.name and len(array.variables) > 1:
        yield "reading", array.name
    yield "shape", f"{' x '.join(map(str, array.shape))}, dense, {array.data.dtype.name}"
    yield from _describe_modes(array.shape, array.labels)
    yield from _describe_encoding(array.encoding)
    if "frames_per_second" in array.attrs:
        yield "header", f"frames per second {array.attrs['frames_per_second']}"
    cell_count = prod(array.shape)
    box, budget = list[slice](), _MAX_SAMPLE_CELLS
    for size in reversed(array.shape):
        box.insert(0, slice(min(size, max(budget, 1))))
        budget //= max(size, 1)
    sample = np.asarray(array.data[tuple(box)])
    scope = "cells" if sample.size == cell_count else f"first {sample.size:,} cells"
    yield from _describe_values(sample, scope)
    yield "memory", _format_memory(cell_count, array.data.dtype)


def _describe_encoding(encoding: Encoding) -> Lines:
    import numpy as np

    for name, values, default in (
        ("no data", encoding.fill_values, None),
        ("valid minimum", encoding.valid_min, -np.inf),
        ("valid maximum", encoding.valid_max, np.inf),
        ("scale", encoding.scale, 1),
        ("offset", encoding.offset, 0),
        ("scale factor", encoding.divisor, 1),
    ):
        if np.any(np.ravel(values) != default):
            yield "header", f"{name} {_format_rows(np.unique(values))}"
    if encoding.valid_mask is not None and encoding.valid_mask.ndim == 1:
        bands = np.flatnonzero(~encoding.valid_mask)
        yield "header", f"{bands.size} bad bands, read as missing: {_format_rows(bands)}"


def _describe_sparse(tensor: SparseTensor) -> Lines:
    cell_count = prod(tensor.shape)
    yield "shape", f"{' x '.join(map(str, tensor.shape))}, sparse"
    yield from _describe_modes(tensor.shape, tensor.labels)
    yield "stored", f"{tensor.nnz:,} cells, {100 * tensor.nnz / max(cell_count, 1):.3g}% of all"
    yield from _describe_values(tensor.values, "stored cells")
    size = _format_bytes(tensor.coords.nbytes + tensor.values.nbytes)
    yield "memory", f"{size}; dense, it would take {_format_memory(cell_count, tensor.dtype)}"


def _describe_modes(shape: tuple[int, ...], labels: Labels) -> Lines:
    for mode, (size, dim, rows) in enumerate(zip(shape, labels.dims, labels.coords, strict=True)):
        text = f"{dim}, {size:,} long" if dim else f"{size:,} long"
        yield f"mode {mode}", text if rows is None else f"{text}: {_format_rows(rows)}"


def _describe_values(values: HostArray, scope: str) -> Lines:
    import numpy as np

    heading, values = ("magnitudes", abs(values)) if np.iscomplexobj(values) else ("values", values)
    nan_count = np.count_nonzero(values != values)
    yield "missing", f"{nan_count / max(values.size, 1):.1%} of the {scope} ({nan_count:,})"
    if nan_count < values.size:
        low, high = float(np.nanmin(values)), float(np.nanmax(values))
        zero_fraction = np.count_nonzero(values == 0) / values.size
        with np.errstate(all="ignore"):
            total = np.nansum(values, dtype=float)
        yield heading, f"{low:.6g} to {high:.6g}, sum {total:.10g}, {zero_fraction:.1%} zeros"


def _format_rows(rows: HostArray) -> str:
    from polyadic.plot.text import sanitize_label

    shown = list(rows) if len(rows) <= 5 else [*rows[:3], "...", rows[-1]]
    return ", ".join(sanitize_label(row)[:40] for row in shown)


def _format_memory(cell_count: int, dtype: Any) -> str:
    from polyadic.kernels.arrays import get_compute_dtype

    dtype = get_compute_dtype(dtype)
    return f"{_format_bytes(cell_count * dtype.itemsize)} as {dtype.name}"


def _format_bytes(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.4g} {('bytes', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"
