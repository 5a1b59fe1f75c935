"""``polyadic denoise``."""

import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from polyadic.cli.figures import validate_figure_output, write_figure
from polyadic.cli.options import Seed, is_interactive, parse_mode, parse_rank

if TYPE_CHECKING:
    from polyadic.denoising.result import Denoised
    from polyadic.denoising.scene import Scene
    from polyadic.io.contents import FileArray

_FileOption = partial(typer.Option, metavar="FILE")


def denoise(
    source: Annotated[Path, typer.Argument(metavar="IN", help="The noisy cube.")],
    output: Annotated[
        Path, typer.Argument(metavar="OUT", help="ENVI (.hdr, .img), .tif, .mat or .npy.")
    ],
    noise: Annotated[Path | None, _FileOption(help="Also write the removed noise.")] = None,
    anomalies: Annotated[
        Path | None, _FileOption(help="Also write a map of RX anomaly scores.")
    ] = None,
    figure: Annotated[
        Path | None, _FileOption(help="Plot before and after: .png, .pdf or .svg.")
    ] = None,
    reference: Annotated[
        Path | None, _FileOption(help="A clean cube: print PSNR, SSIM and spectral angle.")
    ] = None,
    method: Annotated[str, typer.Option(help="patches, or global: one CP model.")] = "patches",
    rank: Annotated[str, typer.Option(metavar="N|auto", help="The global model's rank.")] = "auto",
    band_axis: Annotated[
        str | None, typer.Option(metavar="MODE", help="The axis of bands, if it is not the last.")
    ] = None,
    fill: Annotated[bool, typer.Option("--fill", help="Estimate cells without data.")] = False,
    variable: Annotated[str | None, typer.Option(help="Which array, if there are several.")] = None,
    missing: Annotated[float | None, typer.Option(help="A stored value for no data.")] = None,
    seed: Seed = 0,
) -> None:
    """Remove noise, impulses, stripes and dead lines from a hyperspectral cube."""
    from polyadic.denoising import api
    from polyadic.denoising.scene import Scene
    from polyadic.io.cubes import create_cube, write_map
    from polyadic.model.report import FitWarning

    cube = _open_cube(source, variable, missing)
    scene, _ = Scene.from_cube(cube, None if band_axis is None else parse_mode(band_axis))
    input_paths, reference_scene = [source, *cube.files], None
    if reference is not None:
        reference_cube = _open_cube(reference, None, missing, fallback_variable=cube.name)
        input_paths += [reference, *reference_cube.files]
        reference_scene = _align_reference(reference_cube, cube, scene)
    validate_figure_output(figure, *input_paths)
    _validate_outputs([output, noise, anomalies], input_paths)
    api.validate_job(scene, method, parse_rank(rank))
    create_output = partial(create_cube, source=cube, band_axis=scene.band_axis, missing=missing)
    with ExitStack() as stack:
        # The printed result includes the text of any FitWarning.
        stack.enter_context(warnings.catch_warnings(action="ignore", category=FitWarning))
        signal_writer = stack.enter_context(create_output(output))
        noise_writer = noise and stack.enter_context(create_output(noise, is_residual=True))
        result = api.denoise(
            cube,
            method=method,
            rank=parse_rank(rank),
            band_axis=scene.band_axis,
            fill=fill,
            out=signal_writer,
            seed=seed,
            progress=is_interactive(),
        )
        if noise_writer:
            result.write_noise(noise_writer)
    print(f"{result}\nwrote {output}")
    if anomalies is not None:
        write_map(
            anomalies, result.compute_anomaly_scores(), "anomaly_score", cube, scene.band_axis
        )
        print(f"wrote {anomalies}")
    if figure is not None:
        from polyadic.plot.denoising import plot_denoised

        write_figure(figure, plot_denoised, result)
        print(f"wrote {figure}")
    if reference_scene is not None:
        _print_quality(result, reference_scene)


def _open_cube(
    path: Path, variable: str | None, missing: float | None, fallback_variable: str | None = None
) -> FileArray:
    """Open a dense array; ``fallback_variable`` selects one if the file holds several."""
    from polyadic.io.contents import FileArray, SeveralArraysError
    from polyadic.io.files import open_lazily

    try:
        cube = open_lazily(path, variable=variable, missing=missing)
    except SeveralArraysError:
        if fallback_variable is None:
            raise
        cube = open_lazily(path, variable=fallback_variable, missing=missing)
    if not isinstance(cube, FileArray):
        raise ValueError(f"{path} holds a sparse tensor, not a cube")
    return cube


def _align_reference(reference: FileArray, cube: FileArray, scene: Scene) -> Scene:
    """Return ``reference`` with the rows, columns and bands of ``scene``, matched by label."""
    import numpy as np

    from polyadic.denoising.scene import Scene
    from polyadic.model.labels import Labels

    def get_image_labels(array: FileArray, band_axis: int) -> Labels:
        modes = sorted(range(3), key=lambda mode: mode == band_axis)
        labels = array.labels.select_modes(modes)
        # Formats name the same modes differently, so names count only if both use the same.
        has_same_dims = set(reference.labels.dims) == set(cube.labels.dims)
        return labels if has_same_dims else replace(labels, dims=(None,) * 3)

    aligned, _ = Scene.from_cube(reference, None)
    if aligned.shape[2] != scene.shape[2]:
        aligned = replace(aligned, band_axis=scene.band_axis)
    labels = get_image_labels(reference, aligned.band_axis)
    match = get_image_labels(cube, scene.band_axis).match(labels, "the reference")
    if not match.is_identity:
        aligned = Scene(match.permute_array(np.moveaxis(aligned.data, aligned.band_axis, 2)), 2)
    if aligned.shape != scene.shape:
        raise ValueError(f"the reference has shape {reference.shape}, not {cube.shape}")
    return aligned


def _validate_outputs(cube_paths: list[Path | None], input_paths: list[Path]) -> None:
    from polyadic.io.atomic import validate_output_path
    from polyadic.io.cubes import list_output_files

    paths = [path for cube_path in cube_paths if cube_path for path in list_output_files(cube_path)]
    for index, path in enumerate(paths):
        validate_output_path(path, *input_paths)
        if path.resolve() in [other.resolve() for other in paths[:index]]:
            raise ValueError(f"{path} would be written twice; give each output a distinct name")


def _print_quality(result: Denoised, reference: Scene) -> None:
    from polyadic.denoising.quality import compute_quality

    for name, scene in (("before:", result.source), ("after:", result.scene)):
        psnr, ssim, angle = compute_quality(scene, reference)
        print(f"{name:8}PSNR {psnr:.2f} dB, SSIM {ssim:.4f}, spectral angle {angle:.2f} degrees")
