"""PARAFAC-RLST: recursive least-squares tracking."""

from polyadic.stream.subspace import SubspaceTracker


class RLST(SubspaceTracker):
    """PARAFAC-RLST: recursive least-squares tracking of a stream of matrices.

    Parameters
    ----------
    rank, time_axis, forgetting, warmup, keep_history, merge_modes, seed, window
        See `SDT`.
    published
        Reproduce the authors' program with one inner iteration. It stores the slices of a
        truncated window, and degrades on a long noisy stream. See `SDT` for the default form.

    Notes
    -----
    ``H`` minimises the sum of ``forgetting**age * |x - H c|^2`` over the window. The recursion is
    that of `SDT`, but the scores ``c = H^+ x`` are solved again after ``x`` has updated ``H``.

    References
    ----------
    Nion and Sidiropoulos (2009). Adaptive algorithms to track the PARAFAC decomposition of a
    third-order tensor. IEEE Transactions on Signal Processing 57(6).

    Examples
    --------
    >>> import numpy as np
    >>> X = np.einsum("t,i,j->tij", np.arange(1.0, 7), [3, 4], [1, 0, 0])
    >>> RLST(1, forgetting=0.95).fit(X[:5]).update(X[5]).scores.round(6)
    array([[30.]])
    """

    _is_rlst = True
