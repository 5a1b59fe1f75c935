"""Losses that only serve to compute other sums with the loss pass."""

from dataclasses import dataclass

import numpy as np

from polyadic.kernels.arrays import Array, get_namespace
from polyadic.losses.base import Loss
from polyadic.losses.builtin import MIN_RATE, Gaussian, compute_log_ratio


class LogRatio(Loss):
    """The part of the Poisson loss that vanishes at a zero count: ``data log(data / model)``."""

    accepts_zero, supports_devices, zero_degree = True, True, 0

    def compute_value(self, data: Array, model: Array) -> Array:
        return compute_log_ratio(data, model)

    def compute_gradient(self, data: Array, model: Array) -> Array:
        return -data / model.clip(MIN_RATE, None)


class ModelSum(Loss):
    """The model itself, so that the gradient is the MTTKRP of the cell weights."""

    accepts_zero, supports_devices, zero_degree = True, True, 1

    def compute_value(self, data: Array, model: Array) -> Array:
        return model

    def compute_gradient(self, data: Array, model: Array) -> Array:
        return get_namespace(model).ones_like(model)


@dataclass(frozen=True, eq=False)
class _DerivedLoss(Loss):
    source: Loss

    def __post_init__(self) -> None:
        object.__setattr__(self, "supports_devices", self.source.supports_devices)

    def compute_gradient(self, data: Array, model: Array) -> Array:
        raise TypeError(f"{self.name} is only summed, and has no gradient")


class ValidatedData(_DerivedLoss):
    """The data itself, which must lie in the domain of ``source``."""

    zero_degree = 0

    def compute_value(self, data: Array, model: Array) -> Array:
        self.source.validate_data(data)
        return data


class SaturatedLoss(_DerivedLoss):
    """The lowest value of ``source`` at each cell's data, with ``0 log 0`` as 0."""

    def compute_value(self, data: Array, model: Array) -> Array:
        xp = get_namespace(data)
        with np.errstate(all="ignore"):
            values, inverse = xp.unique_inverse(data) if self.source.has_link else (data, ...)
            lowest = self.source.compute_value(values, self.source.compute_best_model(values))
            return xp.where(xp.isfinite(lowest), lowest, 0.0)[inverse]


class SquaredMeanError(_DerivedLoss):
    """The squared difference between the data and its expected value under ``source``."""

    accepts_zero = True

    def compute_value(self, data: Array, model: Array) -> Array:
        return (self.source.compute_mean(model) - data) ** 2


@dataclass(frozen=True, eq=False)
class PiecewiseLoss(_DerivedLoss):
    """``source`` where ``abs(model)`` exceeds ``radius``, and least squares elsewhere."""

    radius: float
    accepts_zero = True

    def compute_value(self, data: Array, model: Array) -> Array:
        return self.compute_terms(data, model, 0)[0]

    def compute_terms(self, data: Array, model: Array, order: int) -> list[Array]:
        terms = (loss.compute_terms(data, model, order) for loss in (self.source, Gaussian()))
        return [np.where(abs(model) > self.radius, *pair) for pair in zip(*terms, strict=True)]
