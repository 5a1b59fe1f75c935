"""``polyadic export``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from polyadic.cli.options import parse_mode
from polyadic.cli.output import validate_table_output, write_scores


def export(
    model: Annotated[Path, Argument(description="A saved model, or a tracker's checkpoint.")],
    output: Annotated[
        Path, Argument(description=".csv, .mat, .nc; .tif or .hdr for maps; .txt for OpenFluor.")
    ],
    *,
    scores: Annotated[
        str | None,
        Option(
            metavar="MODE", description="Write only this mode, with its metadata and Fmax, to .csv."
        ),
    ] = None,
) -> None:
    """Write a model's labelled factors for another program."""
    from polyadic.io.atomic import validate_output_path
    from polyadic.io.serialization import load

    validate_output_path(output, model)
    saved = load(model)
    saved = getattr(saved, "model", saved)
    if scores is None:
        saved.export(output)
    else:
        validate_table_output(output)
        mode = saved.labels.get_mode_index(parse_mode(scores))
        write_scores(saved.to_dataframe(mode), saved, mode, output)
    print(f"saved {output}")
