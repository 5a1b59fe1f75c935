"""``polyadic fit``."""

import time
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from polyadic.checks import validate_choice
from polyadic.cli import parafac2
from polyadic.cli.options import (
    Center,
    ConstraintOptions,
    DeviceOptions,
    Loss,
    MergeModes,
    Metadata,
    Rank,
    Scale,
    Seed,
    is_interactive,
    join_metadata,
    merge_labels,
    parse_merge_modes,
    parse_mode,
    parse_rank,
)
from polyadic.cli.output import (
    Outputs,
    validate_image_outputs,
    validate_model_outputs,
    write_model_outputs,
)
from polyadic.cli.source import InputOptions


def fit(
    file: Annotated[Path, Argument(description="The data.")],
    *,
    rank: Rank = "auto",
    model_name: Annotated[
        str,
        Option("--model", metavar="cp|parafac2", description="parafac2 lets each sample shift."),
    ] = "cp",
    varying_mode: Annotated[
        str | None, Option(metavar="MODE", description="The mode that shifts; by default 1.")
    ] = None,
    merge_modes: MergeModes = None,
    output: Outputs = None,
    metadata: Metadata = None,
    loss: Loss = "gaussian",
    cell_weights: Annotated[
        Path | None,
        Option(metavar="FILE", description="An array of 1 / variance, broadcast against the data."),
    ] = None,
    constraints: ConstraintOptions,
    fixed: Annotated[
        list[str] | None,
        Option(
            metavar="MODE=FILE",
            description="Known profiles of the first or all components. May be repeated.",
        ),
    ] = None,
    center: Center = None,
    scale: Scale = None,
    init: Annotated[
        str, Option(metavar="auto|svd|random|FILE", description="The start; FILE is a saved model.")
    ] = "auto",
    starts: Annotated[
        int | None, Option(description="The number of starts; by default up to 64.")
    ] = None,
    method: Annotated[str, Option(metavar="auto|als", description="als is plain ALS.")] = "auto",
    max_sweeps: Annotated[int, Option(description="The sweep limit of each stage.")] = 1000,
    tol: Annotated[float, Option(description="Stop at this relative gain per sweep.")] = 1e-6,
    seed: Seed = 0,
    source: InputOptions,
    device: DeviceOptions,
) -> None:
    """Fit a CP or PARAFAC2 model to the tensor in a file."""
    import polyadic as pa
    from polyadic.batch.execution_plan import plan_for_single_fit
    from polyadic.io.files import open_file
    from polyadic.model.labels import Labels
    from polyadic.plot.text import sanitize_lines

    fixed_paths = dict(map(_parse_fixed_option, fixed or ()))
    init_path = Path(init) if init.lower().endswith(".npz") else None
    inputs = file, metadata, cell_weights, init_path, *fixed_paths.values()
    validate_model_outputs(output, merge_modes, *inputs)
    start, parsed_rank = pa.load(init_path) if init_path else init, parse_rank(rank)
    # The printed model includes the text of any FitWarning.
    warning_filter = warnings.catch_warnings(action="ignore", category=pa.FitWarning)
    if validate_choice("--model", model_name.lower(), ("cp", "parafac2")) == "parafac2":
        parafac2.refuse_options(fixed=fixed, center=center, scale=scale, init=init != "auto")
        parafac2.refuse_options(method=method != "auto", loss=loss.lower() != "gaussian")
        parafac2.refuse_options(merge_modes=merge_modes, cell_weights=cell_weights)
        samples = parafac2.read_samples(file, source, device, varying_mode, metadata)
        options = {"n_starts": starts, "max_sweeps": max_sweeps, "tol": tol, "seed": seed}
        with warning_filter:
            parafac2.fit_and_save(samples, parsed_rank, constraints, output, **options)
        return
    parafac2.refuse_options("--model cp", varying_mode=varying_mode)
    with device.open_data(source, file) as data, warning_filter, plan_for_single_fit():
        labels = join_metadata(Labels.from_data(data, len(data.shape)), data, metadata, source)
        validate_image_outputs(output, data)
        merged_modes = parse_merge_modes(merge_modes, labels)
        labels = merge_labels(labels, data, merged_modes)
        by_mode = constraints.build(labels) or {}
        for key, path in fixed_paths.items():
            matrix = _read_fixed_matrix(path)
            is_partial = isinstance(parsed_rank, int) and matrix.shape[1:] < (parsed_rank,)
            fixed_factor = (pa.FixedColumns if is_partial else pa.Fixed)(matrix)
            by_mode.setdefault(labels.get_mode_index(key), []).append(fixed_factor)
        start_time = time.perf_counter()
        model = pa.cp(
            data,
            parsed_rank,
            loss=loss.lower(),
            cell_weights=cell_weights and open_file(cell_weights),
            constraints=by_mode,
            merge_modes=merged_modes,
            init=getattr(start, "model", start),
            absent=device.absent or "zero",
            center=parse_mode(center),
            scale=parse_mode(scale),
            n_starts=starts,
            method=method,
            max_sweeps=max_sweeps,
            tol=tol,
            seed=seed,
            progress=is_interactive(),
        ).to_host()
    model.labels = model.labels.fill_missing(labels, "the data") if metadata else model.labels
    print(f"{sanitize_lines(model)}\nfitted in {time.perf_counter() - start_time:.2f} s")
    write_model_outputs(model, output)


def _read_fixed_matrix(path: Path) -> Any:
    from polyadic.io.files import TABLE_SUFFIXES, open_file

    if path.suffix.lower() not in TABLE_SUFFIXES:
        return open_file(path)
    try:
        return open_file(path, kind="samples.read_sample")
    except ValueError as error:
        raise ValueError(
            f"{error}. --fixed needs one labelled matrix, as export --scores MODE writes"
        ) from None


def _parse_fixed_option(entry: str) -> tuple[int | str, Path]:
    mode, _, file = entry.partition("=")
    if not file:
        raise ValueError(f"--fixed {entry}: give a mode and a file, as in --fixed 1=spectra.csv")
    return parse_mode(mode), Path(file)
