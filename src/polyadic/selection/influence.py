"""Leverage and residual per sample, for finding outliers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from polyadic.batch.loss_problem import compute_mean_deviances
from polyadic.batch.problem import Iterate
from polyadic.batch.scoring import prepare_model_input
from polyadic.kernels.arrays import HostArray, square_magnitudes, to_host
from polyadic.kernels.solve import multiply_gram
from polyadic.kernels.statistics import MAD_TO_SIGMA
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.model.matching import normalize_model
from polyadic.selection.consistency import compute_truncated_svd
from polyadic.selection.dispersion import compute_expected_deviances
from polyadic.tensors.base import Tensor, rescale_tensor
from polyadic.tensors.merging import merge_like

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Outliers:
    """The result of `outliers`: the leverage and residual of each sample.

    Attributes
    ----------
    leverage
        The diagonal of ``A pinv(A)`` for the samples' factor ``A``: from 0 to 1, where 1 means
        that the sample alone determines a component.
    residual
        The root mean square of data minus model over each sample's observed cells; NaN for a
        sample with none. Under another loss than least squares, the root of the mean deviance;
        for counts, relative to that which Poisson noise would give the sample.
    leverage_limit
        Three times the mean leverage, and at least 0.2.
    residual_limit
        3.5 robust standard deviations above the median on a log scale, and at least 1.5 times
        the median (1.15 for counts).
    labels, mode
        The data's labels, and the mode that holds the samples.
    """

    leverage: HostArray
    residual: HostArray
    leverage_limit: float
    residual_limit: float
    labels: Labels
    mode: int

    @property
    def flagged(self) -> HostArray:
        """The indices of the samples beyond either limit, the furthest first."""
        excess = np.fmax(self.leverage / self.leverage_limit, self.residual / self.residual_limit)
        return np.argsort(-excess, kind="stable")[: np.count_nonzero(excess > 1)]

    def format_flagged_rows(self) -> Iterator[tuple[Any, str, str]]:
        """Yield the label, leverage and residual of the first ten flagged samples."""
        for row in self.flagged[:10]:
            label = self.labels.get_row_label(self.mode, row)
            yield label, f"{self.leverage[row]:.3f}", f"{self.residual[row]:.4g}"

    def __repr__(self) -> str:
        name = self.labels.get_mode_name(self.mode)
        lines = ["  {}: leverage {}, residual {}".format(*r) for r in self.format_flagged_rows()]
        header = f"{len(self.flagged)} of {len(self.leverage)} in {name} stand out"
        return "\n".join([header, *lines])

    def plot(self) -> Figure:
        """Return a figure of residual against leverage, with the flagged samples labelled."""
        from polyadic.plot.outliers import plot_outliers

        return plot_outliers(self)


def outliers(
    X: Any, model: Any, mode: int | str = 0, *, mask: Any = None, absent: str | None = None
) -> Outliers:
    """Return the leverage and the residual of each sample, and flag the outliers.

    The leverage of sample ``i`` is ``(A pinv(A))[i, i]`` for the factor ``A`` of ``mode``, and its
    residual is the root mean square of ``X[i] - model[i]``. Samples are in the model's order.

    Parameters
    ----------
    X
        The data that ``model`` was fitted to, of any kind.
    model
        A `CPModel` or a ``(weights, factors)`` pair.
    mode
        The mode that holds the samples, by number or by name.
    mask, absent
        As in `polyadic.cp`, but ``absent`` is by default the model's.

    References
    ----------
    Bro (1997), "PARAFAC. Tutorial and applications", on leverages and residuals.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> model = CPModel(None, [rng.random((size, 2)) for size in (30, 7, 8)])
    >>> X = model.to_array() + 0.01 * rng.standard_normal(model.shape)
    >>> X[17] += 0.2 * rng.standard_normal((7, 8))
    >>> int(outliers(X, model).flagged[0])
    17
    """
    model = CPModel.of(model)
    X, mask, _ = merge_like(model.labels, X, mask, None, absent or model.absent)
    tensor = prepare_model_input(model, X, mask, absent)
    labels = model.labels.fill_missing(Labels.from_data(X, len(model.shape)), "X")
    return compute_influence(tensor, model, labels, labels.get_mode_index(mode))


class RowResiduals:
    """The residuals of models of ``tensor``, summed over each row of ``mode``."""

    def __init__(self, tensor: Tensor, mode: int) -> None:
        self._tensor, self._mode = tensor, mode
        self.data_squares = tensor.compute_row_norms(mode) ** 2
        counts = tensor.count_observed(mode)
        self._counts = np.where(counts, counts, np.nan)

    def compute_mean_squares(self, weights: HostArray, factors: Sequence[HostArray]) -> HostArray:
        """Return each row's mean squared residual, or NaN if it has no observed cell."""
        device_factors = list(map(self._tensor.to_device, factors))
        gram, rhs = map(to_host, self._tensor.compute_normal_equations(self._mode, device_factors))
        rows = factors[self._mode] * weights
        squares = self.data_squares + np.vecdot(multiply_gram(rows, gram) - 2 * rhs, rows).real
        return np.asarray(squares.clip(0) / self._counts)


def compute_influence(tensor: Tensor, model: CPModel, labels: Labels, mode: int) -> Outliers:
    """Return the `Outliers` of a validated tensor, without forming the residual."""
    is_squared = model.loss == "gaussian"
    tensor, scale = rescale_tensor(tensor) if is_squared else (tensor, 1.0)
    weights, factors = normalize_model(model)
    basis = compute_truncated_svd(factors[mode][:, weights != 0])[0]
    leverage = square_magnitudes(basis).sum(axis=1)
    if is_squared:
        squares = RowResiduals(tensor, mode).compute_mean_squares(weights / scale, factors)
    else:
        squares = compute_mean_deviances(tensor, model.loss, Iterate(weights, factors), mode)
    min_ratio = 1.5
    if model.loss == "poisson":  # Relative to their expectations, the deviances vary far less.
        squares, min_ratio = squares / compute_expected_deviances(weights, factors, mode), 1.15
    residual = np.sqrt(squares)
    # Those sums cancel, so residuals below this size are rounding error.
    rounding_error = np.sqrt(
        100 * np.finfo(tensor.dtype).eps / tensor.cell_count / tensor.observed_fraction
    )
    rounding_error = rounding_error * tensor.norm if is_squared else 1e-6 * np.nanmax(residual)
    return Outliers(
        leverage,
        residual * scale,
        max(3 * float(leverage.mean()), 0.2),
        _compute_residual_limit(residual, float(rounding_error) or 1.0, min_ratio) * scale,
        labels,
        mode,
    )


def _compute_residual_limit(residual: HostArray, rounding_error: float, min_ratio: float) -> float:
    """Return `Outliers.residual_limit`, ignoring residuals that are zero or NaN."""
    logs = np.log(np.fmax(residual[residual > 0], rounding_error))
    if not len(logs):
        return rounding_error
    median = np.median(logs)
    deviation = MAD_TO_SIGMA * np.median(np.abs(logs - median))
    return float(np.exp(median + max(3.5 * deviation, np.log(min_ratio))))
