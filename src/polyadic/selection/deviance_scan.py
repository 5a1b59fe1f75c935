"""A rank scan by held-out deviance, for any loss and cell weights."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from polyadic.batch.loss_fitting import LossFitter, create_loss_problem
from polyadic.batch.loss_inputs import CellWeights
from polyadic.batch.loss_problem import absorb_weights
from polyadic.batch.options import FitOptions
from polyadic.batch.problem import Iterate
from polyadic.constraints.composition import ModeConstraints
from polyadic.kernels.arrays import HostArray
from polyadic.losses.base import Loss
from polyadic.losses.builtin import HUBER_CONSTANT, Huber
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.selection.table import Row
from polyadic.tensors.base import Tensor
from polyadic.tensors.sparse import CooMaskedTensor, CooTensor

HELD_OUT_FRACTION = 0.1
#: The array that marks the held-out cells has at most this many; beyond it, it marks fibres.
MAX_MARKED_CELLS = 1 << 20
#: A rank must lower the held-out deviance by this many dispersions. By the likelihood-ratio bound,
#: a worse model does so with a probability below ``exp(-MIN_GAIN / 2)``.
MIN_GAIN = 10
#: The scan ends after this many ranks without such a gain, or, from this rank on, without one of
#: this fraction of the deviance.
MAX_FAILED_RANKS, DEFAULT_MAX_RANK, MIN_LATE_GAIN = 2, 10, 0.02
_TABLE_NOTE = "The errors are sqrt(deviance / deviance of a constant model) under the {} loss."


class _WeightedTensor(NamedTuple):
    tensor: Tensor
    weights: CellWeights


class _Score(NamedTuple):
    """A deviance, that of a constant model, and the deviance per cell that noise explains."""

    deviance: float
    null_deviance: float
    dispersion: float

    @property
    def error(self) -> float:
        return math.sqrt(self.deviance / self.null_deviance) if self.null_deviance else math.nan


class DevianceScan:
    """Fits each rank without a tenth of the cells, scores it on those, and refits it on all.

    ``rank`` is the last rank that predicted the held-out cells significantly better than the best
    before it, and ``models`` holds the refitted models.
    """

    def __init__(
        self,
        tensor: Tensor,
        constraints: ModeConstraints,
        labels: Labels,
        loss: Loss,
        weights: CellWeights,
        n_starts: int | None,
    ) -> None:
        self._data = _WeightedTensor(tensor, weights)
        self._training, self._held_out = _split_cells(self._data)
        self._constraints, self._labels, self._loss = constraints, labels, loss
        self._options = FitOptions(n_starts=n_starts, max_sweeps=300)
        self._trained: dict[int, CPModel] = {}
        self.models: dict[int, CPModel] = {}
        self.rank = 0

    def fit_ranks(self, ranks: Sequence[int], *, stops_early: bool) -> Iterator[int]:
        """Fit the ascending ``ranks`` in turn, and yield each."""
        on_all, on_training = (
            LossFitter(tensor, self._constraints, ranks[-1], self._loss, weights, self._labels)
            for tensor, weights in (self._data, self._training)
        )
        for rank in ranks:
            model = self._trained[rank] = on_training.fit(rank, self._options)
            self.models[rank] = on_all.fit(rank, FitOptions(), model)
            score = _compute_score(self._held_out, model, model.loss)
            gain = math.inf
            if self.rank:
                previous = _compute_score(self._held_out, self._trained[self.rank], model.loss)
                gain = previous.deviance - score.deviance
            self.rank = rank if gain > MIN_GAIN * score.dispersion else self.rank
            yield rank
            is_flat = rank >= DEFAULT_MAX_RANK and gain < MIN_LATE_GAIN * score.deviance
            if stops_early and (is_flat or rank >= self.rank + MAX_FAILED_RANKS):
                return

    def summarize(self) -> tuple[int | None, str, bool, list[Row], dict[int, CPModel], tuple[str]]:
        """Return the leading fields of `RankScan`."""
        loss, table = self.models[self.rank].loss, []
        for rank, model in self.models.items():
            report = self._trained[rank].report
            assert report is not None
            count = report.start_count
            errors = (
                _compute_score(self._data, model, loss).error,
                _compute_score(self._held_out, self._trained[rank], loss).error,
            )
            agreement = report.matching_start_count / count if count > 1 else math.nan
            table.append(Row(rank, *errors, math.nan, agreement, bool(model.degenerate)))
        notes = (_TABLE_NOTE.format(loss),)
        if not self._data.tensor.norm:
            return None, "No structure found: every cell is zero.", False, table, self.models, notes
        is_clear = self.rank < max(self.models)
        reason = (
            f"Rank {self.rank}: more components do not lower the held-out deviance significantly."
            if is_clear
            else f"No clear rank: the held-out deviance still falls at rank {self.rank}, the "
            "highest that was tried."
        )
        return self.rank, reason, is_clear, table, self.models, notes


def _compute_score(data: _WeightedTensor, model: CPModel, loss: Loss) -> _Score:
    problem, unit = create_loss_problem(data.tensor, [], loss, data.weights)
    weights, factors = model.to_host()
    iterate = Iterate(weights / np.float64(unit), [f.astype(np.float64) for f in factors])
    deviance = problem.compute_deviance(absorb_weights(iterate))
    array, cell_count = data.weights.array, data.tensor.cell_count * data.tensor.observed_fraction
    cell_count *= 1.0 if array is None else np.count_nonzero(array) / array.size
    mean_weight = problem.totals.weight / (cell_count or 1)
    dispersion = max(deviance, 1e-9 * problem.null_deviance) / (cell_count or 1)
    if isinstance(problem.loss, Huber) and problem.loss.threshold:  # Outliers inflate the deviance.
        noise = mean_weight * (problem.loss.threshold / HUBER_CONSTANT) ** 2
        dispersion = max(min(dispersion, noise), 1e-9 * dispersion)
    elif loss in ("poisson", "bernoulli"):  # Rare events have a deviance per cell far below 1.
        dispersion = max(dispersion, mean_weight)
    return _Score(deviance, problem.null_deviance, dispersion)


def _split_cells(data: _WeightedTensor) -> tuple[_WeightedTensor, _WeightedTensor]:
    """Return the training and the held-out data, which differ only in their weights if possible."""
    (tensor, weights), rng = data, np.random.default_rng(0)
    modes = np.argsort(tensor.shape)[::-1].tolist()
    shape = _choose_marked_shape(tensor.shape, modes) or _choose_marked_shape(
        tensor.shape, modes[::-1]
    )
    if shape is None and not tensor.is_compressible:
        return _split_entries(data, rng)
    shape = shape or [size if k in modes[-2:] else 1 for k, size in enumerate(tensor.shape)]
    is_held_out = rng.integers(round(1 / HELD_OUT_FRACTION), size=shape, dtype=np.int8) == 0
    array = weights.array
    training, held_out = (
        _WeightedTensor(tensor, weights._replace(array=marks if array is None else marks * array))
        for marks in (~is_held_out, is_held_out)
    )
    return training, held_out


def _choose_marked_shape(shape: Sequence[int], modes: Sequence[int]) -> list[int] | None:
    """Return ``shape`` with length 1 in the ``modes`` that do not fit, unless fewer than 2 do."""
    marked = [1] * len(shape)
    for mode in modes:
        marked[mode] = shape[mode] if math.prod(marked) * shape[mode] <= MAX_MARKED_CELLS else 1
    return marked if marked == list(shape) or sum(size > 1 for size in marked) > 1 else None


def _split_entries(
    data: _WeightedTensor, rng: np.random.Generator
) -> tuple[_WeightedTensor, _WeightedTensor]:
    """Split the stored cells of a sparse tensor whose modes are all long.

    Zeros are then far too many to hold out. Half the entries and all the zeros form a tensor of the
    same distribution as the other half and the zeros, so one predicts the other.
    """
    tensor = data.tensor
    values = tensor.values if isinstance(tensor, CooMaskedTensor) else tensor
    assert isinstance(values, CooTensor)
    is_listed = isinstance(tensor, CooMaskedTensor) and not tensor.marks_missing
    is_held_out = rng.random(len(values.entries)) < (HELD_OUT_FRACTION if is_listed else 0.5)

    def select_entries(is_kept: HostArray) -> _WeightedTensor:
        part = CooTensor(values.coords.compress(is_kept, 1), values.entries[is_kept], tensor.shape)
        if isinstance(tensor, CooMaskedTensor):
            return data._replace(tensor=tensor.create_like(part, tensor.pattern))
        return data._replace(tensor=part)

    return select_entries(~is_held_out), select_entries(is_held_out)
