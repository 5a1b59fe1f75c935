"""The errors raised for a file that cannot be read."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from polyadic.io.contents import SeveralArraysError


@contextmanager
def translate_read_errors(name: object) -> Iterator[None]:
    """Prefix errors with the file's ``name``, and convert a parser's exceptions to ValueError.

    Errors of the environment (memory, imports, the operating system) keep their type.
    """
    try:
        yield
    except SeveralArraysError as error:
        raise SeveralArraysError(f"{name}: {error}", error.variables) from None
    except ImportError, MemoryError, FileNotFoundError, PermissionError, Warning:
        raise
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    except Exception as error:
        # Parsers raise OSError without errno, and cause EINVAL by seeking to a corrupt offset.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            error.filename = error.filename or str(name)
            raise
        raise ValueError(f"{name}: reading failed with {type(error).__name__}: {error}") from error
