"""A fast path for sample files that have the same header and row labels as one already parsed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np

from polyadic.io.tables.arrow import arrow, parse_block
from polyadic.io.tables.delimited import split_line, trim_row
from polyadic.io.tables.text import BLOCK_BYTES
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.threads import map_parallel


@dataclass(frozen=True)
class MatrixTemplate:
    """Files with ``title_count`` lines, then ``header``, then only rows with ``row_labels``."""

    title_count: int
    header: bytes
    first_cell: bytes
    row_labels: Sequence[str]
    column_count: int
    delimiter: str
    decimal: str

    @classmethod
    def from_file(
        cls, file: Path, row_labels: list[str], names: list[str], delimiter: str, decimal: str
    ) -> MatrixTemplate | None:
        """Return the template of a file, if the column ``names`` are directly above its rows."""
        lines = file.read_bytes().rstrip(b"\r\n").split(b"\n")
        title_count = len(lines) - len(row_labels) - 1
        if delimiter in ("", decimal) or title_count < 0:
            return None
        header = lines[title_count] + b"\n"
        if trim_row(split_line(header.decode(errors="replace"), delimiter))[-len(names) :] != names:
            return None
        first_cell = b"".join(lines[title_count + 1].partition(delimiter.encode())[:2])
        return cls(title_count, header, first_cell, row_labels, len(names), delimiter, decimal)

    def read_files(self, files: Sequence[Path]) -> HostArray | None:
        """Return files x rows x columns, or None unless every file matches the template."""
        bodies = []
        for file in files:
            with file.open("rb") as stream:
                head = [stream.readline() for _ in range(self.title_count + 1)]
                bodies.append(stream.read())
            if head[-1] != self.header or not bodies[-1].startswith(self.first_cell):
                return None
        types = dict(enumerate([arrow.binary()] + [arrow.float64()] * self.column_count))
        columns = parse_block(b"\n".join(bodies), self.delimiter, len(types), types, self.decimal)
        expected_labels = [*map(str.encode, self.row_labels)] * len(files)
        if not columns or columns[0].to_pylist() != expected_labels:
            return None
        values = np.array([column.to_numpy() for column in columns[1:]]).T
        return None if np.isinf(values).any() else values.reshape(len(files), -1, self.column_count)


def read_similar_files[Content](
    files: Sequence[Path], template: MatrixTemplate | None, read_file: Callable[[Path], Content]
) -> Iterator[HostArray | Content]:
    """Yield the values of each file that matches ``template``, or else ``read_file(file)``."""
    if template is None or not files:
        yield from map(read_file, files)
        return
    batch_size = 1 + BLOCK_BYTES // max(files[0].stat().st_size, 1)
    batches = list(batched(files, batch_size, strict=False))
    for batch, values in zip(batches, map_parallel(template.read_files, batches), strict=True):
        yield from map(read_file, batch) if values is None else values
