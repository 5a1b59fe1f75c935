"""``polyadic track`` as a whole command, start-up included."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.data import DATA
from benchmarks.harness import print_header, print_row
from benchmarks.streams import create_stream

#: The length of vtest.avi in seconds: 795 frames at 10 per second.
VIDEO_SECONDS = 79.5


def measure_command(*arguments: object, stdin: object = os.devnull) -> tuple[float, float]:
    """Return the command's seconds and its peak resident memory in MB."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "polyadic", "track", *map(str, arguments)]
    with (
        Path(str(stdin)).open("rb") as file,
        subprocess.Popen(
            command, stdin=file, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process,
    ):
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start_time, usage.ru_maxrss * unit_bytes / 1e6


def benchmark_video() -> None:
    """vtest.avi in grey at 576 x 768, rank 10; the better of two runs."""
    print_header("method", "seconds", "times real time", "peak MB")
    for method in ("streaming", "online", "rlst"):
        seconds, peak_memory = min(
            measure_command(DATA / "vtest.avi", "-r", 10, "--method", method) for _ in range(2)
        )
        print_row(method, seconds, VIDEO_SECONDS / seconds, peak_memory)


def benchmark_small_slices() -> None:
    """20,000 slices of 20 x 20 at rank 5, where the command's own work counts most."""
    print_header("input", "options", "seconds", "slices per second")
    X = create_stream((20, 20), 5, 20_000)[0]
    with tempfile.TemporaryDirectory() as directory:
        file, pipe, state = (Path(directory, name) for name in ("X.npy", "pipe", "state.npz"))
        np.save(file, X)
        with pipe.open("wb") as slices:
            for x in X:
                np.save(slices, x)
        for name, source in ((".npy file", file), ("standard input", "-")):
            for flags in ((), ("--json", "--checkpoint", state)):
                state.unlink(missing_ok=True)
                seconds = measure_command(source, "-r", 5, *flags, stdin=pipe)[0]
                print_row(name, " ".join(map(str, flags[:2])) or "none", seconds, len(X) / seconds)


CASES: dict[str, Callable[[], None]] = {"video": benchmark_video, "small": benchmark_small_slices}
