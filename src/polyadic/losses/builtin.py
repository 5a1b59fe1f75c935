"""The built-in losses, and the resolution of the ``loss`` argument."""

import math
from dataclasses import dataclass

import numpy as np

from polyadic.checks import validate_choice, validate_float
from polyadic.kernels.arrays import Array, cast_array, get_namespace
from polyadic.losses.base import Loss

#: A model under a non-negative loss is raised to this, so that its logarithm is finite.
MIN_RATE = 1e-20
#: Fewer cells do not repay loading Numba.
MIN_COMPILED_CELLS = 1 << 12
#: This many standard deviations give 95% efficiency in Gaussian noise (Huber, 1981).
HUBER_CONSTANT = 1.345


def compute_log_ratio(data: Array, model: Array) -> Array:
    """Return ``data log(data / model)``, with ``0 log 0`` as 0."""
    return data * get_namespace(model).log(data.clip(MIN_RATE, None) / model.clip(MIN_RATE, None))


class _BuiltinLoss(Loss):
    accepts_zero = supports_devices = True

    @property
    def name(self) -> str:
        return type(self).__name__.lower()


class _FusedLoss(_BuiltinLoss):
    """A loss that implements only `compute_terms`."""

    def compute_value(self, data: Array, model: Array) -> Array:
        return self.compute_terms(data, model, 0)[0]

    def compute_gradient(self, data: Array, model: Array) -> Array:
        return self.compute_terms(data, model, 1)[1]

    def compute_curvature(self, data: Array, model: Array) -> Array:
        return self.compute_terms(data, model, 2)[2]


@dataclass(frozen=True, eq=False)
class Gaussian(_BuiltinLoss):
    """Least squares: ``(model - data)^2 / 2``."""

    is_scale_free, zero_degree = True, 2

    def compute_value(self, data: Array, model: Array) -> Array:
        return 0.5 * (model - data) ** 2

    def compute_gradient(self, data: Array, model: Array) -> Array:
        return model - data

    def compute_curvature(self, data: Array, model: Array) -> Array:
        return get_namespace(model).ones_like(model)


@dataclass(frozen=True, eq=False)
class Poisson(_BuiltinLoss):
    """Counts with the mean ``model``: ``model - data + data log(data / model)``."""

    is_nonnegative, zero_degree = True, 1

    def compute_value(self, data: Array, model: Array) -> Array:
        return model - data + compute_log_ratio(data, model)

    def compute_gradient(self, data: Array, model: Array) -> Array:
        return 1 - data / model.clip(MIN_RATE, None)

    def compute_curvature(self, data: Array, model: Array) -> Array:
        return data / model.clip(MIN_RATE, None) ** 2

    def validate_data(self, data: Array) -> None:
        if (data < 0).any():
            raise ValueError(
                f"loss='poisson' needs counts of 0 or more, but the data holds "
                f"{float(data.min()):g}; mark such cells as missing, or use another loss"
            )


@dataclass(frozen=True, eq=False)
class Bernoulli(_FusedLoss):
    """Zeros and ones with the log-odds ``model``: ``log(1 + exp(model)) - data model``."""

    def compute_terms(self, data: Array, model: Array, order: int) -> list[Array]:
        if (
            isinstance(model, np.ndarray)
            and model.dtype == np.float64
            and model.size > MIN_COMPILED_CELLS
        ):
            from polyadic.losses.kernels.bernoulli import compute_bernoulli_terms

            cells = np.ascontiguousarray(data, np.float64).reshape(-1), model.reshape(-1)
            return list(compute_bernoulli_terms(*cells).reshape(3, *model.shape)[: order + 1])
        xp, sign, magnitude = get_namespace(model), 1 - 2 * data, abs(model)
        margin, odds = sign * model, xp.exp(-magnitude.clip(None, 60))
        terms = [xp.log1p(odds) + margin.clip(0, None)]
        if order:
            # The probability of the outcome that did not occur.
            error = xp.maximum(odds, cast_array(margin > 0, odds.dtype)) / (1 + odds)
            # The second term bounds Newton's step at a cell that is confidently mispredicted.
            terms += [sign * error, xp.maximum(odds / (1 + odds) ** 2, error / (2 + magnitude))]
        return terms[: order + 1]

    def compute_mean(self, model: Array) -> Array:
        return 1 / (1 + get_namespace(model).exp((-model).clip(None, 80)))

    def compute_null_model(self, mean: float) -> float:
        return math.log(mean / (1 - mean)) if 0 < mean < 1 else 0.0

    def validate_data(self, data: Array) -> None:
        if len(invalid := data[(data != 0) & (data != 1)]):
            raise ValueError(
                f"loss='bernoulli' needs zeros and ones, but the data holds "
                f"{float(invalid[0]):g}; threshold it, or use the poisson loss for counts"
            )


@dataclass(frozen=True, eq=False)
class Huber(_FusedLoss):
    """A loss for data with outliers: quadratic in the residual up to ``threshold``, then linear.

    With ``r = model - data`` and ``c = clip(r, -threshold, threshold)``, it is ``c (r - c / 2)``.

    Parameters
    ----------
    threshold
        In the units of the data, after any scaling. By default the fit sets it to 1.345 robust
        standard deviations of its residuals, and ``model.loss.threshold`` has the result.

    References
    ----------
    Huber (1964), "Robust estimation of a location parameter".

    Examples
    --------
    >>> Huber(1.0).compute_value(np.array([0.5, 10.0]), np.zeros(2))
    array([0.125, 9.5  ])
    """

    threshold: float | None = None
    is_scale_free, zero_degree = True, 2

    def __post_init__(self) -> None:
        if self.threshold is not None:
            threshold = validate_float("Huber's threshold", self.threshold, 1e-300)
            object.__setattr__(self, "threshold", threshold)

    def compute_terms(self, data: Array, model: Array, order: int) -> list[Array]:
        if (threshold := self.threshold) is None:
            raise ValueError("this Huber loss has no threshold yet; use pa.Huber(threshold)")
        residual = model - data
        clipped = residual.clip(-threshold, threshold)
        terms = [clipped * (residual - 0.5 * clipped), clipped][: order + 1]
        return [*terms, threshold / abs(residual).clip(threshold, None)] if order == 2 else terms

    @property
    def zero_radius(self) -> float:
        return self.threshold or math.inf


BUILTIN_LOSSES: dict[str, type[Loss]] = {
    "gaussian": Gaussian,
    "poisson": Poisson,
    "bernoulli": Bernoulli,
    "huber": Huber,
}


def resolve_loss(loss: object) -> Loss:
    """Return the Loss that the argument ``loss`` names or is."""
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, str):
        return BUILTIN_LOSSES[validate_choice("loss", loss, tuple(BUILTIN_LOSSES))]()
    hint = f"; write {loss.__name__}()" if isinstance(loss, type) else ""
    raise TypeError(f"loss must be a name such as 'poisson', or a pa.Loss, not {loss!r}{hint}")
