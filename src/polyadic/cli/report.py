"""``polyadic report``."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from polyadic.cli.options import DeviceOptions, parse_mode
from polyadic.cli.parafac2 import open_samples
from polyadic.cli.source import InputOptions


def report(
    model: Annotated[Path, Argument(description="A saved model, or a tracker's checkpoint.")],
    *,
    data: Annotated[
        Path | None, Option(description="The model's data, which adds CORCONDIA and outliers.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", description="The page to write; by default MODEL with .html."),
    ] = None,
    title: Annotated[str | None, Option(description="The page's heading.")] = None,
    samples: Annotated[
        str | None, Option(metavar="MODE", description="The mode in which to look for outliers.")
    ] = None,
    source: InputOptions,
    device: DeviceOptions,
) -> None:
    """Write one self-contained HTML page about a model."""
    from polyadic.io.atomic import validate_output_path
    from polyadic.io.serialization import load
    from polyadic.parafac2.model import Parafac2Model
    from polyadic.plot.report import write_report

    if data is None and (source, device, samples) != (InputOptions(), DeviceOptions(), None):
        raise ValueError("options that describe the data need its file; add --data FILE")
    output = output or model.with_suffix(".html")
    validate_output_path(output, model, data)
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"cannot write a page to {output}: name an .html file")
    saved = load(model)
    opened: AbstractContextManager[Any]
    if data is None or isinstance(saved, Parafac2Model):
        opened = nullcontext(data and open_samples(data, source, device))
    else:
        opened = device.open_data(source, data, saved.absent)
    with opened as X:
        write_report(
            output,
            saved,
            X,
            title=title or (data or model).stem,
            mode=parse_mode(samples),
            absent=device.absent,
        )
    print(f"saved {output}")
