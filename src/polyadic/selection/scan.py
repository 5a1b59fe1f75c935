"""``polyadic.select_rank``: the range of ranks to scan, and the result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from statistics import fmean
from typing import TYPE_CHECKING, Any

from polyadic.batch.inputs import FitInput, prepare_input
from polyadic.checks import MAX_RANK, validate_integer
from polyadic.constraints.composition import ModeConstraints
from polyadic.constraints.orthogonal import Orthogonal
from polyadic.kernels.threads import single_blas_thread
from polyadic.losses.base import Loss
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.progress import open_progress_bar
from polyadic.selection.model_choice import is_parafac2
from polyadic.selection.rank_criteria import recommend_rank
from polyadic.selection.scatter import exclude_scatter
from polyadic.selection.table import Row, format_table
from polyadic.selection.trials import RankTrials
from polyadic.tensors.base import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: A scan without ``ranks`` stops at the first, or at the second if the error keeps decreasing.
DEFAULT_MAX_RANK, EXTENDED_MAX_RANK = 10, 30
#: Centred data with missing cells is scanned again, with better means, up to this many times.
MAX_RESCANS = 3


@dataclass(frozen=True, eq=False)
class RankScan:
    """The result of `select_rank`.

    Attributes
    ----------
    rank
        The recommended rank, or None if the data has no structure.
    reason
        The reason, in one sentence.
    clear
        Whether the evidence identifies that rank. If not, it is a conservative choice.
    table
        A `Row` for each rank tried.
    models
        The best model of each rank tried, by rank. The recommended one has only components that
        are counted, and only it is polished to the tolerance of `polyadic.cp`.
    notes
        The components that are not counted, and caveats about the table, in sentences.
    has_artifacts
        Whether ``model`` leaves out scatter or components that a plain fit of its rank may keep.
    """

    rank: int | None
    reason: str
    clear: bool
    table: list[Row]
    models: dict[int, CPModel]
    notes: tuple[str, ...] = ()
    has_artifacts: bool = False

    @property
    def model(self) -> CPModel | None:
        """The model of the recommended rank."""
        return None if self.rank is None else self.models[self.rank]

    def __repr__(self) -> str:
        return "\n".join([format_table(self.table, self.rank), *self.notes, self.reason])

    def plot(self) -> Figure:
        """Return a figure of the table's columns against rank."""
        from polyadic.plot.scan import plot_scan

        return plot_scan(self)

    def _repr_html_(self) -> str:
        from polyadic.plot.notebook import render_scan_html

        return render_scan_html(self)


def select_rank(
    X: Any,
    ranks: Iterable[int] | None = None,
    *,
    model: str | None = None,
    varying_mode: int | str = 1,
    loss: Loss | str = "gaussian",
    cell_weights: Any = None,
    constraints: Any = None,
    merge_modes: Sequence[int | str] | None = None,
    mask: Any = None,
    absent: str = "zero",
    center: int | str | None = None,
    scale: int | str | None = None,
    mode: int | str = 0,
    n_starts: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> RankScan:
    """Fit CP models of increasing rank, and recommend one.

    A rank adds structure if it lowers the squared error by more than the best rank-one fit to
    noise of variance ``s^2`` would, ``s^2 (sqrt I + sqrt J + ...)^2``, and the error on held-out
    cells confirms it. The recommendation is the last such rank, or the elbow of the error curve,
    less any components that describe only a spike, outlying samples, scatter or uneven noise.

    The rows are sorted by their content first, and the starts and held-out cells are fixed, so
    the result depends on neither ``seed`` nor the order of the samples.

    Under another loss, or with cell weights, the recommendation is the last rank that lowers the
    deviance of held-out cells significantly. Those cells are chosen by position.

    Parameters
    ----------
    X
        The data, of any kind that `polyadic.cp` takes.
    ranks
        The ranks to fit, all of them. By default the scan goes from 1 upward until the answer
        is clear: up to 10, or up to 30 while components keep gaining as much as earlier ones.
    model, varying_mode
        ``"cp"`` or ``"parafac2"``, which is the default for matrices of different lengths, and
        takes ``X``, ``varying_mode`` and ``constraints`` as `polyadic.fit_parafac2` does.
    mode
        The mode that holds the samples, by number or by name.
    n_starts
        The number of starts at each rank. By default it is as in `polyadic.cp` while the models
        have a high CORCONDIA or agreement, and 5 after that.
    loss, cell_weights, constraints, merge_modes, mask, absent, center, scale, progress
        As in `polyadic.cp`.
    seed
        Has no effect on the result.

    References
    ----------
    Bro and Kiers (2003), "A new efficient method for determining the number of components in
    PARAFAC models".

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> X = CPModel(None, [rng.standard_normal((n, 3)) for n in (12, 11, 10)]).to_array()
    >>> select_rank(X + 0.1 * rng.standard_normal(X.shape)).rank
    3
    """
    n_starts = None if n_starts is None else validate_integer("n_starts", n_starts, 1)
    validate_integer("seed", seed, 0)
    requested = None if ranks is None else _validate_ranks(ranks)
    cp_options = {"mask": mask, "absent": absent, "center": center, "scale": scale, "mode": mode}
    fit_options: dict[str, Any] = {
        "loss": loss,
        "cell_weights": cell_weights,
        "merge_modes": merge_modes,
    }
    if is_parafac2(model, X, varying_mode, **fit_options, **cp_options):
        from polyadic.parafac2.selection import scan_ranks

        return scan_ranks(X, requested, varying_mode, constraints, n_starts, progress)
    data = prepare_input(X, mask, absent, center, scale, constraints=constraints, **fit_options)
    data, scan = scan_input(
        data.drop_unobserved_rows(), requested, mode, n_starts, progress=progress
    )
    return replace(scan, models={k: data.restore_model(m) for k, m in scan.models.items()})


def scan_input(
    data: FitInput,
    requested: Sequence[int] | None = None,
    mode: int | str = 0,
    n_starts: int | None = None,
    *,
    progress: bool,
) -> tuple[FitInput, RankScan]:
    """Return the data, with its means refined if it is centred, and a scan of its tensor."""
    constraints, labels = data.constraints, data.labels
    sample_mode, stops_early = labels.get_mode_index(mode), not requested
    if any(constraint.sets_order for constraint in chain(*constraints)):
        raise ValueError("Fixed and FixedColumns determine the components, so give the rank")
    if data.tensor.is_complex and not data.is_least_squares:
        raise ValueError("the rank of complex data cannot be selected with cell_weights; omit them")
    stages = [requested] if requested else _plan_stages(data.tensor.shape, constraints)
    bar = open_progress_bar("Trying ranks", len(requested) if requested else None, show=progress)
    with bar as advance, single_blas_thread:
        if not data.is_least_squares:
            from polyadic.selection.deviance_scan import DevianceScan

            fits = DevianceScan(data.tensor, constraints, labels, data.loss, data.weights, n_starts)
            for rank in fits.fit_ranks(list(chain(*stages)), stops_early=stops_early):
                advance(f"rank {rank}")
            return data, RankScan(*fits.summarize())
        # Means of the observed cells add false structure, and their correction needs a rank.
        refined_ranks = set[int]()
        while True:
            trials = data.tensor, constraints, labels, sample_mode, n_starts
            scan = _scan_least_squares(*trials, stages, advance, stops_early=stops_early)
            model = scan.model
            if not model or model.rank in refined_ranks or len(refined_ranks) == MAX_RESCANS:
                return data, scan
            refined_ranks.add(model.rank)
            previous, (data, _) = data, data.refine_centering(model)
            if data is previous:
                return data, scan


def _scan_least_squares(
    tensor: Tensor,
    constraints: ModeConstraints,
    labels: Labels,
    sample_mode: int,
    n_starts: int | None,
    stages: Sequence[Sequence[int]],
    advance: Callable[[str], object],
    *,
    stops_early: bool,
) -> RankScan:
    tensor, scatter_note = exclude_scatter(tensor, labels, sample_mode)
    trials = RankTrials(tensor, constraints, labels, sample_mode, n_starts)
    for row in chain.from_iterable(map(trials.fit_ranks, stages)):
        advance(f"rank {row.rank}: relative error {row.error:.4g}")
        if stops_early and _is_scan_complete(trials):
            break
    trial, reason, is_clear, _ = recommend_rank(trials.evaluations)
    if not tensor.norm:
        trial, reason, is_clear = None, "No structure found: every cell is zero.", False
    notes = trials.format_notes(trial)
    if scatter_note:
        reason, notes = f"{reason} Scatter is not counted.", (scatter_note, *notes)
    if trial:
        trials.refine_model(trial)
    table = [evaluation.row for evaluation in trials.evaluations]
    rank = len(trial.counted) if trial else None
    has_artifacts = bool(scatter_note or (trial and trial.artifacts))
    return RankScan(rank, reason, is_clear, table, trials.models, notes, has_artifacts)


def _is_scan_complete(trials: RankTrials) -> bool:
    """Return whether higher ranks are unlikely to change the recommendation."""
    evaluations, data = trials.evaluations, trials.data
    rank, is_final = evaluations[-1].row.rank, recommend_rank(evaluations).is_final
    if evaluations[-1].is_exact or data.count_degrees_of_freedom(rank + 1) <= 0:
        return True
    if rank < DEFAULT_MAX_RANK:
        # In a small tensor, one true component among several may gain no more than noise would.
        is_small = data.count_degrees_of_freedom(DEFAULT_MAX_RANK) < 0.5 * data.observed_count
        return is_final and not is_small
    latest = evaluations[-3:]
    if is_final or not any(evaluation.adds_structure for evaluation in latest):
        return True
    # Continue while the models are sound, or gain about as much as those halfway did.
    slopes, middle = [evaluation.slope for evaluation in evaluations], len(evaluations) // 2
    threshold = max(0.9 * fmean(slopes[middle - 2 : middle + 1]), 0.01)
    return fmean(slopes[-3:]) <= threshold and not any(e.is_sound for e in latest)


def _plan_stages(shape: Sequence[int], constraints: ModeConstraints) -> list[Sequence[int]]:
    """Return the ranges of ranks that share a compression. `Orthogonal` bounds the rank."""
    bounds = [shape[k] for k, items in enumerate(constraints) if Orthogonal in map(type, items)]
    ranks = range(1, 1 + min([EXTENDED_MAX_RANK, *bounds]))
    return [stage for stage in (ranks[:DEFAULT_MAX_RANK], ranks[DEFAULT_MAX_RANK:]) if stage]


def _validate_ranks(ranks: Any) -> list[int]:
    if not isinstance(ranks, Iterable) or isinstance(ranks, str):
        raise TypeError(f"ranks must be several whole numbers, such as range(1, 9), not {ranks!r}")
    validated = {
        validate_integer("a rank", rank, 1, MAX_RANK) for rank in islice(ranks, MAX_RANK + 1)
    }
    if not validated:
        raise ValueError("ranks is empty; give at least one, such as range(1, 9)")
    return sorted(validated)
