"""Small files that describe more than fits in memory are refused before it is spent."""

import gzip
import io
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pytest
import rasterio
import zarr

#: Runs each line of standard input as a command under a cap, and prints its outcome.
RUNNER = """
import contextlib, io, pathlib, resource, sys
from polyadic import checks
from polyadic.cli import main

if sys.argv[1] == "address space":
    resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
else:
    pathlib.Path("cgroup").write_text("0::/")
    pathlib.Path("memory.max").write_text(str(1 << 30))
    checks._PROCESS_CGROUPS, checks._CGROUP_ROOT = pathlib.Path("cgroup"), pathlib.Path()
for line in sys.stdin:
    with contextlib.redirect_stderr(io.StringIO()) as error, contextlib.suppress(SystemExit):
        with contextlib.redirect_stdout(io.StringIO()):
            main(line.split())
    # Unlike this, `ru_maxrss` inherits the peak of the parent process.
    peak = pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(peak, repr(error.getvalue()), flush=True)
"""
COMMANDS = {
    "fit modes.npy --rank 1": "2 to 32 modes",
    "fit small.npy --rank 5001": "from 1 to 5000",
    "fit index.tns --rank 2": "GB of memory",
    "impute index.tns out.npy": "GB of memory",
    "info ids.csv --modes a,b,c --value v --measurements": "GB of memory",
    "info stray.xlsx": "GB of memory",
    "info declared.npz": "header describes",
    "info samples": "GB of memory",
    "fit unwritten.zarr --rank 2 --center 0": "GB of memory",
    "impute unwritten.zarr out.npy": "GB of memory",
    "denoise unwritten.zarr out.npy --method global": "GB of memory",
    "info tiles.tif": "GB of memory",
    "info wide.csv.gz": "GB of memory",
}


def write_declared_array(path, name):
    """Add an array whose header declares 8 TB."""
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**4,) * 3}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(name, buffer.getvalue())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("limits")
    np.save(path / "modes.npy", np.ones((1,) * 33))
    np.save(path / "small.npy", np.ones((3, 3, 3)))
    (path / "index.tns").write_text("1 1 1 1\n2 2 2 1\n90000000 3 9 1\n")
    (path / "ids.csv").write_text("a,b,c,v\n" + "".join(f"{k},{k},{k},1\n" for k in range(2000)))
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save(path / "stray.xlsx")
    write_declared_array(path / "declared.npz", "X.npy")
    (path / "samples").mkdir()
    with (path / "samples" / "a.csv").open("wb") as file:
        file.write(b",1,2\n" + b"1,2,3\n" * 10**6)
        file.truncate(10**9)
    zarr.create_array(path / "unwritten.zarr", shape=(2000, 2000, 200), dtype="f8")
    grid = {"transform": rasterio.Affine.scale(30), "dtype": "float32", "compress": "deflate"}
    rasterio.open(
        path / "tiles.tif", "w", "GTiff", 50_000, 50_000, 1, tiled=True, sparse_ok=True, **grid
    ).close()
    block = gzip.compress((b"1" + b",1" * 99 + b"\n") * 50_000)
    header = ",".join(f"c{k}" for k in range(100)).encode() + b"\n"
    (path / "wide.csv.gz").write_bytes(gzip.compress(header) + block * 400)
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
@pytest.mark.parametrize("cap", ["address space", "container"])
def test_commands_refuse_what_exceeds_the_cap(directory, cap):
    command = [sys.executable, "-c", RUNNER, cap]
    process = subprocess.run(
        command, input="\n".join(COMMANDS), cwd=directory, capture_output=True, text=True
    )
    lines = process.stdout.splitlines()
    assert len(lines) == len(COMMANDS), process.stderr
    for line, (arguments, message) in zip(lines, COMMANDS.items(), strict=True):
        peak_kilobytes, error = line.split(" ", 1)
        assert message in error, arguments
        assert int(peak_kilobytes) < (1_500_000 if cap == "address space" else 1_000_000), arguments
