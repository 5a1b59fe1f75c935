"""Bootstrap confidence intervals for the factors of a model."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import TYPE_CHECKING, Any

import numpy as np

from polyadic.batch.api import cp
from polyadic.batch.options import FitOptions
from polyadic.batch.scoring import prepare_model_input
from polyadic.batch.solver import Solver
from polyadic.checks import require_memory, validate_float, validate_integer
from polyadic.constraints.base import Fixed
from polyadic.constraints.composition import combine_constraints
from polyadic.kernels.arrays import HostArray, get_library_name, to_host
from polyadic.kernels.threads import map_parallel, single_blas_thread
from polyadic.model.cp_model import CPModel, normalize_factor
from polyadic.model.labels import Labels
from polyadic.model.matching import assign_components, compute_congruence, normalize_model
from polyadic.model.report import FitWarning
from polyadic.tensors.cell_weights import align_cell_weights
from polyadic.tensors.conversion import load_host_array
from polyadic.tensors.coo import to_sparse_tensor
from polyadic.tensors.merging import merge_like
from polyadic.tensors.unwrapping import DEVICE_LIBRARIES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: Resamples are swept together in groups of this size, whose arrays stay in the cache.
_GROUP_SIZE = 50
#: A refit gains about ``parameters / cells`` of its error; it stops at this fraction of that.
#: On sugar.mat, a hundredth of it changes the standard errors by about 2%.
_TOLERANCE_FRACTION = 1.5e-3
#: An entry counts as undetermined if it varies this many times more than its column's median.
_MAX_DEVIATION_RATIO = 10


@dataclass(frozen=True, eq=False)
class FactorIntervals:
    """The result of `bootstrap_factors`.

    Attributes
    ----------
    lower, upper, standard_error
        For each mode, an array like ``model.factors[mode]``; None for the resampled mode.
    """

    model: CPModel
    lower: tuple[HostArray | None, ...]
    upper: tuple[HostArray | None, ...]
    standard_error: tuple[HostArray | None, ...]
    confidence: float
    resample_count: int

    def __repr__(self) -> str:
        lines = [f"{100 * self.confidence:g}% intervals from {self.resample_count} resamples"]
        for mode, (lower, upper) in enumerate(zip(self.lower, self.upper, strict=True)):
            if lower is not None and upper is not None:
                peaks = abs(self.model.factors[mode]).max(axis=0)
                widths = np.nanmean(upper - lower, axis=0) / np.where(peaks > 0, peaks, 1)
                text = ", ".join(f"{width:.1%}" for width in widths)
                lines.append(
                    f"  {self.model.labels.get_mode_name(mode)}: mean width {text} of the peak"
                )
        return "\n".join(lines)

    def to_dataframe(self, mode: int | str) -> Any:
        """Return `CPModel.to_dataframe` with the columns ``lower_0``, ``upper_0``, ... added."""
        index = self.model.labels.get_mode_index(mode)
        lower, upper = self.lower[index], self.upper[index]
        if lower is None or upper is None:
            raise ValueError(f"mode {mode!r} was resampled, so it has no intervals")
        frame = self.model.to_dataframe(index)
        for r in range(self.model.rank):
            frame[f"lower_{r}"], frame[f"upper_{r}"] = lower[:, r], upper[:, r]
        return frame

    def plot(self, **options: Any) -> Figure:
        """Return `CPModel.plot` with the intervals as bands."""
        return self.model.plot(intervals=self, **options)


def bootstrap_factors(
    X: Any,
    model: Any,
    mode: int | str = 0,
    *,
    resample_count: int = 200,
    confidence: float = 0.95,
    mask: Any = None,
    cell_weights: Any = None,
    seed: int = 0,
) -> FactorIntervals:
    """Return pointwise confidence intervals for the factors of every mode but the samples'.

    The samples are drawn with replacement. Each resample is refitted from ``model`` under its loss
    and constraints, and matched to its order, signs and column norms. The intervals are expanded
    percentiles: for ``n`` samples, the tail probability ``a`` becomes
    ``Phi(sqrt(n / (n - rank)) t(a; n - rank))``, which corrects their narrowness at small ``n``.

    Parameters
    ----------
    X
        The data that ``model`` was fitted to. It must fit in memory as a dense array.
    model
        A `CPModel` or a ``(weights, factors)`` pair.
    mode
        The mode that holds the samples, which must be independent of each other.
    resample_count, confidence, seed
        The number of resamples, the level of the intervals, and the seed of the draws.
    mask, cell_weights
        As they were given to `cp`.

    References
    ----------
    Kiers (2004), "Bootstrap confidence intervals for three-way methods".
    Hesterberg (2015), "What teachers should know about the bootstrap", on expanded percentiles.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = CPModel(None, [rng.random((size, 2)) for size in (30, 7, 8)]).to_array()
    >>> X += 0.01 * rng.standard_normal(X.shape)
    >>> bootstrap_factors(X, cp(X, 2)).lower[1].shape
    (7, 2)
    """
    from scipy.special import ndtr, stdtrit

    model = CPModel.of(model).to_host()
    X, mask, cell_weights = merge_like(model.labels, X, mask, cell_weights, model.absent)
    mode, rank = model.labels.get_mode_index(mode), model.rank
    resample_count = validate_integer("resample_count", resample_count, 10)
    tail = (1 - validate_float("confidence", confidence, 0.5, 0.9999)) / 2
    rng = np.random.default_rng(validate_integer("seed", seed, 0))
    _validate_model(model, mode, resample_count)
    # The samples come first, and the longest mode last, where inner loops run.
    order = sorted(range(len(model.shape)), key=lambda k: (k != mode, model.shape[k]))
    array, cell_weights = _load_arrays(model, X, mask, cell_weights)
    array = array.transpose(order)
    cell_weights = None if cell_weights is None else cell_weights.transpose(order)
    merge, samples = model.merge, np.arange(model.shape[mode])
    if merge and mode == merge.mode and merge.has_data is not None:
        samples = samples[merge.has_data]
    size = len(samples)
    draws = samples[rng.integers(size, size=(resample_count, size))]
    with single_blas_thread:
        refits = list(_refit_resamples(array, cell_weights, model, order, draws))
    reference = [model.factors[k] for k in order[1:]]
    columns = [assign_components(compute_congruence(reference, refit))[1] for refit in refits]
    tail = ndtr(math.sqrt(size / (size - rank)) * stdtrit(size - rank, tail))
    results: list[Any] = [(None,) * 3]
    for factor, estimates in zip(reference, zip(*refits, strict=True), strict=True):
        stack = np.array([f[:, c] for f, c in zip(estimates, columns, strict=True)])
        stack = _match_scales(stack, factor.astype(np.float64))
        bounds = np.quantile(stack, [tail, 1 - tail], axis=0, method="weibull")
        results.append((*bounds, stack.std(axis=0, ddof=1)))
    if merge and mode != merge.mode:
        index = order.index(merge.mode)
        results[index] = tuple(map(merge.mask_rows, results[index]))
    lower, upper, standard_error = zip(*(results[k] for k in np.argsort(order)), strict=True)
    return FactorIntervals(model, lower, upper, standard_error, confidence, resample_count)


def _match_scales(stack: HostArray, reference: HostArray) -> HostArray:
    """Give the columns of each estimate the signs and norms of ``reference``.

    Missing cells can leave entries undetermined, whose noise must not rescale the others.
    """
    unit, norms = normalize_factor(reference)
    projections = (unit**3 * stack).sum(axis=1, keepdims=True)
    stack = stack / np.where(projections, projections, 1)
    deviations = stack.std(axis=0)
    median = np.quantile(deviations, 0.5, axis=0, weights=unit**2 + 1e-300, method="inverted_cdf")
    is_determined = deviations <= _MAX_DEVIATION_RATIO * median
    actual = np.linalg.norm(stack * is_determined, axis=1, keepdims=True)
    expected = norms * np.linalg.norm(unit * is_determined, axis=0)
    return np.asarray(stack * (expected / np.where(actual, actual, 1)))


def _validate_model(model: CPModel, mode: int, resample_count: int) -> None:
    name, size = model.labels.get_mode_name(mode), model.shape[mode]
    if size <= model.rank:
        raise ValueError(f"a bootstrap needs more samples than components; {name} has {size}")
    if ordered := [c for c in model.constraints[mode] if not (c.is_rowwise or c.is_fixed)]:
        raise ValueError(
            f"{type(ordered[0]).__name__} ties the rows of {name} together, so they cannot be "
            "resampled; set mode to a mode of independent samples"
        )
    if all(any(c.is_fixed for c in cs) for k, cs in enumerate(model.constraints) if k != mode):
        raise ValueError(f"every mode other than {name} is fixed, so there is nothing to estimate")
    byte_count = 32 * math.prod(model.shape) + 24 * resample_count * model.rank * sum(model.shape)
    require_memory(byte_count, "the bootstrap", "use part of the data, or fewer resamples")
    if size < max(10, 2 * model.rank):
        message = f"{name} has only {size} samples, so the intervals are rough"
        warnings.warn(message, FitWarning, stacklevel=3)


def _load_arrays(
    model: CPModel, X: Any, mask: Any, cell_weights: Any
) -> tuple[HostArray, HostArray | None]:
    """Return the preprocessed data, NaN where missing, and its weights, in the model's order."""
    if prepare_model_input(model, X, mask).is_complex:
        raise TypeError("bootstrap_factors needs real data; complex values have no percentiles")
    labels = Labels.from_data(X, len(model.shape))
    match = model.labels.match(labels, "the data")
    if cell_weights is not None:
        aligned = align_cell_weights(cell_weights, labels, np.shape(X))
        cell_weights = match.permute_array(np.broadcast_to(aligned, np.shape(X)))
    if sparse := to_sparse_tensor(X, model.absent):
        X = sparse.to_array()
    elif get_library_name(X) in DEVICE_LIBRARIES:
        X, mask = to_host(X), None if mask is None else to_host(mask)
    array = match.permute_array(load_host_array(X, mask)).astype(np.float64)
    return model.preprocessing.apply(array) if model.preprocessing else array, cell_weights


def _refit_resamples(
    array: HostArray,
    cell_weights: HostArray | None,
    model: CPModel,
    order: Sequence[int],
    draws: HostArray,
) -> Iterator[list[HostArray]]:
    """Yield the factors of ``order[1:]`` for each draw; ``array`` has its modes in that order."""
    from polyadic.batch.sweeps.resampled import ResampledSweeper

    weights, factors = normalize_model(model)
    factors = [factors[k] for k in order]
    by_mode = [[c.bind_labels(model.labels, k) for c in model.constraints[k]] for k in order]
    constraints = [*map(combine_constraints, by_mode)]
    parameter_count = model.rank * sum(array.shape[1:])
    tol = min(_TOLERANCE_FRACTION * parameter_count / array.size, 1e-5)
    # The factors of a matrix are unique only in the rotation that `cp` gives them.
    is_least_squares = model.loss == "gaussian" and cell_weights is None and array.ndim > 2
    if is_least_squares and all(c.is_fixed or c.hals_floor is not None for c in constraints):
        unit = float(np.fmax.reduce(abs(array), axis=None)) or 1.0
        factors[0] = factors[0] * (weights / unit)
        error = model.report.relative_error if model.report else 0.0
        sweeper = ResampledSweeper(np.ascontiguousarray(array / unit), constraints, error)
        solver = Solver(sweeper)
        # Whatever the model lacks of convergence is then made up once, and not in each resample.
        state = solver.solve((factors, np.ones(len(array))), FitOptions(tol=tol / 10))
        factors = solver.get_model(state)[0]
        sweeper.compress_samples(model.rank)

        def refit_group(group: Sequence[HostArray]) -> list[list[HostArray]]:
            counts = (np.bincount(draw, minlength=len(array)).astype(float) for draw in group)
            states = [solver.create_state((factors, count)) for count in counts]
            solver.advance(states, FitOptions(tol=tol))
            return [solver.get_model(state)[0][1:] for state in states]

        for refits in map_parallel(refit_group, list(batched(draws, _GROUP_SIZE, strict=False))):
            yield from refits
        return
    for draw in draws:
        first = [Fixed(factors[0][draw])] if constraints[0].is_fixed else by_mode[0]
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            refit = cp(
                array[draw],
                model.rank,
                constraints=dict(enumerate([first, *by_mode[1:]])),
                loss=model.loss,
                cell_weights=None if cell_weights is None else cell_weights[draw],
                init=(weights, [factors[0][draw], *factors[1:]]),
                tol=tol / 10,
            )
        yield refit.factors[1:]
