"""The stages of a fit under any loss and cell weights: search, polish and postprocess."""

import math
from dataclasses import replace

from polyadic.batch.fitting import validate_job
from polyadic.batch.huber_search import HuberSearch
from polyadic.batch.initialization import create_iterate
from polyadic.batch.loss_inputs import CellWeights, combine_under_loss, validate_user_loss
from polyadic.batch.loss_plan import plan_loss_execution
from polyadic.batch.loss_problem import (
    LossProblem,
    absorb_weights,
    compute_data_totals,
    compute_mean_error,
)
from polyadic.batch.loss_search import LossSearch
from polyadic.batch.options import FitOptions
from polyadic.batch.poisson_search import PoissonSearch
from polyadic.batch.postprocessing import standardize_model
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.sweeps.newton import create_newton_solver
from polyadic.checks import require_memory
from polyadic.constraints.base import Constraint, Fixed
from polyadic.constraints.composition import ModeConstraints
from polyadic.losses.base import Loss
from polyadic.losses.builtin import Huber
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.tensors.base import Tensor, rescale_tensor

#: Non-negative log-odds need this fraction of ones: one half, less a margin for sampling noise.
MIN_NONNEGATIVE_MEAN = 0.45
#: Counts whose norm is beyond this power of two are rescaled, since EM runs in float32.
MAX_COUNT_EXPONENT = 40


class LossFitter:
    """Fits of one tensor under one loss, like those of `Fitter` under plain least squares.

    The constructor refuses data outside the domain of the loss, and constraints that it excludes.
    """

    def __init__(
        self,
        tensor: Tensor,
        constraints: ModeConstraints,
        max_rank: int,
        loss: Loss,
        cell_weights: CellWeights,
        labels: Labels,
    ) -> None:
        self._constraints, self._labels, self._scale = constraints, labels, cell_weights.scale
        combined = [
            combine_under_loss(
                [c.bind_labels(labels, mode) for c in several], loss, labels.get_mode_name(mode)
            )
            for mode, several in enumerate(constraints)
        ]
        validate_job(FitProblem(tensor, combined), max_rank, labels)
        validate_user_loss(loss, tensor)
        self.problem, self._unit = create_loss_problem(tensor, combined, loss, cell_weights)
        _validate_log_odds(self.problem)
        if not self.problem.supports_em:
            byte_count = 48 * max_rank**2 * sum(tensor.shape)
            require_memory(byte_count, f"the {loss} loss at rank {max_rank}", "use a lower rank")

    def fit(self, rank: int, options: FitOptions, init: str | CPModel = "auto") -> CPModel:
        """Return the fitted model; ``init`` and ``options`` are those of `polyadic.cp`."""
        start: str | Iterate = init  # type: ignore[assignment]
        if isinstance(init, CPModel):
            weights, factors = init.to_host()
            start = create_iterate(self.problem.constraints, weights / self._unit, factors)
        search_class = HuberSearch if type(self.problem.loss) is Huber else LossSearch
        search_class = PoissonSearch if self.problem.supports_em else search_class
        search = search_class(self.problem, rank, plan_loss_execution(self.problem, rank, options))
        result, problem = search.fit(start), search.problem
        if problem.penalized_modes:
            result = result._replace(iterate=_refit_weights(problem, result.iterate))
        _validate_signs(problem, result.iterate, self._labels)
        error = compute_mean_error(problem.tensor, problem.loss, absorb_weights(result.iterate))
        model = standardize_model(problem, result, error, rank, self._unit, self._labels)
        assert model.report is not None
        deviance = (model.report.deviance or 0.0) * self._scale * self._unit
        deviance *= 1 if problem.loss == "poisson" else self._unit
        model.report = replace(model.report, deviance=deviance)
        model.constraints, model.loss = self._constraints, _scale_loss(problem.loss, self._unit)
        return model


def create_loss_problem(
    tensor: Tensor, constraints: list[Constraint], loss: Loss, cell_weights: CellWeights
) -> tuple[LossProblem, float]:
    """Return the validated problem for ``tensor / unit``, and ``unit``; see `rescale_tensor`."""
    weights = cell_weights.resolve(tensor)
    tensor, unit = rescale_tensor(tensor) if loss in ("gaussian", "huber") else (tensor, 1.0)
    if (
        loss == "poisson"
        and MAX_COUNT_EXPONENT < abs(exponent := math.frexp(tensor.norm)[1]) < 1000
    ):
        tensor, unit = tensor.scale_values(2.0**-exponent), 2.0**exponent
    loss, totals = _scale_loss(loss, 1 / unit), compute_data_totals(tensor, loss, weights)
    problem = LossProblem(tensor, constraints, loss=loss, cell_weights=weights, totals=totals)
    return problem if loss == Huber() else problem.replace_loss(loss), unit


def _scale_loss(loss: Loss, factor: float) -> Loss:
    """Return the loss that suits the data times ``factor``."""
    return Huber(loss.threshold * factor) if type(loss) is Huber and loss.threshold else loss


def _refit_weights(problem: LossProblem, iterate: Iterate) -> Iterate:
    """Undo the shrinkage of the weights, since a penalty should only shape the columns."""
    fixed = replace(problem, constraints=list(map(Fixed, iterate.factors)))
    solver = create_newton_solver(fixed)
    refitted = solver.get_model(solver.solve(iterate, FitOptions("als", max_sweeps=5)))
    return iterate if (refitted.weights * iterate.weights < 0).any() else refitted


def _validate_log_odds(problem: LossProblem) -> None:
    """Refuse non-negative log-odds for data that is mostly zeros, which they cannot describe."""
    is_nonnegative = all(c.hals_floor == 0 for c in problem.constraints)
    mean = problem.totals.data / (problem.totals.weight or 1)
    if problem.loss == "bernoulli" and is_nonnegative and mean < MIN_NONNEGATIVE_MEAN:
        raise ValueError(
            "non-negative factors give non-negative log-odds, and so probabilities of at least "
            f"0.5, but {mean:.1%} of the cells are ones; leave one mode unconstrained, or use the "
            "poisson loss for non-negative parts"
        )


def _validate_signs(problem: LossProblem, iterate: Iterate, labels: Labels) -> None:
    for mode, factor in enumerate(iterate.factors):
        if problem.loss.is_nonnegative and factor.min() < 0:
            raise ValueError(
                f"{labels.get_mode_name(mode)}: the {problem.loss} loss needs non-negative "
                f"factors, but {type(problem.constraints[mode]).__name__} gave {factor.min():g}"
            )
