"""The ``--output`` option of the commands that write a model or its scores."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from polyadic.model.cp_model import CPModel

Output = Annotated[
    Path | None,
    Option("--output", "-o", description="Save the model (.npz), or export it (.csv, .mat, .nc)."),
]
Outputs = Annotated[
    list[Path] | None,
    Option(
        "--output",
        "-o",
        description="Save the model (.npz), or export it (.csv, .mat, .nc) or the maps of its "
        "merged modes (.tif, .hdr). May be repeated.",
    ),
]


def validate_model_outputs(
    outputs: list[Path] | None, merge_modes: str | None, *inputs: Path | None
) -> None:
    """Call `validate_model_output` for each output; an image needs two ``merge_modes``."""
    for output in outputs or ():
        validate_model_output(output, *inputs)
        if is_image_output(output):
            from polyadic.io.maps import validate_map_output

            validate_map_output(merge_modes.count(",") + 1 if merge_modes else 0, output)


def validate_image_outputs(outputs: Iterable[Path | None] | None, data: Any) -> None:
    """Refuse an image that would replace a file of ``data``, such as its ENVI header."""
    from polyadic.io.atomic import validate_output_path

    for output in filter(is_image_output, filter(None, outputs or ())):
        from polyadic.io.cubes import list_output_files

        for file in list_output_files(output):
            validate_output_path(file, *getattr(data, "files", ()))


def is_image_output(output: Path) -> bool:
    """Return whether ``output`` names a GeoTIFF or ENVI file."""
    if output.suffix.lower() == ".npz":  # The usual case needs no further import.
        return False
    from polyadic.io.export import IMAGE_SUFFIXES

    return output.suffix.lower() in IMAGE_SUFFIXES


def validate_model_output(output: Path | None, *inputs: Path | None) -> None:
    """Before any work, refuse an output of an unknown format, or that is one of the inputs."""
    from polyadic.io.atomic import validate_output_path

    validate_output_path(output, *inputs)
    if output and output.suffix.lower() == ".txt":
        raise ValueError(f"cannot write {output}: name a .npz, .csv, .mat or .nc file")
    if output and output.suffix.lower() != ".npz":
        from polyadic.io.export import validate_export_format

        validate_export_format(output)


def write_model_output(model: CPModel, output: Path) -> None:
    """Save or export the model, according to the suffix of ``output``."""
    (model.save if output.suffix.lower() == ".npz" else model.export)(output)


def write_model_outputs(model: CPModel, outputs: list[Path] | None) -> None:
    """Call `write_model_output` for each output, and print its name."""
    for output in outputs or ():
        write_model_output(model, output)
        print(f"saved {output}")


def validate_table_output(output: Path | None, *inputs: Path | None) -> None:
    """Before any work, refuse an output that is not a CSV file, or that is one of the inputs."""
    from polyadic.io.atomic import validate_output_path

    validate_output_path(output, *inputs)
    if output and output.suffix.lower() != ".csv":
        raise ValueError(f"cannot write a table to {output}: name a .csv file")


def write_scores(table: Any, model: CPModel, mode: int, output: Path) -> None:
    """Write a table that begins with scores in ``mode``, with Fmax if they are of EEM samples."""
    from polyadic.fluorescence.intensities import compute_fmax_scales, find_eem_modes, is_eem_model
    from polyadic.io.export import write_table
    from polyadic.model.tables import name_columns

    if is_eem_model(model) and find_eem_modes(model.labels)[0] == mode:
        fmax = table.iloc[:, : model.rank].to_numpy() * compute_fmax_scales(model)
        table = table.assign(**name_columns("fmax", fmax))
    write_table(table, output)
