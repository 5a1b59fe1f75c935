"""The state of StreamingCP, and the schedule of its refits."""

from dataclasses import dataclass
from typing import Annotated

from polyadic.kernels.arrays import HostArray
from polyadic.stream.algorithm import AlgorithmState
from polyadic.stream.coefficients import SliceReservoir, TemporalCoefficients
from polyadic.stream.dense_summary import DenseSummary
from polyadic.stream.refit import (
    Refitter,
)
from polyadic.stream.schema import Saved
from polyadic.stream.sparse_archive import ArchivingSummary
from polyadic.stream.sparse_summary import SparseSummary


@dataclass(eq=False)
class StreamingCPState(AlgorithmState):
    """The past as ``coefficients @ basis``, where ``summary`` holds the basis and the buffer.

    Attributes
    ----------
    gram_root
        A square root of the Gram matrix of the weighted coefficients.
    reservoir
        The slices in the window, or else a sample of all if the time mode is constrained.
    outlier_weights
        The weight of each buffered slice; its length is the capacity of the buffer.
    merged_count, refit_count, alert_count
        The number of merged slices, the buffer length that triggers the next refit, and the number
        of consecutive alerts since the last refit.
    is_initial
        Whether no update has followed the initial fit.
    """

    summary: Annotated[DenseSummary | SparseSummary | ArchivingSummary, Saved("summary")]
    coefficients: Annotated[TemporalCoefficients, Saved("coefficients")]
    gram_root: Annotated[HostArray, Saved("gram_root")]
    reservoir: Annotated[SliceReservoir, Saved("reservoir")]
    outlier_weights: Annotated[HostArray, Saved("outlier_weights")]
    refitter: Annotated[Refitter, Saved("refitter")]
    merged_count: Annotated[int, Saved("merged_count")] = 0
    refit_count: Annotated[int, Saved("refit_count")] = 0
    alert_count: Annotated[int, Saved("alert_count")] = 0
    is_initial: Annotated[bool, Saved("is_initial")] = True

    def schedule_refit(self) -> None:
        """Set the next refit, at an interval that grows with the age of the model."""
        age = self.merged_count + self.summary.buffered_count
        interval = max(age if self.refitter.is_converged else age // 4, 1 + self.factors.rank // 2)
        self.refit_count = min(self.summary.buffered_count + interval, len(self.outlier_weights))

    def needs_reimputation(self) -> bool:
        """Return whether the summary has imputed cells, and the model or their row is new."""
        if not isinstance(summary := self.summary, DenseSummary) or summary.missing_mask is None:
            return False
        mature_count = min(2 * len(self.outlier_weights), max(8 * self.factors.rank, 32))
        return self.merged_count < mature_count or bool(summary.missing_mask[0].any())
