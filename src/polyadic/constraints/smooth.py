"""A penalty on second differences."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from polyadic.checks import validate_float
from polyadic.constraints.base import Constraint, compute_column_scales
from polyadic.kernels.arrays import HostArray
from polyadic.model.labels import Labels

#: Row spacings are clipped to this fraction of the median, which bounds the condition number.
_MIN_SPACING = 0.01


@dataclass(frozen=True)
class Smooth(Constraint):
    """Make each column ``a`` smooth, by the Whittaker penalty ``strength |D a|^2``.

    ``D`` takes second differences. If the mode's labels are monotonic numbers or times, these are
    divided differences, in units of the median spacing.

    Parameters
    ----------
    strength
        Oscillations shorter than about ``6 * strength ** 0.25`` rows are damped: 6 rows at 1, 20
        at 100 and 60 at 10,000. The useful range is 0.1 to 1e6.

    References
    ----------
    Eilers (2003), "A perfect smoother".
    """

    strength: float = 1.0
    sign_free = is_columnwise = True
    #: The three non-zero entries of each row of ``D``: 3 x 1 if evenly spaced, else 3 x (I - 2).
    _stencil = np.array([[1.0], [-2.0], [1.0]])

    def __post_init__(self) -> None:
        strength = validate_float("Smooth's strength", self.strength, 0, 1e12)
        object.__setattr__(self, "strength", strength)

    def update(self, gram: HostArray, rhs: HostArray, previous: HostArray) -> HostArray:
        return self.create_solver(gram, len(rhs), compute_column_scales(gram))(rhs)

    def penalty(self, factor: HostArray) -> float:
        return self.strength * float((self._compute_differences(factor) ** 2).sum())

    def bind_labels(self, labels: Labels, mode: int) -> Self:
        bound, coords = replace(self), labels.coords[mode]
        if coords is None or coords.dtype.kind not in "iufmM" or len(coords) < 3:
            return bound
        spacing = np.diff(coords.astype(np.float64))
        if ((spacing > 0).all() or (spacing < 0).all()) and not np.allclose(
            spacing, spacing[0], 1e-3, 0
        ):
            spacing = (spacing / np.median(spacing)).clip(_MIN_SPACING)
            left, right = spacing[:-1], spacing[1:]
            stencil = np.array([1 / left, -1 / left - 1 / right, 1 / right])
            object.__setattr__(bound, "_stencil", stencil / np.sqrt((left + right) / 2))
        return bound

    @property
    def curvature_bound(self) -> float:
        """An upper bound on the eigenvalues of ``strength D'D``."""
        return 4 * self.strength * float((self._stencil**2).max())

    def compute_gradient(self, factor: HostArray) -> HostArray:
        """Return half the gradient of `penalty`."""
        gradient, differences = np.zeros_like(factor), self._compute_differences(factor)
        for offset, coefficients in enumerate(self.strength * self._stencil):
            gradient[offset : offset + len(differences)] += coefficients[:, None] * differences
        return gradient

    def update_nonnegative(self, gram: HostArray, rhs: HostArray, previous: HostArray) -> HostArray:
        """Return `update` under the additional constraint that no entry is negative."""
        from polyadic.kernels.compiled.smooth import run_smooth_hals

        grams = np.ascontiguousarray(gram.T).reshape(rhs.shape[1] ** 2, -1)
        factor, bands = np.array(previous.T, order="C"), self.compute_bands(len(rhs))
        scales = np.array(compute_column_scales(gram))
        run_smooth_hals(grams, np.ascontiguousarray(rhs.T), factor, bands, scales)
        return factor.T

    def create_solver(
        self, gram: HostArray, size: int, scales: HostArray
    ) -> Callable[[HostArray], HostArray]:
        """Return the map from ``rhs`` to the ``A`` with ``A gram + gradient(A) * scales = rhs``.

        Its time is linear in ``size``. With a Gram matrix per row, it is one banded Cholesky solve.
        """
        rank, penalty_bands = len(scales), self.compute_bands(size)
        if gram.ndim == 2:
            from polyadic.kernels.compiled.smooth import diagonalize_gram, solve_smooth

            basis = diagonalize_gram(*(np.array(a, np.float64, order="C") for a in (gram, scales)))
            return lambda rhs: (
                solve_smooth(*basis, np.array(rhs.T, np.float64, order="C"), penalty_bands).T
            )
        from scipy.linalg import cho_solve_banded, cholesky_banded

        norms, bands = np.sqrt(scales), np.zeros((2 * rank + 1, size, rank))
        gram = _shift_to_semidefinite(gram / norms / norms[:, None])
        for k in range(rank):
            bands[k, :, : rank - k] = gram.diagonal(k, 1, 2)
        bands[::rank] += penalty_bands[:, :, None]
        stacked = bands.reshape(len(bands), -1)
        lower = cholesky_banded(stacked, lower=True, overwrite_ab=True, check_finite=False)

        def solve(rhs: HostArray) -> HostArray:
            flat = cho_solve_banded((lower, True), (rhs / norms).ravel(), check_finite=False)
            return np.asarray(flat.reshape(size, rank) / norms)

        return solve

    def _compute_differences(self, factor: HostArray) -> HostArray:
        left, middle, right = self._stencil[:, :, None]
        return np.asarray(left * factor[:-2] + middle * factor[1:-1] + right * factor[2:])

    def compute_bands(self, size: int) -> HostArray:
        """Return the diagonal and the two subdiagonals of ``strength D'D``."""
        bands = np.zeros((3, size))
        for j, coefficients in enumerate(self._stencil):
            bands[: 3 - j, j : j + max(size - 2, 0)] += coefficients * self._stencil[j:]
        bands *= self.strength
        bands[0] += 1e-13 + 1e-14 * self.curvature_bound / 16  # Keeps a singular system solvable.
        return bands


def _shift_to_semidefinite(grams: HostArray) -> HostArray:
    """Raise the eigenvalues that rounding, above all in float32, has made negative."""
    eye = np.eye(grams.shape[-1])
    try:
        np.linalg.cholesky(grams + 5e-14 * eye)
    except np.linalg.LinAlgError:
        return np.asarray(grams - 2 * np.linalg.eigvalsh(grams)[:, :1, None].clip(max=0) * eye)
    return grams
