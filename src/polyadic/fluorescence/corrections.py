"""Blank subtraction, inner-filter correction, Raman normalisation and dilution."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from polyadic.checks import validate_float
from polyadic.fluorescence.grids import (
    are_wavelengths,
    interpolate_axis,
    restore_order,
    to_standard_order,
)
from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import format_items

if TYPE_CHECKING:
    import xarray

#: The coordinates in which `polyadic.read_eems` returns the absorbance on each spectral mode.
ABSORBANCE_COORDS = ("emission_absorbance", "excitation_absorbance")
#: In nm: the excitation wavelength and the emission range that define the Raman unit.
_RAMAN_EXCITATION, _RAMAN_RANGE = 350.0, (371.0, 428.0)
#: The inner-filter correction holds up to this sum of the two absorbances per cm.
_MAX_TOTAL_ABSORBANCE = 1.5
#: A spectrum that ends below this absorbance per cm is extended to longer wavelengths.
_MAX_EXTENDED_ABSORBANCE = 0.05


def correct_eems(
    eems: xarray.DataArray,
    *,
    blank: Any = None,
    absorbance: Any = None,
    path_length: float = 1.0,
    raman: Any = False,
    dilution: Any = None,
) -> xarray.DataArray:
    """Return ``(F - blank) 10 ** ((A_ex + A_em) / 2) dilution / raman_area`` for the EEMs ``F``.

    ``A`` is the absorbance per cm; the formula is that of a 1 cm fluorescence cell at right angles.
    Samples are matched by label, and spectra on other wavelengths are interpolated linearly.

    Parameters
    ----------
    eems : xarray.DataArray
        With the modes ``emission`` and ``excitation``, in nm, and one mode of samples.
    blank : xarray.DataArray, path or False, optional
        One blank, or one per sample. By default, those that `read_eems` found.
    absorbance : xarray.DataArray, pandas.DataFrame, pandas.Series, path or False, optional
        Decadic absorbance by wavelength, of the solutions as they were measured: one spectrum, or
        one per sample. By default, those that `read_eems` found.
    path_length : float
        The path length of the absorbance measurement, in cm.
    raman : bool, float or one per sample
        True converts to Raman units: it divides by the integral of the blank from 371 to 428 nm
        emission, at 350 nm excitation. Numbers are such areas, from a separate scan.
    dilution : float, str or one per sample, optional
        The dilution factor, such as 10 for 1 mL made up to 10 mL, or the coordinate that has it.

    Returns
    -------
    xarray.DataArray
        A copy, whose attribute ``corrections`` lists the steps that were applied.

    References
    ----------
    Kothawala, Murphy, Stedmon, Weyhenmeyer and Tranvik (2013), "Inner filter correction of
    dissolved organic matter fluorescence".
    Lawaetz and Stedmon (2009), "Fluorescence intensity calibration using the Raman scatter peak of
    water".

    Examples
    --------
    >>> import xarray
    >>> coords = {"emission": [400, 410], "excitation": [300, 310]}
    >>> F = xarray.DataArray(np.full((2, 2), 3.0), coords)
    >>> correct_eems(F, blank=F - 2, dilution=5).values
    array([[10., 10.],
           [10., 10.]])
    """
    path_length = validate_float("path_length", path_length, 1e-4)
    ordered = to_standard_order(eems, "eems")
    if ordered.ndim > 3:
        raise ValueError(f"eems must have one mode of samples, but its modes are {eems.dims}")
    blanks = None if blank is False else _get_blanks(ordered, blank)
    spectra = None if absorbance is False else _get_absorbance(ordered, absorbance)
    values, steps = np.array(ordered.values), []
    if blanks is not None:
        values -= blanks
        steps.append("blank")
    if spectra is not None:
        values *= _compute_inner_filter_factors(ordered, *(a / path_length for a in spectra))
        steps.append("inner filter")
    if raman is not False:
        if raman is True and blanks is None:
            raise ValueError("raman=True needs a blank; give one, or give the Raman areas")
        areas = compute_raman_areas(ordered.copy(data=blanks)) if raman is True else raman
        values /= _get_sample_factors(ordered, areas, "raman")
        steps.append("Raman")
    if dilution is not None:
        values *= _get_sample_factors(ordered, dilution, "dilution")
        steps.append("dilution")
    earlier = [step for step in eems.attrs.get("corrections", "").split(", ") if step]
    if repeated := [step for step in steps if step in earlier]:
        raise ValueError(f"eems already has the corrections {repeated}; start from the raw EEMs")
    result = ordered.copy(data=values).drop_vars(["blank", *ABSORBANCE_COORDS], errors="ignore")
    result.attrs |= {"corrections": ", ".join(earlier + steps)}
    result.attrs |= {"units": "RU"} if "Raman" in steps else {}
    return restore_order(result, eems)  # type: ignore[no-any-return]


def compute_raman_areas(blanks: xarray.DataArray) -> HostArray:
    """Return the area of each blank's Raman peak, by the trapezoidal rule, or NaN."""
    blanks = to_standard_order(blanks, "blanks")
    emission, excitation = (blanks[dim].values for dim in blanks.dims[-2:])
    scans = interpolate_axis(blanks.values, excitation, np.array([_RAMAN_EXCITATION]))[..., 0]
    grid = np.unique(np.append(emission.clip(*_RAMAN_RANGE), _RAMAN_RANGE))
    return np.asarray(np.trapezoid(interpolate_axis(scans, emission, grid), grid))


def _get_blanks(eems: Any, blank: Any) -> HostArray | None:
    """Return a blank for each sample, on the grid of ``eems``."""
    if blank is None and "blank" not in eems.coords:
        return None
    if isinstance(blank, str | os.PathLike):
        from polyadic.io.eems import read_eems

        blank = read_eems(blank)
    blank = to_standard_order(eems.coords["blank"] if blank is None else blank, "blank")
    values = _select_samples(eems, blank, 2, "blank")
    for axis in (-2, -1):
        source, target = (array[array.dims[axis]].values for array in (blank, eems))
        values = interpolate_axis(values, source, target, axis)
    values = np.broadcast_to(values, eems.shape)
    advice = "give blank=, or leave the step out with blank=False (--no-blank)"
    _refuse_samples(eems, np.isnan(values).all(axis=(-2, -1)), "there is no blank", advice)
    return values


def _get_absorbance(eems: Any, absorbance: Any) -> list[HostArray] | None:
    """Return each sample's absorbance at its emission and at its excitation wavelengths."""
    import xarray

    if absorbance is None:
        if ABSORBANCE_COORDS[0] not in eems.coords:
            return None
        return [eems.coords[name].values for name in ABSORBANCE_COORDS]
    if isinstance(absorbance, str | os.PathLike):
        from polyadic.io.eems import read_absorbance

        names = eems[eems.dims[0]].values if eems.ndim == 3 else eems.coords.get("sample", "")
        axes = [eems[dim].values for dim in eems.dims[-2:]]
        spectra = read_absorbance(absorbance, np.atleast_1d(names).astype(str).tolist(), axes)
        return [values.reshape(*eems.shape[:-2], -1) for values in spectra]
    absorbance = xarray.DataArray(absorbance)
    dims = [dim for dim in absorbance.dims if are_wavelengths(absorbance[dim].values)]
    dims = [dim for dim in dims if dim not in eems.dims[:-2]]
    if len(dims) != 1:
        raise ValueError(
            "absorbance must be a DataArray, DataFrame or Series with one axis that is labelled "
            "with wavelengths in nm"
        )
    absorbance = absorbance.sortby(dims).transpose(..., *dims).astype(float)
    values, source = _select_samples(eems, absorbance, 1, "absorbance"), absorbance[dims[0]].values
    return [interpolate_axis(values, source, eems[dim].values) for dim in eems.dims[-2:]]


def _compute_inner_filter_factors(eems: Any, emission: HostArray, excitation: HostArray) -> Any:
    """Return ``10 ** ((A_ex + A_em) / 2)``, given the absorbances per cm."""
    advice = "give absorbance=, or leave the step out with absorbance=False (--no-inner-filter)"
    _refuse_samples(eems, np.isnan(excitation).all(axis=-1), "there is no absorbance", advice)
    # A detector's range often exceeds that of the absorbance scan, where nothing absorbs any more.
    indices = np.maximum.accumulate(np.isfinite(emission) * np.arange(emission.shape[-1]), axis=-1)
    last = np.take_along_axis(emission, indices, -1)
    emission = np.where(last < _MAX_EXTENDED_ABSORBANCE, last, emission)
    total = emission[..., None] + excitation[..., None, :]
    is_fluorescence = np.greater.outer(*(eems[dim].values for dim in eems.dims[-2:]))
    is_uncovered = (np.isnan(total) & is_fluorescence).any(axis=(-2, -1))
    advice = "crop the EEMs to its range, with --emission and --excitation or DataArray.sel"
    _refuse_samples(eems, is_uncovered, "the absorbance does not cover every wavelength", advice)
    is_opaque = ((total > _MAX_TOTAL_ABSORBANCE) & is_fluorescence).any(axis=(-2, -1))
    if is_opaque.any():
        warnings.warn(
            f"the total absorbance exceeds {_MAX_TOTAL_ABSORBANCE} in "
            f"{_format_samples(eems, is_opaque)}, so the inner-filter correction is unreliable; "
            "dilute the sample, or crop the short wavelengths",
            stacklevel=3,
        )
    return 10 ** (total / 2)


def _get_sample_factors(eems: Any, factors: Any, name: str) -> HostArray:
    """Return one positive number per sample, shaped to broadcast against ``eems``."""
    import pandas
    import xarray

    if isinstance(factors, str):
        if factors not in eems.coords:
            raise ValueError(f"{name} names {factors!r}, but eems has only {[*eems.coords]}")
        factors = eems.coords[factors].values
    factors = pandas.Series(factors) if isinstance(factors, Mapping) else factors
    values = _select_samples(eems, xarray.DataArray(factors), 0, name)
    if values.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be numbers, not {format_items(values.ravel())}")
    advice = "for a Raman area, the blank must cover 371 to 428 nm emission at 350 nm excitation"
    is_invalid = ~(np.isfinite(values) & (values > 0))
    cause = f"{name} is not a positive number"
    _refuse_samples(eems, is_invalid, cause, advice if name == "raman" else "correct it")
    return values[..., None, None]


def _select_samples(eems: Any, array: Any, trailing_count: int, name: str) -> HostArray:
    """Return ``array`` for each sample of ``eems``. One item applies to every sample."""
    shape = array.shape[array.ndim - trailing_count :]
    if array.ndim == trailing_count or array.shape[: -trailing_count or None] == (1,):
        is_for_one_sample = eems.ndim == 3 and array.ndim > trailing_count and name != "blank"
        if not is_for_one_sample:
            return np.asarray(array.values).reshape(shape)
    if eems.ndim == 3 and array.ndim == trailing_count + 1:
        expected, actual = eems.indexes.get(eems.dims[0]), array.indexes.get(array.dims[0])
        if expected is not None and actual is not None and actual.is_unique:
            indices = actual.astype(str).get_indexer(expected.astype(str))
            advice = f"its labels are {format_items(actual)}"
            _refuse_samples(eems, indices < 0, f"{name} has no entry", advice)
            return np.asarray(array.values[indices])
        if len(array) == len(eems) and (
            expected is None or actual is None or actual.equals(expected)
        ):
            return np.asarray(array.values)
    raise ValueError(
        f"{name} must be for all samples, or for each with its own label; it has shape "
        f"{array.shape}, and eems has {eems.shape}"
    )


def _refuse_samples(eems: Any, is_invalid: Any, cause: str, advice: str) -> None:
    if np.any(is_invalid):
        raise ValueError(f"{cause} for {_format_samples(eems, is_invalid)}; {advice}")


def _format_samples(eems: Any, is_selected: Any) -> str:
    if eems.ndim == 2:
        return "the sample"
    return format_items(eems[eems.dims[0]].values[np.broadcast_to(is_selected, len(eems))])
