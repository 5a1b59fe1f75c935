"""Starting points."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.random import Generator

from polyadic.batch.options import FitOptions
from polyadic.batch.problem import FitProblem, Iterate
from polyadic.batch.solver import Solver
from polyadic.batch.sweeps.als import AlsSweeper
from polyadic.constraints.base import Constraint, Fixed, Unconstrained
from polyadic.kernels.arrays import HostArray, to_double
from polyadic.kernels.contract import compute_hadamard
from polyadic.kernels.solve import compute_gram, compute_peak_signs, normalize_columns
from polyadic.tensors.base import Tensor

#: With ``init="svd"``, the singular vectors of an array are exact in modes up to this length.
MAX_EXACT_LENGTH = 1024
#: About this many cells are inspected for a rank-1 start.
GRID_CELLS = 1000


def compute_mode_vectors(problem: FitProblem, rank: int, *, exact: bool) -> list[HostArray]:
    """Return up to ``rank`` singular vectors of each unfolding, sketched unless ``exact``."""
    tensor = problem.tensor
    if problem.is_svd:
        short_mode = int(tensor.shape[1] <= tensor.shape[0])
        vectors = tensor.compute_singular_vectors(short_mode, rank, exact=True)
        image = tensor.project({short_mode: vectors})
        return [image, vectors] if short_mode else [vectors, image.T]
    exact = exact and tensor.get_host_array() is not None
    return [
        tensor.compute_singular_vectors(mode, rank, exact=exact and size <= MAX_EXACT_LENGTH)
        for mode, size in enumerate(tensor.shape)
    ]


def draw_gaussian(rng: Generator, size: int, rank: int, is_complex: bool) -> HostArray:
    """Return a ``size`` x ``rank`` matrix of real or circular complex Gaussian entries."""
    draws = rng.standard_normal((size, rank * (1 + is_complex)))
    return draws.view(np.complex128) if is_complex else draws


def create_random_start(
    problem: FitProblem, rank: int, rng: Generator, *, positive: bool = False
) -> Iterate:
    """Return Gaussian factors, or their absolute values, with columns of about unit norm."""
    factors = []
    for size, constraint in zip(problem.tensor.shape, problem.constraints, strict=True):
        factor = draw_gaussian(rng, size, rank, problem.tensor.is_complex)
        factor = factor if constraint.sign_free and not positive else abs(factor)
        if constraint.is_fixed:
            factor = normalize_columns(to_double(constraint.matrix))[0]
        elif constraint.scale_free:
            factor /= math.sqrt(size)
        factors.append(factor)
    return Iterate(np.full(rank, problem.tensor.norm / rank), factors)


def create_fiber_start(problem: FitProblem, array: HostArray) -> Iterate:
    """Return a rank-1 start: the fibres through the largest cell of a coarse grid."""
    steps = [math.ceil(size / GRID_CELLS ** (1 / array.ndim)) for size in array.shape]
    grid = abs(array[tuple(slice(None, None, step) for step in steps)])
    cell = tuple(np.multiply(np.unravel_index(grid.argmax(), grid.shape), steps))
    fibers = [array[*cell[:k], :, *cell[k + 1 :]] for k in range(array.ndim)]
    return _create_start(problem, [fiber[:, None] for fiber in fibers])


def create_svd_start(
    problem: FitProblem, vectors: Sequence[HostArray], rank: int, rng: Generator
) -> Iterate:
    """Return each unfolding's leading singular ``vectors``, padded with random columns."""
    draw = partial(draw_gaussian, rng, is_complex=problem.tensor.is_complex)
    padded = [np.hstack([v, draw(len(v), rank - v.shape[1])]) for v in vectors]
    return _create_start(problem, padded)


def create_gevd_start(
    problem: FitProblem, vectors: Sequence[HostArray], rank: int, rng: Generator
) -> Iterate | None:
    """Return the generalised eigenvalue (GEVD) solution, which is exact for noise-free data.

    Slices ``S = A diag(c) B'`` and ``T = A diag(d) B'`` make ``A`` the eigenvectors of ``S T^-1``
    (Leurgans, Ross and Abel, 1993). Returns None without two modes of full rank and a third.
    """
    first, second, *rest = sorted(range(len(vectors)), key=lambda mode: -vectors[mode].shape[1])
    if rank < 2 or not rest or vectors[second].shape[1] < rank or vectors[rest[0]].shape[1] < 2:
        return None
    mixtures = {k: vectors[k] @ rng.standard_normal((vectors[k].shape[1], 2)) for k in rest}
    pencil = problem.tensor.project({first: vectors[first], second: vectors[second], **mixtures})
    slices = to_double(pencil.transpose(*rest, first, second).reshape(-1, rank, rank))
    values, left = np.linalg.eig(slices[0] @ np.linalg.pinv(slices[-1]))
    if not problem.tensor.is_complex:
        left = np.where(values.imag < 0, left.imag, left.real)
    right = (np.linalg.pinv(left) @ slices[-1]).T
    factors = [rng.standard_normal((len(basis), rank)) for basis in vectors]
    constraints: list[Constraint] = [Unconstrained()] * len(vectors)
    for mode, coordinates in ((first, left), (second, right)):
        factors[mode] = normalize_columns(vectors[mode] @ coordinates)[0]
        constraints[mode] = Fixed(factors[mode])
    solver = Solver(AlsSweeper(FitProblem(problem.tensor, constraints)))
    options = FitOptions("als", max_sweeps=min(len(rest), 2), tol=0)
    state = solver.solve(Iterate(np.ones(rank), factors), options)
    weights, factors = create_iterate(problem.constraints, *solver.get_model(state))
    return Iterate(abs(weights), factors)


def create_iterate(
    constraints: Sequence[Constraint], weights: HostArray, factors: Sequence[HostArray]
) -> Iterate:
    """Return a model with its fixed factors substituted, and the signs and norms of an Iterate."""
    weights, result = weights.astype(np.float64), []
    for constraint, given in zip(constraints, factors, strict=True):
        factor = to_double(constraint.matrix if constraint.is_fixed else given)
        if constraint.scale_free or constraint.is_fixed:
            keeps_signs = constraint.sign_free or constraint.is_fixed or np.iscomplexobj(factor)
            signs = 1.0 if keeps_signs else compute_peak_signs(factor)
            factor, norms = normalize_columns(factor * signs)
            weights = weights * norms * signs
        result.append(factor)
    return Iterate(weights, result)


def rescale_start(start: Iterate, tensor: Tensor, unit: float) -> Iterate:
    """Return a model of ``unit * tensor`` as one of ``tensor``; rescale it if 100 times off."""
    peak = float(abs(start.weights).max()) or 1.0
    weights, grams = start.weights / peak, list(map(compute_gram, start.factors))
    norm = math.sqrt(abs(weights @ compute_hadamard(grams) @ weights) * tensor.observed_fraction)
    is_close = tensor.norm / 100 < (norm or 1.0) * (peak / unit) < tensor.norm * 100
    weights = start.weights / unit if is_close else weights * tensor.norm / (norm or 1.0)
    return Iterate(weights, start.factors)


def _create_start(problem: FitProblem, factors: list[HostArray]) -> Iterate:
    """Give ``factors`` signs that the constraints allow, and weights on the scale of the data."""
    rank, constraints = factors[0].shape[1], problem.constraints
    factors = [f if c.sign_free else abs(f) for f, c in zip(factors, constraints, strict=True)]
    factors = create_iterate(constraints, np.ones(rank), factors).factors
    return Iterate(np.full(rank, problem.tensor.norm / rank), factors)
