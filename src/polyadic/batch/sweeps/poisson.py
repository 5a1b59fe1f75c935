"""The expectation-maximisation (EM) sweep of the Poisson loss."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from polyadic.batch.expected_counts import CountSource
from polyadic.batch.loss_problem import LossProblem
from polyadic.batch.problem import Iterate
from polyadic.batch.solver import Evaluation, Parameters
from polyadic.batch.sweeps.als import update_on_host
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.solve import multiply_gram, normalize_columns
from polyadic.kernels.threads import get_thread_count
from polyadic.losses.kernels.poisson import scale_columns, sum_columns

#: EM cannot leave zero, so an entry stays above this many epsilons of its column's mean.
MIN_ENTRY_EPSILONS = 0.01
_MAX_LOGARITHM = 70


class PoissonSweeper:
    """Updates all factors from one pass over the non-zero counts.

    The pass divides each count among the components in proportion to their values. Each factor in
    turn then becomes its rows' shares, divided by the MTTKRP of the cell weights (Shashanka, Raj
    and Smaragdis, 2008). The parameters are the logarithms of the stacked factors, so that
    extrapolation keeps them positive. A sweep reports the deviance of its input, which bounds that
    of its output.

    A scale-free constraint beyond non-negativity is applied to each updated factor with a unit Gram
    matrix: the EMS algorithm (Silverman, Jones, Wilson and Nychka, 1990). For `Unimodal` that is
    the exact M-step.
    """

    def __init__(self, problem: LossProblem, counts: CountSource) -> None:
        self._problem, self._counts, tensor = problem, counts, problem.tensor
        self._bounds = np.cumsum([0, *tensor.shape])
        self._spans = [slice(*pair) for pair in pairwise(self._bounds.tolist())]
        self._fixed = [k for k, c in enumerate(problem.constraints) if c.is_fixed]
        self._modes = [mode for mode in range(len(tensor.shape)) if mode not in self._fixed]
        self._floor = MIN_ENTRY_EPSILONS * float(np.finfo(counts.dtype).eps)
        self._constrained = [k for k in self._modes if problem.constraints[k].hals_floor is None]
        self._is_plain = tensor.is_complete and not (problem.cell_weights or self._constrained)
        self.thread_count = get_thread_count() if tensor.is_resident and self._is_plain else 1

    def pack(self, model: Iterate) -> Parameters:
        stacked = abs(np.concatenate(model.factors))
        stacked[self._spans[self._modes[0]]] *= abs(model.weights)
        return self._to_parameters(stacked)

    def unpack(self, parameters: Parameters) -> Iterate:
        stacked = np.exp(parameters[0], dtype=np.float64)
        for span in map(self._spans.__getitem__, self._constrained):
            stacked[span] *= stacked[span] > 2 * self._floor * stacked[span].mean(axis=0)
        factors, norms = zip(*(normalize_columns(stacked[s]) for s in self._spans), strict=True)
        return Iterate(np.prod(norms, axis=0), list(factors))

    def sweep(self, points: Sequence[Parameters]) -> list[tuple[Parameters, Evaluation]]:
        return [self._sweep_point(np.exp(np.minimum(p[0], _MAX_LOGARITHM))) for p in points]

    def _sweep_point(self, stacked: HostArray) -> tuple[Parameters, Evaluation]:
        problem, total = self._problem, self._counts.total
        log_ratio, counts = self._counts.compute_expected_counts(stacked)
        if self._is_plain:
            # Every mode's shares have the same sums, so they are the factors up to scale.
            model_total = sum_columns(stacked, self._bounds).prod(axis=0).sum()
            for mode in self._fixed:
                counts[self._spans[mode]] = stacked[self._spans[mode]]
            parameters = self._to_parameters(counts, are_shares=True)
        else:
            factors = [stacked[span].astype(np.float64) for span in self._spans]
            for mode in self._modes:
                exposure = problem.contract_weights(mode, factors)
                if mode == self._modes[0]:
                    model_total = (exposure * factors[mode]).sum()
                factors[mode] = counts[self._spans[mode]] / np.where(exposure > 0, exposure, np.inf)
                if mode in self._constrained:
                    factors[mode] = self._apply_constraint(mode, factors[mode], exposure)
            parameters = self._to_parameters(np.concatenate(factors))
        # The update does not depend on the scale of its input, so the best scale is evaluated.
        deviance = 2 * (log_ratio + total * math.log(model_total / total))
        return parameters, problem.evaluate_deviance(deviance)

    def _apply_constraint(self, mode: int, factor: HostArray, exposure: HostArray) -> HostArray:
        """Return the nearest feasible factor, scaled to keep each component's expected count."""
        grams = np.eye(factor.shape[1]) * (exposure / (exposure.mean(axis=0) + 1e-100))[:, None]
        grams = grams[0] if np.allclose(grams, grams[0]) else grams
        constraint, rhs = self._problem.constraints[mode], multiply_gram(factor, grams)
        feasible = update_on_host(constraint, grams, rhs, factor).clip(0)
        totals = (exposure * factor).sum(axis=0) / ((exposure * feasible).sum(axis=0) + 1e-100)
        return np.asarray(feasible * totals)

    def _to_parameters(self, stacked: HostArray, *, are_shares: bool = False) -> Parameters:
        """Give all modes but the first columns of mean 1, and take the logarithms."""
        stacked, bounds = np.ascontiguousarray(stacked), self._bounds
        sums, shape = sum_columns(stacked, bounds) + 1e-30, np.diff(bounds).astype(float)
        scales = (sums[self._modes[0]] if are_shares else sums.prod(axis=0)) / shape.prod()
        stacked, source = np.empty(stacked.shape, self._counts.dtype), stacked
        scale_columns(source, bounds, shape[:, None] / sums, self._floor, stacked)
        np.log(stacked, out=stacked)
        scales = np.log(np.maximum(scales, self._floor * scales.max()))
        stacked[self._spans[0]] += scales.astype(stacked.dtype)
        return [stacked]
