"""The direct PARAFAC2 sweep (Kiers, ten Berge and Bro, 1999)."""

import math
from collections.abc import Sequence

import numpy as np

from polyadic.batch.kernels.sweep import prepare_sweep_data, sweep_starts
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.solver import Evaluation, Parameters
from polyadic.batch.sweeps.als import AlsSweeper
from polyadic.constraints.base import Constraint
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.packed import pack_factors, unpack_factors
from polyadic.kernels.threads import get_thread_count
from polyadic.parafac2.kernels.polar import compute_polar_factors, project_samples
from polyadic.parafac2.problem import MIN_INDIRECT_SQUARED_ERROR, StackedData
from polyadic.parafac2.samples import repeat_rows
from polyadic.tensors.dense import DenseTensor

#: With fewer cells, threads would mostly wait for the GIL.
MIN_THREADED_CELLS = 20_000


class Parafac2Sweeper:
    """Sets ``P_k`` to the polar factor of ``X_k C diag(a_k) H'``, then runs ALS on ``P_k' X_k``.

    An iterate's factors are ``A``, ``H`` and ``C``. The parameters are those packed with the
    weights, and the estimates of the missing cells, which follow expectation-maximisation.
    """

    def __init__(self, data: StackedData, constraints: Sequence[Constraint], rank: int) -> None:
        self._data, self._constraints, self._rank = data, constraints, rank
        basis, width = data.column_basis, data.values.shape[1]
        self._shape = len(data.offsets) - 1, rank, width if basis is None else len(basis)
        self._bases = [] if basis is None else [basis]
        floors = [math.nan if c.is_fixed else c.hals_floor for c in constraints]
        self._floors = None if None in floors else np.array(floors)
        is_threaded = self._floors is not None and data.values.size >= MIN_THREADED_CELLS
        self.thread_count = get_thread_count() if is_threaded else 1

    def pack(self, model: Iterate) -> Parameters:
        packed = pack_factors([*model.factors, model.weights])
        return [packed, self._data.values[self._data.missing]]

    def unpack(self, parameters: Parameters) -> Iterate:
        packed, rank = parameters[0], self._rank
        return Iterate(packed[-rank:], unpack_factors(packed, self._shape, rank))

    def sweep(self, points: Sequence[Parameters]) -> list[tuple[Parameters, Evaluation]]:
        return [self._sweep_point(*point) for point in points]

    def _sweep_point(
        self, packed: HostArray, estimates: HostArray
    ) -> tuple[Parameters, Evaluation]:
        data = self._data.fill_missing(estimates)
        weights, (scores, coordinates, loadings) = self.unpack([packed])
        loadings = data.reduce_loadings(loadings)
        bases = compute_polar_factors(
            data.values @ loadings,
            data.offsets,
            np.multiply(scores, weights, order="C"),
            coordinates.T,
        )
        projections = project_samples(data.values, data.offsets, bases)
        squared_norm = data.squared_norm + float(estimates @ estimates)
        packed, squared, penalty = self._run_als(projections, squared_norm, packed)
        is_direct = squared < MIN_INDIRECT_SQUARED_ERROR * squared_norm and not data.is_compressed
        if is_direct or not data.is_complete:
            weights, (scores, coordinates, loadings) = self.unpack([packed])
            rows = bases @ coordinates * repeat_rows(scores * weights, data.offsets)
            previous, estimates = estimates, data.estimate_missing(rows, loadings)
            squared -= float(np.sum((estimates - previous) ** 2))
            if is_direct:
                squared = float(data.compute_squared_residuals(rows, loadings).sum())
        return [packed, estimates], data.create_evaluation(squared, penalty, is_direct=is_direct)

    def _run_als(
        self, projections: HostArray, squared_norm: float, packed: HostArray
    ) -> tuple[HostArray, float, float]:
        """Return the parameters after one CP sweep, the squared residual and the penalty."""
        if self._floors is not None:
            data = prepare_sweep_data(projections, self._bases, self._shape, self._floors)
            (squared,) = sweep_starts(data, squared_norm, starts := packed[None].copy())
            return starts[0], float(squared), 0.0
        basis = self._data.column_basis
        array = projections if basis is None else projections @ basis.T
        problem = FitProblem(DenseTensor(array, math.sqrt(squared_norm)), self._constraints)
        sweeper = AlsSweeper(problem)
        [((weights, *factors), result)] = sweeper.sweep([sweeper.pack(self.unpack([packed]))])
        squared, total = result.error**2 * squared_norm, result.objective**2 * squared_norm
        return pack_factors([*factors, weights]), squared, total - squared
