"""Rayleigh and Raman scatter, which is not trilinear and so must be left out of a fit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from polyadic.checks import validate_choice, validate_float
from polyadic.fluorescence.grids import restore_order, to_standard_order
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.solve import compute_left_vectors
from polyadic.kernels.threads import single_blas_thread

if TYPE_CHECKING:
    import xarray

#: The O-H stretch of water, in 1/cm.
WATER_RAMAN_SHIFT = 3400.0
#: In nm: the limits of an estimated half-width, and the least that it grows in a step.
_MIN_WIDTH, _MAX_WIDTH, _MIN_STEP = 5.0, 40.0, 2.0
#: A band grows while the residual at its edge exceeds a multiple of that in the next so many nm.
_FLANK_WIDTH = 25.0
#: The rank of the fit and that multiple, in each stage. A fit of the final rank would absorb a band
#: that is still far too narrow. Tuned on the tuning set of ``benchmarks/study.py``.
_STAGES = ((1, 2.5), (6, 1.5))
#: A second-order band crosses too few scans to be measured as well, but is not much narrower.
_MIN_SECOND_ORDER_RATIO = 0.6
#: In nm. A component's two spectra overlap, so its trilinear model is not zero any nearer.
_ZERO_DISTANCE = 60.0
#: The samples are reduced to this many principal images.
_IMAGE_COUNT = 3


def mask_scatter(
    eems: xarray.DataArray,
    widths: float | Mapping[str, float] | None = None,
    *,
    below: str = "missing",
    raman_shift: float = WATER_RAMAN_SHIFT,
) -> xarray.DataArray:
    """Return EEMs with NaN in the scatter bands and below the excitation wavelength.

    For the excitation wavelength ``x``, the bands ``rayleigh_1`` and ``rayleigh_2`` are centred on
    the emission wavelengths ``x`` and ``2 x``, and ``raman_1`` and ``raman_2`` on ``r`` and
    ``2 r``, where ``1 / r = 1 / x - raman_shift``. Fluorescence has a low rank and scatter has not,
    so each band is widened until a low-rank fit has no larger residuals at its edge than beyond.

    Parameters
    ----------
    eems : xarray.DataArray
        With the modes ``emission`` and ``excitation``, in nm.
    widths : float or dict, optional
        Half-widths in nm, for every band or by name, in place of the estimates. 0 keeps a band.
    below : {"missing", "zero"}
        What the cells more than 60 nm below the excitation wavelength become. Zeros keep spikes
        out of the parts of a spectrum that no other cell determines.
    raman_shift : float
        The solvent's Raman shift in 1/cm; by default that of water.

    Returns
    -------
    xarray.DataArray
        A copy. Its attributes ``rayleigh_1_width``, ... hold the half-widths.

    References
    ----------
    Murphy, Stedmon, Graeber and Bro (2013), "Fluorescence spectroscopy and multi-way techniques.
    PARAFAC".

    Examples
    --------
    >>> import xarray
    >>> coords = {"emission": [290, 300, 320, 334], "excitation": [300, 305]}
    >>> mask_scatter(xarray.DataArray(np.ones((4, 2)), coords), 5).sel(excitation=300).values
    array([nan, nan,  1., nan])
    """
    validate_choice("below", below, ("missing", "zero"))
    ordered = to_standard_order(eems, "eems")
    emission, excitation = (ordered[dim].values.astype(float) for dim in ordered.dims[-2:])
    raman = 1 / (1 / excitation - 1e-7 * validate_float("raman_shift", raman_shift, 1, 4000))
    centres = {
        "rayleigh_1": excitation,
        "rayleigh_2": 2 * excitation,
        "raman_1": raman,
        "raman_2": 2 * raman,
    }
    offsets = {name: emission[:, None] - centre for name, centre in centres.items()}
    if not isinstance(widths, Mapping):
        widths = {} if widths is None else dict.fromkeys(centres, widths)
    given = {
        validate_choice("a key of widths", name, list(centres)): validate_float("widths", width, 0)
        for name, width in widths.items()
    }
    values = np.array(ordered.values)
    if len(given) < len(centres):
        with single_blas_thread:
            given = _estimate_widths(values.reshape(-1, *values.shape[-2:]), offsets, given)
    values[..., offsets["rayleigh_1"] < 0] = np.nan
    if below == "zero":
        values[..., offsets["rayleigh_1"] < -_ZERO_DISTANCE] = 0
    values[..., _find_band_cells(offsets, given)] = np.nan
    result = restore_order(ordered.copy(data=values), eems)
    return result.assign_attrs({f"{name}_width": given[name] for name in centres})  # type: ignore[no-any-return]


def _find_band_cells(offsets: Mapping[str, HostArray], widths: Mapping[str, float]) -> HostArray:
    return np.any([(abs(offsets[name]) <= w) & (w > 0) for name, w in widths.items()], axis=0)


def _estimate_widths(
    values: HostArray, offsets: Mapping[str, HostArray], given: Mapping[str, float]
) -> dict[str, float]:
    """Return the half-width of each band, given each cell's distance from its centre."""
    widths = dict.fromkeys(offsets, _MIN_WIDTH) | dict(given)
    # Instruments write zeros where they skip a scatter band.
    is_measured = np.isfinite(values) & (values != 0)
    is_usable = 2 * is_measured.sum(axis=0) > len(values)
    if not is_usable.any():
        return widths
    images = _compute_principal_images(np.where(is_measured & is_usable, values, 0))
    for rank, ratio in _STAGES:
        previous = None
        while widths != previous:
            previous, is_observed = dict(widths), is_usable & ~_find_band_cells(offsets, widths)
            residuals = _compute_residuals(images, is_observed, rank)[is_observed]
            columns = np.nonzero(is_observed)[1]
            for name in offsets.keys() - given.keys():
                widths[name] = max(
                    _grow_width(
                        previous[name], side * offsets[name][is_observed], residuals, columns, ratio
                    )
                    for side in (1, -1)
                )
    for name in {"rayleigh_2", "raman_2"} - given.keys():
        widths[name] = max(
            widths[name], round(_MIN_SECOND_ORDER_RATIO * widths[name[:-1] + "1"], 0)
        )
    return widths


def _compute_principal_images(values: HostArray) -> HostArray:
    """Return the leading combinations of the samples, as emission x image x excitation."""
    matrix = values.reshape(len(values), -1).astype(float) / abs(values).max()
    vectors = compute_left_vectors(matrix, _IMAGE_COUNT)
    return np.asarray((vectors.T @ matrix).reshape(-1, *values.shape[1:]).swapaxes(0, 1))


def _compute_residuals(images: HostArray, is_observed: HostArray, rank: int) -> HostArray:
    """Return each cell's residual norm in a low-rank fit to the observed cells, by ALS."""
    weights = np.tile(is_observed, images.shape[1]).astype(float)
    matrix = images.reshape(weights.shape) * weights
    rank = min(rank, 1 + min(is_observed.shape) // 5)
    # Low-order cosines are a smooth start, which favours fluorescence over scatter.
    left = np.cos(np.outer(np.linspace(0, np.pi, len(matrix)), np.arange(rank)))
    for _ in range(10):
        right = np.linalg.qr(_solve_rows(matrix.T, weights.T, left))[0]
        left = _solve_rows(matrix, weights, right)
        fitted, left = left @ right.T, np.linalg.qr(left)[0]
    return np.asarray(np.linalg.norm((matrix - fitted).reshape(images.shape), axis=1))


def _solve_rows(matrix: HostArray, weights: HostArray, basis: HostArray) -> HostArray:
    """Return the coefficients of each row's observed cells in an orthonormal basis."""
    rank = basis.shape[1]
    grams = weights @ (basis[:, :, None] * basis[:, None]).reshape(len(basis), -1)
    grams = grams.reshape(-1, rank, rank) + 1e-6 * np.eye(rank)
    return np.asarray(np.linalg.solve(grams, (matrix @ basis)[..., None])[..., 0])


def _grow_width(
    width: float, distances: HostArray, residuals: HostArray, columns: HostArray, ratio: float
) -> float:
    """Return a larger ``width`` if the cells nearest to one flank of a band are fitted badly."""
    is_flank = (distances > width) & (distances <= width + _FLANK_WIDTH)
    distances, residuals = distances[is_flank], residuals[is_flank]
    if not (column_count := len(np.unique(columns[is_flank]))):
        return width
    edge = max(width + _MIN_STEP, np.sort(distances)[column_count // 4])
    inner, outer = residuals[distances <= edge], residuals[distances > edge]
    if edge > _MAX_WIDTH or min(len(inner), len(outer)) < 3:
        return width
    is_scatter = np.quantile(inner, 0.75) > ratio * np.quantile(outer, 0.75)
    return float(np.ceil(edge)) if is_scatter else width
