"""Pairs of components that largely cancel each other."""

from typing import TYPE_CHECKING

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.contract import compute_hadamard
from polyadic.model.labels import format_items

if TYPE_CHECKING:
    from polyadic.model.cp_model import CPModel

#: Two components are degenerate if their cosine, as tensors, is below this.
DEGENERACY_COSINE = -0.85
#: NonNegative is suggested if negative cells hold at most this fraction of a model's magnitude.
_MAX_NEGATIVE_FRACTION = 0.05


def find_degenerate_pairs(weights: HostArray, cosines: HostArray) -> tuple[tuple[int, int], ...]:
    """Return the pairs that largely cancel, from the ``cosines`` of the unweighted components."""
    signs = np.sign(weights)
    rows, columns = (cosines.real * signs * signs[:, None] < DEGENERACY_COSINE).nonzero()
    return tuple((i, j) for i, j in zip(rows.tolist(), columns.tolist(), strict=True) if i < j)


def format_degeneracy_note(model: CPModel) -> str:
    """Return the warning about the degenerate components of ``model``, with its remedies."""
    rng, (weights, factors) = np.random.default_rng(0), model.to_host()
    cells = compute_hadamard([f[rng.integers(len(f), size=1000)] for f in factors]) @ weights
    is_nonnegative = (
        not model.is_complex
        and abs(cells[cells < 0]).sum() <= _MAX_NEGATIVE_FRACTION * abs(cells).sum()
    )
    remedies = f"a lower rank,{' NonNegative,' * bool(is_nonnegative)} or Orthogonal on one mode"
    remedies = "a lower rank" if model.is_complex else remedies
    return (
        f"The components {format_items(model.degenerate)} are degenerate: each pair largely "
        f"cancels, and means nothing apart. Try {remedies}."
    )
