"""The stages of a fit: compress, search on the core, polish on the data, and postprocess."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from polyadic.batch import incomplete
from polyadic.batch.compression import CompressedProblem
from polyadic.batch.dominant import fit_dominant_components
from polyadic.batch.execution_plan import ExecutionPlan, plan_execution
from polyadic.batch.initialization import create_iterate, rescale_start
from polyadic.batch.options import FitOptions
from polyadic.batch.postprocessing import create_model
from polyadic.batch.problem import FitProblem, Iterate, validate_complex_constraints
from polyadic.batch.pruning import prune_components
from polyadic.batch.search import FitResult, Search, polish_result
from polyadic.batch.unmixing import fit_known_sources, minimize_volume
from polyadic.checks import require_memory
from polyadic.constraints.composition import ModeConstraints, combine_constraints
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.tensors.base import Tensor, rescale_tensor
from polyadic.tensors.masked import MaskedTensor

#: Sweeps on the data cost far more than those on a core, so their tolerance is this much larger.
POLISH_TOLERANCE_FACTOR = 10
#: A stage may stop as "slow" once it has cost as much as this many sweeps on the data.
SLOW_STOP_SWEEPS = 40


class Fitter:
    """Fits of one tensor under one set of constraints, at ranks that share one compression.

    ``repeated`` states that many fits will follow, so that loading Numba always pays.
    """

    def __init__(
        self,
        tensor: Tensor,
        constraints: ModeConstraints,
        max_rank: int,
        *,
        repeated: bool = False,
        labels: Labels | None = None,
    ) -> None:
        self._labels = labels = labels or Labels.create_empty(len(tensor.shape))
        self._constraints, self._max_rank, self._is_repeated = constraints, max_rank, repeated
        validate_number_type(tensor, constraints, labels)
        combined = [
            combine_constraints([constraint.bind_labels(labels, mode) for constraint in several])
            for mode, several in enumerate(constraints)
        ]
        validate_job(FitProblem(tensor, combined), max_rank, labels)
        tensor, self._unit = rescale_tensor(tensor)
        self._problem = FitProblem(tensor, combined)

    def fit(self, rank: int, options: FitOptions, init: str | CPModel = "auto") -> CPModel:
        """Return the fitted model; ``init`` and ``options`` are those of `polyadic.cp`."""
        if known := fit_known_sources(self._problem, self._unit):
            return self._create_model(known, rank)
        problem, plan = self._problem, self._plan(rank, options)
        polish = _relax_for_polish(options)
        # Other kinds of data search by ALS, which needs less memory and stays on the device.
        if self._uses_fill(options):
            problem = incomplete.add_priors(problem)
        if isinstance(init, CPModel):
            result = Search(problem, plan, options).fit_each_start(rank, self._to_iterate(init))
            if problem.temperature and options.slow_stop_sweeps > SLOW_STOP_SWEEPS:
                result = incomplete.continue_slow_descent(problem, result, options)
        elif (
            init == "auto"
            and plan.subsamples
            and (dominant := fit_dominant_components(problem, rank, plan, options))
        ):
            result = dominant
        elif plan.core_width and problem.temperature:
            result = self._search_filled(rank, plan, options, init, polish)
        elif plan.core_width:
            found = self._search_core(self._compressed, rank, plan, options, init)
            expand = self._compressed.expand_iterate
            result = polish_result(problem, found, expand, polish, uses_numba=plan.uses_numba)
        elif init == "auto" and options.method == "auto" and not problem.is_svd:
            found = Search(problem, plan, options).find_best_minimum(rank)
            result = polish_result(problem, found, lambda x: x, options, uses_numba=plan.uses_numba)
        else:
            init = "svd" if problem.is_svd and options.method == "auto" else init
            result = Search(problem, plan, options).fit_each_start(rank, init)
        if problem.temperature:
            incomplete.set_exact_error(problem, result)
        may_shrink = (
            options.method == "auto" and options.tol and incomplete.supports_priors(problem)
        )
        if may_shrink and result.state.stop_reason != "callback":
            result = prune_components(problem, result, polish.limit_for_search())
            result = incomplete.shrink_if_undetermined(problem, result, polish)
        if options.method == "auto":
            result = minimize_volume(self._problem, result, self._labels, polish)
        return self._create_model(result, rank)

    def fit_draft(self, rank: int, options: FitOptions, init: str | CPModel = "auto") -> CPModel:
        """Return a fit of the core alone, which is cheap and a good ``init`` for `fit`."""
        plan = self._plan(rank, options)
        if not self._problem.tensor.is_complete or not plan.core_width:
            is_warm = isinstance(init, CPModel) and not self._problem.tensor.is_complete
            return self.fit(rank, _relax_for_polish(options) if is_warm else options, init)
        found = self._search_core(self._compressed, rank, plan, options, init)
        iterate = self._compressed.expand_iterate(found.iterate)
        return self._create_model(found._replace(iterate=iterate), rank)

    def _uses_fill(self, options: FitOptions) -> bool:
        return options.method == "auto" and options.tol > 0 and incomplete.can_fill(self._problem)

    def _plan(self, rank: int, options: FitOptions) -> ExecutionPlan:
        problem, tensor = self._problem, self._problem.tensor
        if is_filled := self._uses_fill(options):
            assert isinstance(tensor, MaskedTensor)
            problem = FitProblem(tensor.values, problem.constraints)
        plan = plan_execution(problem, rank, options, max_rank=self._max_rank)
        if is_filled:  # Even uncompressed, filled data has the far cheaper sweep.
            width = plan.core_width or max(problem.tensor.shape)
            plan = replace(plan, core_width=width, subsamples=False)
        return replace(plan, uses_numba=True) if self._is_repeated else plan

    @cached_property
    def _compressed(self) -> CompressedProblem:
        problem, tensor = self._problem, self._problem.tensor
        width = self._plan(self._max_rank, FitOptions()).core_width
        assert width is not None
        if not incomplete.can_fill(problem):
            return CompressedProblem(
                problem, tensor, width, self._max_rank if tensor.is_complete else None
            )
        with incomplete.fill_tensor(
            tensor, incomplete.fit_pilot(problem, self._max_rank)
        ) as filled:
            return CompressedProblem(problem, filled, width)

    def _search_filled(
        self, rank: int, plan: ExecutionPlan, options: FitOptions, init: str, polish: FitOptions
    ) -> FitResult:
        problem = self._problem

        def search(compressed: CompressedProblem, seed: int) -> list[FitResult]:
            found = self._search_core(compressed, rank, plan, replace(options, seed=seed), init)
            results = found, *found.alternatives
            return [r._replace(iterate=compressed.expand_iterate(r.iterate)) for r in results]

        def search_again(model: Iterate) -> list[FitResult]:
            assert plan.core_width is not None
            with incomplete.fill_tensor(problem.tensor, model) as filled:
                compressed = CompressedProblem(problem, filled, plan.core_width)
            return search(compressed, options.seed + 2**32)

        candidates = search(self._compressed, options.seed)
        is_default_search = candidates[0].start_count > 1 and not options.n_starts
        repeat = search_again if is_default_search else None
        return incomplete.polish_candidates(
            incomplete.add_priors(problem), candidates, repeat, polish
        )

    def _search_core(
        self,
        compressed: CompressedProblem,
        rank: int,
        plan: ExecutionPlan,
        options: FitOptions,
        init: str | CPModel,
    ) -> FitResult:
        tensor, options = self._problem.tensor, options.limit_for_search()
        if tensor.is_complete:
            sweep_count = SLOW_STOP_SWEEPS * tensor.cell_count / compressed.cell_count
            options = replace(options, slow_stop_sweeps=sweep_count)
        else:  # The core holds estimates of the missing cells, so precision is wasted on it.
            options = replace(options, tol=options.tol * 100)
        search = Search(compressed.problem, plan, options)
        if isinstance(init, CPModel):
            start = compressed.reduce_iterate(self._to_iterate(init))
            return search.fit_each_start(rank, create_iterate(self._problem.constraints, *start))
        return (
            search.find_best_minimum(rank) if init == "auto" else search.fit_each_start(rank, init)
        )

    def _to_iterate(self, model: CPModel) -> Iterate:
        iterate = create_iterate(self._problem.constraints, *model.to_host())
        return rescale_start(iterate, self._problem.tensor, self._unit)

    def _create_model(self, result: FitResult, rank: int) -> CPModel:
        model = create_model(self._problem, result, rank, self._unit, self._labels)
        model.constraints = self._constraints
        return model


def _relax_for_polish(options: FitOptions) -> FitOptions:
    tol = options.tol * POLISH_TOLERANCE_FACTOR
    return replace(options, tol=tol, slow_stop_sweeps=SLOW_STOP_SWEEPS)


def validate_number_type(tensor: Tensor, constraints: ModeConstraints, labels: Labels) -> None:
    """Refuse real-only constraints on complex data, and complex fixed factors on real data."""
    for mode, several in enumerate(constraints):
        name = labels.get_mode_name(mode)
        if tensor.is_complex:
            validate_complex_constraints(several, name)
        elif any(c.is_fixed and np.iscomplexobj(c.matrix) for c in several):
            raise ValueError(f"{name}: the Fixed matrix is complex, so pass X.astype(complex)")
    if tensor.is_complex and all(any(c.is_fixed for c in several) for several in constraints):
        raise ValueError("weights are real, so complex data needs one mode that is not Fixed")


def validate_job(problem: FitProblem, rank: int, labels: Labels) -> None:
    shape = problem.tensor.shape
    if not problem.tensor.observed_fraction:
        raise ValueError("every cell of the data is missing")
    for mode, constraint in enumerate(problem.constraints):
        try:
            constraint.check(shape[mode], rank)
        except ValueError as error:
            raise ValueError(f"{labels.get_mode_name(mode)}: {error}") from None
    number_count = 26 * sum(shape) + rank * (8 * sum(shape) + (3 * len(shape) + 6) * rank)
    if not problem.tensor.is_complete:
        number_count += rank**2 * (3 * sum(shape) + 4 * max(shape))
    require_memory(
        problem.tensor.factor_dtype.itemsize * number_count,
        f"rank {rank} at shape {shape}",
        "use a lower rank",
    )
