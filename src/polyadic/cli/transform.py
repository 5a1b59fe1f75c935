"""``polyadic transform``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from polyadic.cli import parafac2
from polyadic.cli.options import DeviceOptions, Metadata, join_metadata, parse_mode
from polyadic.cli.output import (
    is_image_output,
    validate_image_outputs,
    validate_table_output,
    write_scores,
)
from polyadic.cli.source import InputOptions

if TYPE_CHECKING:
    from polyadic.model.cp_model import CPModel


def transform(
    model: Annotated[Path, Argument(description="A saved model.")],
    file: Annotated[Path, Argument(description="New samples, prepared as the model's data was.")],
    *,
    output: Annotated[
        Path | None, Option("--output", "-o", description="A table (.csv), or maps (.tif, .hdr).")
    ] = None,
    samples: Annotated[str, Option(metavar="MODE", description="The mode of the samples.")] = "0",
    threshold: Annotated[
        float, Option(description="Flag a residual above this multiple of the expected one.")
    ] = 2.5,
    metadata: Metadata = None,
    source: InputOptions,
    device: DeviceOptions,
) -> None:
    """Score new samples with a saved model, and flag those that it does not describe."""
    import polyadic as pa
    from polyadic.model.labels import Labels, format_items
    from polyadic.model.tables import create_dataframe
    from polyadic.plot.text import sanitize_lines

    saved, image = pa.load(model), output if output and is_image_output(output) else None
    validate_table_output(None if image else output, model, file, metadata)
    if isinstance(saved, pa.Parafac2Model):
        parafac2.refuse_options(samples=samples != "0", threshold=threshold != 2.5)
        validate_table_output(output)
        data = parafac2.open_samples(file, source, device)
        parafac2.write_new_scores(saved, data, metadata, source, output)
        return
    saved = getattr(saved, "model", saved)
    mode = saved.labels.get_mode_index(parse_mode(samples))
    if image and not (saved.merge and saved.merge.mode == mode):
        raise ValueError(f"cannot write maps to {image}: --samples must be a model's merged mode")
    with device.open_data(source, file, saved.absent) as data:
        validate_image_outputs([image], data)
        _reject_raw_eems(saved, data)
        table = pa.score_samples(data, saved, mode, threshold=threshold, absent=device.absent)
        if image:
            pa.fit_maps(data, saved, absent=device.absent).export(image)
    if metadata:
        labels = Labels.from_data(table, 2).select_modes([0])
        columns = {name: column.to_numpy() for name, column in table.items()}
        table = create_dataframe(join_metadata(labels, table, metadata, source), 0, columns)
    has_data = table["residual"].notna()
    flagged = table.index[table["is_flagged"] & has_data]
    summary = f"{len(flagged)} of {has_data.sum()} samples are not described by the model"
    if not has_data.all():
        summary = f"{len(table) - has_data.sum()} samples have no data; {summary}"
    if not output:
        print(sanitize_lines(table.to_string(float_format="{:.4g}".format)))
    print(sanitize_lines(summary + (f": {format_items(flagged)}" if len(flagged) else "")))
    if output and not image:
        write_scores(table, saved, mode, output)
    if output:
        print(f"saved {output}")


def _reject_raw_eems(model: CPModel, data: Any) -> None:
    from polyadic.fluorescence.intensities import is_eem_model

    if is_eem_model(model) and data.labels.dims == ("sample", "row", "column") != model.labels.dims:
        raise ValueError("the model is of corrected EEMs; run polyadic eem on these files first")
