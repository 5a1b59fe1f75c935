"""The majorisation-minimisation sweep of the Huber loss, for a complete array in memory."""

from collections.abc import Sequence

import numpy as np

from polyadic.batch.loss_problem import LossProblem
from polyadic.batch.problem import FitProblem
from polyadic.batch.solver import Evaluation, Parameters
from polyadic.batch.sweeps.als import AlsSweeper
from polyadic.kernels.contract import reconstruct_array
from polyadic.losses.kernels.huber import clip_residuals
from polyadic.tensors.dense import DenseTensor, get_storage_order


class HuberSweeper(AlsSweeper):
    """Runs one ALS sweep on the pseudo-data ``model + clip(data - model, -threshold, threshold)``.

    The squared error on the pseudo-data, plus a constant, is an upper bound on the deviance that is
    tight at ``model`` (Huber, 1981, section 7.8). A sweep reports that bound. All rows share one
    Gram matrix, which makes it several times faster than `NewtonSweeper`.
    """

    def __init__(self, problem: LossProblem, threshold: float) -> None:
        super().__init__(problem)
        array = np.asarray(problem.tensor.get_host_array())
        self._loss_problem, self._threshold = problem, threshold
        self._modes = get_storage_order(array)
        self._cells = array.transpose(self._modes).reshape(-1)
        self._cells.flags.writeable = False  # One signature to compile.

    def sweep(self, points: Sequence[Parameters]) -> list[tuple[Parameters, Evaluation]]:
        return [self._sweep_pseudo_data(point) for point in points]

    def _sweep_pseudo_data(self, point: Parameters) -> tuple[Parameters, Evaluation]:
        factors = [point[1] * point[0], *point[2:]]
        array = reconstruct_array([factors[mode] for mode in self._modes])
        squares, excess = clip_residuals(self._cells, array.reshape(-1), self._threshold)
        tensor = DenseTensor(array.transpose(np.argsort(self._modes)), squares**0.5)
        problem = FitProblem(tensor, self._loss_problem.constraints)
        [(parameters, (error, objective, resolution))] = AlsSweeper(
            problem, use_compiled_passes=True
        ).sweep([point])
        return parameters, self._loss_problem.evaluate_deviance(
            excess + squares * error**2,
            penalty=squares * (objective**2 - error**2),
            rounding=2 * squares * error * resolution,
        )
