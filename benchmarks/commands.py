"""The CPU time of each command in a new process, with and without compiled kernels on disk."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas

import polyadic as pa
from benchmarks.harness import print_header, print_row
from benchmarks.streams import create_stream

#: The shape of the array, and the number of fluorescence samples.
SIZES = {"tiny": ((12, 11, 10), 3), "usual": ((100, 100, 60), 50), "large": ((250, 240, 100), 500)}
COMMANDS = (
    "info X.npy",
    "fit X.npy --rank 4 -o model.npz",
    "fit X.npy --rank 4 --merge-modes 0,1 --nonnegative -o maps.tif",
    "rank X.npy",
    "transform model.npz X.npy -o scores.csv",
    "export model.npz model.csv",
    "report model.npz --data X.npy",
    "impute holes.npy filled.npy",
    "denoise X.npy clean.npy",
    "eem eems -o eems.nc",
    "forecast state.npz --steps 24 -o forecast.csv",
)


def write_inputs(directory: Path, shape: Sequence[int], sample_count: int) -> None:
    """Write a planted tensor of rank 4 with 10% noise, a checkpoint and fluorescence scans."""
    rng = np.random.default_rng(0)
    X = pa.CPModel(None, [rng.random((size, 4)) ** 2 for size in shape]).to_array()
    X += 0.1 * X.std() * rng.standard_normal(shape)
    np.save(directory / "X.npy", X)
    np.save(directory / "holes.npy", np.where(rng.random(shape) < 0.2, np.nan, X))
    pa.cp(X, 4).save(directory / "model.npz")
    pa.OnlineCP(4).fit(X).save(directory / "state.npz")
    (directory / "eems").mkdir()
    emission, excitation = np.arange(290, 600, 3), np.arange(230, 460, 5)
    scatter = 50 * np.exp(-((np.subtract.outer(emission, excitation) / 5) ** 2))
    peak = np.outer(
        np.exp(-(((emission - 430) / 50) ** 2)), np.exp(-(((excitation - 320) / 40) ** 2))
    )
    for index in range(sample_count):
        values = scatter + rng.uniform(1, 9) * peak + 0.01 * rng.random(peak.shape)
        frame = pandas.DataFrame(values.round(4), emission, excitation)
        frame.to_csv(directory / "eems" / f"s{index}.csv")


def time_command(command: str, directory: Path, cache: str | None = None) -> float:
    """Return the CPU seconds of one run; ``cache`` is the directory of compiled kernels."""
    environment = os.environ | ({"NUMBA_CACHE_DIR": cache} if cache else {})
    arguments, before = [sys.executable, "-m", "polyadic", *command.split()], os.times()
    subprocess.run(arguments, cwd=directory, env=environment, capture_output=True, check=True)
    return sum(os.times()[2:4]) - sum(before[2:4])


def benchmark_commands(size: str, *, is_cold: bool = False) -> None:
    print_header("command", f"{size}, {'first run' if is_cold else 'later runs'}: CPU s")
    with tempfile.TemporaryDirectory() as name:
        write_inputs(directory := Path(name), *SIZES[size])
        for command in COMMANDS:
            if is_cold:
                print_row(command, time_command(command, directory, tempfile.mkdtemp(dir=name)))
            else:  # The first run may compile.
                print_row(command, min(time_command(command, directory) for _ in range(2)))


def benchmark_compilation() -> None:
    """Print the CPU seconds of a first and a second run; their difference is the compile time."""
    print_header("command", "first run", "second run", "compilation")
    with tempfile.TemporaryDirectory() as name:
        np.save(Path(name, "X.npy"), create_stream((40, 50), 4, 600)[0])
        for command in ("demo", "track X.npy --rank 4", "fit X.npy --rank 8"):
            cache = tempfile.mkdtemp(dir=name)
            first, second = (time_command(command, Path(name), cache) for _ in range(2))
            print_row(command, first, second, first - second)


CASES: dict[str, Callable[[], None]] = {
    **{size: partial(benchmark_commands, size) for size in SIZES},
    "cold": partial(benchmark_commands, "usual", is_cold=True),
    "compilation": benchmark_compilation,
}
