"""The compiled part of `polyadic.stream.anomaly`."""

import math

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel, compile_shared_kernel
from polyadic.stream.kernels.slices import (
    ANOMALY,
    OUTLIER_WEIGHT,
    SQUARED_NORM,
    SQUARED_RESIDUAL,
    compute_sides,
    reconstruct_slice,
)

#: The number of recent slices that a slice is compared with.
BASELINE_LENGTH = 256
#: Indices into the detector's ``parameters``, which checkpoints store in this order. A ring buffer
#: of (log size, log residual) pairs starts at RING.
COUNT, INTERCEPT, SLOPE, SCALE, MIN_SIZE, MEDIAN_SIZE, MAX_SIZE, LAST_CLIPPED, GROWTH, RING = range(
    10
)
_LOG_2 = math.log(2)
#: A gross outlier exceeds its limit this many times. A weight of 0 would mark a blank slice.
_GROSS_RATIO, _MIN_WEIGHT = 8.0, 1e-140


@compile_kernel
def _compute_limit(parameters: HostArray, log_size: float) -> tuple[float, float]:
    """Return the logarithms of the expected residual and of the one that makes an outlier."""
    clipped_size = min(max(log_size, parameters[MIN_SIZE]), parameters[MAX_SIZE])
    expected = parameters[INTERCEPT] + parameters[SLOPE] * clipped_size
    return expected, max(expected + 2 * _LOG_2, parameters[MEDIAN_SIZE] - _LOG_2)


@compile_kernel
def is_outlier(parameters: HostArray, statistics: HostArray) -> bool:
    """Return whether the slice with this row of statistics is an outlier."""
    norm, residual = statistics[SQUARED_NORM], statistics[SQUARED_RESIDUAL]
    limit = _compute_limit(parameters, 0.5 * math.log(max(norm - residual, 1e-300)))[1]
    return bool(parameters[SCALE] > 0 and residual > math.exp(2 * limit))


@compile_shared_kernel
def score_anomalies(
    parameters: HostArray,
    variances: HostArray,
    data: HostArray,
    factors: HostArray,
    shape: HostArray,
    scores: HostArray,
    statistics: HostArray,
    coverage: float,
) -> float:
    """Write each slice's anomaly score and outlier weight, and return the slice count so far.

    ``data`` is read only if ``variances``, which has one value per cell, is not empty. The
    squared norms are extrapolated from the observed fraction of the cells, ``coverage``.
    """
    for t in range(len(statistics)):
        norm = statistics[t, SQUARED_NORM] / coverage
        residual = statistics[t, SQUARED_RESIDUAL] / coverage
        statistics[t, ANOMALY], statistics[t, OUTLIER_WEIGHT] = 0.0, 1.0 if norm else 0.0
        if norm == 0:
            continue
        # A relative residual below 1e-6 reflects only the tolerance of the solver.
        floor, count = 1e-12 * norm + 1e-300, parameters[COUNT]
        log_size = 0.5 * math.log(max(norm - residual, floor))
        if len(variances) and residual > floor:
            model = reconstruct_slice(compute_sides(factors, shape, scores.shape[1]), scores[t])
            residual *= _update_variances(parameters, variances, data[t], model, residual, log_size)
        log_residual = 0.5 * math.log(max(residual, floor))
        if parameters[SCALE]:
            expected, limit = _compute_limit(parameters, log_size)
            growth = _LOG_2 if log_residual < limit + math.log(_GROSS_RATIO) else _LOG_2 / 8
            clipped = min(log_residual, max(limit, parameters[LAST_CLIPPED] + growth))
            excess, parameters[LAST_CLIPPED] = min(log_residual - expected, 600.0), clipped
            statistics[t, ANOMALY] = math.expm1(excess) / parameters[SCALE]
            weight = math.exp(clipped - log_residual)
            statistics[t, OUTLIER_WEIGHT] = max(
                weight * min(_GROSS_RATIO * weight, 1.0), _MIN_WEIGHT
            )
        index = RING + 2 * (int(count) % BASELINE_LENGTH)
        parameters[index], parameters[index + 1] = log_size, log_residual
        parameters[COUNT] = count + 1
    return float(parameters[COUNT])


@compile_kernel
def _update_variances(
    parameters: HostArray,
    variances: HostArray,
    cells: HostArray,
    model: HostArray,
    squared_residual: float,
    log_size: float,
) -> float:
    """Update the noise model, and return ``sqrt(mean(z^4) / 3)`` of the standardised residuals.

    The variance of a cell is its running variance times ``1 + growth (|model| / rms(model) - 1)``.
    Fisher scoring estimates ``growth``, which is 0 for constant noise and near 1 for counts.
    """
    precision, inverse_rms = (
        len(cells) / squared_residual,
        math.sqrt(len(cells)) * math.exp(-log_size),
    )
    rate, growth = 1 / min(parameters[COUNT] + 8, BASELINE_LENGTH), parameters[GROWTH]
    fourth_moment, observed_count, score, information = 0.0, 0.0, 0.0, 1.0
    for c in range(len(cells)):
        difference, level = cells[c] - model[c], abs(model[c]) * inverse_rms - 1
        error = (difference.conjugate() * difference).real * precision
        observed = 1.0 if error > 1e-16 else 0.0  # An imputed cell equals the model.
        variance, gain = variances[c] + 0.1, 1 + growth * level
        inverse = observed / (variance * gain)
        z_squared, slope = error * inverse, level * variance * inverse
        change = (z_squared if z_squared < 16 else 16.0) * variance - observed * variances[c]
        variances[c] += rate * change
        fourth_moment, observed_count = fourth_moment + z_squared**2.0, observed_count + observed
        score, information = score + change * gain * inverse * slope, information + slope * slope
    parameters[GROWTH] = min(max(growth + 8 * rate * score / information, 0.0), 0.9)
    return math.sqrt(fourth_moment * observed_count / 3) / len(cells)
