"""The variational Bayes sweep, for data with missing cells.

Row ``i`` of a factor has a Gaussian posterior ``(a_i, C_i)``, and each mode a learned Gaussian
prior ``(mu, P^-1)``. With ``G_i`` the row's Gram matrix over the other modes' second moments
``a a' + C``, and ``s`` the noise variance times a ``temperature``::

    C_i = s (G_i + s P)^-1          a_i = (G_i + s P)^-1 (rhs_i + s P mu)

Each missing cell also has a broad zero-mean prior, which keeps it on the scale of the data.
A constraint solves for the means, from the same system. As ``s`` vanishes, this becomes ALS.
See Zhao, Zhang and Cichocki (2015), "Bayesian CP factorization of incomplete tensors with
automatic rank determination".
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polyadic.batch.kernels import posterior
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.solver import Evaluation, Parameters
from polyadic.batch.sweeps.als import update_on_host
from polyadic.kernels.arrays import Array, HostArray, to_host
from polyadic.kernels.contract import compute_hadamard, reconstruct_array
from polyadic.kernels.solve import normalize_columns, solve_normal_equations
from polyadic.tensors.masked import MaskedTensor, get_pair_indices

#: The first sweeps use a broad prior, so that a component is not removed before it has a direction.
WARMUP_SWEEPS = 3
#: The noise variance of those sweeps, as a fraction of the mean squared residual.
WARMUP_TEMPERATURE = 0.05
#: About a hundred times the rounding error of a pass over float32 data.
FLOAT32_DAMPING = 1e-5
_PAIR_BATCH_SIZE = 128


class Uncertainty(NamedTuple):
    """The part of the posterior that is not extrapolated.

    ``covariances`` are packed, one array per mode. ``noise`` is the variance of one cell.
    """

    covariances: list[HostArray]
    noise: float
    sweep_count: int

    @property
    def is_warmup(self) -> bool:
        """Whether the next sweep is one of the first `WARMUP_SWEEPS`."""
        return self.sweep_count < WARMUP_SWEEPS


class _ModeUpdate(NamedTuple):
    """A mode's posterior, its KL divergence from the prior, and what it adds to the residual."""

    weights: HostArray
    means: HostArray
    covariances: HostArray
    divergence: float
    variance: float


class VariationalSweeper:
    """Updates each factor's posterior once. Its parameters are ``[weights, *means, uncertainty]``.

    The objective is ``sqrt(E |X - model|^2) / |X| * exp(penalty / observed cells)``, a monotonic
    function of the free energy. The penalty is ``temperature * KL`` plus that of the missing cells.
    The means are R x I and on the host, with expected norms of one where constraints allow.
    """

    thread_count = 1

    def __init__(self, problem: FitProblem) -> None:
        assert isinstance(problem.tensor, MaskedTensor)
        self._problem, self._tensor = problem, problem.tensor
        self._modes = [k for k, c in enumerate(problem.constraints) if not c.is_fixed]
        self._has_separate_weights = not any(problem.constraints[k].scale_free for k in self._modes)
        self._observed_count = self._tensor.cell_count * self._tensor.observed_fraction
        missing_count = self._tensor.cell_count - self._observed_count
        self._mean_square = self._tensor.norm**2 / self._observed_count
        # Where most cells are missing, they together weigh no more than the observed ones would.
        self._fill_precision = self._observed_count / max(missing_count, self._observed_count)
        self._fill_precision /= problem.fill_scale**2 * self._mean_square

    def pack(self, model: Iterate) -> Parameters:
        means = [np.array(factor.T, np.float64, order="C") for factor in model.factors]
        pair_count = math.comb(len(model.weights) + 1, 2)
        covariances = [np.zeros((pair_count, size)) for size in self._tensor.shape]
        weights, *factors = map(self._tensor.to_device, (model.weights, *model.factors))
        error = self._problem.compute_residual(weights, factors) / self._tensor.norm
        noise = min(max(error, self._problem.epsilon), 1.0) ** 2 * self._mean_square
        return [model.weights.astype(np.float64), *means, Uncertainty(covariances, noise, 0)]

    def unpack(self, parameters: Parameters) -> Iterate:
        weights, factors = parameters[0], [means.T for means in parameters[1:-1]]
        for mode in self._modes:
            if self._problem.constraints[mode].scale_free:
                factors[mode], norms = normalize_columns(factors[mode])
                weights = weights * norms
        return Iterate(weights, factors)

    def sweep(self, points: Sequence[Parameters]) -> list[tuple[Parameters, Evaluation]]:
        return [self._sweep_point(point[0], point[1:-1], point[-1]) for point in points]

    def _sweep_point(
        self, weights: HostArray, means: list[HostArray], uncertainty: Uncertainty
    ) -> tuple[Parameters, Evaluation]:
        tensor, covariances = self._tensor, list(uncertainty.covariances)
        factors = [tensor.to_device(rows.T) for rows in means]
        moments = list(map(posterior.compute_moments, means, covariances, strict=True))
        on_device = [tensor.to_device(rows.T) for rows in moments]
        totals, divergence, variance = [rows.sum(axis=1) for rows in moments], 0.0, 0.0
        fill_weight = uncertainty.noise * self._fill_precision
        for mode in self._modes:
            equations = tensor.compute_moment_equations(mode, factors, on_device)
            grams, rhs = (np.require(to_host(a).T, np.float64, ["C", "W"]) for a in equations)
            # The missing cells' Gram matrix is that of all cells less that of the observed ones.
            system = grams * (1 - fill_weight)
            system += fill_weight * compute_hadamard(totals, skip=mode)[:, None]
            update = self._update_mode(mode, system, rhs, weights, means[mode], uncertainty)
            weights, means[mode], covariances[mode] = update[:3]
            divergence, variance = divergence + update.divergence, variance + update.variance
            moments[mode] = posterior.compute_moments(means[mode], covariances[mode])
            factors[mode], totals[mode] = tensor.to_device(means[mode].T), moments[mode].sum(axis=1)
            on_device[mode] = tensor.to_device(moments[mode].T)
        pairs, products = get_pair_indices(len(weights))[2], np.vecdot(rhs, means[mode])
        gram = np.vecdot(grams, moments[mode])[pairs]
        missing_gram = compute_hadamard(totals)[pairs] - gram
        if self._has_separate_weights:
            weights = solve_normal_equations(gram, products[None])[0]
        expected = tensor.norm**2 + float((gram @ weights - 2 * products) @ weights)
        # This is only the first-order part of what the covariances add to the squared residual.
        variance = min(variance, expected / 2) if expected > 0 else variance
        error, objective, resolution = self._problem.evaluate(
            expected - variance, [weights, *means], self._to_device_model
        )
        variance /= tensor.norm**2
        penalty = self._fill_precision * float(weights @ missing_gram @ weights) / 2
        exponent = (self._problem.temperature * divergence + penalty) / self._observed_count
        # The warm-up's objective falls steeply by construction, so it never counts as converged.
        exponent = max(WARMUP_SWEEPS - uncertainty.sweep_count, 0) or min(exponent, 100)
        objective = math.sqrt(objective**2 + variance) * math.exp(exponent)
        noise = max(error**2 + variance, self._problem.epsilon**2) * self._mean_square
        uncertainty = Uncertainty(covariances, noise, uncertainty.sweep_count + 1)
        return [weights, *means, uncertainty], Evaluation(error, objective, resolution)

    def _update_mode(
        self,
        mode: int,
        grams: HostArray,
        rhs: HostArray,
        weights: HostArray,
        means: HostArray,
        uncertainty: Uncertainty,
    ) -> _ModeUpdate:
        """Estimate the prior from the rows, and then the rows from the prior and the data."""
        constraint, is_warmup = self._problem.constraints[mode], uncertainty.is_warmup
        noise = uncertainty.noise * (WARMUP_TEMPERATURE if is_warmup else self._problem.temperature)
        # In the warm-up, any one component may be as large as the data.
        min_variance = self._mean_square * self._tensor.cell_count / rhs.shape[1]
        min_variance *= 1.0 if is_warmup else 1e-40
        previous, covariances = posterior.scale_rows(means, uncertainty.covariances[mode], weights)
        center, precision, _ = posterior.estimate_prior(previous, covariances, min_variance)
        ridge = noise * precision
        if self._tensor.dtype == np.float32:
            # A proximal term keeps the rounding of `rhs` out of the null space of `grams`.
            diagonal = get_pair_indices(len(weights))[2].diagonal()
            damping = FLOAT32_DAMPING * grams[diagonal]
            grams[diagonal] += damping
            rhs = rhs + damping * previous
        rows, covariances, log_volume, variance = posterior.solve_posterior(
            grams, rhs, previous, center, ridge, noise
        )
        if not constraint.is_unconstrained:
            pairs = get_pair_indices(len(weights))[2]
            system, target = (grams + ridge)[pairs].T, rhs.T + ridge[pairs, 0] @ center
            if constraint.scale_free:
                rows = update_on_host(constraint, system, target, previous.T).T.copy()
            else:
                system, target = system * weights * weights[:, None], target * weights
                means = update_on_host(constraint, system, target, means.T).T.copy()
                rows = means * weights[:, None]
        divergence = (posterior.estimate_prior(rows, covariances, min_variance)[2] - log_volume) / 2
        if constraint.scale_free:
            weights = posterior.compute_expected_norms(rows, covariances)
        scales = 1 / np.where(weights, weights, np.inf)
        rows, covariances = posterior.scale_rows(rows, covariances, scales)
        means = rows if constraint.scale_free else means
        return _ModeUpdate(weights, means, covariances, divergence, variance)

    def _to_device_model(self, parameters: Parameters) -> tuple[Array, list[Array]]:
        weights, factors = self.unpack([*parameters, None])
        return self._tensor.to_device(weights), list(map(self._tensor.to_device, factors))


def compute_cell_variances(parameters: Parameters) -> tuple[HostArray, float]:
    """Return the posterior variance of each cell of the model, and the variance of the noise."""
    weights, *means, uncertainty = parameters
    left, right, _ = get_pair_indices(len(weights))
    pair_weights = weights[left] * weights[right] * np.where(left == right, 1, 2)
    moments = list(map(posterior.compute_moments, means, uncertainty.covariances, strict=True))
    variances = -(reconstruct_array([means[0].T * weights, *(rows.T for rows in means[1:])]) ** 2)
    for start in range(0, len(left), _PAIR_BATCH_SIZE):
        pairs = slice(start, start + _PAIR_BATCH_SIZE)
        first, *others = (rows[pairs].T for rows in moments)
        variances += reconstruct_array([first * pair_weights[pairs], *others])
    return variances.clip(0), uncertainty.noise
