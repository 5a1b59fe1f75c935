"""The optimisation problem of a fit under any loss and cell weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.solver import Evaluation
from polyadic.kernels.arrays import Array, HostArray, to_host
from polyadic.losses.auxiliary import ModelSum, SaturatedLoss, SquaredMeanError, ValidatedData
from polyadic.losses.base import Loss
from polyadic.losses.builtin import BUILTIN_LOSSES, Poisson
from polyadic.tensors.base import Tensor
from polyadic.tensors.cell_weights import contract_weights
from polyadic.tensors.loss_pass import LossQuery, ZeroSample
from polyadic.tensors.masked import MaskedTensor


class DataTotals(NamedTuple):
    """The weighted sums over the observed cells of 1, of the data, and of the lowest loss."""

    weight: float
    data: float
    min_loss: float


class DevianceShift(NamedTuple):
    """The part of the deviance that is ``constant`` near the solution, and the size of the rest."""

    constant: float
    remainder: float


@dataclass(frozen=True, eq=False, kw_only=True)
class LossProblem(FitProblem):
    """Minimise the deviance, ``2 sum(cell_weights * loss)``, plus the penalties.

    The solver sees ``sqrt(deviance / null_deviance)``, which under the Gaussian loss is the
    relative error. The methods take factors on the host, with the weights multiplied into one.

    Attributes
    ----------
    cell_weights, zero_sample
        As in `LossQuery`.
    null_deviance
        The deviance of `null_model`, which `replace_loss` computes.
    precision
        The type of the elementwise arithmetic.
    shift
        Outliers add a large constant to the deviance, which would make any relative tolerance
        too loose. The objective leaves it out.
    max_relative_noise
        A bound on the noise that sets the strength of a prior, where the deviance overstates it.
    """

    loss: Loss
    cell_weights: tuple[HostArray, ...]
    totals: DataTotals
    null_deviance: float = 0.0
    precision: type[np.floating] = np.float64
    shift: DevianceShift = field(default=DevianceShift(0.0, 0.0))
    max_relative_noise: float = 1.0
    zero_sample: ZeroSample | None = None

    def compute_loss(
        self, factors: Sequence[HostArray], order: int = 0, mode: int | None = None
    ) -> list[HostArray]:
        """Return the loss and its derivatives, as `LossQuery` describes them."""
        query = LossQuery(
            self.loss, order, mode, self.device_weights, self.precision, self.zero_sample
        )
        return self.tensor.compute_loss(query, factors)

    def compute_deviance(self, factors: Sequence[HostArray]) -> float:
        """Return the deviance of a model."""
        return self.to_deviance(float(self.compute_loss(factors)[0]))

    def to_deviance(self, total_loss: float) -> float:
        """Return the deviance of a model with this sum of weighted losses."""
        deviance = 2 * (total_loss - self.totals.min_loss)
        if not deviance > -1e-3 * abs(self.totals.data) - 1e-9 * self.totals.weight:
            raise ValueError(
                f"the loss {self.loss} gives a deviance of {deviance:g}; its compute_value must be "
                "finite, with its minimum where compute_mean(model) == data"
            )
        return max(deviance, 0.0)

    def compute_row_equations(self, mode: int, factors: Sequence[HostArray]) -> list[HostArray]:
        """Return the loss, the gradient and the R x R Hessian of each row of factor ``mode``."""
        values, gradient, triangles = self.compute_loss(factors, 2, mode)
        size, rank = gradient.shape
        hessians, upper = np.empty((size, rank, rank)), np.triu_indices(rank)
        hessians[:, *upper] = hessians.mT[:, *upper] = triangles
        return [values, gradient, hessians]

    def contract_weights(self, mode: int, factors: Sequence[HostArray]) -> HostArray:
        """Return the MTTKRP of the cell weights, which are 0 at the missing cells."""
        return contract_observed_weights(self.tensor, self.cell_weights, mode, factors)

    def replace_loss(self, loss: Loss) -> LossProblem:
        """Return the problem under ``loss``, with its `null_deviance`."""
        problem = replace(self, loss=loss)
        first, *others = create_constant_factors(self.tensor.shape)
        null_deviance = problem.compute_deviance([first * problem.null_model, *others])
        return replace(problem, null_deviance=null_deviance)

    @cached_property
    def device_weights(self) -> tuple[Array, ...]:
        """``cell_weights`` on the device of the data."""
        return tuple(map(self.tensor.to_device, self.cell_weights))

    @property
    def supports_em(self) -> bool:
        """Whether `PoissonSweeper` can solve it."""
        free = [constraint for constraint in self.constraints if not constraint.is_fixed]
        is_scale_free = bool(free) and all(constraint.scale_free for constraint in free)
        return type(self.loss) is Poisson and is_scale_free and self.totals.data > 0

    @property
    def samples_zeros(self) -> bool:
        """Whether the data is sparse, with too many zeros to sum the loss over in every pass."""
        from polyadic.tensors.sparse_loss import get_max_visited_cells  # It loads Numba.

        tensor = self.tensor
        max_count = get_max_visited_cells(tensor.stored_cell_count)
        is_sampled = self.loss.zero_degree is None and tensor.cell_count > max_count
        return is_sampled and has_absent_zeros(tensor)

    @property
    def null_model(self) -> float:
        """The constant that the loss compares a fit with."""
        return self.loss.compute_null_model(self.totals.data / (self.totals.weight or 1))

    @cached_property
    def rounding_error(self) -> float:
        """The rounding error of a deviance."""
        size = self.null_deviance + abs(self.totals.min_loss)
        size += abs(self.totals.data) * (not self.loss.is_scale_free)
        return float(np.finfo(self.precision).eps) * size

    def evaluate_deviance(
        self, deviance: float, penalty: float = 0.0, rounding: float = 0.0
    ) -> Evaluation:
        """Return the quality of a model with this deviance, penalty and extra rounding error."""
        (constant, remainder), rounding = self.shift, self.rounding_error + rounding
        excess = deviance + penalty - constant
        if excess < remainder:  # A smooth continuation that stays positive.
            excess = remainder**2 / (2 * remainder - excess) if remainder else 0.0
        null = max(self.null_deviance, 1e3 * self.rounding_error) or 1.0
        scale = max(null - constant, remainder)
        objective = math.sqrt(excess / scale)
        resolution = math.sqrt((excess + rounding) / scale) - objective
        return Evaluation(math.sqrt(max(deviance, 0) / null), objective, resolution)


def has_absent_zeros(tensor: Tensor) -> bool:
    """Return whether ``tensor`` has observed cells that it does not store."""
    return tensor.stored_cell_count < round(tensor.cell_count * tensor.observed_fraction)


def compute_data_totals(
    tensor: Tensor, loss: Loss, cell_weights: tuple[HostArray, ...]
) -> DataTotals:
    """Return the totals, or raise ValueError if a cell is outside the domain of ``loss``."""
    ones = create_constant_factors(tensor.shape)

    def sum_cells(summand: Loss) -> float:
        return float(tensor.compute_loss(LossQuery(summand, weights=cell_weights), ones)[0])

    if has_absent_zeros(tensor):
        loss.validate_data(np.zeros(1))
    total, is_builtin = sum_cells(ValidatedData(loss)), type(loss) in BUILTIN_LOSSES.values()
    weight = float(contract_observed_weights(tensor, cell_weights, 0, ones).sum())
    return DataTotals(weight, total, 0.0 if is_builtin else sum_cells(SaturatedLoss(loss)))


def contract_observed_weights(
    tensor: Tensor, weights: tuple[HostArray, ...], mode: int, factors: Sequence[HostArray]
) -> HostArray:
    """Return the MTTKRP of the product of ``weights``, over the observed cells of ``tensor``."""
    if not isinstance(tensor, MaskedTensor):
        return contract_weights(weights, factors, mode)
    if weights:
        return tensor.compute_loss(LossQuery(ModelSum(), 1, mode, weights), factors)[1]
    marked = to_host(tensor.pattern.mttkrp(mode, list(map(tensor.to_device, factors))))
    return contract_weights((), factors, mode) - marked if tensor.marks_missing else marked


def compute_mean_deviances(tensor: Tensor, loss: Loss, iterate: Iterate, mode: int) -> HostArray:
    """Return the mean deviance over each row of ``mode``, or NaN if it has no observed cell."""
    factors, counts = absorb_weights(iterate), tensor.count_observed(mode)
    has_offset = compute_data_totals(tensor, loss, ()).min_loss
    [sums] = tensor.compute_loss(LossQuery(loss, 0, mode), factors)
    if has_offset:
        sums = sums - tensor.compute_loss(LossQuery(SaturatedLoss(loss), 0, mode), factors)[0]
    return np.asarray(2 * sums.clip(0) / np.where(counts, counts, np.nan))


def compute_mean_error(tensor: Tensor, loss: Loss, factors: list[HostArray]) -> float:
    """Return ``|X - expected values| / |X|`` over the observed cells."""
    if loss.has_link:
        residual = float(tensor.compute_loss(LossQuery(SquaredMeanError(loss)), factors)[0]) ** 0.5
    else:
        residual = tensor.compute_residual(list(map(tensor.to_device, factors)))
    return residual / tensor.norm if tensor.norm else math.inf if residual else 0.0


def absorb_weights(iterate: Iterate, mode: int = 0) -> list[HostArray]:
    """Return the factors, with the weights multiplied into that of ``mode``."""
    return [f * iterate.weights if k == mode else f for k, f in enumerate(iterate.factors)]


def create_constant_factors(shape: Sequence[int]) -> list[HostArray]:
    """Return the factors of the rank-1 model that is 1 in every cell."""
    return [np.ones((size, 1)) for size in shape]
