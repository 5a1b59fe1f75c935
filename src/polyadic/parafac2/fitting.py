"""The stages of a PARAFAC2 fit: compress, search, polish and postprocess."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice

import numpy as np

from polyadic.batch.fitting import POLISH_TOLERANCE_FACTOR
from polyadic.batch.initialization import create_iterate
from polyadic.batch.multistart import advance_states, run_successive_halving, sort_states
from polyadic.batch.options import FitOptions
from polyadic.batch.postprocessing import create_model
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.search import FitResult, summarize_states
from polyadic.batch.solver import Parameters, Solver
from polyadic.checks import require_memory
from polyadic.constraints.base import Constraint, Unconstrained
from polyadic.constraints.composition import ModeConstraints, combine_constraints
from polyadic.constraints.sparsity import NonNegative
from polyadic.kernels.arrays import HostArray
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import format_items
from polyadic.parafac2.model import Parafac2Model, compute_coordinates
from polyadic.parafac2.nonnegative import fit_nonnegative_profiles
from polyadic.parafac2.problem import ProjectedTensor, StackedData, orthonormalize_samples
from polyadic.parafac2.samples import Samples, repeat_rows, split_rows
from polyadic.parafac2.signs import revise_score_signs
from polyadic.parafac2.sweep import Parafac2Sweeper
from polyadic.tensors.dense import DenseTensor

#: The default number of starts, which is halved if the search runs on this many cells. These and
#: the next constants were tuned on the Japanese vowels and on planted models.
START_COUNT, MIN_COSTLY_CELLS = 8, 50_000
#: Every start runs to these sweeps or this tolerance, since an early plateau misranks the starts.
WARMUP_LIMITS = (40, 1e-5)
#: The tolerance of the fits with free profiles that start a fit with non-negative ones.
DRAFT_TOLERANCE = 2e-4
#: Beyond this many sweeps, a stage may stop as "slow".
SLOW_STOP_SWEEPS = 200
INFEASIBILITY_NOTE = "The cross-products of the non-negative profiles differ"


def fit_samples(
    samples: Samples, constraints: ModeConstraints, rank: int, options: FitOptions
) -> Parafac2Model:
    """Return the model that `polyadic.fit_parafac2` describes."""
    combined = _bind_constraints(samples, constraints, rank)
    data, free = StackedData.from_samples(samples), [combined[0], Unconstrained(), combined[2]]
    if not data.squared_norm:
        raise ValueError("every observed cell of X is zero")
    basis = data.compute_column_basis(2 * rank + 10)
    free_options = options.limit_for_search(min_tol=DRAFT_TOLERANCE) if constraints[1] else options
    found, data = _find_best_minimum(data, basis, free, rank, free_options)
    if constraints[1]:
        free_fits = [result.iterate for result in (found, *found.alternatives)]
        iterate, state, data = fit_nonnegative_profiles(data, basis, free, free_fits, options)
        weights, (scores, profiles, loadings) = iterate
        coordinates = compute_coordinates(profiles, len(samples))
        bases = orthonormalize_samples(profiles @ coordinates.T, data.offsets)
        # No other start runs all the stages, so none can confirm this one.
        found = FitResult(Iterate(weights, [scores, coordinates, loadings]), state)
    else:
        bases = data.compute_bases(found.iterate)
    model = _create_model(samples, data, combined, found, bases)
    model.stacked.constraints = constraints
    return model


def validate_rank(samples: Samples, rank: int) -> None:
    """Refuse a rank that exceeds a sample's length, or the memory."""
    row_counts = samples.count_observed_rows()
    if rank > row_counts[shortest := int(row_counts.argmin())]:
        raise ValueError(
            f"rank {rank} exceeds the {row_counts[shortest]} observed rows of "
            f"{samples.format_name(shortest)}; lower the rank, or leave that sample out"
        )
    row_count, column_count = samples.values.shape
    number_count = row_count * (5 * column_count + 2 * rank**2) + 50 * rank * column_count
    require_memory(8 * number_count, f"PARAFAC2 at rank {rank}", "use a lower rank or less data")


def _bind_constraints(
    samples: Samples, constraints: ModeConstraints, rank: int
) -> list[Constraint]:
    validate_rank(samples, rank)
    labels = samples.labels
    if others := [type(c).__name__ for c in constraints[1] if type(c) is not NonNegative]:
        raise ValueError(
            f"the varying mode ({labels.get_mode_name(1)}) takes only NonNegative, not "
            f"{others[0]}; give constraints as a dict for the other modes"
        )
    combined = [
        combine_constraints([constraint.bind_labels(labels, mode) for constraint in several])
        for mode, several in enumerate(constraints)
    ]
    for mode, size in ((0, len(samples)), (2, samples.values.shape[1])):
        try:
            combined[mode].check(size, rank)
        except ValueError as error:
            raise ValueError(f"{labels.get_mode_name(mode)}: {error}") from None
    if constraints[1] and not (combined[0].scale_free or combined[2].scale_free):
        raise ValueError("NonNegative on the varying mode needs another mode that has a free scale")
    return combined


def _find_best_minimum(
    data: StackedData,
    basis: HostArray,
    constraints: Sequence[Constraint],
    rank: int,
    options: FitOptions,
) -> tuple[FitResult, StackedData]:
    """Return the best fit with free profiles, and the data with its estimates of missing cells."""
    options = replace(options, slow_stop_sweeps=SLOW_STOP_SWEEPS)
    core, (column_count, width) = data, basis.shape
    reduced_size = np.minimum(np.diff(data.offsets), width).sum() * width
    # Unconstrained loadings lie in the basis, so the search needs only their coordinates.
    expansion = None
    if data.is_complete and rank <= width and 2 * reduced_size < data.values.size:
        core = data.compress(basis)
        if constraints[2].is_unconstrained or width == column_count:
            core, expansion = replace(core, column_basis=None), basis
    found = _search_starts(core, constraints, rank, options)
    if not core.is_compressed:
        return found, data.fill_missing(found.state.current[-1])

    def expand_result(result: FitResult) -> FitResult:
        weights, (*others, loadings) = result.iterate
        loadings = loadings if expansion is None else expansion @ loadings
        return result._replace(iterate=Iterate(weights, [*others, loadings]))

    solver = Solver(Parafac2Sweeper(data, constraints, rank))
    polish = replace(options, tol=options.tol * POLISH_TOLERANCE_FACTOR)
    state = solver.solve(expand_result(found).iterate, polish)
    if state.stop_reason == "converged" and found.state.stop_reason in ("slow", "max_sweeps"):
        state.stop_reason = found.state.stop_reason
    alternatives = list(map(expand_result, found.alternatives))
    return found._replace(
        iterate=solver.get_model(state), state=state, alternatives=alternatives
    ), data


def _search_starts(
    data: StackedData, constraints: Sequence[Constraint], rank: int, options: FitOptions
) -> FitResult:
    """Run successive halving over the starts, and then revise the signs of their scores."""
    options = options.limit_for_search() if data.is_compressed else options
    solver = Solver(Parafac2Sweeper(data, constraints, rank))
    default_count = START_COUNT if data.values.size < MIN_COSTLY_CELLS else START_COUNT // 2
    starts = _generate_starts(data, constraints, rank, options.seed)
    starts = islice(starts, options.n_starts or default_count)
    states = [solver.create_state(start, index) for index, start in enumerate(starts)]
    advance_states(solver, states, options.limit_for_search(*WARMUP_LIMITS))
    solver.advance([run_successive_halving(solver, states, options)], options)
    for state in sort_states(states) if constraints[0].is_unconstrained and options.tol else ():
        revised = revise_score_signs(data, solver, state, options)
        states[states.index(state)] = revised
        if revised is state or revised.stop_reason == "exact":
            break
    summary = summarize_states(Solver(_SharedFactorSweeper(data, constraints, rank)), states)
    found, *others = (
        result._replace(iterate=solver.get_model(result.state))
        for result in (summary, *summary.alternatives)
    )
    return found._replace(alternatives=others)


class _SharedFactorSweeper(Parafac2Sweeper):
    """Unpacks only what identifies a minimum: ``H`` can be rotated, and a sample negated."""

    def unpack(self, parameters: Parameters) -> Iterate:
        weights, (scores, _, loadings) = super().unpack(parameters)
        return Iterate(weights, [abs(scores), loadings])


def _generate_starts(
    data: StackedData, constraints: Sequence[Constraint], rank: int, seed: int
) -> Iterator[Iterate]:
    """Yield ``A = 1`` and ``H = I``, with ``C`` the leading singular vectors, then mixtures."""
    vectors = DenseTensor(data.values).compute_singular_vectors(1, rank)
    vectors = vectors if data.column_basis is None else data.column_basis @ vectors
    rng, scores = np.random.default_rng(seed), np.ones((len(data.offsets) - 1, rank))
    for index in count():
        is_mixed = index or vectors.shape[1] < rank
        loadings = vectors @ rng.standard_normal((vectors.shape[1], rank)) if is_mixed else vectors
        loadings = loadings if constraints[2].sign_free else abs(loadings)
        yield create_iterate(constraints, np.ones(rank), [scores, np.eye(rank), loadings])


def _create_model(
    samples: Samples,
    data: StackedData,
    constraints: Sequence[Constraint],
    result: FitResult,
    bases: HostArray,
) -> Parafac2Model:
    """Put the CP model of the projections in standard form, and expand its profiles."""
    weights, (scores, coordinates, loadings) = result.iterate
    is_free = constraints[1].is_unconstrained
    if is_free and constraints[0].is_unconstrained:  # The sign of each sample is arbitrary.
        signs = np.where(scores @ (weights * _compute_signs(scores)) < 0, -1.0, 1.0)[:, None]
        scores, bases = scores * signs, bases * repeat_rows(signs, data.offsets)
    tensor = ProjectedTensor(data, bases)
    error = tensor.compute_residual([scores * weights, coordinates, loadings]) / tensor.norm
    result.state.evaluation = result.state.evaluation._replace(error=error)
    result = result._replace(iterate=Iterate(weights, [scores, coordinates, loadings]))
    problem = FitProblem(tensor, constraints)
    core = create_model(problem, result, len(weights), data.unit, samples.labels)
    scores, coordinates, loadings = core.factors
    if is_free and constraints[0].sign_free:
        signs = _compute_signs(scores)
        scores, coordinates = scores * signs, coordinates * signs
    profiles = bases @ coordinates
    if not is_free:
        profiles[profiles < 1e-14] = 0
    assert core.report is not None
    unobserved, notes = _describe_unobserved(samples)
    notes += _describe_infeasibility(profiles, data.offsets) if not is_free else ()
    report = replace(core.report, unobserved=unobserved, notes=(*core.report.notes, *notes))
    stacked = CPModel(
        core.weights, [scores, profiles, loadings], labels=samples.labels, report=report
    )
    return Parafac2Model(stacked, samples.offsets, samples.input_modes)


def _compute_signs(factor: HostArray) -> HostArray:
    return np.where((factor * abs(factor)).sum(axis=0) < 0, -1.0, 1.0)


def _describe_unobserved(samples: Samples) -> tuple[tuple[tuple[int, int], ...], tuple[str, ...]]:
    """Return ``(mode, index)`` of the stacked rows and the columns that are all NaN, with notes."""
    is_missing = np.isnan(samples.values)
    rows, columns = (np.flatnonzero(is_missing.all(axis=axis)).tolist() for axis in (1, 0))
    owners = np.unique(samples.offsets.searchsorted(rows, "right") - 1)
    notes = [
        template.format(format_items([samples.labels.get_row_label(mode, k) for k in indices]))
        for mode, indices, template in (
            (0, owners, "The samples {} have rows with no observed cell, which are undetermined."),
            (
                2,
                columns,
                "The columns {} have no observed cell, so their loadings are undetermined.",
            ),
        )
        if len(indices)
    ]
    return (*((1, row) for row in rows), *((2, column) for column in columns)), tuple(notes)


def _describe_infeasibility(profiles: HostArray, offsets: HostArray) -> tuple[str, ...]:
    spread = np.ptp([block.T @ block for block in split_rows(profiles, offsets)], axis=0).max()
    note = f"{INFEASIBILITY_NOTE} by {spread:.1g}; lower the rank."
    return (note,) if spread > 1e-10 else ()
