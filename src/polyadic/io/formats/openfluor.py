"""The text format of the OpenFluor database of fluorescence models."""

from pathlib import Path

import numpy as np

from polyadic import __version__
from polyadic.fluorescence.grids import interpolate_axis
from polyadic.fluorescence.intensities import find_eem_modes, get_peak_values
from polyadic.model.cp_model import CPModel, normalize_factor

_FIELDS = (
    "name creator email doi reference unit toolbox date fluorometer nSample constraints "
    "validation methods preprocess sources ecozones description"
)


def write_openfluor(model: CPModel, path: Path) -> None:
    """Write the spectra with unit norm on whole wavelengths, below a header to complete."""
    sample_mode, emission_mode, excitation_mode = find_eem_modes(model.labels)
    if model.is_complex:
        raise ValueError("OpenFluor's format cannot hold a complex model")
    if (
        model.preprocessing
        and max(model.preprocessing.spread.shape[k] for k in (emission_mode, excitation_mode)) > 1
    ):
        raise ValueError("the model was scaled by wavelength, so its factors are not spectra")
    constraints = {type(c).__name__ for items in model.constraints for c in items}
    known = {
        "toolbox": f"polyadic {__version__}",
        "nSample": model.shape[sample_mode],
        "constraints": ", ".join(sorted(constraints)),
    }
    lines = ["#", "# Fluorescence Model", "#"]
    lines += [f"{field}\t{known.get(field, '')}" for field in _FIELDS.split()]
    lines += ["#", "# Excitation/Emission (Ex, Em), wavelength (nm), component[n] (intensity)", "#"]
    for tag, mode in (("Ex", excitation_mode), ("Em", emission_mode)):
        wavelengths, factor = np.asarray(model.labels.coords[mode], float), model.factors[mode]
        order = wavelengths.argsort()
        grid = np.unique(
            wavelengths.round().clip(np.ceil(wavelengths.min()), wavelengths.max() // 1)
        )
        spectra = interpolate_axis(factor[order], wavelengths[order], grid, 0)
        spectra = normalize_factor(spectra * np.sign(get_peak_values(spectra)))[0]
        for wavelength, row in zip(grid, spectra, strict=True):
            lines.append("\t".join([tag, f"{wavelength:.0f}", *(f"{value:.8f}" for value in row)]))
    path.write_text("\n".join(lines) + "\n", "utf-8")
