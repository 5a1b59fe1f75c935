"""The tests of a slice's row totals and residual against their seasonal expectation.

A row's total is expected at its median over the last five periods, scaled to the observed volume,
times a slow mean of its relative errors. A deviation that held in the last two cycles is ordinary.
The variance is a constant that all rows share, plus the row's own multiple of its square.
"""

import math

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.stream.kernels.seasonal_state import (
    ALERT_THRESHOLD,
    CLIP,
    CYCLE,
    DEVIATIONS,
    EXPECTED_VOLUME,
    FIRST_SAMPLE,
    FIRST_SCORE,
    IS_PERIODIC,
    LOWER,
    MAX_TOTAL,
    MEAN_VOLUME,
    MEDIAN_VOLUME,
    MIN_VARIANCE,
    PERIOD,
    RECOVERY_END,
    RESIDUAL_ANOMALY,
    RESIDUAL_SCORE,
    ROW_BASE_VARIANCE,
    ROW_QUANTILE,
    ROW_STATE,
    SCORE_AUTOCORRELATION,
    SCORED_COUNT,
    SILENCE_WEIGHT,
    UPPER,
    VARIANCE_MEMORY,
    VOLUME,
    VOLUME_BASE_VARIANCE,
    VOLUME_RELATIVE_VARIANCE,
    clip_value,
    compute_learning_rate,
    compute_medians,
    sort_pair,
)

#: The gain of the levels of the rows. Tuned, like all that follow, on NYC taxi trips and flights.
_LEVEL_GAIN = 0.02
#: A row alerts at this multiple of the 0.95 quantile of the largest row scores, or more. A rise
#: counts less than a fall, since crowds give it a heavier tail. A silent row of a busy slice counts
#: more, unless that alone makes over 0.2% of the slices alert.
_TAIL_RATIO, _RISE_WEIGHT, MAX_SILENCE_WEIGHT = 2.4, 0.6, 1.8
#: With a period, the residual's score alerts from 9 on.
_RESIDUAL_SLOPE = 3 / 7
#: The intermediate results of `observe_rows`, which overwrite the samples in its ``medians``.
_SCORE, _SQUARE, _SHARE, _RELATIVE_ERROR, _WEIGHTED_SCORE = range(FIRST_SAMPLE, FIRST_SAMPLE + 5)


@compile_kernel
def observe_scores(
    parameters: HostArray,
    series: HostArray,
    position: int,
    volume: float,
    scores: HostArray,
    residual_score: float,
    report: HostArray,
) -> None:
    """Store a slice in ``series``, and report its residual's anomaly and its expected scores."""
    period, cycle, length = int(parameters[PERIOD]), int(parameters[CYCLE]), len(series)
    now, is_observed = position % length, volume < np.inf
    # The part of the residual's z-score that recurs is no anomaly.
    medians = compute_medians(series, position, period, series.shape[1])
    latest = np.float64(series[(position - cycle) % length, RESIDUAL_SCORE])
    oldest = np.float64(series[(position - 2 * cycle) % length, RESIDUAL_SCORE])
    recurring = clip_value(0.0, latest, oldest)
    recurring = recurring if recurring > CLIP and latest + oldest < np.inf else 0.0
    if parameters[IS_PERIODIC] and medians[FIRST_SAMPLE + 1, RESIDUAL_SCORE] < np.inf:
        recurring = clip_value(medians[LOWER, RESIDUAL_SCORE], recurring, np.inf)
    excess = (residual_score - recurring) / (1 + recurring / 4)
    if position < parameters[RECOVERY_END]:  # The usual residual is still that of a collapse.
        excess = clip_value(excess, -np.inf, CLIP)
    if parameters[IS_PERIODIC] and excess > 2:  # Three tests share one budget of false alerts.
        excess = 2 + _RESIDUAL_SLOPE * (excess - 2)
    report[RESIDUAL_ANOMALY], series[now, VOLUME] = excess, volume
    series[now, RESIDUAL_SCORE] = clip_value(residual_score, -MAX_TOTAL, MAX_TOTAL)

    # The median scores follow the expected volume or, without a period, their last deviation.
    gain, scale = clip_value(parameters[SCORE_AUTOCORRELATION], 0.0, 1.0), 1.0
    if parameters[IS_PERIODIC] and 0 < report[MEDIAN_VOLUME] < np.inf:
        scale = (report[EXPECTED_VOLUME] / report[MEDIAN_VOLUME]) ** 2.0
    last, variance, covariance = (position - 1) % length, 1e-300, 0.0
    for r in range(len(scores)):
        j = FIRST_SCORE + r
        previous = np.float64(series[last, j]) if abs(series[last, j]) < np.inf else 0.0
        median = (medians[LOWER, j] + medians[UPPER, j]) / 2
        median = median if abs(median) < np.inf else previous
        deviation = 0.0 if parameters[IS_PERIODIC] else previous - median
        report[len(report) - len(scores) + r] = scale * (median + gain * deviation)
        series[now, j] = scores[r] if is_observed else median + gain * deviation
        variance += deviation**2.0 + (scores[r] - median) ** 2.0
        covariance += 2 * deviation * (scores[r] - median)
    if is_observed and variance < np.inf:  # Normalised terms bound the effect of an outlier.
        step = covariance / variance - parameters[SCORE_AUTOCORRELATION]
        rate = clip_value(1 / (parameters[SCORED_COUNT] + 1), 1 / VARIANCE_MEMORY, 1.0)
        parameters[SCORE_AUTOCORRELATION] += rate * step


@compile_kernel
def initialize_variances(parameters: HostArray, totals: HostArray, medians: HostArray) -> None:
    """Divide the errors of the first slice equally between the two variance components."""
    error, size, count = 0.0, 0.0, 0
    volume = clip_value(totals[0], 0.0, medians[LOWER, 0])
    for j in range(len(totals)):
        if 0 < totals[j] + medians[LOWER, j] < np.inf:
            error += clip_value((totals[j] - medians[LOWER, j]) ** 2.0, 0.0, volume**2.0)
            size, count = size + clip_value(totals[j], 0.0, medians[LOWER, j]) ** 2.0, count + 1
    base = (error + MIN_VARIANCE * size) / count / 2
    relative = clip_value(error / size / 2, MIN_VARIANCE, 1.0)
    parameters[MEAN_VOLUME], parameters[SCORED_COUNT] = volume, 1e-9
    parameters[VOLUME_BASE_VARIANCE] = parameters[ROW_BASE_VARIANCE] = base
    parameters[VOLUME_RELATIVE_VARIANCE] = clip_value(relative, 0.0, 0.01)
    for j in range(len(totals)):
        parameters[ROW_STATE + j] = relative


@compile_kernel
def observe_rows(
    parameters: HostArray,
    ratios: HostArray,
    position: int,
    totals: HostArray,
    medians: HostArray,
    volume_score: float,
    report: HostArray,
) -> float:
    """Learn the rows, and return the larger of their score and ``volume_score``; 1 alerts."""
    width, count, volume = len(totals), parameters[SCORED_COUNT], totals[0]
    oldest, latest = position % len(ratios), (position + len(ratios) // 2) % len(ratios)
    if volume == np.inf or not count:
        for j in range(1, width):
            ratios[oldest, j] = clip_value(
                1.0, np.float64(ratios[latest, j]), np.float64(ratios[oldest, j])
            )
        return 0.0
    variances, levels = parameters[ROW_STATE : ROW_STATE + width], parameters[ROW_STATE + width :]
    base, median = (
        parameters[ROW_BASE_VARIANCE] + 1e-300,
        (medians[LOWER, 0] + medians[UPPER, 0]) / 2,
    )
    gain, offset = volume / median if median else 1.0, math.sqrt(base)
    forecast_gain = report[EXPECTED_VOLUME] / volume if volume else 0.0
    deviations = report[DEVIATIONS:]
    silence_weight = parameters[SILENCE_WEIGHT] if median > 0.8 * parameters[MEAN_VOLUME] else 1.0
    for j in range(1, width):
        is_known = totals[j] + medians[UPPER, j] < np.inf
        observed = totals[j] if is_known else 0.0
        lower, upper = (medians[LOWER, j], medians[UPPER, j]) if is_known else (0.0, 0.0)
        middle, variance = gain * (lower + upper) / 2, variances[j]
        ratio = clip_value(1.0, np.float64(ratios[latest, j]), np.float64(ratios[oldest, j]))
        shift = (ratio - 1) * (middle + offset)
        shift = shift if shift * shift > 4 * (base + variance * middle * middle) else 0.0
        expected = clip_value(middle + shift, 0.0, np.inf) * (1 + levels[j])
        # Relative noise cannot take a total near zero, so such a fall counts up to twice as much.
        size = clip_value(expected / 2 + observed, 0.0, expected)
        noise = math.sqrt(base + variance * size * size)
        inverse, error = 1 / noise, observed - expected
        # Any value from the expectation to the median is ordinary, since a change may have ended.
        excess = clip_value(
            0.0, clip_value(0.0, error, observed - gain * lower), observed - gain * upper
        )
        row_score = inverse * excess * (_RISE_WEIGHT if excess > 0 else -1.0)
        z_score = inverse * (error if abs(error) < CLIP * noise else excess)
        share = 1 + 1e-9 - base * inverse * inverse
        medians[_SCORE, j], medians[_SQUARE, j] = row_score, z_score * z_score
        medians[_WEIGHTED_SCORE, j] = row_score * (
            silence_weight if 4 * observed < expected else 1.0
        )
        medians[_SHARE, j] = share if observed + expected else 0.0
        medians[_RELATIVE_ERROR, j] = (
            clip_value(z_score, -CLIP, CLIP) * noise * expected / (expected**2.0 + base)
        )
        ratios[oldest, j] = clip_value((observed + offset) / (middle + offset), 0.0, MAX_TOTAL)
        deviations[j] = observed - (expected * forecast_gain if volume else (lower + upper) / 2)
    row_score, weighted_score, tail = 0.0, 0.0, clip_value(parameters[ROW_QUANTILE], CLIP, np.inf)
    for j in range(1, width):
        row_score = sort_pair(medians[_SCORE, j], row_score)[1]
        weighted_score = sort_pair(medians[_WEIGHTED_SCORE, j], weighted_score)[1]
    limit = clip_value(_TAIL_RATIO * tail, ALERT_THRESHOLD + 0.7 * math.log(width), np.inf)
    score = clip_value(weighted_score / limit * count / (count + 16), volume_score, np.inf)
    if not volume + median:
        return score
    is_marginal = row_score < limit < weighted_score and volume_score < 1
    silence_weight = parameters[SILENCE_WEIGHT] * (1 - 0.1 * (is_marginal - 0.002))
    parameters[SILENCE_WEIGHT] = clip_value(silence_weight, 1.0, MAX_SILENCE_WEIGHT)
    # The levels follow the errors, and the two variance components take a Fisher scoring step.
    rate, gradient, information = compute_learning_rate(count, score > 1), 0.0, 1.0
    for j in range(1, width):
        square, share = medians[_SQUARE, j], medians[_SHARE, j]
        weight = 1.0 if share else 0.0
        step = weight * (share + 0.2) / 1.2 * (clip_value(square, 0.0, CLIP**2.0) - 1)
        variances[j] = clip_value(variances[j] * (1 + rate * step), MIN_VARIANCE, np.inf)
        level = levels[j] * (1 - _LEVEL_GAIN / 8) + _LEVEL_GAIN * medians[_RELATIVE_ERROR, j]
        levels[j] = clip_value(level, -0.5, 1.0)
        # Sparse counts have rare, large errors, which a tight clip would remove.
        gradient += weight * (1 - share) * (clip_value(square, 0.0, tail * tail) - 1)
        information += weight * (1 - share)
    base *= 1 + 1.8 * rate * gradient / information
    parameters[ROW_BASE_VARIANCE] = clip_value(base, 1e-12 * parameters[MEAN_VOLUME] ** 2.0, np.inf)
    step = (0.95 if row_score > tail else -0.05) * clip_value(8 * rate, 0.0, 0.1)
    parameters[ROW_QUANTILE], parameters[SCORED_COUNT] = tail * (1 + step), count + 1
    return score
