"""PARAFAC-SDT: simultaneous diagonalisation tracking."""

from polyadic.stream.subspace import SubspaceTracker


class SDT(SubspaceTracker):
    """PARAFAC-SDT: simultaneous diagonalisation tracking of a stream of matrices.

    Parameters
    ----------
    rank, time_axis, forgetting, warmup, keep_history, merge_modes, seed
        See `Tracker`.
    window
        The number of slices in a truncated window, above the rank. None is an exponential
        window. ``forgetting`` weights the slices within either.
    published
        Reproduce the authors' program, in which ``H`` loses its structure on a long noisy
        stream. By default ``H`` is rebuilt from the factors after each slice and its correction
        is damped, which is stable, faster, and needs no memory for ``H``.

    Notes
    -----
    ``H`` estimates the Khatri-Rao product of the two non-time factors. A slice ``x`` gets the
    scores ``c = H^+ x`` and updates ``H <- H + (x - H c) (P^-1 c)'``, where ``P`` sums ``c c'``
    over the window. One power iteration on each column of ``H`` then gives the factors.

    References
    ----------
    Nion and Sidiropoulos (2009). Adaptive algorithms to track the PARAFAC decomposition of a
    third-order tensor. IEEE Transactions on Signal Processing 57(6).

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> X = np.einsum("tr,ir,jr->tij", *(rng.normal(size=(n, 2)) for n in (50, 6, 5)))
    >>> tracker = SDT(2, forgetting=0.95, window=15).fit(X[:20])
    >>> bool(tracker.update(X[20:]).relative_error.max() < 1e-4)
    True
    """

    _is_rlst = False
