"""The interface between `Tracker` and a tracking algorithm.

Here time is always mode 0, values are float64 or complex128 in a safe range, and missing cells
are imputed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from polyadic.constraints.base import Constraint
from polyadic.constraints.composition import ModeConstraints, combine_constraints
from polyadic.kernels.arrays import HostArray
from polyadic.losses.base import Loss
from polyadic.stream.arrays import Slices, scale_slices
from polyadic.stream.batch_solver import fit_batch, normalize_factors
from polyadic.stream.layout import SliceLayout
from polyadic.stream.outliers import (
    compute_outlier_weights,
    find_outlier_cells,
    find_outlier_counts,
)
from polyadic.stream.schema import ArrayTree, decode_record, encode_record
from polyadic.stream.scoring import SliceFactors, SliceFit
from polyadic.stream.validation import SliceBatch
from polyadic.tensors.conversion import to_tensor

#: Returns the prior mean of the scores of an incomplete slice, and the relative noise level.
type PriorGetter = Callable[[], tuple[HostArray, float]]


@dataclass(eq=False)
class AlgorithmState:
    """The current factors. A subclass adds a `Saved` field for everything else that it keeps."""

    factors: SliceFactors


@dataclass(frozen=True, kw_only=True)
class TrackingAlgorithm[State: AlgorithmState](ABC):
    """The options and update equations of an algorithm. All that changes is in its ``State``.

    Attributes
    ----------
    constraints
        Those of each mode, time first. The tracker sets them once the layout is known.
    supports_sparse
        Whether large sparse slices stay sparse.
    applies_outlier_weights
        Whether it applies outlier weights itself; otherwise it is given weighted slices.
    rescores_slices
        Whether a `Step` solves for its scores again on the updated factors.
    loss
        The name of the loss, also that of the initial fit.
    uses_partials
        Whether `update_state` needs `SliceFit.partials`.
    """

    forgetting: float
    constraints: ModeConstraints = ()

    state_class: ClassVar[type[Any]]
    supports_sparse: ClassVar[bool] = False
    applies_outlier_weights: ClassVar[bool] = False
    rescores_slices: ClassVar[bool] = False
    uses_partials: ClassVar[bool] = False
    loss: ClassVar[str] = "gaussian"

    @cached_property
    def combined_constraints(self) -> list[Constraint]:
        """One constraint per mode, time first."""
        return [combine_constraints(constraints) for constraints in self.constraints]

    @property
    def is_robust(self) -> bool:
        """Whether outlier slices are down-weighted, and sentinel values masked."""
        return self.loss != "poisson"

    @property
    def time_constraint(self) -> Constraint | None:
        """The constraint on the scores, if there is one."""
        return self.combined_constraints[0] if self.constraints[0] else None

    def fit_initial_factors(
        self, data: Slices, layout: SliceLayout, rank: int | str, seed: int
    ) -> list[HostArray]:
        """Return the factors of a batch fit, time first."""
        weights = compute_outlier_weights(data) if self.is_robust else np.ones(1)
        weighted = scale_slices(data, weights) if weights.min() < 1 else data
        tensor = to_tensor(layout.unflatten(weighted))
        model = fit_batch(tensor, self.constraints, rank, layout.labels, self.loss, seed=seed)
        time, *others = normalize_factors(
            (model.weights, model.factors), self.combined_constraints, seed
        )
        return [time / weights[:, None], *others]

    @abstractmethod
    def initialize_state(self, factors: SliceFactors, fit: SliceFit) -> State:
        """Return the state after the initial slices, given their batch ``fit``."""

    def compute_scores(
        self, factors: SliceFactors, batch: SliceBatch, get_prior: PriorGetter
    ) -> SliceFit:
        """Fit new slices to ``factors``, or raise ValueError. It must not modify any state."""
        data = batch.data
        if not batch.is_incomplete:
            with suppress(ValueError):  # The pass finds missing cells, at no cost to other slices.
                return factors.project(data, None, batch.is_borrowed, self.uses_partials)
        return factors.impute(data, factors.solve_observed(data, *get_prior()), self.uses_partials)

    @abstractmethod
    def update_state(self, state: State, fit: SliceFit) -> None:
        """Learn the slices of ``fit``, modifying ``state`` in place. It must not refuse them."""

    def get_normal_equations(
        self, state: State
    ) -> tuple[HostArray | None, HostArray | None, float]:
        """Return OnlineCP's P, Q and decay, if the kernel that scores a slice can update them."""
        return None, None, 1.0

    def flush_state(self, state: State) -> None:  # noqa: B027
        """Complete any work that `update_state` has deferred, before ``state`` is edited."""

    def get_factors(self, state: State, scores: HostArray, is_blank: HostArray) -> list[HostArray]:
        """Return the model's factors, time first, for the history's slices; modify nothing."""
        return [scores, *state.factors.matrices]

    def compute_outlier_mask(self, observed: HostArray, model: HostArray) -> HostArray:
        """Return the outliers among b x cells, for a fit without `SliceFit.outlier_mask`."""
        find = find_outlier_counts if self.loss == "poisson" else find_outlier_cells
        return find(observed, model)

    def get_loss(self, state: State) -> Loss | str:
        """Return the loss of the model, with any parameter that ``state`` has estimated."""
        return self.loss

    def validate_data(self, data: Slices) -> None:  # noqa: B027
        """Raise ValueError if a value is outside the domain of the loss."""

    def to_arrays(self, state: State) -> ArrayTree:
        """Return all of ``state`` except its factors, for a checkpoint."""
        return dict(encode_record(state))

    def from_arrays(self, arrays: ArrayTree, factors: SliceFactors) -> State:
        """Invert `to_arrays`."""
        return decode_record(self.state_class, arrays, factors=factors)  # type: ignore[no-any-return]

    def get_min_slice_count(self, rank: int) -> int:
        """Return the fewest slices that `initialize_state` needs."""
        return 1

    def estimate_memory(self, layout: SliceLayout, rank: int) -> float:
        """Return the peak bytes of the state, apart from arrays of the size of the factors."""
        return 0

    def pad_state(self, state: State, old: SliceLayout) -> None:  # noqa: B027
        """Extend ``state`` from the layout ``old`` to that of its factors."""

    def register_rows(self, state: State, new_row_mask: HostArray) -> None:  # noqa: B027
        """Record that the next batch is the first to observe these rows."""
