"""The forecast and the test of a slice's volume.

The volume is expected at ``(baseline + seasonal correction) * (1 + level correction)``:

- The baseline is the mean of the last five periods at this phase, without those far from their
  median. A shift that held in the last two cycles replaces it, once a third cycle confirms that.
- The seasonal correction is a regression on the deviations from the baseline one cycle and one
  period earlier, and on their slow mean. All of these are known a cycle ahead.
- The level correction is a regression on the relative errors of the latest slices.

Recursive least squares learns both. The variance is a constant, as for Poisson counts, plus a
multiple of the squared volume.
"""

import math

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.stream.kernels.seasonal_state import (
    CLIP,
    CYCLE,
    DEVIATION,
    DEVIATIONS,
    EXPECTED_VOLUME,
    FAST_LEVEL,
    FIRST_SAMPLE,
    IS_ALERT,
    IS_PERIODIC,
    LEVEL_REGRESSION,
    LOWER,
    MAX_TOTAL,
    MEAN_VOLUME,
    MEDIAN_VOLUME,
    MEDIUM_LEVEL,
    MIN_VARIANCE,
    PERIOD,
    PERIOD_COUNT,
    RECOVERY_END,
    SCORED_COUNT,
    SEASONAL_REGRESSION,
    SHIFT_END,
    SLOW_LEVEL,
    UPPER,
    VOLUME,
    VOLUME_BASE_VARIANCE,
    VOLUME_LIMIT,
    VOLUME_RELATIVE_VARIANCE,
    VOLUME_SHIFT,
    VOLUME_VARIANCE_RATIO,
    clip_value,
    compute_learning_rate,
    compute_medians,
)

# These constants were tuned on NYC taxis, Hangzhou's metro, Oslo's bikes and New York flights.
#: The prior weights of both regressions, their prior variance, and its growth per slice.
PRIOR_WEIGHTS, PRIOR_VARIANCE, _WEIGHT_DRIFT = ((0.15, 0.15, 0.3), (0.4, 0.3, 0.0)), 0.05, 2e-5
#: The gains of the slow and the medium level, and the decay of a level per missing slice.
_SLOW_GAIN, _MEDIUM_GAIN, _LEVEL_DECAY = 0.05, 0.3, 0.7
#: A slice below this fraction of the mean volume says little about a level.
_QUIET_FRACTION = 0.4
#: A change of this fraction (a factor of 1.35 in the sum) alerts from the z-score `VOLUME_LIMIT`
#: on, and a smaller one from `_MAX_LIMIT` on. `VOLUME_LIMIT` rises while more than
#: `_MARGINAL_RATE` of the slices alert below `_MAX_LIMIT`.
_LARGE_CHANGE, MIN_VOLUME_LIMIT, _MAX_LIMIT, _MARGINAL_RATE = 0.15, 2.8, 6.0, 0.008


@compile_kernel
def observe_volume(
    parameters: HostArray,
    ring: HostArray,
    ratios: HostArray,
    series: HostArray,
    position: int,
    volume: float,
    medians: HostArray,
    report: HostArray,
) -> float:
    """Learn ``volume``, and return its error as a multiple of the one that alerts."""
    cycle, now = int(parameters[CYCLE]), position % len(series)
    last, earlier = (position - 1) % len(series), (position - cycle) % len(series)
    oldest, latest = position % len(ratios), (position + cycle) % len(ratios)
    lower, upper = medians[LOWER, 0], medians[UPPER, 0]
    # The standard deviation around the baseline, without the corrections.
    spread = _compute_noise(parameters, (lower + upper) / 2)
    spread *= math.sqrt(parameters[VOLUME_VARIANCE_RATIO])
    bound, offset = CLIP * spread, _compute_noise(parameters, 0.0)
    median = _compute_center(ring, position, cycle, medians, bound)
    ratio = clip_value(1.0, np.float64(ratios[latest, 0]), np.float64(ratios[oldest, 0]))
    # A ratio to a median near zero must not be applied to a larger median.
    highest = clip_value(1.25 * series[earlier, VOLUME], median, np.inf)
    recurring = clip_value(ratio * (median + offset) - offset, 0.0, highest)
    has_shift = abs(recurring - median) > bound
    is_shifted = has_shift and position < parameters[SHIFT_END]
    baseline, weight = (recurring, 0.0) if is_shifted else (median, 1.0)
    difference = medians[FIRST_SAMPLE, 0] - median
    deviations = (
        weight * series[earlier, DEVIATION],
        weight * difference if abs(difference) < 1.5 * bound else 0.0,
        weight * series[earlier, SLOW_LEVEL] * median,
    )
    correction = _predict(parameters, SEASONAL_REGRESSION, deviations)
    seasonal = clip_value(baseline + correction, 0.0, np.inf)
    slow, medium = np.float64(series[last, SLOW_LEVEL]), np.float64(series[last, MEDIUM_LEVEL])
    fast, deviation, score = np.float64(series[last, FAST_LEVEL]), seasonal - baseline, 0.0
    levels = fast * seasonal, medium * seasonal, 0.0
    expected = clip_value(seasonal + _predict(parameters, LEVEL_REGRESSION, levels), 0.0, np.inf)
    report[EXPECTED_VOLUME], report[MEDIAN_VOLUME], is_confirmed = expected, median, is_shifted

    if volume == np.inf:
        ratios[oldest, 0] = clip_value((recurring + offset) / (median + offset), 0.0, MAX_TOTAL)
        medium, fast = _LEVEL_DECAY * medium, _LEVEL_DECAY * fast
    elif parameters[SCORED_COUNT]:
        ratios[oldest, 0] = clip_value((volume + offset) / (median + offset), 0.0, MAX_TOTAL)
        report[DEVIATIONS] = excess = error = volume - expected
        # A value is ordinary up to any other plausible expectation, since a change may have ended.
        if has_shift or series[last, IS_ALERT]:
            excess = clip_value(0.0, excess, volume - median)
        if has_shift:
            excess = clip_value(0.0, excess, volume - recurring)
        score = _score_excess(parameters, expected, volume, excess)
        noise = _compute_noise(parameters, expected)
        is_confirmed = has_shift and abs(volume - recurring) < abs(volume - median)
        is_away = is_confirmed or abs(volume - median) > bound
        report[VOLUME_SHIFT] = is_away * (volume - median) / _compute_noise(parameters, volume)
        if is_confirmed != is_shifted:  # The levels refer to the other baseline.
            deviation = slow = medium = fast = 0.0  # type: ignore[assignment]
            parameters[RECOVERY_END] = (is_shifted and recurring < median) * (position + 2 * cycle)
        elif volume + upper > 0:
            # The errors of the seasonal regression are correlated, so each counts for a third.
            _learn_weights(
                parameters, SEASONAL_REGRESSION, deviations, volume - seasonal, spread, 3.0
            )
            _learn_weights(parameters, LEVEL_REGRESSION, levels, error, noise, 1.0)
            z_scores = (error if score > 1 else excess) / noise, (volume - baseline) / spread
            _learn_variances(parameters, volume, z_scores, 1 - (offset / noise) ** 2.0, score > 1)
            clipped = expected + clip_value(error, -3.5 * noise, 3.5 * noise)
            deviation = clip_value(clipped - baseline, -bound, bound)
            error = clip_value(clipped - seasonal, -bound, bound)
            quiet = (_QUIET_FRACTION * parameters[MEAN_VOLUME]) ** 2.0
            slow += _SLOW_GAIN * baseline * (deviation - slow * baseline) / (baseline**2.0 + quiet)
            gain = seasonal / (seasonal**2.0 + quiet)
            medium += _MEDIUM_GAIN * gain * (error - medium * seasonal)
            fast += gain * (error - fast * seasonal)
    if has_shift:
        parameters[SHIFT_END] = is_confirmed * (position + cycle + 1)
    series[now, DEVIATION] = deviation
    series[now, SLOW_LEVEL], series[now, MEDIUM_LEVEL], series[now, FAST_LEVEL] = slow, medium, fast
    return score


@compile_kernel
def _compute_noise(parameters: HostArray, volume: float) -> float:
    """Return the standard deviation of the error at an expected ``volume``."""
    variance = parameters[VOLUME_BASE_VARIANCE] + parameters[VOLUME_RELATIVE_VARIANCE] * volume**2.0
    return math.sqrt(variance + 1e-300)


@compile_kernel
def _compute_center(
    ring: HostArray, position: int, cycle: int, medians: HostArray, bound: float
) -> float:
    """Return the mean of the volumes in ``medians`` that are within ``bound`` of their median."""
    lower, upper, total, count = medians[LOWER, 0], medians[UPPER, 0], 0.0, 0
    median = (lower + upper) / 2
    if upper - lower > bound or upper > 1.05 * lower:  # The latest cycles decide between the two.
        recent = compute_medians(ring, position, cycle, 1)[LOWER, 0]
        return clip_value(median + 2 * (recent - median), lower, upper)
    for k in range(FIRST_SAMPLE, FIRST_SAMPLE + PERIOD_COUNT):
        if abs(medians[k, 0] - median) <= bound:
            total, count = total + medians[k, 0], count + 1
    return total / count


@compile_kernel
def _score_excess(parameters: HostArray, expected: float, volume: float, excess: float) -> float:
    """Return ``excess`` as a multiple of the one that alerts, and adapt `VOLUME_LIMIT`."""
    count, cycle, limit = parameters[SCORED_COUNT], parameters[CYCLE], parameters[VOLUME_LIMIT]
    # Relative noise cannot take a total near zero, so such a fall counts for more.
    noise = _compute_noise(parameters, clip_value((expected + volume) / 2, 0.0, expected))
    # Until two weeks have passed, a daily period may be part of a weekly one.
    is_settled = parameters[IS_PERIODIC] and (parameters[PERIOD] > cycle or count > 14 * cycle)
    large = _LARGE_CHANGE * clip_value(expected, parameters[MEAN_VOLUME], np.inf)
    score = abs(excess) / clip_value(
        large, (limit if is_settled else _MAX_LIMIT) * noise, _MAX_LIMIT * noise
    )
    score *= count / (count + 8)  # The variances of a short stream are uncertain.
    limit *= 1 + 0.02 * ((score > 1 and abs(excess) < _MAX_LIMIT * noise) - _MARGINAL_RATE)
    parameters[VOLUME_LIMIT] = clip_value(limit, MIN_VOLUME_LIMIT, _MAX_LIMIT)
    return float(score)


@compile_kernel
def _learn_variances(
    parameters: HostArray,
    volume: float,
    z_scores: tuple[float, float],
    share: float,
    is_alert: bool,
) -> None:
    """Take a scoring step, given the z-scores around the expectation and around the baseline.

    ``share`` is the part of the variance that is proportional to the squared volume.
    """
    rate, mean = compute_learning_rate(parameters[SCORED_COUNT], is_alert), parameters[MEAN_VOLUME]
    step = rate * (clip_value(z_scores[0] ** 2.0, 0.0, CLIP**2.0) - 1)
    base = parameters[VOLUME_BASE_VARIANCE] * (1 + step * (1.1 - share) * 1.5)
    relative = parameters[VOLUME_RELATIVE_VARIANCE] * (1 + step * (share + 0.1))
    # A lasting change must not widen the bound that recognises it.
    is_change = abs(z_scores[1]) > CLIP and parameters[SCORED_COUNT] > 3 * parameters[CYCLE]
    step = rate * (clip_value(z_scores[1] ** 2.0, 0.0, 1.5 if is_change else CLIP**2.0) - 1)
    ratio = parameters[VOLUME_VARIANCE_RATIO] * (1 + step)
    parameters[VOLUME_BASE_VARIANCE] = clip_value(base, 1e-12 * mean * mean, np.inf)
    parameters[VOLUME_RELATIVE_VARIANCE] = clip_value(relative, MIN_VARIANCE, 1.0)
    parameters[VOLUME_VARIANCE_RATIO] = clip_value(ratio, 1.0, 1e4)
    parameters[MEAN_VOLUME] += rate * (clip_value(volume, 0.0, 4 * mean) - mean)


@compile_kernel
def _predict(parameters: HostArray, start: int, x: tuple[float, float, float]) -> float:
    return float(
        parameters[start] * x[0] + parameters[start + 1] * x[1] + parameters[start + 2] * x[2]
    )


@compile_kernel
def _learn_weights(
    parameters: HostArray,
    start: int,
    x: tuple[float, float, float],
    error: float,
    noise: float,
    inflation: float,
) -> None:
    """Take one step of recursive least squares, in which an outlier has a larger variance."""
    gains = (
        _predict(parameters, start + 3, x),
        _predict(parameters, start + 6, x),
        _predict(parameters, start + 9, x),
    )
    excess = clip_value(error * error / (6 * noise * noise), 1.0, 1e60)
    variance = inflation * noise * noise * excess * math.sqrt(excess)
    variance += gains[0] * x[0] + gains[1] * x[1] + gains[2] * x[2]
    for i in range(3):
        gain, row = gains[i] / variance, start + 3 + 3 * i
        parameters[start + i] = clip_value(parameters[start + i] + gain * error, 0.0, 1.0)
        for j in range(3):
            parameters[row + j] -= gain * gains[j]
        parameters[row + i] += _WEIGHT_DRIFT * (parameters[row + i] < PRIOR_VARIANCE)
