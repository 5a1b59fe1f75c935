"""The optimisation problem of a CP fit: data, constraints and objective."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from polyadic.batch.kernels.iteration import estimate_resolution
from polyadic.batch.solver import Evaluation, Parameters
from polyadic.constraints.base import Constraint
from polyadic.kernels.arrays import Array, HostArray, get_namespace, to_host
from polyadic.kernels.solve import compute_gram, solve_normal_equations
from polyadic.losses.base import Loss
from polyadic.tensors.base import Tensor


class Iterate(NamedTuple):
    """A model during a fit: NumPy arrays, with real weights, and unit columns if allowed."""

    weights: HostArray
    factors: list[HostArray]


@dataclass(frozen=True, eq=False)
class FitProblem:
    """Minimise ``sqrt(|X - model|^2 + penalties) / |X|`` over the observed cells of ``tensor``.

    ``constraints`` has one entry per mode. A positive ``temperature`` adds the priors of
    `polyadic.batch.sweeps.variational`, for data with missing cells. That of a missing cell has a
    deviation of ``fill_scale`` times the root mean square of the data.
    """

    tensor: Tensor
    constraints: Sequence[Constraint]
    temperature: float = 0.0
    fill_scale: float = math.inf

    @cached_property
    def epsilon(self) -> float:
        """The machine epsilon of the passes over the data."""
        return float(np.finfo(self.tensor.dtype).eps)

    @cached_property
    def penalized_modes(self) -> list[int]:
        """The modes whose constraint adds to the objective."""
        return [mode for mode, constraint in enumerate(self.constraints) if constraint.has_penalty]

    @property
    def is_unconstrained(self) -> bool:
        """Whether every mode is updated by plain least squares."""
        return all(constraint.is_unconstrained for constraint in self.constraints)

    @property
    def is_columnwise(self) -> bool:
        """Whether any component may be dropped or replaced."""
        return all(constraint.is_columnwise for constraint in self.constraints)

    @property
    def is_plain(self) -> bool:
        """Whether the data is complete, and no constraint is stricter than non-negativity."""
        return self.tensor.is_complete and all(c.hals_floor is not None for c in self.constraints)

    @property
    def is_svd(self) -> bool:
        """Whether the solution is the truncated SVD of a matrix."""
        return len(self.constraints) == 2 and self.is_unconstrained and self.tensor.is_complete

    def evaluate(
        self,
        squared_residual: float,
        parameters: Parameters,
        unpack: Callable[[Parameters], tuple[Array, list[Array]]],
    ) -> Evaluation:
        """Return the quality of the model ``unpack(parameters)``, whose arrays are on the device.

        ``squared_residual`` is from the normal equations, and is recomputed if cancellation has
        left it too few digits.
        """
        scale, epsilon = self.tensor.norm**2 or 1.0, self.epsilon
        squared, penalty = squared_residual / scale, 0.0
        if not (resolution := estimate_resolution(squared, epsilon)):
            squared, resolution = self.compute_residual(*unpack(parameters)) ** 2 / scale, epsilon
        if self.penalized_modes:
            penalty = self._compute_penalty(*unpack(parameters)) / scale
        return Evaluation(math.sqrt(squared), math.sqrt(squared + penalty), resolution)

    def compute_residual(self, weights: Array, factors: Sequence[Array]) -> float:
        """Return the exact norm of the data minus the model."""
        return self.tensor.compute_residual([factors[0] * weights, *factors[1:]])

    def _compute_penalty(self, weights: Array, factors: list[Array]) -> float:
        total = 0.0
        for mode in self.penalized_modes:
            constraint, factor = self.constraints[mode], factors[mode] * weights
            total += constraint.penalty(factor if constraint.on_device else to_host(factor))
        return float(total) * self.tensor.observed_fraction


def validate_complex_constraints(constraints: Sequence[Constraint], mode_name: str) -> None:
    """Raise ValueError if one of a mode's constraints has no meaning for a complex factor."""
    for constraint in constraints:
        if not constraint.supports_complex:
            raise ValueError(
                f"{mode_name}: {type(constraint).__name__} is not defined for complex factors; "
                "remove the constraint, or fit abs(X)"
            )


def validate_complex_loss(loss: Loss) -> None:
    """Raise ValueError unless ``loss`` is defined for complex data."""
    if loss != "gaussian":
        raise ValueError(f"the {loss} loss needs real data, but X is complex; use loss='gaussian'")


def add_ridge_prior(tensor: Tensor, grams: Array, error: float) -> Array:
    """Add to each row's Gram matrix the ridge of a Gaussian prior, for a relative noise ``error``.

    It is ``error ** 2`` times the contribution of an average cell: negligible for a well-observed
    row, but it keeps a row with few cells on the scale of the others.
    """
    per_cell = grams.diagonal(0, -2, -1).sum(0) / (tensor.cell_count * tensor.observed_fraction)
    eye = get_namespace(grams).eye(len(per_cell), dtype=grams.dtype, device=grams.device)
    return grams + eye * (error**2 * per_cell)


def solve_weights(gram: HostArray, rhs: HostArray, factor: HostArray) -> HostArray:
    """Return the least-squares weights, from the normal equations of the mode of ``factor``."""
    products = (factor.conj() * rhs).sum(axis=0).real[None]
    return np.asarray(solve_normal_equations(compute_component_gram(gram, factor), products)[0])


def compute_component_gram(gram: HostArray, factor: HostArray) -> HostArray:
    """Return the inner products of the components on the observed cells, from one mode's Grams."""
    if gram.ndim == 2:
        return np.asarray(gram * compute_gram(factor)).real
    return np.asarray(np.einsum("irs,ir,is->rs", gram, factor, factor.conj())).real
