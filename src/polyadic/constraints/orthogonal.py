"""Orthogonal columns."""

from dataclasses import dataclass

from polyadic.constraints.base import Constraint, compute_column_scales
from polyadic.constraints.smooth import Smooth
from polyadic.kernels.arrays import Array, get_namespace
from polyadic.kernels.solve import multiply_gram

_MAJORIZATION_STEPS = 5


@dataclass(frozen=True)
class Orthogonal(Constraint):
    """Make the factor's columns orthonormal, ``A'A = I``, by orthogonal Procrustes.

    References
    ----------
    Schönemann (1966), "A generalized solution of the orthogonal Procrustes problem".
    """

    sign_free = on_device = True
    applies_to_new_rows = False

    def update(self, gram: Array, rhs: Array, previous: Array) -> Array:
        return solve_procrustes(gram, rhs, previous)

    def check(self, size: int, rank: int) -> None:
        if rank > size:
            raise ValueError(
                f"{rank} columns of length {size} cannot be orthogonal; use a rank up to {size}"
            )


def solve_procrustes(
    gram: Array, rhs: Array, previous: Array, smooth: Smooth | None = None
) -> Array:
    """Return orthogonal columns: their directions by Procrustes, and then their lengths.

    Per-row Gram matrices and ``smooth`` are majorised around ``previous``.
    """
    xp, scales = get_namespace(gram), compute_column_scales(gram)
    is_shared, bound, factor = gram.ndim == 2, scales, previous
    if not is_shared:
        bound = scales * xp.linalg.eigvalsh(gram / (scales[:, None] * scales) ** 0.5).max()
    if smooth:
        bound = bound + smooth.curvature_bound * scales
    for _ in range(1 if is_shared and not smooth else _MAJORIZATION_STEPS):
        # For orthogonal columns, only the diagonal of a shared Gram matrix affects the cost.
        product = factor * scales if is_shared else multiply_gram(factor, gram)
        target = rhs + factor * bound - product
        if smooth:
            target -= smooth.compute_gradient(factor) * scales
        norms = (factor * factor).sum(0) ** 0.5
        left, _, right = xp.linalg.svd(target * norms, full_matrices=False)
        directions = left @ right
        lengths = (directions * target).sum(axis=0) / bound.clip(1e-290)
        # A column of length zero would lose its direction.
        factor = directions * xp.where(abs(lengths) > 1e-100, lengths, 1e-100)
    return factor
