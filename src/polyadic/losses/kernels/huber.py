"""The compiled pass of the Huber loss."""

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel


@compile_kernel
def clip_residuals(data: HostArray, model: HostArray, threshold: float) -> tuple[float, float]:
    """Move ``model`` toward ``data`` by up to ``threshold``, which gives Huber's pseudo-data.

    Returns the sum of its squares, and the Huber deviance minus the sum of the squared moves.
    """
    squares = excess = 0.0
    for i in range(len(model)):
        residual = data[i] - model[i]
        clipped = min(max(residual, -threshold), threshold)
        model[i] = value = model[i] + clipped
        squares += value * value
        excess += 2 * clipped * (residual - clipped)
    return squares, excess
