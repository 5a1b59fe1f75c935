"""``polyadic rank``."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from polyadic.cli.figures import validate_figure_output, write_figure
from polyadic.cli.options import (
    Center,
    ConstraintOptions,
    DeviceOptions,
    Loss,
    MergeModes,
    Scale,
    Seed,
    is_interactive,
    merge_labels,
    parse_merge_modes,
    parse_mode,
)
from polyadic.cli.output import (
    Outputs,
    validate_image_outputs,
    validate_model_outputs,
    write_model_output,
)
from polyadic.cli.source import InputOptions

if TYPE_CHECKING:
    from polyadic.selection.scan import RankScan


def rank(
    file: Annotated[Path, Argument(description="The data.")],
    *,
    max_rank: Annotated[
        int | None, Option(ge=1, description="Try every rank up to this, without stopping early.")
    ] = None,
    starts: Annotated[
        int | None, Option(ge=1, description="How many starts to run at each rank.")
    ] = None,
    mode: Annotated[str, Option(description="The mode that holds the samples.")] = "0",
    merge_modes: MergeModes = None,
    output: Outputs = None,
    figure: Annotated[
        Path | None, Option(description="Plot the scan to this file (.png, .svg, .pdf).")
    ] = None,
    as_json: Annotated[bool, Option("--json", description="Print the result as JSON.")] = False,
    loss: Loss = "gaussian",
    constraints: ConstraintOptions,
    center: Center = None,
    scale: Scale = None,
    seed: Seed = 0,
    source: InputOptions,
    device: DeviceOptions,
) -> None:
    """Find how many components the data supports."""
    from polyadic.plot.text import sanitize_lines
    from polyadic.selection.scan import select_rank

    validate_model_outputs(output, merge_modes, file)
    validate_figure_output(figure, file)
    with device.open_data(source, file) as data:
        validate_image_outputs(output, data)
        merged_modes = parse_merge_modes(merge_modes, data.labels)
        scan = select_rank(
            data,
            None if max_rank is None else range(1, max_rank + 1),
            loss=loss.lower(),
            constraints=constraints.build(merge_labels(data.labels, data, merged_modes)),
            merge_modes=merged_modes,
            absent=device.absent or "zero",
            center=parse_mode(center),
            scale=parse_mode(scale),
            mode=parse_mode(mode) or 0,
            n_starts=starts,
            seed=seed,
            progress=is_interactive(),
        )
    print(_format_json(scan) if as_json else sanitize_lines(scan))
    if figure:
        from polyadic.plot.scan import plot_scan

        write_figure(figure, plot_scan, scan)
    for path in output or ():
        if scan.model is None:
            raise ValueError(f"no rank is recommended, so {path} was not written")
        write_model_output(scan.model, path)
        if not as_json:
            print(f"saved {path}")


def _format_json(scan: RankScan) -> str:
    table = [
        {name: value if math.isfinite(value) else None for name, value in row._asdict().items()}
        for row in scan.table
    ]
    result = {"rank": scan.rank, "clear": scan.clear, "reason": scan.reason, "notes": scan.notes}
    return json.dumps(result | {"table": table})
