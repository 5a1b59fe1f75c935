"""Non-negative and L1 updates in whole-array operations, so that a GPU never waits for the host."""

from polyadic.kernels.arrays import Array, get_namespace
from polyadic.kernels.solve import multiply_gram, solve_without_check

#: HALS launches kernels for each column in each pass, so it is used only up to this rank.
MAX_HALS_RANK = 4
#: The steps of ADMM, and its penalty as a fraction of the diagonal of the Gram matrix. They were
#: tuned on Hangzhou, NYC and Jasper Ridge at ranks 8 to 32.
ADMM_STEP_COUNT, ADMM_PENALTY = 8, 0.5


def shrink_on_device(
    gram: Array, rhs: Array, previous: Array, costs: Array | None, floor: float
) -> Array:
    """Return an I x R factor that is closer than ``previous`` to the solution of `run_hals`."""
    diagonal = gram.diagonal(0, -2, -1)
    update = _run_hals if rhs.shape[1] <= MAX_HALS_RANK else _run_admm
    return update(gram, rhs, previous, diagonal, costs, floor)


def _shrink(target: Array, thresholds: Array | None, floor: float) -> Array:
    shrunk = target if thresholds is None else target - target.clip(-thresholds, thresholds)
    return shrunk.clip(floor)


def _run_admm(
    gram: Array, rhs: Array, previous: Array, diagonal: Array, costs: Array | None, floor: float
) -> Array:
    """Take Douglas-Rachford steps, whose number does not depend on the rank.

    With ``x = shrink(z)``, a step is ``z <- z - x + (G + P)^-1 (rhs + P (2 x - z))``. The first
    ``z`` has the gradient as its dual part, which makes an optimal ``previous`` a fixed point.
    ADMM is not monotone, so a row whose cost would rise keeps its values.
    """
    xp = get_namespace(rhs)
    eye = xp.eye(rhs.shape[1], dtype=rhs.dtype, device=rhs.device)
    penalty = ADMM_PENALTY * xp.where(diagonal > 0, diagonal, 1.0)
    thresholds = None if costs is None else costs / penalty
    inverse = solve_without_check(gram + eye * penalty[..., None], xp.broadcast_to(eye, gram.shape))
    offset = multiply_gram(rhs, inverse)
    # `multiply_gram` applies a shared matrix from the right, and a row's own from the left.
    coupling = inverse * (penalty[:, None] if gram.ndim == 2 else penalty[:, None, :])
    previous = previous.clip(floor)
    gradient = multiply_gram(previous, gram) - rhs
    point = previous - gradient / penalty
    for _ in range(ADMM_STEP_COUNT):
        factor = _shrink(point, thresholds, floor)
        dual = point - factor
        point = dual + offset + multiply_gram(factor - dual, coupling)
    factor = _shrink(point, thresholds, floor)
    step = factor - previous
    change = step * (gradient + multiply_gram(step, gram) / 2)
    if costs is not None:
        change += costs * (abs(factor) - abs(previous))
    return xp.where(change.sum(1)[:, None] <= 0, factor, previous)


def _run_hals(
    gram: Array, rhs: Array, previous: Array, diagonal: Array, costs: Array | None, floor: float
) -> Array:
    """Make every pass of `run_hals`. A block of rows for which it would stop keeps its values."""
    from polyadic.kernels.compiled.solvers import HALS_BLOCK_ROWS, HALS_MAX_PASSES, HALS_TOLERANCE

    xp, (size, rank) = get_namespace(rhs), rhs.shape
    like_rhs = {"dtype": rhs.dtype, "device": rhs.device}
    inverse = xp.where(diagonal > 0, 1 / diagonal, 0.0)
    coupling = gram * (1 - xp.eye(rank, **like_rhs)) * inverse[..., None]
    thresholds = [None if costs is None else costs[r] * inverse[..., r] for r in range(rank)]
    columns = list(zip(xp.unstack(coupling, axis=-2), (rhs * inverse).T, thresholds, strict=True))
    block_indices = xp.arange(size, device=rhs.device) // HALS_BLOCK_ROWS
    squares = xp.zeros(size + -size % HALS_BLOCK_ROWS, **like_rhs)
    factor, limit, is_active = previous, None, None
    for _ in range(HALS_MAX_PASSES):
        trial = xp.asarray(factor, copy=True)
        for r, (weights, target, threshold) in enumerate(columns):
            others = trial @ weights if gram.ndim == 2 else (trial * weights).sum(1)
            trial[:, r] = _shrink(target - others, threshold, floor)
        trial = trial if is_active is None else xp.where(is_active[:, None], trial, factor)
        squares[:size] = ((trial - factor) ** 2).sum(1)
        change = squares.reshape(-1, HALS_BLOCK_ROWS).sum(1)
        factor, limit = trial, HALS_TOLERANCE * change if limit is None else limit
        is_active = (change > limit)[block_indices]
    return factor
