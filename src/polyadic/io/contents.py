"""The result of every array reader, and the selection of a file's variable and labels."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from polyadic.io.encoding import Encoding
from polyadic.kernels.arrays import HostArray
from polyadic.model.label_arrays import decode_labels, to_label_array
from polyadic.model.labels import Labels

#: An array of more bytes than this is read lazily.
LAZY_THRESHOLD_BYTES = 2**27
#: The highest compression ratio of the deflate algorithm.
MAX_DEFLATE_RATIO = 1032
WAVELENGTH_NAME = re.compile(r"wave_?(length|number)|^(wv?l|lambda)$", re.IGNORECASE)

type Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class FileArray:
    """A labelled dense array from a file. Commands use it to avoid importing xarray.

    Attributes
    ----------
    data
        A NumPy array, a memory map or a `LazyArray`. A reader returns the stored values;
        `open_lazily` moves them to ``stored`` and puts the decoded values here.
    name, variables
        The variable that was read, and the shape of each variable in the file.
    attrs
        Metadata that is passed on to the user.
    encoding
        The encoding that the file declares.
    format, header, is_georeferenced
        What a writer needs to reproduce the file; ``header`` uses ENVI's field names.
    files
        Every file that holds a part of the array or of its metadata, if there can be several.
    """

    data: Any
    labels: Labels
    name: str | None = None
    variables: Shapes = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    encoding: Encoding = field(default_factory=Encoding)
    stored: Any = None
    format: str | None = None
    header: Mapping[str, Any] = field(default_factory=dict)
    is_georeferenced: bool = False
    files: tuple[Path, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each mode."""
        return tuple(self.data.shape)

    @property
    def ndim(self) -> int:
        """The number of modes."""
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.array(self.data, dtype, copy=copy or None)


class AmbiguousError(ValueError):
    """A cell has two interpretations, and an option must select one."""


class SeveralArraysError(ValueError):
    """A file holds several candidate arrays; ``variables`` has the shape of each."""

    def __init__(self, message: str, variables: Shapes | None = None):
        super().__init__(message)
        self.variables = variables or {}


class DroppedRowsWarning(UserWarning):
    """Some rows of a file were not read."""


def select_variable(variables: Shapes, requested: str | None) -> str:
    """Return ``requested``, or else the only array of three or more modes, or the only matrix."""
    if not variables:
        raise ValueError("the file holds no numeric array")
    listing = format_variables(variables)
    if requested is not None:
        if requested not in variables:
            raise ValueError(f"there is no numeric array named {requested!r}, only {listing}")
        return requested
    tensors = [name for name, shape in variables.items() if len(shape) >= 3]
    matrices = [name for name, shape in variables.items() if len(shape) == 2 and min(shape) > 1]
    candidates = tensors or matrices or list(variables)
    if len(candidates) > 1:
        advice = f"choose one with {format_option('variable')}"
        raise SeveralArraysError(f"the file holds several arrays: {listing}; {advice}", variables)
    return candidates[0]


def list_label_scopes(
    name: str, names: Iterable[str], variables: Shapes, separator: str
) -> list[list[str]]:
    """Return the ``names`` that can label the array ``name``, as one list per search step.

    The steps are its own group, each ancestor, and then the groups that are not part of another
    data set, that is, with no array of as many modes in or above them (ancestors excepted).
    """

    def get_group(path: str) -> str:
        return path[: path.rfind(separator) + 1]

    names = [other for other in names if other != name]
    groups = sorted(set(map(get_group, [name, *names])), key=len, reverse=True)
    ancestors = [group for group in groups if name.startswith(group)]
    peers = [get_group(n) for n, shape in variables.items() if len(shape) >= len(variables[name])]
    excluded = tuple(group for group in peers if not name.startswith(group))
    others = [n for n in names if get_group(n) not in ancestors and not n.startswith(excluded)]
    return [*([n for n in names if get_group(n) == group] for group in ancestors), others]


def select_label_vector(vectors: Mapping[str, HostArray]) -> str | None:
    """Return the name of the vector that labels a mode: wavelengths, else text, else numbers.

    Only distinct strings or dates, and strictly monotonic numbers qualify. A tie gives None.
    """
    names = [name for name, rows in vectors.items() if _is_label_vector(rows)]
    strings = [name for name in names if vectors[name].dtype.kind == "U"]
    wavelengths = [name for name in names if WAVELENGTH_NAME.search(name) and name not in strings]
    candidates = wavelengths or strings or names
    return candidates[0] if len(candidates) == 1 else None


def infer_labels(shape: tuple[int, ...], scopes: list[dict[str, HostArray]]) -> Labels:
    """Label each mode of a unique length from the first scope that has a vector for it."""
    dims: list[str | None] = [None] * len(shape)
    coords: list[HostArray | None] = [None] * len(shape)
    for vectors in reversed(scopes):
        for mode, size in enumerate(shape):
            name = select_label_vector({n: v for n, v in vectors.items() if len(v) == size})
            if name and shape.count(size) == 1:
                dims[mode], coords[mode] = name, vectors[name]
    return Labels(tuple(dims), tuple(coords))


def convert_label_vector(values: HostArray) -> HostArray:
    """Copy a stored vector as labels. File formats store text as bytes, so those are decoded."""
    rows = decode_labels(to_label_array(values))
    return rows.astype(rows.dtype.newbyteorder("=")) if rows.dtype.kind in "iuf" else rows


def validate_byte_count(declared: int, available: int) -> None:
    """Raise ValueError if a header declares more bytes than are available."""
    if declared > available:
        raise ValueError(
            f"the header describes {declared} bytes, but there are only {available}; "
            "the file is truncated or corrupt"
        )


def get_natural_sort_key(file: Path) -> str:
    """Return a sort key that puts sample2 before sample10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.stem.casefold())


def format_option(name: str) -> str:
    """Return an option's name in both Python and command-line syntax."""
    return f"{name}= (--{name.replace('_', '-')})"


def format_shape(shape: tuple[int, ...]) -> str:
    """Return a shape as ``5x201x61``."""
    return "x".join(map(str, shape)) or "scalar"


def format_variables(variables: Shapes) -> str:
    """Return the names and shapes of ``variables`` as ``X (5x201x61), y (5x3)``."""
    return ", ".join(f"{name} ({format_shape(shape)})" for name, shape in variables.items())


def _is_label_vector(rows: HostArray) -> bool:
    if len(rows) < 2 or rows.dtype.kind not in "UiufMm":
        return False
    if rows.dtype.kind in "UM":
        return len(set(rows)) == len(rows)
    return bool((rows[1:] > rows[:-1]).all() or (rows[1:] < rows[:-1]).all())
