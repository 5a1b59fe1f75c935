"""Atomic file replacement, write locks and validation of output paths."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to ``path`` on success."""
    target = Path(path).resolve()
    validate_output_path(target)
    temporary_path = target.with_name(f".{secrets.token_hex(4)}-{target.name[-100:]}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(temporary_path)):
            raise
        raise type(error)(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def acquire_write_lock(path: Path) -> Iterator[None]:
    """Lock ``path`` against other processes, and delete the temporary files of a killed one."""
    from filelock import FileLock, Timeout

    target = path.resolve()
    try:
        lock = FileLock(target.with_name(f".{target.name[-100:]}.lock")).acquire(blocking=False)
    except Timeout:
        raise ValueError(f"{path} is in use by another run; stop it, or name a new file") from None
    with lock:
        for stale_path in target.parent.glob(f".{'[0-9a-f]' * 8}-{glob.escape(target.name)}"):
            stale_path.unlink(missing_ok=True)
        yield


def validate_output_path(output: Path | None, *inputs: Path | None) -> None:
    """Raise an error if ``output`` cannot be created, or is one of ``inputs`` or inside one."""
    if output is None:
        return
    if not output.parent.is_dir():
        raise FileNotFoundError(
            f"cannot write {output}: the directory {output.parent} does not exist"
        )
    if output.exists() and not output.is_file():
        raise ValueError(f"cannot write {output}: it is not a plain file; name a file")
    for source in (source for source in inputs if source is not None and source.exists()):
        if output.exists() and output.samefile(source):
            raise ValueError(f"{output} is also the input; choose another name for the output")
        # Directory readers skip .npz files; any other file could be read as part of the data.
        if output.resolve().is_relative_to(source.resolve()) and output.suffix.lower() != ".npz":
            raise ValueError(f"{output} is inside the input {source}; write it somewhere else")
