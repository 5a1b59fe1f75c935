"""Small dense solves. The Gram matrix of a complex factor is ``F.T @ conj(F)``."""

from collections.abc import Callable

import numpy as np

from polyadic.kernels.arrays import Array, HostArray, get_library_name, get_namespace, is_complex
from polyadic.kernels.products import multiply_matrices, scale_columns

#: Eigenvalues of a Gram matrix below this fraction of the largest are rounding error.
NULL = 1e-14
_TINY = 1e-290
#: From this many rows, a copy of a factor costs more than the call that avoids it.
MIN_IN_PLACE_ROWS = 4096
#: A stack of Gram matrices with this many cells repays the time that Numba takes to load.
MIN_COMPILED_STACK_CELLS = 1 << 20


def solve_normal_equations(gram: Array, rhs: Array) -> Array:
    """Return ``A`` with ``A gram = rhs``. ``gram`` is R x R, or I x R x R with one per row.

    A singular Gram matrix gives a finite solution with no part in its null space.
    """
    if gram.ndim == 2 and isinstance(gram, np.ndarray):
        return _solve_shared_gram(gram, rhs)
    if (
        isinstance(gram, np.ndarray)
        and gram.size >= MIN_COMPILED_STACK_CELLS
        and not is_complex(rhs)
    ):
        from polyadic.kernels.compiled.rows import solve_rows

        return solve_rows(gram, rhs, 10 * NULL)
    # A ridge at the level of rounding needs no branch, so a GPU does not wait for the host.
    xp, rank, gram = get_namespace(gram), gram.shape[-1], gram.conj()
    eye = xp.eye(rank, dtype=gram.dtype, device=gram.device)
    damped = gram * (1 + 10 * NULL * eye) + _TINY * eye
    columns = xp.concat([gram, rhs.T], axis=1) if gram.ndim == 2 else rhs[:, :, None]
    solved = solve_without_check(damped, columns)
    if gram.ndim == 3:
        return solved[:, :, 0]
    # The ridge amplifies float32 rounding in the null space, which this projector removes.
    projector = solved[:, :rank] @ solved[:, :rank]
    return (projector @ projector @ solved[:, rank:]).T


def solve_without_check(matrix: Array, columns: Array) -> Array:
    """Solve a system that is known to be regular, without synchronising a GPU to test that."""
    linalg = get_namespace(matrix).linalg
    if get_library_name(matrix) == "torch":
        return linalg.solve_ex(matrix, columns)[0]
    return linalg.solve(matrix, columns)


def multiply_gram(factor: Array, gram: Array) -> Array:
    """Return ``factor gram`` for a shared Gram matrix, or for one per row."""
    return factor @ gram if gram.ndim == 2 else (gram.conj() @ factor[:, :, None])[:, :, 0]


def compute_gram(factor: Array) -> Array:
    """Return the R x R Gram matrix of a factor."""
    return factor.T @ factor.conj()


def normalize_columns(factor: Array) -> tuple[Array, Array]:
    """Return ``factor`` with columns of norm one (or zero), and the norms that they had."""
    return normalize_with_gram(factor)[:2]


def normalize_with_gram(factor: Array, *, overwrite: bool = False) -> tuple[Array, Array, Array]:
    """Return what `normalize_columns` does, and the new factor's Gram matrix.

    With ``overwrite``, a long factor is scaled in place.
    """
    gram = multiply_matrices(factor.T, factor.conj())
    norms = gram.diagonal().real ** 0.5
    scale = 1 / (norms + 1e-150)
    if overwrite and len(factor) >= MIN_IN_PLACE_ROWS:
        scale_columns(factor, scale)
    else:
        factor = factor * scale
    return factor, norms, gram * scale * scale[:, None]


def compute_signs(values: HostArray) -> HostArray:
    """Return ``values / |values|``, or 1 for zero."""
    return np.where(values == 0, 1, np.sign(values))


def compute_peak_signs(factor: HostArray) -> HostArray:
    """Return for each column the number of magnitude 1 that makes its peak real and positive.

    The peak of a complex column is its first entry above half the largest magnitude. So for an
    antenna array, whose entries all have one magnitude, the first antenna is the reference.
    """
    if is_complex(factor):
        magnitudes = abs(factor)
        rows = (magnitudes > magnitudes.max(axis=0) / 2).argmax(axis=0)
        return compute_signs(factor[rows, np.arange(len(rows))]).conj()
    # The margin breaks ties, such as those of a symmetric wave, the same way every time.
    return np.where(factor.max(axis=0) >= -factor.min(axis=0) * (1 - 1e-6), 1.0, -1.0)


def compute_leading_eigenvectors(
    multiply: Callable[[HostArray | None], HostArray], size: int, count: int, *, exact: bool
) -> HostArray:
    """Return up to ``count`` leading eigenvectors of a Gram matrix, leaving out null ones.

    ``multiply(V)`` multiplies by the matrix and ``multiply(None)`` forms it. A large one is never
    formed: the vectors then come from LOBPCG (Knyazev, 2001), which runs
    to convergence if ``exact`` and takes two steps otherwise.
    """
    if size <= max(4 * count, 1024 if exact else 64):
        values, vectors = np.linalg.eigh(multiply(None))
    elif size <= max(256, 12 * count):
        values, vectors = _run_lobpcg(multiply(None).__matmul__, size, count, 2)
    else:
        values, vectors = _run_lobpcg(multiply, size, count, 1000 if exact else 2)
    values, vectors = values[::-1][:count], vectors[:, ::-1][:, :count]
    vectors = vectors[:, : max(1, np.count_nonzero(values > NULL * values[0]))]
    return np.asarray(vectors * compute_peak_signs(vectors))


def compute_left_vectors(matrix: HostArray, count: int) -> HostArray:
    """Return up to ``count`` approximate leading left singular vectors of ``matrix``."""

    def multiply(block: HostArray | None) -> HostArray:
        return np.asarray(matrix @ (matrix.T if block is None else matrix.T @ block))

    return compute_leading_eigenvectors(multiply, len(matrix), count, exact=False)


def _run_lobpcg(
    multiply: Callable[[HostArray], HostArray], size: int, count: int, steps: int
) -> tuple[HostArray, HostArray]:
    block = count + 4
    span = [multiply(np.random.default_rng(0).standard_normal((size, block)))]
    previous: list[HostArray] = []
    for _ in range(steps):
        basis = np.linalg.qr(np.hstack(span))[0]
        image = multiply(basis)
        values, rotation = np.linalg.eigh(basis.conj().T @ image)
        values, rotation = values[-block:], rotation[:, -block:]
        vectors = basis @ rotation
        residual = image @ rotation - vectors * values
        if np.linalg.norm(residual[:, -count:]) <= 1e-13 * values[-1]:
            break
        span, previous = [vectors, residual, *previous], [vectors]
    return values, vectors


def _solve_shared_gram(gram: HostArray, rhs: HostArray) -> HostArray:
    try:
        inverse = np.linalg.inv(gram)
        # This approximates the condition number. An explicit inverse loses that many digits.
        if 0 < (inverse.diagonal() @ gram.diagonal()).real < 1e6:
            return np.asarray(multiply_matrices(inverse.T, rhs.T)).T
    except np.linalg.LinAlgError:
        pass
    scale = np.sqrt(gram.diagonal().real)
    scale[scale == 0] = 1
    values, vectors = np.linalg.eigh(gram / scale / scale[:, None])
    kept = values > NULL * values[-1]
    vectors = vectors[:, kept] / scale[:, None]
    return np.asarray((rhs @ vectors / values[kept]) @ vectors.conj().T)
