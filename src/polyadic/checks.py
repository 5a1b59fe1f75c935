"""Validation of options and of the size of a job, before any work is done."""

import math
import os
from collections.abc import Sequence
from functools import cache
from numbers import Integral, Real
from pathlib import Path

MAX_ORDER = 32
MAX_RANK = 5000
#: Reading the process's memory use costs more than a job below this many bytes.
_NEGLIGIBLE_BYTES = 1 << 24
#: The address space that loading Numba, and the first use of BLAS and the threads, may reserve.
_LIBRARY_BYTES = 1 << 28
_PROCESS_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def validate_integer(name: str, value: object, low: int, high: float = math.inf) -> int:
    """Return ``value`` as an int, if it is one from ``low`` to ``high``."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    return int(_validate_range(name, int(value), low, high))


def validate_float(name: str, value: object, low: float, high: float = math.inf) -> float:
    """Return ``value`` as a float, if it is a finite number from ``low`` to ``high``."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return _validate_range(name, float(value), low, high)


def validate_choice(name: str, value: object, choices: Sequence[str]) -> str:
    """Return ``value`` if it is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def require_memory(byte_count: float, job: str, remedy: str) -> None:
    """Raise ValueError if this process cannot allocate ``byte_count`` more bytes."""
    if byte_count > _NEGLIGIBLE_BYTES and byte_count > (limit := get_memory_limit()):
        raise ValueError(
            f"{job} needs about {byte_count / 1e9:,.1f} GB of memory, but the limit here is "
            f"{limit / 1e9:,.1f} GB; {remedy}"
        )


def get_memory_limit() -> float:
    """Return how many more bytes fit in the machine, the container and the address space."""
    import psutil

    usage = psutil.Process().memory_info()
    allocated = usage.rss - getattr(usage, "shared", 0)  # Pages of mapped files can be evicted.
    limit = min(psutil.virtual_memory().total, _read_cgroup_limit()) - allocated
    if os.name == "posix":
        import resource

        if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limit = min(limit, cap - usage.vms - _LIBRARY_BYTES)
    return float(max(limit, 0))


@cache
def _read_cgroup_limit() -> float:
    """Return the lowest memory limit of this process's cgroup (v1 or v2) and its ancestors."""
    paths = []
    for line in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group = Path(name.lstrip("/"))
            filename = "memory.limit_in_bytes" if controllers else "memory.max"
            paths += [_CGROUP_ROOT / controllers / g / filename for g in (group, *group.parents)]
    texts = [path.read_text().strip() for path in paths if path.exists()]
    return min((int(text) for text in texts if text.isdecimal()), default=math.inf)


def _validate_range(name: str, value: float, low: float, high: float) -> float:
    if not low <= value <= high or value == math.inf:
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {allowed}, not {value}")
    return value
