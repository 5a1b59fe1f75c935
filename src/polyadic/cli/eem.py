"""``polyadic eem``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from polyadic.cli.figures import validate_figure_output, write_figure
from polyadic.cli.options import Metadata

Range = Annotated[str | None, Option(metavar="LOW:HIGH", description="Keep these wavelengths.")]


def eem(
    sources: Annotated[list[Path], Argument(description="Files or directory trees of EEMs.")],
    *,
    output: Annotated[
        Path, Option("--output", "-o", description="The NetCDF file to write (.nc).")
    ],
    metadata: Metadata = None,
    blank: Annotated[bool, Option(description="Subtract the blanks that are found.")] = True,
    inner_filter: Annotated[
        bool, Option(description="Correct by the absorbance that is found.")
    ] = True,
    path_length: Annotated[float, Option(description="The absorbance cell's length in cm.")] = 1.0,
    raman: Annotated[
        bool, Option(description="Convert to Raman units if there are blanks.")
    ] = True,
    dilution: Annotated[
        str | None,
        Option(metavar="FACTOR|COLUMN", description="A factor, or a column of --metadata."),
    ] = None,
    scatter_width: Annotated[
        float | None, Option(description="Every band's half-width in nm; by default estimated.")
    ] = None,
    below: Annotated[
        str,
        Option(metavar="missing|zero", description="Cells far below the excitation wavelength."),
    ] = "missing",
    emission: Range = None,
    excitation: Range = None,
    rows: Annotated[
        str | None, Option(metavar="emission|excitation", description="What a matrix's rows are.")
    ] = None,
    blank_pattern: Annotated[
        str | None, Option(description="A regular expression for the names of blanks.")
    ] = None,
    decimal: Annotated[str | None, Option(description="The decimal mark, if ambiguous.")] = None,
    encoding: Annotated[str | None, Option(description="The text encoding, such as cp932.")] = None,
    date_order: Annotated[str | None, Option(description="dmy, mdy or ymd, in --metadata.")] = None,
    plot: Annotated[
        Path | None, Option(description="Draw the first 12 results to this file.")
    ] = None,
) -> None:
    """Read fluorescence exports, correct them, mask their scatter, and write one array."""
    import polyadic as pa
    from polyadic.fluorescence.corrections import compute_raman_areas
    from polyadic.io.atomic import validate_output_path
    from polyadic.io.eems import list_eem_files, write_eems

    files = [file for file in list_eem_files(sources) if not (metadata and file.samefile(metadata))]
    validate_output_path(output, metadata, *files)
    validate_figure_output(plot, metadata, *files)
    if output.suffix.lower() != ".nc":
        raise ValueError(f"cannot write EEMs to {output}: name a .nc file")
    ranges = {"emission": _parse_range(emission), "excitation": _parse_range(excitation)}
    eems = pa.read_eems(
        files, rows=rows, blank_pattern=blank_pattern, decimal=decimal, encoding=encoding
    )
    if metadata:
        eems = pa.add_metadata(
            eems, metadata, decimal=decimal, encoding=encoding, date_order=date_order
        )
    areas: Any = False
    if raman and blank and "blank" in eems.coords:
        areas = compute_raman_areas(eems.coords["blank"])
        areas = areas if (areas > 0).any() else False
    if not (eems := eems.sel(ranges)).size:
        raise ValueError("--emission and --excitation leave no wavelengths; widen them")
    eems = pa.correct_eems(
        eems,
        blank=None if blank else False,
        absorbance=None if inner_filter else False,
        path_length=path_length,
        raman=areas,
        dilution=float(dilution)
        if dilution and dilution.replace(".", "", 1).isdecimal()
        else dilution,
    )
    eems = pa.mask_scatter(eems, scatter_width, below=below)
    eems = eems.dropna("emission", how="all").dropna("excitation", how="all")
    write_eems(eems, output)
    if plot:
        write_figure(plot, pa.plot_eems, eems)
    print(f"{_format_summary(eems)}\nsaved {output}")


def _parse_range(text: str | None) -> slice:
    try:
        low, high = (float(bound) if bound else None for bound in (text or ":").split(":"))
    except ValueError:
        raise ValueError(f"a range of wavelengths is written as 250:450, not {text}") from None
    return slice(low, high)


def _format_summary(eems: Any) -> str:
    axes = ", ".join(
        f"{eems.sizes[dim]} {dim} ({eems[dim].values[0]:g} to {eems[dim].values[-1]:g} nm)"
        for dim in eems.dims[1:]
    )
    steps = eems.attrs["corrections"].split(", ")
    skipped = ", ".join(step for step in ("blank", "inner filter", "Raman") if step not in steps)
    skipped = skipped and f"; not applied: {skipped}"
    widths = ", ".join(
        f"{name.removesuffix('_width')} {width:g}"
        for name, width in eems.attrs.items()
        if name.endswith("_width")
    )
    return (
        f"{len(eems)} samples, {axes}\n"
        f"corrections: {eems.attrs['corrections'] or 'none'}{skipped}\n"
        f"scatter half-widths in nm: {widths}\n"
        f"{eems.isnull().values.mean():.0%} of the cells are masked"
    )
