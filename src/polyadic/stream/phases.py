"""The forecast of the phases of complex scores; the seasonal model forecasts their magnitudes.

Each component's unit phasor ``u`` is expected at ``g * u[t - lag]``, where the *coherence* ``g``
is a moving average of ``u[t] * conj(u[t - lag])``. That is exact for a constant phase and for a
Doppler shift, and tends to zero for random phases. The lag is 1 or the period, whichever has the
larger ``|g|``.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.stream.schema import Saved

#: The weight that a slice keeps in the coherence after each later one: a memory of 16 slices.
_DECAY = 15 / 16


@dataclass(eq=False, slots=True)
class PhaseModel:
    """The ``phasors`` of the last period, oldest first, and each lag's moving sums.

    ``products`` and ``weights`` are 2 x R, and their ratio is the coherence.
    """

    phasors: Annotated[HostArray, Saved("phasors")]
    products: Annotated[HostArray, Saved("products")]
    weights: Annotated[HostArray, Saved("weights")]

    @classmethod
    def create(cls, rank: int) -> PhaseModel:
        """Return a model that has seen no slice."""
        return cls(np.zeros((1, rank), complex), np.zeros((2, rank), complex), np.zeros((2, rank)))

    @classmethod
    def from_scores(cls, scores: HostArray, period: int) -> PhaseModel:
        """Return a model that has seen the latest ``scores``, as far as it remembers."""
        model = cls.create(scores.shape[1])
        for row in scores[-period - 100 :]:
            model.advance(row, period)
        return model

    def advance(self, scores: HostArray | None, period: int) -> HostArray:
        """Return the expected phasors of the next slice, and learn its ``scores`` if it has any."""
        if len(self.phasors) != (length := max(period, 1)):
            self.phasors = np.pad(self.phasors, [(length, 0), (0, 0)])[-length:]
            self.products[1] = self.weights[1] = 0
        earlier = self.phasors[[-1, 0]]
        # The offset shrinks the coherence of a lag that has few samples.
        coherence = self.products / (self.weights + 0.01)
        is_periodic = (abs(coherence[1]) > abs(coherence[0])) & (self.weights[1] > 2)
        latest = expected = np.where(is_periodic, *(coherence * earlier)[::-1])
        if scores is not None and scores.any():
            latest = np.sign(scores)
            self.products = _DECAY * self.products + latest * earlier.conj()
            self.weights = _DECAY * self.weights + abs(latest * earlier)
        self.phasors = np.concatenate([self.phasors[1:], latest[None]])
        return np.asarray(expected)
