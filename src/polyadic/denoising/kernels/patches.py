"""Compiled loops that compare image patches and fit a small CP model to each group of them.

An image is float32, ``channels x rows x columns`` or ``channels x pixels``. A group is the tensor
``X[m, k, p] = image[k, corners[m] + offsets[p]]`` of members, channels and pixels. Factors have a
row per component, so that every inner loop runs along a row.
"""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel

#: A Gram matrix's diagonal is raised by this fraction, to stay definite in float32.
_RELATIVE_JITTER = np.float32(1e-5)
_MIN_RESIDUAL = np.float32(1e-4)
# A channel was chosen for its variance, so the noise in it is somewhat above 1.
_MAX_NOISE_VARIANCE = 1.4
#: No side of a group, nor its rank, may exceed this. Rows twice as long fill whole SIMD loops.
MAX_GROUP_SIZE = 32


@compile_kernel
def add_patch_distances(
    image: HostArray, corners: HostArray, windows: HostArray, side: int, out: HostArray
) -> None:
    """Add to ``out[g, u, v]`` the squared error of ``windows[g] + (u, v)`` to ``corners[g]``."""
    for g in range(len(out)):
        for u in range(out.shape[1]):
            line = out[g, u]
            for k in range(len(image)):
                for i in range(side):
                    row = image[k, windows[g, 0] + u + i]
                    for j in range(side):
                        value = image[k, corners[g, 0] + i, corners[g, 1] + j]
                        start = np.uint64(windows[g, 1] + j)  # Unsigned, or it is not vectorised.
                        for v in range(len(line)):
                            difference = row[start + np.uint64(v)] - value
                            line[v] += difference * difference


@compile_kernel
def filter_groups(
    noisy: HostArray,
    pilot: HostArray,
    groups: HostArray,
    sigmas: HostArray,
    offsets: HostArray,
    starts: HostArray,
    ridge: float,
    sweeps: int,
    is_wiener: bool,
    total: HostArray,
) -> None:
    """Add each group's estimate to ``total``. Its noise has the standard deviation in ``sigmas``.

    The CP model is fitted to ``pilot``, starting from one of ``starts``: a channel and a pixel
    factor side by side. If ``is_wiener``, it then serves as the covariance of a Gaussian prior for
    the members of ``noisy``.
    """
    members, channels, pixels = groups.shape[1], len(noisy), len(offsets)
    data = np.empty((members, channels * pixels), np.float32)
    centre = np.empty(channels * pixels, np.float32)
    system = np.empty((MAX_GROUP_SIZE, 2 * MAX_GROUP_SIZE), np.float32)
    for g in range(len(groups)):
        _gather_group(pilot, groups[g], offsets, data)
        _compute_means(data, 1 if is_wiener else pixels, centre)
        _standardise_group(data, centre, sigmas[g])
        model = _fit_cp(data, starts[g % len(starts)], channels, ridge, sweeps, system)
        if is_wiener:
            _gather_group(noisy, groups[g], offsets, data)
            _standardise_group(data, centre, sigmas[g])
            weights = np.dot(model, data.T)
            _solve_ridge(np.dot(model, model.T), float(members), weights, system)
            model = np.dot(weights.T, model)
        _scatter_estimate(data, model, centre, sigmas[g], groups[g], offsets, total)


@compile_kernel
def _fit_cp(
    data: HostArray, start: HostArray, channels: int, ridge: float, sweeps: int, system: HostArray
) -> HostArray:
    """Return the ``[A, B, C]`` that minimises ``|X - [A, B, C]|^2 + ridge |A, B, C|^2``."""
    rank, pixels = len(start), start.shape[1] - channels
    b, c = np.empty((rank, channels), np.float32), np.empty((rank, pixels), np.float32)
    atoms = np.empty((rank, data.shape[1]), np.float32)
    for r in range(rank):
        for k in range(channels):
            b[r, k] = start[r, k]
        for p in range(pixels):
            c[r, p] = start[r, channels + p]
    while True:
        for r in range(rank):
            for k in range(channels):
                for p in range(pixels):
                    atoms[r, np.uint64(k * pixels + p)] = b[r, k] * c[r, p]
        a, gram_c = np.dot(atoms, data.T), np.dot(c, c.T)
        _solve_ridge(_multiply_in_place(np.dot(b, b.T), gram_c), ridge, a, system)
        if not sweeps:
            return np.dot(a.T, atoms)  # type: ignore[no-any-return]
        gram_a, partial = np.dot(a, a.T), np.dot(a, data)
        _contract_pixels(partial, c, b)
        _solve_ridge(_multiply_in_place(gram_c, gram_a), ridge, b, system)
        _contract_channels(partial, b, c)
        _solve_ridge(_multiply_in_place(np.dot(b, b.T), gram_a), ridge, c, system)
        _balance_norms(a, b, c)
        sweeps -= 1


@compile_kernel
def _contract_pixels(partial: HostArray, c: HostArray, out: HostArray) -> None:
    for r in range(len(out)):
        for k in range(out.shape[1]):
            dot = np.float32(0)
            for p in range(c.shape[1]):
                dot += partial[r, np.uint64(k * c.shape[1] + p)] * c[r, p]
            out[r, k] = dot


@compile_kernel
def _contract_channels(partial: HostArray, b: HostArray, out: HostArray) -> None:
    for r in range(len(out)):
        for p in range(out.shape[1]):
            dot = np.float32(0)
            for k in range(b.shape[1]):
                dot += partial[r, np.uint64(k * out.shape[1] + p)] * b[r, k]
            out[r, p] = dot


@compile_kernel
def _multiply_in_place(target: HostArray, other: HostArray) -> HostArray:
    for r in range(len(target)):
        for s in range(len(target)):
            target[r, s] *= other[r, s]
    return target


@compile_kernel
def _solve_ridge(gram: HostArray, ridge: float, rhs: HostArray, system: HostArray) -> None:
    """Replace ``rhs`` by ``(gram + ridge I)^-1 rhs``.

    Gauss-Jordan elimination on the two side by side does more arithmetic than Cholesky's method,
    but all of it on whole float32 rows, which at this size is several times faster.
    """
    rank, size = rhs.shape
    for r in range(rank):
        for j in range(system.shape[1]):
            system[r, j] = 0
        for s in range(rank):
            system[r, s] = gram[r, s]
        for i in range(size):
            system[r, MAX_GROUP_SIZE + i] = rhs[r, i]
        system[r, r] += ridge + _RELATIVE_JITTER * gram[r, r]
    pivot = np.empty(system.shape[1], np.float32)
    for r in range(rank):
        inverse = np.float32(1) / system[r, r]
        for j in range(len(pivot)):
            pivot[j] = system[r, j] * inverse
        for s in range(rank):
            weight = system[s, r]
            for j in range(len(pivot)):
                system[s, j] -= weight * pivot[j]
        for j in range(len(pivot)):
            system[r, j] = pivot[j]
    for r in range(rank):
        for i in range(size):
            rhs[r, i] = system[r, MAX_GROUP_SIZE + i]


@compile_kernel
def _balance_norms(a: HostArray, b: HostArray, c: HostArray) -> None:
    """Scale each component's rows of B and C to the norm at which its penalty is least."""
    for r in range(len(a)):
        norm_b, norm_c = _compute_row_norm(b, r), _compute_row_norm(c, r)
        # The floor keeps a vanishing component out of the slow subnormal numbers.
        balanced = max((_compute_row_norm(a, r) * norm_b * norm_c) ** (1 / 3), 0.05)
        for k in range(b.shape[1]):
            b[r, k] *= np.float32(balanced / norm_b)
        for p in range(c.shape[1]):
            c[r, p] *= np.float32(balanced / norm_c)


@compile_kernel
def _compute_row_norm(factor: HostArray, r: int) -> float:
    squares = np.float32(1e-30)
    for i in range(factor.shape[1]):
        squares += factor[r, i] * factor[r, i]
    return float(np.sqrt(squares))


@compile_kernel
def _gather_group(
    image: HostArray, corners: HostArray, offsets: HostArray, data: HostArray
) -> None:
    for m in range(len(corners)):
        for k in range(len(image)):
            for p in range(len(offsets)):
                data[m, np.uint64(k * len(offsets) + p)] = image[k, corners[m] + offsets[p]]


@compile_kernel
def _compute_means(data: HostArray, run_length: int, out: HostArray) -> None:
    """Average over the members, and over each ``run_length`` of adjacent columns."""
    for j in range(0, len(out), run_length):
        total = 0.0
        for m in range(len(data)):
            for i in range(j, j + run_length):
                total += data[m, np.uint64(i)]
        for i in range(j, j + run_length):
            out[i] = total / (run_length * len(data))


@compile_kernel
def _standardise_group(data: HostArray, centre: HostArray, sigma: np.float32) -> None:
    scale = np.float32(1) / sigma
    for m in range(len(data)):
        for j in range(len(centre)):
            data[m, j] = (data[m, j] - centre[j]) * scale


@compile_kernel
def _scatter_estimate(
    data: HostArray,
    model: HostArray,
    centre: HostArray,
    sigma: np.float32,
    corners: HostArray,
    offsets: HostArray,
    total: HostArray,
) -> None:
    """Add the model to ``total``, with the fraction of the residual that exceeds the noise."""
    pixels = len(offsets)
    for k in range(len(total)):
        residual = _MIN_RESIDUAL
        for m in range(len(corners)):
            for p in range(pixels):
                j = np.uint64(k * pixels + p)
                residual += (data[m, j] - model[m, j]) * (data[m, j] - model[m, j])
        gain = np.float32(
            max(0.0, 1 - _MAX_NOISE_VARIANCE * len(corners) * pixels / float(residual))
        )
        for m in range(len(corners)):
            for p in range(pixels):
                j = np.uint64(k * pixels + p)
                value = model[m, j] + gain * (data[m, j] - model[m, j])
                total[k, corners[m] + offsets[p]] += centre[j] + sigma * value
