"""The container of models and checkpoints: an ``.npz`` of plain arrays plus JSON metadata."""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from polyadic.checks import require_memory
from polyadic.io.atomic import replace_atomically
from polyadic.kernels.arrays import HostArray

#: The latest format version that this release reads.
FORMAT_VERSION = 2
#: The name of the array that holds the JSON text.
METADATA = "polyadic"


def write_archive(
    path: str | os.PathLike[str], arrays: Mapping[str, HostArray], meta: Mapping[str, Any]
) -> None:
    """Replace ``path`` atomically. ``meta`` needs a ``kind``; ``format_version`` defaults to 1."""
    text = json.dumps({"format_version": 1, "array_count": len(arrays), **meta})
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays, **{METADATA: np.array(text)})


def is_archive(path: str | os.PathLike[str]) -> bool:
    """Return whether ``path`` is a saved model or checkpoint."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as file:
        return f"{METADATA}.npy" in file.namelist()


def _validate_sizes(archive: zipfile.ZipFile) -> None:
    """Raise ValueError if the arrays exceed the memory, or a header exceeds its member."""
    from polyadic.io.formats.npy import read_header

    members = archive.infolist()
    require_memory(sum(member.file_size for member in members), "loading it", "free some memory")
    for member in members:
        with archive.open(member) as file:
            read_header(file, member.file_size)


def read_archive(path: str | os.PathLike[str]) -> tuple[dict[str, HostArray], dict[str, Any]]:
    """Return the arrays and the metadata that `write_archive` was given."""
    with Path(path).open("rb") as stream:
        try:
            if not is_archive(path):
                raise ValueError("it is truncated, an export, or not saved by polyadic's save()")
            with np.load(stream, allow_pickle=False) as file:
                _validate_sizes(file.zip)
                # NumPy stops at the size in an array's header, which can bypass the checksum.
                if name := file.zip.testzip():
                    raise ValueError(f"{name} fails its checksum")
                arrays = {name: file[name] for name in file.files}
            meta = json.loads(str(arrays.pop(METADATA)))
            if meta.get("array_count", len(arrays)) != len(arrays):
                raise ValueError(f"it has {len(arrays)} of {meta['array_count']} arrays")
            is_newer = meta["format_version"] > FORMAT_VERSION
        except MemoryError:
            raise
        except Exception as error:  # Each decompressor of zipfile raises its own type.
            raise ValueError(f"{path} is not a readable model or checkpoint: {error}") from error
    if is_newer:
        raise ValueError(f"{path} has format version {meta['format_version']}; upgrade polyadic")
    return arrays, meta
