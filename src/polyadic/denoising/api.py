"""``polyadic.denoise``: checks the options and runs the chosen method."""

import warnings
from math import prod
from typing import Any, NamedTuple

import numpy as np

from polyadic.checks import MAX_RANK, require_memory, validate_choice, validate_integer
from polyadic.denoising.band_noise import compute_detail_level
from polyadic.denoising.global_method import fit_global_model
from polyadic.denoising.result import Denoised
from polyadic.denoising.scene import ALL, Scene
from polyadic.denoising.tiles import map_tiles
from polyadic.denoising.whitening import MIN_BANDS, WhitenedTile, denoise_by_patches, whiten_tile
from polyadic.kernels.arrays import HostArray
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.model.report import FitWarning

MAX_BANDS = 4096
#: Real scenes (AVIRIS, HYDICE, EnMAP) reach 12, and spectrally smoothed noise 24 or more.
_MAX_DETAIL_LEVEL = 20
_LITTLE_REMOVED = (
    "Almost nothing was removed: the estimated noise is under 5% of the variation between "
    "adjacent pixels. Either the cube is clean, or its bands share their noise, as after spectral "
    "smoothing or interpolation. Denoise before such processing, or keep only every second or "
    "third band."
)
_TOO_LITTLE_DATA = (
    f"cube has too little data to estimate the noise: it needs {MIN_BANDS} bands that are not "
    "constant, and an area of at least 7 x 7 pixels with data"
)


def denoise(
    cube: Any,
    *,
    method: str = "patches",
    rank: int | str = "auto",
    band_axis: int | str | None = None,
    fill: bool = False,
    out: Any = None,
    seed: int = 0,
    progress: bool = False,
) -> Denoised:
    """Split a hyperspectral cube into signal and noise, with nothing to tune.

    Random noise of any strength per band is removed, as are impulses, stripes and dead lines in
    bands that show evidence of them. Constant bands, saturated areas, and pixels with one value
    in every band are returned as they are.

    Parameters
    ----------
    cube
        Rows x columns x bands, with at least 8 bands and 7 x 7 pixels. It may be on disk. NaN or
        a mask marks no data.
    method
        ``"patches"`` fits a small CP model to each group of similar patches, a tile at a time.
        ``"global"`` fits one model to the whole cube, in memory, and returns that model too.
    rank
        The rank of the global model.
    band_axis
        The number or name of the axis of bands. By default it is the last, unless the cube's
        labels name another ``band`` or ``wavelength``, or end in ``y, x``. Of a stack of
        TIFF pages it is the first or the last, whichever has the lower rank.
    fill
        Estimate the cells that have no data, which otherwise stay NaN.
    out
        A floating-point array of the cube's shape to write the signal into, such as a memory map.
    seed
        The seed of the models' random starts.
    progress
        Show a progress bar on standard error.

    Returns
    -------
    Denoised
        The signal, the noise and each band's noise level.

    Warns
    -----
    FitWarning
        If almost nothing was removed.

    Notes
    -----
    The model is ``cube[i, j] = mean + sigma * (basis @ z[i, j] + white noise)``. ``sigma`` comes
    from regressing each band on the others [1]_, and ``basis`` from PCA with optimal shrinkage
    [2]_. Similar patches of ``z`` are grouped as in BM3D [3]_, and each group ``G`` is fitted by
    minimising ``|G - [A, B, C]|^2 + ridge (|A|^2 + |B|^2 + |C|^2)``.

    References
    ----------
    .. [1] Bioucas-Dias and Nascimento (2008), Hyperspectral subspace identification.
    .. [2] Gavish and Donoho (2017), Optimal shrinkage of singular values.
    .. [3] Dabov et al. (2007), Image denoising by sparse 3-D transform-domain collaborative
       filtering.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> clean = np.einsum("i,j,k->ijk", np.hanning(30), np.hanning(30), np.linspace(1, 2, 40))
    >>> result = denoise(clean + 0.1 * rng.standard_normal(clean.shape))
    >>> print(result.band_sigma.mean().round(2), np.std(result.signal - clean) < 0.02)
    0.1 True
    """
    seed = validate_integer("seed", seed, 0)
    source, labels = Scene.from_cube(cube, band_axis)
    is_global, fixed_rank = validate_job(source, method, rank)
    target = Scene(_prepare_output(out, source), source.band_axis)
    if is_global:
        summary, model = _run_global_method(source, target, labels, fixed_rank, seed, fill)
    else:
        summary, model = _run_patch_method(source, target, seed, fill, progress), None
    note = _LITTLE_REMOVED if summary.detail_level > _MAX_DETAIL_LEVEL else ""
    if note:
        warnings.warn(note, FitWarning, stacklevel=2)
    return Denoised(target.data, summary.sigma, summary.dimension, model, labels, source, note)


def validate_job(source: Scene, method: str, rank: int | str) -> tuple[bool, int | None]:
    """Refuse what `denoise` cannot do; return whether ``method`` is global, and any fixed rank."""
    is_global = validate_choice("method", method, ("patches", "global")) == "global"
    fixed_rank = None if rank == "auto" else validate_integer("rank", rank, 1, MAX_RANK)
    if fixed_rank and not is_global:
        raise ValueError(f"rank={rank} needs the global method; pass method='global' or omit rank")
    if not MIN_BANDS <= source.shape[2] <= MAX_BANDS:
        raise ValueError(
            f"cube must have {MIN_BANDS} to {MAX_BANDS} bands to estimate the noise from, but "
            f"axis {source.band_axis} has {source.shape[2]}; is that the right band axis?"
        )
    if is_global:
        require_memory(80 * prod(source.shape), "the global method", "use the patches method")
    return is_global, fixed_rank


class _Summary(NamedTuple):
    """The estimates of a tile or a scene. ``sigma`` is 0 for a band that was not changed."""

    sigma: HostArray
    pixel_count: int
    dimension: int
    detail_level: float


def _summarise_tile(tile: WhitenedTile, band_count: int, dimension: int) -> _Summary:
    sigma = np.bincount(tile.bands, tile.sigma, band_count)
    detail_level = compute_detail_level(tile.cube, tile.is_valid)
    return _Summary(sigma, int(tile.is_valid.sum()), dimension, detail_level)


def _prepare_output(out: Any, source: Scene) -> Any:
    shape = tuple(source.data.shape)
    if out is None:
        byte_count = prod(shape) * source.precision.itemsize
        require_memory(byte_count, "the signal", "pass a memory map or other array on disk as out")
        return np.empty(shape, source.precision)
    if tuple(getattr(out, "shape", ())) != shape or np.dtype(out.dtype).kind != "f":
        raise ValueError(f"out must be a floating-point array of the cube's shape, {shape}")
    are_arrays = isinstance(out, np.ndarray) and isinstance(source.data, np.ndarray)
    if out is source.data or (are_arrays and np.may_share_memory(out, source.data)):
        raise ValueError("out must not be the cube itself, which is read while out is written")
    return out


def _run_patch_method(
    source: Scene, target: Scene, seed: int, fill: bool, progress: bool
) -> _Summary:
    def denoise_tile(tile: HostArray) -> tuple[HostArray, _Summary | None]:
        if (whitened := whiten_tile(tile)) is None:
            return tile, None
        signal, dimension = denoise_by_patches(whitened, seed)
        whitened.write_signal(tile, signal, fill=fill)
        return tile, _summarise_tile(whitened, tile.shape[2], dimension)

    summaries = list(filter(None, map_tiles(source, target, denoise_tile, progress=progress)))
    if not summaries:
        raise ValueError(_TOO_LITTLE_DATA)
    sigmas, counts, dimensions, levels = map(np.array, zip(*summaries, strict=True))
    weights = counts[:, None] * (sigmas > 0)
    sigma = np.hypot.reduce(sigmas * np.sqrt(weights / np.maximum(weights.sum(axis=0), 1)))
    return _Summary(sigma, counts.sum(), int(dimensions.max()), float(np.median(levels)))


def _run_global_method(
    source: Scene, target: Scene, labels: Labels, rank: int | None, seed: int, fill: bool
) -> tuple[_Summary, CPModel]:
    cube = source.read()
    if (whitened := whiten_tile(cube)) is None:
        raise ValueError(_TOO_LITTLE_DATA)
    model, dimension = fit_global_model(whitened, rank, seed)
    whitened.write_signal(cube, model.to_array(), fill=fill)
    target.write(ALL, ALL, cube)
    factors, spectra = model.factors[:2], np.zeros((cube.shape[2], model.rank))
    spectra[whitened.bands] = model.factors[2]
    factors.insert(source.band_axis, spectra)
    weights, *factors = (part.astype(source.precision) for part in (model.weights, *factors))
    summary = _summarise_tile(whitened, cube.shape[2], dimension)
    return summary, CPModel(weights, factors, labels=labels)
