"""The PARAFAC2 model."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.model.report import FitReport
from polyadic.parafac2.samples import Modes, repeat_rows, split_rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Parafac2Model:
    """A PARAFAC2 model: ``X_k ~ B_k diag(weights * A[k]) C'``, with ``B_k' B_k`` constant.

    Its modes are the samples (0), the varying rows (1) and the shared columns (2), whatever their
    order in the input. The columns of ``A``, of each ``B_k`` and of ``C`` have norm one, unless a
    constraint sets their scale.

    Attributes
    ----------
    stacked
        A `CPModel` that holds the weights, labels, constraints and report, and the factors with
        all ``B_k`` stacked. `factor_match_score` compares two of these.
    offsets
        Sample ``k`` has the stacked rows ``offsets[k]:offsets[k + 1]``.
    input_modes
        The mode of the input that each mode of the model came from.

    References
    ----------
    Harshman (1972), "PARAFAC2: Mathematical and technical notes".
    """

    def __init__(
        self, stacked: CPModel, offsets: HostArray, input_modes: Modes = (0, 1, 2)
    ) -> None:
        self.stacked, self.offsets, self.input_modes = stacked, offsets, input_modes

    @property
    def rank(self) -> int:
        """The number of components."""
        return self.stacked.rank

    @property
    def weights(self) -> HostArray:
        """One number per component."""
        return np.asarray(self.stacked.weights)

    @property
    def factors(self) -> list[Any]:
        """The scores ``A``, the list of profiles ``B_k``, and the loadings ``C``."""
        scores, profiles, loadings = self.stacked.factors
        return [scores, split_rows(profiles, self.offsets), loadings]

    @property
    def labels(self) -> Labels:
        """The labels of the samples, of the stacked rows and of the columns."""
        return self.stacked.labels

    @property
    def report(self) -> FitReport | None:
        """The `FitReport` of the fit."""
        return self.stacked.report

    def factor(self, mode: int | str) -> Any:
        """Return the entry of `factors` for a mode given by number or by name."""
        return self.factors[self.labels.get_mode_index(mode)]

    def to_arrays(self) -> list[HostArray]:
        """Return each sample's fitted matrix, with no missing cell, oriented as in the input."""
        scores, profiles, loadings = self.stacked.factors
        rows = profiles * repeat_rows(scores * self.weights, self.offsets)
        arrays = split_rows(rows @ loadings.T, self.offsets)
        return arrays if self.input_modes[1] < self.input_modes[2] else [a.T for a in arrays]

    def transform(self, new: Any, *, modes: Any = None, value: Any = None) -> HostArray:
        """Return the scores of new samples, on the scale of ``factors[0]``.

        ``new``, ``modes`` and ``value`` are as in `fit_parafac2`; one matrix or file is one
        sample. The loadings and the cross-product stay fixed, and each sample gets its own
        profiles. `NonNegative` and `L1` apply as in the fit.
        """
        from polyadic.parafac2.scoring import match_columns, transform_samples

        return transform_samples(self, match_columns(self, new, modes, value))[0]

    def plot(
        self, *, color_by: str | None = None, figsize: tuple[float, float] | None = None
    ) -> Figure:
        """Return the figure of `CPModel.plot`, with a curve per sample in the varying mode."""
        from polyadic.plot.components import plot_components

        return plot_components(self, color_by=color_by, figsize=figsize)

    def to_dataframe(self, mode: int | str = 0) -> Any:
        """Return a mode's factor as `CPModel.to_dataframe` does, with the profiles stacked."""
        return self._label_rows().to_dataframe(mode)

    def to_xarray(self) -> Any:
        """Return the dataset of `CPModel.to_xarray`, with the profiles stacked."""
        return self._label_rows().to_xarray()

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and labelled, stacked factors to ``.csv``, ``.mat`` or ``.nc``."""
        if Path(path).suffix.lower() == ".txt":
            raise ValueError(f"cannot export a PARAFAC2 model to {path}: use .csv, .mat or .nc")
        self._label_rows().export(path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to an ``.npz`` file, which `polyadic.load` reads."""
        from polyadic.io.serialization import save_parafac2_model

        save_parafac2_model(self, path)

    def __repr__(self) -> str:
        row_counts, (sample_count, _, column_count) = np.diff(self.offsets), self.stacked.shape
        lengths = " to ".join(map(str, sorted({row_counts.min(), row_counts.max()})))
        summary = f"{sample_count} samples of {lengths} rows and {column_count} columns"
        details = repr(self.stacked).splitlines()[1:]
        return "\n".join([f"PARAFAC2 model of rank {self.rank}, {summary}", *details])

    def _label_rows(self) -> CPModel:
        """Return `stacked` with each row's label, and its sample as the variable ``row_sample``."""
        labels, (names, rows, _) = self.labels, self.labels.coords
        if rows is None:
            rows = np.arange(self.offsets[-1]) - repeat_rows(self.offsets[:-1], self.offsets)
        names = np.arange(len(self.offsets) - 1) if names is None else names
        variables = {"row_sample": repeat_rows(names, self.offsets), **labels.metadata[1]}
        labels = labels.replace_rows(1, rows).replace_metadata(1, variables)
        return CPModel(*self.stacked, labels=labels, report=self.report)


def compute_coordinates(profiles: HostArray, sample_count: int) -> HostArray:
    """Return an ``H`` for which ``H' H`` is the mean cross-product of the stacked ``profiles``."""
    return np.asarray(np.linalg.qr(profiles, "r") / np.sqrt(sample_count))
