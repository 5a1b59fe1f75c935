"""Timing, tables, and a process of its own for GenTen."""

import multiprocessing
import os
import time
import tracemalloc
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

from threadpoolctl import threadpool_info


def time_call[Result](
    function: Callable[[], Result], repeats: int = 3, budget: float = 2.0
) -> tuple[float, Result]:
    """Return the least seconds of up to ``repeats`` runs, stopping once ``budget`` is spent."""
    times: list[float] = []
    while not times or (len(times) < repeats and sum(times) < budget):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def measure_peak_bytes(function: Callable[[], object]) -> int:
    """Return the most memory that ``function`` had allocated at one time."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def print_header(*titles: str) -> None:
    """Start a Markdown table."""
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: object) -> None:
    """Print a table row; floats get three significant digits."""
    texts = [f"{float(f'{c:.3g}'):g}" if isinstance(c, float) else str(c) for c in cells]
    print("| " + " | ".join(texts) + " |", flush=True)


def run_in_genten_process[Result](
    function: Callable[..., Result], *arguments: Any, threads: int = 0
) -> Result:
    """Return ``function(*arguments)`` from a new process with GenTen's best settings.

    ``function`` must be a module-level function that imports pygenten and does its own timing.
    """
    settings = {"OMP_PROC_BIND": "spread", "OMP_PLACES": "threads"}
    if threads:
        settings["OMP_NUM_THREADS"] = str(threads)
    # GenTen's own OpenBLAS misreads new processors, so it is told what NumPy's has found.
    if any(pool.get("architecture") in _AVX512 for pool in threadpool_info()):
        settings["OPENBLAS_CORETYPE"] = "SkylakeX"
    context = multiprocessing.get_context("spawn")
    parent_end, child_end = context.Pipe()
    child = context.Process(target=_run_child, args=(child_end, function, arguments))
    with patch.dict(os.environ, settings):
        child.start()
    child_end.close()
    result: Result = parent_end.recv()
    child.join()
    return result


_AVX512 = ("SkylakeX", "Cooperlake", "SapphireRapids")


def _run_child(
    pipe: Connection, function: Callable[..., object], arguments: tuple[Any, ...]
) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    pipe.send(function(*arguments))
    os._exit(0)  # GenTen aborts in a normal exit if any of its objects is alive.
