"""The report of a batch fit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from polyadic.kernels.arrays import HostArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class FitWarning(UserWarning):
    """The result may be unreliable; the message gives the cause and a remedy."""


@dataclass(frozen=True, eq=False)
class FitReport:
    """The error, convergence and diagnostics of a batch fit.

    Attributes
    ----------
    relative_error
        ``|X - model| / |X|`` over the observed cells.
    stop_reason
        ``"converged"``, ``"exact"``, ``"slow"`` (still decreasing, but too slowly to
        justify more sweeps), ``"max_sweeps"`` or ``"callback"``.
    history
        The relative error after each sweep on the uncompressed data.
    spare
        Components that the data does not need.
    degenerate
        Pairs of components that grow and cancel each other.
    hidden
        Components that lie almost wholly in missing cells.
    unobserved
        ``(mode, row)`` for each row that has no observed cell.
    notes
        The warnings about the above, in sentences.
    start_count
        The number of starts that were tried.
    matching_start_count
        How many of those starts reached this model.
    explained_variance
        Each component's share of the data's sum of squares, ``<component, model> / |X|^2`` (Pratt's
        measure). The shares add up to ``1 - relative_error ** 2``.
        Only plain least squares has them.
    deviance, explained_deviance
        Under another loss, or with cell weights: `CPModel.compute_deviance` of the data, and the
        fraction of a constant model's deviance that the fit removes. ``history`` then holds
        ``sqrt(1 - explained_deviance)``. Otherwise None.
    """

    relative_error: float
    stop_reason: str
    history: HostArray
    spare: tuple[int, ...] = ()
    degenerate: tuple[tuple[int, int], ...] = ()
    hidden: tuple[int, ...] = ()
    unobserved: tuple[tuple[int, int], ...] = ()
    notes: tuple[str, ...] = ()
    start_count: int = 1
    matching_start_count: int = 1
    explained_variance: tuple[float, ...] = ()
    deviance: float | None = None
    explained_deviance: float | None = None

    @property
    def sweeps(self) -> int:
        """The number of sweeps on the uncompressed data."""
        return len(self.history)

    @property
    def converged(self) -> bool:
        """Whether the fit stopped because the error had stopped decreasing."""
        return self.stop_reason in ("converged", "exact")

    def __repr__(self) -> str:
        outcome = "converged" if self.converged else f"stopped ({self.stop_reason})"
        quality = f"relative error {self.relative_error:.6g}"
        if self.deviance is not None:
            quality = f"deviance {self.deviance:.6g} ({self.explained_deviance:.1%} explained)"
        summary = f"{quality}, {outcome} after {self.sweeps} sweep{'s' * (self.sweeps != 1)}"
        if self.start_count > 1:
            summary += f"; reached by {self.matching_start_count} of {self.start_count} starts"
        return "\n".join([summary, *self.notes])

    def plot(self) -> Figure:
        """Return a figure of the error against the sweep number."""
        from polyadic.plot.convergence import plot_convergence

        return plot_convergence(self)
