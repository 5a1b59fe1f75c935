"""Component intensities in the units of the data."""

from typing import Any

import numpy as np

from polyadic.fluorescence.grids import find_spectral_modes
from polyadic.kernels.arrays import HostArray
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.model.tables import create_dataframe, name_columns


def compute_fmax(model: CPModel) -> Any:
    """Return each component's fluorescence at its peak, in each sample, beside the metadata.

    ``Fmax[i, r] = weights[r] scores[i, r] max(emission[j, r] excitation[k, r])``, in the units of
    the data. The maximum leaves out emission below the excitation wavelength, where no data
    constrains the model.

    Returns
    -------
    pandas.DataFrame
        A row per sample, with the columns ``fmax_0``, ``fmax_1``, ...

    References
    ----------
    Murphy, Stedmon, Graeber and Bro (2013), "Fluorescence spectroscopy and multi-way techniques.
    PARAFAC".
    """
    model = CPModel.of(model).to_host()
    if model.preprocessing:
        raise ValueError("Fmax is undefined for a model of centred or scaled data")
    mode = find_eem_modes(model.labels)[0]
    fmax = model.factors[mode] * compute_fmax_scales(model)
    return create_dataframe(model.labels, mode, name_columns("fmax", fmax))


def compute_fmax_scales(model: CPModel) -> HostArray:
    """Return each component's Fmax at a score of 1."""
    peaks = [get_peak_values(compute_component_eem(model, r).ravel()) for r in range(model.rank)]
    return np.asarray(model.weights * peaks)


def compute_component_eem(model: CPModel, component: int) -> HostArray:
    """Return the product of a component's two spectra, with 0 below the excitation wavelength."""
    if model.is_complex:
        raise TypeError("a model of fluorescence must be real, but its factors are complex")
    modes = find_eem_modes(model.labels)[1:]
    is_fluorescence = np.greater_equal.outer(*(np.asarray(model.labels.coords[k]) for k in modes))
    return np.asarray(np.outer(*(model.factors[k][:, component] for k in modes)) * is_fluorescence)


def find_eem_modes(labels: Labels) -> tuple[int, int, int]:
    """Return the indices of a model's sample, emission and excitation modes."""
    modes = find_spectral_modes(labels, "the model")
    if len(labels.dims) != 3:
        raise ValueError(
            f"the model must have one mode of samples, but has the modes {labels.dims}"
        )
    return 3 - sum(modes), *modes


def is_eem_model(model: CPModel) -> bool:
    """Return whether ``model`` describes real, uncentred, unscaled EEMs."""
    try:
        return bool(find_eem_modes(model.labels)) and not (model.preprocessing or model.is_complex)
    except ValueError:
        return False


def get_peak_values(factor: HostArray) -> HostArray:
    """Return each column's entry of largest magnitude."""
    return np.take_along_axis(factor, abs(factor).argmax(axis=0, keepdims=True), 0)[0]  # type: ignore[no-any-return]
