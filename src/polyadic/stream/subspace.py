"""The recursive least-squares algorithm and the options that SDT and RLST share."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np

from polyadic.checks import validate_integer
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import compute_khatri_rao
from polyadic.kernels.solve import compute_gram, solve_normal_equations
from polyadic.stream.algorithm import AlgorithmState, TrackingAlgorithm
from polyadic.stream.kernels.slices import SQUARED_NORM
from polyadic.stream.kernels.subspace import update_published, update_stable
from polyadic.stream.layout import SliceLayout
from polyadic.stream.schema import Saved
from polyadic.stream.scoring import SliceFactors, SliceFit
from polyadic.stream.tracker import Tracker


@dataclass(eq=False, repr=False, kw_only=True)
class SubspaceTracker(Tracker):
    """The base class of `SDT` and `RLST`."""

    window: int | None = None
    published: bool = False

    _is_rlst: ClassVar[bool]

    def __post_init__(self) -> None:
        if self.merge_modes is None and self.order not in (3, None):
            raise ValueError(
                f"{type(self).__name__} follows streams of matrices (order=3), not "
                f"order={self.order}; StreamingCP and OnlineCP take any order"
            )
        self.order = 3 if self.merge_modes is None else self.order
        super().__post_init__()

    def _configure_algorithm(self, layout: SliceLayout, rank: int | str) -> TrackingAlgorithm[Any]:
        if len(layout.shape) > 2:
            raise ValueError(
                f"{type(self).__name__} follows streams of matrices, but merge_modes="
                f"{self.merge_modes!r} leaves slices of shape {layout.shape}; merge more modes"
            )
        return super()._configure_algorithm(layout, rank)

    def _create_algorithm(self) -> SubspaceAlgorithm:
        if not isinstance(self.published, bool):
            raise TypeError(f"published must be True or False, not {self.published!r}")
        if self.window is not None:
            self.window = validate_integer("window", self.window, 2)
            _validate_window(self.window, self.rank if isinstance(self.rank, int) else 1)
        return SubspaceAlgorithm(
            self.window or 0, self.published, self._is_rlst, forgetting=self.forgetting
        )


@dataclass(eq=False)
class SubspaceState(AlgorithmState):
    """The problem ``x_t ~ H c_t``; `polyadic.stream.kernels.subspace` defines the fields.

    ``unstructured`` is empty in the stable form, and else ``[H', H'H, RLST's ring of slices]``.
    """

    gram: Annotated[HostArray, Saved("gram")]
    ring: Annotated[HostArray, Saved("ring")]
    position: Annotated[int, Saved("position")]
    unstructured: Annotated[list[HostArray], Saved("unstructured")]


@dataclass(frozen=True)
class SubspaceAlgorithm(TrackingAlgorithm[SubspaceState]):
    """The equations of `SDT` and `RLST`. A ``window`` of 0 is an exponential window."""

    window: int
    published: bool
    is_rlst: bool

    state_class = SubspaceState

    @property
    def is_robust(self) -> bool:
        return not self.published

    def get_min_slice_count(self, rank: int) -> int:
        return rank if self.published else 1

    def estimate_memory(self, layout: SliceLayout, rank: int) -> float:
        slice_count = (self.window * self.is_rlst + 2 * rank) * self.published
        return 8 * (slice_count * layout.cell_count + self.window * rank)

    def initialize_state(self, factors: SliceFactors, fit: SliceFit) -> SubspaceState:
        _validate_window(self.window, factors.rank)
        indices = np.flatnonzero(fit.statistics[:, SQUARED_NORM])[-self.window :]
        scores, unstructured = fit.scores[indices], []
        # The published RLST gives all initial slices the same weight.
        decay = 1.0 if self.published and self.is_rlst else self.forgetting
        weights = decay ** np.arange(len(indices) - 1.0, -1.0, -1.0)[:, None]
        if self.published and self.is_rlst:  # Regress the slices on their scores.
            slices = np.asarray(fit.data)[indices]
            basis = solve_normal_equations(compute_gram(scores), slices.T @ scores.conj()).T.copy()
            unstructured = [basis, basis.conj() @ basis.T, self._create_ring(slices)]
        elif self.published:  # Project the Khatri-Rao product on the leading singular vectors.
            slices = np.asarray(fit.data)[indices]
            span = np.linalg.svd(slices * np.sqrt(weights), full_matrices=False)[2][: factors.rank]
            basis = compute_khatri_rao(factors.matrices) @ span.T.conj() @ span
            unstructured = [basis, basis.conj() @ basis.T, np.zeros((0, 0), basis.dtype)]
            scores = solve_normal_equations(unstructured[1].conj(), slices @ basis.T.conj())
        gram = np.ascontiguousarray((scores * weights).T @ scores.conj())
        return SubspaceState(factors, gram, self._create_ring(scores), 0, unstructured)

    def update_state(self, state: SubspaceState, fit: SliceFit) -> None:
        factors, window = state.factors, (state.gram, state.ring, state.position, self.forgetting)
        packed, shape, rank = factors.packed, factors.layout.shape_array, factors.rank
        if is_vector := len(shape) == 1:  # A merged slice is a matrix of one row.
            packed, shape = np.concatenate([np.ones(rank), packed]), np.array([1, shape[0]])
        arguments = fit.scores, fit.statistics, packed, shape, window
        kernel = update_published if self.published else update_stable
        packed, state.position = kernel(fit.data, *arguments, self.is_rlst, *state.unstructured)  # type: ignore[arg-type]
        if is_vector:
            packed = (packed[:rank, None] * packed[rank:].reshape(rank, -1)).ravel()
        state.factors = factors.replace_packed(packed)

    def _create_ring(self, rows: HostArray) -> HostArray:
        """Return the truncated window, oldest first, padded in front with zeros."""
        ring = np.zeros((self.window, rows.shape[1]), rows.dtype)
        if self.window:
            ring[self.window - len(rows) :] = rows
        return ring


def _validate_window(window: int, rank: int) -> None:
    if 0 < window <= rank:
        raise ValueError(
            f"window must be above the rank ({rank}), not {window}; use 3 * rank or more"
        )
