"""Weighted least squares for complex data, which the loss pass cannot take."""

from dataclasses import replace

from polyadic.batch.fitting import Fitter
from polyadic.batch.loss_inputs import CellWeights
from polyadic.batch.loss_problem import absorb_weights, create_constant_factors
from polyadic.batch.postprocessing import standardize_model
from polyadic.batch.search import FitResult
from polyadic.constraints.composition import ModeConstraints
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.tensors.base import Tensor
from polyadic.tensors.weighted import WeightedTensor


class WeightedFitter(Fitter):
    """Fits a `WeightedTensor`, and reports the plain relative error and the weighted deviance."""

    def __init__(
        self,
        tensor: Tensor,
        constraints: ModeConstraints,
        max_rank: int,
        cell_weights: CellWeights,
        labels: Labels,
    ) -> None:
        assert cell_weights.array is not None
        weighted = WeightedTensor(tensor, cell_weights.array)
        super().__init__(weighted, constraints, max_rank, labels=labels)
        self._weight_scale = cell_weights.scale * weighted.mean_weight

    def _create_model(self, result: FitResult, rank: int) -> CPModel:
        weighted, factors = self._problem.tensor, absorb_weights(result.iterate)
        assert isinstance(weighted, WeightedTensor)
        problem = replace(self._problem, tensor=weighted.source)
        error = problem.tensor.compute_residual(factors) / (problem.tensor.norm or 1)
        model = standardize_model(problem, result, error, rank, self._unit, self._labels)
        first, *others = create_constant_factors(weighted.shape)
        total = weighted.mttkrp(0, [first, *others]).sum()
        mean = total / (weighted.cell_count * weighted.observed_fraction)
        residual, null = map(weighted.compute_residual, (factors, [mean * first, *others]))
        assert model.report is not None
        model.report = replace(
            model.report,
            explained_variance=(),
            deviance=self._weight_scale * (self._unit * residual) * (self._unit * residual),
            explained_deviance=1 - (residual / (null or 1)) ** 2,
        )
        model.constraints = self._constraints
        return model
