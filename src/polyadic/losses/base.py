"""The Loss protocol."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from polyadic.kernels.arrays import HostArray, get_namespace

#: The relative step of the finite difference in `Loss.compute_curvature`.
_DIFFERENCE_STEP = 1e-6


class Loss(ABC):
    """An elementwise loss. Subclass it with `compute_value` and `compute_gradient`.

    A fit minimises ``sum(cell_weights * compute_value(data, model))`` over the observed cells,
    where ``model`` is the sum of the components. The methods receive NumPy arrays of equal shape,
    which hold some of the cells, and must not modify them. Like a NumPy dtype, a loss compares
    equal to its `name`.

    Attributes
    ----------
    is_nonnegative
        Whether the loss needs ``model >= 0``. If so, every factor is kept non-negative.
    is_scale_free
        Whether the data may be centred and scaled, and multiplying it multiplies the best model.
    accepts_zero
        Whether the methods are finite where ``data`` is 0, so missing cells need no removal.
    supports_devices
        Whether the methods also take PyTorch and CuPy arrays. If not, GPU data is copied to the
        host in every pass.
    zero_degree
        ``p`` if ``compute_value(0, model)`` is ``model ** p / p`` for p = 1 or 2, and 0 if it is
        zero. A pass over sparse data then visits only the stored cells, and those at which the
        model exceeds `zero_radius`.

    References
    ----------
    Hong, Kolda and Duersch (2020), "Generalized canonical polyadic tensor decomposition".

    Examples
    --------
    >>> class Gamma(Loss):
    ...     is_nonnegative = True
    ...
    ...     def compute_value(self, data, model):
    ...         return data / model - np.log(data / model) - 1
    ...
    ...     def compute_gradient(self, data, model):
    ...         return (model - data) / model**2
    >>> Gamma().compute_curvature(np.array([1.0]), np.array([2.0]))
    array([0.25])
    """

    is_nonnegative: bool = False
    is_scale_free: bool = False
    accepts_zero: bool = False
    supports_devices: bool = False
    zero_degree: int | None = None

    @abstractmethod
    def compute_value(self, data: HostArray, model: HostArray) -> HostArray:
        """Return each cell's loss: the negative log-likelihood, or half the unit deviance.

        Terms that depend only on ``data`` may be left out, since a deviance subtracts the minimum.
        """

    @abstractmethod
    def compute_gradient(self, data: HostArray, model: HostArray) -> HostArray:
        """Return the derivative of `compute_value` with respect to ``model``."""

    def compute_curvature(self, data: HostArray, model: HostArray) -> HostArray:
        """Return a non-negative estimate of the second derivative, which only affects speed.

        The default is ``gradient / (model - data)``, the weight of iteratively reweighted least
        squares, or else a finite difference of the gradient.
        """
        gradient = self.compute_gradient(data, model)
        step = _DIFFERENCE_STEP * (abs(model) + abs(data) + self.has_link) + 1e-150
        difference = (self.compute_gradient(data, model + step) - gradient) / step
        is_distant = (abs(model - data) > step) & (not self.has_link)
        return np.asarray(abs(np.divide(gradient, model - data, difference, where=is_distant)))

    def compute_terms(self, data: HostArray, model: HostArray, order: int) -> list[HostArray]:
        """Return the loss and its first ``order`` derivatives; an override may share their work."""
        methods = self.compute_value, self.compute_gradient, self.compute_curvature
        return [method(data, model) for method in methods[: order + 1]]

    def compute_mean(self, model: HostArray) -> HostArray:
        """Return the expected value of the data: the inverse link, by default the identity."""
        return model

    def compute_best_model(self, data: HostArray) -> HostArray:
        """Return the model that minimises each cell's loss: the link, found by bisection."""
        if not self.has_link:
            return data
        xp, step = get_namespace(data), 8.0 if self.is_nonnegative else 16.0
        position = xp.zeros_like(data) + 16.0 * self.is_nonnegative
        with np.errstate(all="ignore"):
            for _ in range(50):
                gradient = self.compute_gradient(data, xp.sinh(position))
                # A gradient that is NaN or has underflowed points toward zero.
                direction = xp.where(abs(gradient) > 0, gradient, position)
                position, step = position - step * xp.sign(direction), step / 2
        return xp.sinh(position)  # type: ignore[no-any-return]

    def compute_null_model(self, mean: float) -> float:
        """Return the constant model that fits are compared with, for data with this ``mean``."""
        if self.has_link and mean:
            return float(self.compute_best_model(np.array([mean]))[0])
        return mean if self.is_nonnegative else 0.0

    def validate_data(self, data: HostArray) -> None:  # noqa: B027 - optional for subclasses
        """Raise ValueError if a value of ``data`` is outside the domain of the loss."""

    @property
    def name(self) -> str:
        """The name in summaries and saved files; by default that of the class."""
        return type(self).__name__

    @property
    def zero_radius(self) -> float:
        """The largest magnitude of the model at which a ``zero_degree`` of 2 holds."""
        return math.inf

    @property
    def has_link(self) -> bool:
        """Whether the expected value differs from the sum of the components."""
        return type(self).compute_mean is not Loss.compute_mean

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return other == self.name
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class UnsavedLoss(Loss):
    """The placeholder for a user-defined loss in a loaded model."""

    saved_name: str
    had_link: bool

    def compute_value(self, data: HostArray, model: HostArray) -> HostArray:
        raise ValueError(
            f"the loss {self.name} is code, which a saved file does not hold; "
            "assign it to model.loss first"
        )

    compute_gradient = compute_value

    def compute_mean(self, model: HostArray) -> HostArray:
        return self.compute_value(model, model) if self.had_link else model

    @property
    def name(self) -> str:
        return self.saved_name

    @property
    def has_link(self) -> bool:
        return self.had_link
