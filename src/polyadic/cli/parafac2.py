"""What the commands do differently for a PARAFAC2 model."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from polyadic.cli.options import (
    ConstraintOptions,
    DeviceOptions,
    is_interactive,
    join_metadata,
    parse_mode,
)
from polyadic.cli.output import write_model_outputs
from polyadic.cli.source import InputOptions

if TYPE_CHECKING:
    from polyadic.parafac2.model import Parafac2Model
    from polyadic.parafac2.samples import Samples


def open_samples(path: Path, source: InputOptions, device: DeviceOptions) -> Any:
    """Return the matrices of a directory, or the tensor of a file or a long table."""
    from polyadic.io.formats.samples import is_sample_directory, read_ragged_samples

    refuse_options(**asdict(device))
    if not is_sample_directory(path):
        return source.open(path, "missing")
    options = asdict(source)
    text_options = options.pop("decimal"), options.pop("encoding")
    refuse_options("a directory of matrices", **options)
    return read_ragged_samples(path, *text_options)


def refuse_options(target: str = "a PARAFAC2 model", **options: object) -> None:
    """Raise ValueError for the first option that was given."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {target}")


def read_samples(
    path: Path,
    source: InputOptions,
    device: DeviceOptions,
    varying_mode: str | None,
    metadata: Path | None,
) -> Samples:
    """Return the samples to fit, with the columns of the sample sheet ``metadata``."""
    from polyadic.parafac2.samples import prepare_samples

    samples = prepare_samples(open_samples(path, source, device), parse_mode(varying_mode or "1"))
    return replace(samples, labels=join_metadata(samples.labels, samples, metadata, source))


def fit_and_save(
    samples: Samples,
    rank: int | str,
    constraints: ConstraintOptions,
    outputs: list[Path] | None,
    **options: Any,
) -> None:
    """Fit the samples, at the rank that `polyadic.select_rank` recommends if it is ``"auto"``."""
    import polyadic as pa
    from polyadic.parafac2.selection import scan_ranks
    from polyadic.plot.text import sanitize_lines

    by_mode = constraints.build(samples.input_labels)
    if isinstance(rank, str):
        scan = scan_ranks(samples, None, 1, by_mode, options["n_starts"], is_interactive())
        if scan.rank is None:
            raise ValueError(f"{scan.reason} Give the rank yourself.")
        print(sanitize_lines(scan))
        rank = scan.rank
    model: Any = pa.fit_parafac2(samples, rank, constraints=by_mode, **options)
    print(sanitize_lines(model))
    write_model_outputs(model, outputs)


def write_new_scores(
    model: Parafac2Model,
    data: Any,
    metadata: Path | None,
    source: InputOptions,
    output: Path | None,
) -> None:
    """Write or print each sample's scores and relative error."""
    from polyadic.io.export import write_table
    from polyadic.model.tables import create_dataframe, name_columns
    from polyadic.parafac2.scoring import match_columns, transform_samples
    from polyadic.plot.text import sanitize_lines

    samples = match_columns(model, data)
    scores, errors = transform_samples(model, samples)
    columns = name_columns("component", scores) | {"relative_error": errors}
    table = create_dataframe(join_metadata(samples.labels, samples, metadata, source), 0, columns)
    if output:
        write_table(table, output)
    print(f"saved {output}" if output else sanitize_lines(table.to_string(float_format="%.4g")))
