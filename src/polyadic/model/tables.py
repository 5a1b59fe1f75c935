"""Factors as pandas tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels


def name_columns(prefix: str, matrix: HostArray) -> dict[str, HostArray]:
    """Return the columns of ``matrix`` under the names ``prefix_0``, ``prefix_1``, ..."""
    return {f"{prefix}_{index}": column for index, column in enumerate(matrix.T)}


def create_dataframe(labels: Labels, mode: int, columns: Mapping[str, HostArray]) -> Any:
    """Return ``columns`` and the metadata of ``mode``, indexed by its row labels."""
    import pandas

    table: dict[str, Any] = dict(columns)
    for name, values in labels.metadata[mode].items():
        while name in table:
            name += "_"
        table[name] = np.where(values == "", None, values) if values.dtype.kind == "U" else values  # type: ignore[call-overload]
    if (merge := labels.merge) and mode == merge.mode:
        parts = merge.labels
        levels = [parts.get_zoned_coords(k) for k in range(len(merge.modes))]
        index = pandas.MultiIndex.from_product(
            [
                range(n) if rows is None else rows
                for rows, n in zip(levels, merge.shape, strict=True)
            ],
            names=[dim or f"mode {k}" for dim, k in zip(parts.dims, merge.modes, strict=True)],
        )
        return pandas.DataFrame(table, index)
    frame = pandas.DataFrame(table, labels.get_zoned_coords(mode))
    return frame.rename_axis(labels.get_mode_name(mode))
