"""The inputs of the version-1 checkpoints in this directory, and the script that wrote them.

Only polyadic 0.1 writes format version 1, so run the script with that release on PYTHONPATH.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import xarray

SAVED_COUNT = 8
OPTIONS = ["--rank", "1", "--warmup", "4"]
EVENT_OPTIONS = ["--modes", "src,dst", "--time", "t", "--value", "n", "--every", "1min"]
#: For each checkpoint: the arguments of `polyadic track`, and the file on standard input.
COMMANDS = {
    "array_file": (["array.npy"], os.devnull),
    "dated_file": (["dated.nc"], os.devnull),
    "array_pipe": (["-"], "arrays.bin"),
    "event_table": (["events.csv", *EVENT_OPTIONS], os.devnull),
    "event_pipe": (["-", *EVENT_OPTIONS], "events.csv"),
    "directory": (["slices"], os.devnull),
}


def write_inputs(slice_count):
    """Write the first `slice_count` slices of every input to the working directory."""
    time, row, column = np.ogrid[:slice_count, :3, :2]
    X = (time + 2.0) * (row + 1) * (column + 3) + (time + row * column) % 3
    np.save("array.npy", X)
    days = np.datetime64("2024-01-01", "ns") + np.arange(slice_count) * np.timedelta64(1, "D")
    xarray.DataArray(X, {"day": days}, ("day", "a", "b"), "X").to_netcdf("dated.nc", engine="scipy")
    Path("slices").mkdir(exist_ok=True)
    with Path("arrays.bin").open("wb") as pipe:
        for index, x in enumerate(X):
            np.save(pipe, x)
            np.save(f"slices/{index}.npy", x)
    rows = [f"{60 * t + i},s{i},d{j},{value:g}\n" for (t, i, j), value in np.ndenumerate(X)]
    Path("events.csv").write_text("".join(["t,src,dst,n\n", *rows]))


if __name__ == "__main__":
    output_directory = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        write_inputs(SAVED_COUNT)
        for name, (arguments, stdin_path) in COMMANDS.items():
            command = [sys.executable, "-m", "polyadic", "track", *arguments, *OPTIONS]
            with Path(stdin_path).open("rb") as stdin:
                subprocess.run([*command, "--checkpoint", f"{name}.npz"], stdin=stdin, check=True)
            (output_directory / f"{name}.npz").write_bytes(Path(f"{name}.npz").read_bytes())
