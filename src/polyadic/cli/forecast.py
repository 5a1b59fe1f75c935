"""``polyadic forecast``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def forecast(
    checkpoint: Annotated[Path, Argument(description="A tracker's checkpoint.")],
    *,
    steps: Annotated[int, Option(description="The number of slices to forecast.")] = 1,
    output: Annotated[
        Path, Option("--output", "-o", description=".csv, .tsv, .nc, .npz, .npy or .mat.")
    ],
) -> None:
    """Write the next slices that a tracker expects, with their time labels."""
    import numpy as np

    from polyadic.io.array_output import validate_array_outputs, write_array
    from polyadic.io.contents import FileArray
    from polyadic.io.serialization import load
    from polyadic.model.labels import Labels
    from polyadic.stream.tracker import Tracker

    if not isinstance(tracker := load(checkpoint), Tracker):
        raise ValueError(f"{checkpoint} is a model; give the --checkpoint of polyadic track")
    order, time_mode = len(tracker.layout.shape) + 1, tracker.layout.time_mode
    validate_array_outputs([output], order, checkpoint)
    labels = Labels.from_data(slices := tracker.forecast(steps), order)
    if labels.coords[time_mode] is None:  # Continue the slice indices.
        indices = tracker.slices + np.arange(steps)
        name = labels.dims[time_mode] or "slice"
        labels = labels.remove_mode(time_mode).insert_mode(time_mode, name, indices)
    write_array(output, FileArray(np.asarray(slices), labels, "forecast"), is_wide=False)
    print(f"saved {output}")
