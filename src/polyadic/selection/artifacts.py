"""Components that describe a defect of the data, and so do not count towards its rank."""

import math
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from polyadic.kernels.arrays import HostArray, square_magnitudes
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels, format_items
from polyadic.model.matching import normalize_model
from polyadic.selection.influence import RowResiduals
from polyadic.tensors.base import Tensor, compute_noise_edge, rescale_tensor

# `python -m benchmarks rank artifacts` evaluates these thresholds on planted tensors.
#: A component is confined to the cell or the samples that hold this share of its sum of squares.
CONFINED_SHARE = 0.9
#: Among few samples the share must be higher, so that Gaussian scores reach it this rarely.
CHANCE_PROBABILITY = 1e-4
#: With fewer samples than this, a pure standard is indistinguishable from an outlier.
MIN_SAMPLE_COUNT = 8
#: If components are confined to more samples than this, or than one in `MIN_SAMPLE_COUNT`, those
#: are structure and not outliers.
MAX_OUTLIER_COUNT = 4
#: Noise is uneven where its variance is this multiple of the mean.
MIN_VARIANCE_RATIO = 2.0
#: A component there fits noise if it is within this multiple of the largest such fit.
UNEVEN_NOISE_MARGIN = 1.5


class ArtifactKind(Enum):
    """What a component describes. Each value is the sentence that reports it."""

    SPIKE = "the single cell ({}); if that is a measurement error, set it to NaN and scan again"
    OUTLIER = "confined to the outlying samples {}; check them, or leave them out and scan again"
    NOISE = "uneven noise, strongest in {}; scale= evens out noise that varies along a mode"


class Artifact(NamedTuple):
    """A component that is not counted, and the text that locates it in the data."""

    component: int
    kind: ArtifactKind
    location: str


class ArtifactDetector:
    """Classifies the components of models of ``tensor``, with samples along ``sample_mode``."""

    def __init__(self, tensor: Tensor, labels: Labels, sample_mode: int) -> None:
        tensor, self._unit = rescale_tensor(tensor)
        self._tensor, self._labels, self._sample_mode = tensor, labels, sample_mode
        self._residuals = [RowResiduals(tensor, mode) for mode in range(len(tensor.shape))]

    def find_artifacts(self, model: CPModel) -> list[Artifact]:
        """Return the artifacts of ``model``, one per component at most."""
        weights, factors = normalize_model(model)
        found: dict[int, Artifact] = {}
        for artifact in (
            *self._find_spikes(factors),
            *self._find_outliers(square_magnitudes(factors[self._sample_mode])),
            *self._find_uneven_noise(weights / self._unit, factors),
        ):
            found.setdefault(artifact.component, artifact)
        return [found[index] for index in sorted(found)]

    def _find_spikes(self, factors: Sequence[HostArray]) -> Iterator[Artifact]:
        shares = np.prod([square_magnitudes(factor).max(axis=0) for factor in factors], axis=0)
        for index in np.flatnonzero(shares > CONFINED_SHARE).tolist():
            rows = (int(abs(factor[:, index]).argmax()) for factor in factors)
            names = (str(self._labels.get_row_label(*pair)) for pair in enumerate(rows))
            yield Artifact(index, ArtifactKind.SPIKE, ", ".join(names))

    def _find_outliers(self, squares: HostArray) -> Iterator[Artifact]:
        """Two of ``n`` Gaussian scores leave a share below ``q`` with probability ``q^(n/2-1)``."""
        count = int(np.count_nonzero(self._residuals[self._sample_mode].data_squares))
        if count < MIN_SAMPLE_COUNT:
            return
        chance_share = 1 - (CHANCE_PROBABILITY / math.comb(count, 2)) ** (2 / (count - 2))
        confined = {}
        for index, column in enumerate(squares.T):
            rows = np.argpartition(column, -2)[-2:]
            if column[rows].sum() > max(CONFINED_SHARE, chance_share):
                confined[index] = sorted(rows[column[rows] > (1 - CONFINED_SHARE) / 2].tolist())
        if len(set().union(*confined.values())) <= min(
            MAX_OUTLIER_COUNT, count // MIN_SAMPLE_COUNT
        ):
            for index, outliers in confined.items():
                names = [self._labels.get_row_label(self._sample_mode, row) for row in outliers]
                yield Artifact(index, ArtifactKind.OUTLIER, format_items(names))

    def _find_uneven_noise(
        self, weights: HostArray, factors: Sequence[HostArray]
    ) -> Iterator[Artifact]:
        """Compare each component with the best fit to the noise in the rows that it covers.

        The variance of a cell is modelled as the mean variance times one ratio per row.
        """
        variances = [
            np.nan_to_num(r.compute_mean_squares(weights, factors)) for r in self._residuals
        ]
        if not all(map(np.any, variances)):
            return
        pairs = zip(variances, factors, strict=True)
        ratios = np.array([v @ square_magnitudes(f) / v.mean() for v, f in pairs])
        for index in np.flatnonzero(ratios.prod(axis=0) > MIN_VARIANCE_RATIO).tolist():
            row_counts = self._tensor.shape / ratios[:, index].clip(1)
            variance = variances[0].mean() * ratios[:, index].prod()
            limit = UNEVEN_NOISE_MARGIN * variance * compute_noise_edge(row_counts.tolist())
            if weights[index] ** 2 * self._tensor.observed_fraction < limit:
                mode_name = self._labels.get_mode_name(int(ratios[:, index].argmax()))
                yield Artifact(index, ArtifactKind.NOISE, f"some rows of {mode_name}")


def format_artifact_notes(artifacts: Sequence[Artifact], rank: int) -> Iterator[str]:
    """Yield a sentence for each defect that the model of ``rank`` describes."""
    groups: dict[str, list[int]] = {}
    for component, kind, location in artifacts:
        groups.setdefault(kind.value.format(location), []).append(component)
    for description, components in groups.items():
        template = "Component {} is" if len(components) == 1 else "Components {} are each"
        subject = template.format(format_items(components))
        yield f"Not counted at rank {rank}: {subject} {description}."
