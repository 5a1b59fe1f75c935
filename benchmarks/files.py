"""Reading event tables, sparse text and sample directories, against direct readers."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import polyadic as pa
from benchmarks.harness import print_header, print_row, time_call
from polyadic.kernels.arrays import HostArray

DATE_FORMATS = ("%d/%m/%Y %H:%M:%S", "%d %b %Y %H:%M:%S")


def write_table(path: Path, columns: dict[str, Any], *, has_header: bool, delimiter: str) -> None:
    import pyarrow
    from pyarrow import csv

    options = csv.WriteOptions(include_header=has_header, delimiter=delimiter, quoting_style="none")
    csv.write_csv(pyarrow.table(columns), path, options)


def write_event_log(path: Path, variant: str, row_count: int) -> None:
    """Write a month of events in no order, among hosts whose traffic is far from even."""
    import pyarrow
    from pyarrow.compute import strftime

    rng = np.random.default_rng(0)
    host_count = 50 if variant == "few" else 2000
    names = pyarrow.array([f"host{k:04d}" for k in range(host_count)])
    src, dst = (host_count * rng.random((2, row_count)) ** 3).astype(int)
    seconds = 1_704_067_200 + rng.integers(0, 30 * 86_400, row_count)
    columns = {
        "time": seconds if variant == "unix" else seconds.astype("datetime64[s]"),
        "src": names.take(src),
        "dst": names.take(dst),
        "bytes": rng.integers(40, 1500, row_count),
    }
    if variant in DATE_FORMATS:
        columns["time"] = strftime(columns["time"], variant)
    write_table(path, columns, has_header=True, delimiter=",")


def aggregate_with_pandas(path: Path, variant: str, value: str | None, engine: str) -> HostArray:
    """Return the totals per hour, source and destination, in sorted order."""
    import pandas

    frame = pandas.read_csv(
        path,
        engine=engine,
        usecols=["time", "src", "dst", *([value] if value else [])],
        dtype={"src": "category", "dst": "category"},
    )
    if variant == "unix":
        hour = frame["time"] // 3600
    else:
        pattern = variant if variant in DATE_FORMATS else "ISO8601"
        hour = pandas.to_datetime(frame["time"], format=pattern).dt.floor("1h")
    groups = frame.groupby([hour, "src", "dst"], observed=True)
    return np.asarray(groups[value].sum() if value else groups.size())


def benchmark_events() -> None:
    compare_events(
        10_000_000,
        ("ISO dates, 2,000 hosts, counted", "iso", None),
        ("Unix seconds, 2,000 hosts, summed", "unix", "bytes"),
        ("ISO dates, 50 hosts, summed", "few", "bytes"),
    )


def benchmark_dates() -> None:
    """Time other date formats, which pandas is given and polyadic infers."""
    compare_events(
        1_000_000, *((f"`{pattern}`, counted", pattern, None) for pattern in DATE_FORMATS)
    )


def compare_events(row_count: int, *cases: tuple[str, str, str | None]) -> None:
    print_header(
        f"{row_count:,} rows", "cells", "polyadic s", "pandas s", "ratio", "with pyarrow s", "ratio"
    )
    for title, variant, value in cases:
        with tempfile.TemporaryDirectory() as directory:
            write_event_log(path := Path(directory, "events.csv"), variant, row_count)
            own_seconds, X = time_call(
                partial(pa.read_events, path, ["src", "dst"], value, "time", "1h"), 3, 4
            )
            cells: list[object] = []
            for engine in ("c", "pyarrow"):
                peer_seconds, totals = time_call(
                    partial(aggregate_with_pandas, path, variant, value, engine), 2, 3
                )
                assert np.array_equal(np.sort(totals), np.sort(X.values))
                cells += [peer_seconds, peer_seconds / own_seconds]
        print_row(title, f"{X.nnz:,}", own_seconds, *cells)


def benchmark_tns() -> None:
    print_header("3M non-zeros", "polyadic s", "numpy.loadtxt s", "ratio")
    rng, shape = np.random.default_rng(0), (20_000, 30_000, 5_000)
    keys = np.unique(rng.integers(0, np.prod(shape), 3_000_000))
    for title, order, values in [
        ("sorted, 6 decimals", keys, rng.random(len(keys)).round(6)),
        ("sorted, padded with spaces", keys, rng.random(len(keys)).round(6)),
        ("sorted, counts", keys, rng.integers(1, 10, len(keys))),
        ("shuffled, 6 decimals", rng.permutation(keys), rng.random(len(keys)).round(6)),
        ("shuffled, 17 digits", rng.permutation(keys), rng.random(len(keys))),
    ]:
        columns = [*(index + 1 for index in np.unravel_index(order, shape)), values]
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "x.tns")
            write_table(
                path, dict(zip("ijkv", columns, strict=True)), has_header=False, delimiter=" "
            )
            if "padded" in title:
                path.write_bytes(path.read_bytes().replace(b" ", b"  ").replace(b"\n", b" \n"))
            own_seconds, X = time_call(partial(pa.read, path), 3)
            peer_seconds, table = time_call(partial(np.loadtxt, path), 3)
        assert np.array_equal(X.values, table[np.argsort(order), 3])
        print_row(title, own_seconds, peer_seconds, peer_seconds / own_seconds)


def benchmark_samples() -> None:
    print_header(
        "files", "matrix", "digits", "polyadic s", "pandas s", "ratio", "loadtxt s", "ratio"
    )
    for shape, digits in [((100, 250, 60), 5), ((1000, 40, 15), 3), ((24, 1000, 300), 12)]:
        X = np.random.default_rng(0).random(shape).round(digits)
        with tempfile.TemporaryDirectory() as directory:
            own_seconds, *peer_times = _time_sample_readers(X, directory)
        columns = [
            cell
            for peer_seconds in peer_times
            for cell in (peer_seconds, peer_seconds / own_seconds)
        ]
        print_row(len(X), f"{shape[1]} x {shape[2]}", digits, own_seconds, *columns)


def _time_sample_readers(X: HostArray, directory: str) -> list[float]:
    import pandas

    paths = [Path(directory, f"s{k}.csv") for k in range(len(X))]
    axes = 300.5 + np.arange(X.shape[1]), 200 + np.arange(X.shape[2])
    for path, matrix in zip(paths, X, strict=True):
        pandas.DataFrame(matrix, *axes).to_csv(path)
    readers = [
        partial(pa.read, directory),
        lambda: np.stack([pandas.read_csv(p, index_col=0) for p in paths]),
        lambda: np.stack([np.loadtxt(p, delimiter=",", skiprows=1)[:, 1:] for p in paths]),
    ]
    times, results = zip(*map(time_call, readers), strict=True)
    assert all(np.allclose(result, X, rtol=1e-14) for result in results)
    return list(times)


CASES: dict[str, Callable[[], None]] = {
    "events": benchmark_events,
    "dates": benchmark_dates,
    "tns": benchmark_tns,
    "samples": benchmark_samples,
}
