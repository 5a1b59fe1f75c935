"""Split-half validation: true components appear in both halves of the samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from polyadic.batch.fitting import Fitter
from polyadic.batch.inputs import prepare_input
from polyadic.batch.merged_rows import restore_merged_rows
from polyadic.batch.options import FitOptions
from polyadic.checks import MAX_RANK, validate_integer
from polyadic.constraints.base import Constraint
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.threads import single_blas_thread
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import format_items
from polyadic.model.matching import align, assign_components, compute_congruence
from polyadic.selection.model_choice import is_parafac2
from polyadic.tensors.base import Tensor


@dataclass(frozen=True, eq=False)
class SplitHalf:
    """The result of `split_half`.

    Attributes
    ----------
    scores
        For each component, the product over the other modes of its cosines between the halves.
        Above about 0.95 it is reproduced. It is 0 if the fit of either half reports the component
        as spare, degenerate or hidden.
    models
        The two halves' models, with their components in the same order.
    rows
        The indices of each half's samples.
    notes
        The reason for each score of 0.
    """

    scores: HostArray
    models: tuple[CPModel, CPModel]
    rows: tuple[HostArray, HostArray]
    notes: tuple[str, ...] = ()

    @property
    def score(self) -> float:
        """The mean of `scores`: the factor match score between the halves."""
        return float(self.scores.mean())

    def __repr__(self) -> str:
        scores_text = ", ".join(f"{score:.3f}" for score in self.scores)
        summary = f"split-half score {self.score:.3f}; by component {scores_text}"
        return "\n".join([summary, *self.notes])


def split_half(
    X: Any,
    rank: int,
    mode: int | str = 0,
    *,
    model: str | None = None,
    varying_mode: int | str = 1,
    constraints: Any = None,
    merge_modes: Sequence[int | str] | None = None,
    mask: Any = None,
    absent: str = "zero",
    center: int | str | None = None,
    scale: int | str | None = None,
    n_starts: int | None = None,
    seed: int = 0,
) -> SplitHalf:
    """Run a split-half analysis: fit two halves of the samples and compare their components.

    Each pair of adjacent samples is split at random, so both halves span any trend. A component
    scores ``|cos(b, b') cos(c, c') ...|`` over the modes other than ``mode``.

    Parameters
    ----------
    X
        The data, of any kind that `polyadic.cp` takes.
    mode
        The mode that holds the samples, by number or by name.
    model, varying_mode
        ``"cp"`` or ``"parafac2"``, which is the default for matrices of different lengths, and
        takes ``X``, ``varying_mode`` and ``constraints`` as `polyadic.fit_parafac2` does.
    center, scale
        As in `polyadic.cp`, applied to the whole of ``X``; the models describe the result.
    rank, constraints, merge_modes, mask, absent, n_starts, seed
        As in `polyadic.cp`. The seed also draws the halves.

    References
    ----------
    Harshman and De Sarbo (1984), "An application of PARAFAC to a small sample problem".

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = CPModel(None, [rng.standard_normal((n, 2)) for n in (20, 8, 9)]).to_array()
    >>> split_half(X, rank=2)
    split-half score 1.000; by component 1.000, 1.000
    """
    rank, seed = validate_integer("rank", rank, 1, MAX_RANK), validate_integer("seed", seed, 0)
    n_starts = None if n_starts is None else validate_integer("n_starts", n_starts, 1)
    cp_options = {"mask": mask, "absent": absent, "center": center, "scale": scale, "mode": mode}
    if is_parafac2(model, X, varying_mode, merge_modes=merge_modes, **cp_options):
        from polyadic.parafac2.selection import split_samples

        return split_samples(X, rank, varying_mode, constraints, n_starts, seed)
    data = prepare_input(
        X, mask, absent, center, scale, constraints=constraints, merge_modes=merge_modes
    )
    labels, options = data.labels, FitOptions(n_starts=n_starts, seed=seed)
    mode = labels.get_mode_index(mode)
    size, coords = data.tensor.shape[mode], labels.coords[mode]
    rows = draw_halves(size, data.constraints[mode], labels.get_mode_name(mode), seed)
    is_merged = labels.merge is not None and mode == labels.merge.mode
    coords = np.arange(size) if is_merged and coords is None else coords

    def fit_tensor(tensor: Tensor, row_labels: HostArray | None) -> CPModel:
        tensor_labels = labels.replace_rows(mode, row_labels)
        return Fitter(tensor, data.constraints, rank, labels=tensor_labels).fit(rank, options)

    with single_blas_thread:
        if data.centered:
            data, _ = data.refine_centering(fit_tensor(data.tensor, coords))
        first, second = (
            fit_tensor(data.tensor.take(mode, half), None if coords is None else coords[half])
            for half in rows
        )
    scores, notes = compare_halves(first, second, [mode])
    second = align(second, first, skip_mode=mode)
    first.absent = second.absent = data.absent
    if is_merged and coords is not None:
        rows = np.sort(coords[rows[0]]), np.sort(coords[rows[1]])
    return SplitHalf(scores, (restore_merged_rows(first), restore_merged_rows(second)), rows, notes)


def draw_halves(
    size: int, constraints: Sequence[Constraint], name: str, seed: int
) -> tuple[HostArray, HostArray]:
    """Return the indices of two halves of the mode ``name``, which split each adjacent pair."""
    if size < 2:
        raise ValueError(f"{name} has one sample, so it cannot be split; name another mode")
    if any(constraint.sets_order for constraint in constraints):
        raise ValueError(f"{name} is Fixed, so it cannot be split; name another mode")
    parity = np.random.default_rng(seed).integers(2, size=size)[np.arange(size) // 2]
    in_first = np.arange(size) % 2 == parity
    return np.flatnonzero(in_first), np.flatnonzero(~in_first)


def compare_halves(
    first: CPModel, second: CPModel, skipped_modes: Sequence[int]
) -> tuple[HostArray, tuple[str, ...]]:
    """Return the `SplitHalf.scores` and `SplitHalf.notes` of two fitted models."""
    reference = [None if k in skipped_modes else factor for k, factor in enumerate(first.factors)]
    congruence = compute_congruence(reference, second.factors)
    order = assign_components(congruence)[1]
    scores, notes = congruence[np.arange(first.rank), order], []
    first_flags, second_flags = map(_get_flagged_components, (first, second))
    for flag, components in first_flags.items():
        if flagged := sorted({*components, *order.argsort()[second_flags[flag]].tolist()}):
            scores[flagged] = 0
            notes.append(
                f"The components {format_items(flagged)} are {flag} in a half, and score 0."
            )
    return scores, tuple(notes)


def _get_flagged_components(model: CPModel) -> dict[str, list[int]]:
    """Return the components that `polyadic.cp` reports as meaningless, by the kind of fault."""
    report = model.report
    assert report is not None
    return {
        "spare": list(report.spare),
        "degenerate": list(chain(*report.degenerate)),
        "hidden in missing cells": list(report.hidden),
    }
