"""``polyadic impute``."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from polyadic.cli.options import Rank, Seed, is_interactive, parse_rank
from polyadic.cli.source import InputOptions

if TYPE_CHECKING:
    from polyadic.io.contents import FileArray


def impute(
    file: Annotated[Path, Argument(metavar="INPUT", description="Data with missing cells.")],
    output: Annotated[
        Path,
        Argument(metavar="OUTPUT", description=".csv, .tsv, .nc, .npz, .npy, .mat, .tif or .hdr."),
    ],
    *,
    standard_error: Annotated[
        Path | None, Option(metavar="FILE", description="Also write each cell's standard error.")
    ] = None,
    rank: Rank = "auto",
    seed: Seed = 0,
    source: InputOptions,
) -> None:
    """Fill the missing cells of an array or a table, and keep its labels."""
    import numpy as np

    from polyadic.batch.imputation import impute_missing
    from polyadic.io.array_output import validate_array_outputs, write_array

    parsed_rank, array = parse_rank(rank), _open_array(source, file)
    paths = [output, *filter(None, [standard_error])]
    validate_array_outputs(paths, array.ndim, file, *array.files)
    result = impute_missing(array, parsed_rank, seed=seed, progress=is_interactive())
    is_wide = "," in (source.value or "") if source.modes else array.ndim == 2
    for path, values in zip(paths, (result.filled, result.standard_error), strict=False):
        write_array(path, replace(array, data=values), is_wide=is_wide)
    missing_count = np.count_nonzero(np.asarray(array) != result.filled)
    print(f"filled {missing_count:,} of {result.filled.size:,} cells at rank {result.model.rank}")
    print(f"wrote {' and '.join(map(str, paths))}")


def _open_array(source: InputOptions, path: Path) -> FileArray:
    """Return the file's array, with NaN in the cells that a table or sparse file does not list."""
    import numpy as np

    from polyadic.checks import require_memory
    from polyadic.io.contents import FileArray
    from polyadic.io.long_table import read_table
    from polyadic.model.labels import Labels

    if source.modes and not source.value:
        raise ValueError("--modes needs --value, the column or columns to fill")
    if source.modes and source.value and not (source.time or source.every):
        source.validate_options()
        table = read_table(
            path,
            source.modes,
            source.value.split(",") if "," in source.value else source.value,
            aggregate=source.aggregate,
            date_order=source.date_order,
            decimal=source.decimal,
            encoding=source.encoding,
            sheet=source.variable,
        )
        return FileArray(table.values, Labels.from_data(table, table.ndim), source.value)
    tensor = source.open(path, "missing")
    if isinstance(tensor, FileArray):
        return tensor
    require_memory(8 * int(np.prod(tensor.shape, dtype=float)), "the filled array", "split it")
    values = np.full(tensor.shape, np.nan, np.result_type(tensor.values, float))
    values[tuple(tensor.coords)] = tensor.values
    return FileArray(values, tensor.labels, source.value)
