"""The compiled part of `polyadic.stream.monitor`."""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.arrays import allocate_zeros
from polyadic.kernels.compiled.jit import compile_shared_kernel
from polyadic.stream.kernels.profiles import SAMPLE_COUNT, add_to_bin, blend_profile
from polyadic.stream.kernels.season import initialize_variances, observe_rows, observe_scores
from polyadic.stream.kernels.seasonal_state import (
    ALERT_THRESHOLD,
    CYCLE,
    DEVIATIONS,
    EXPECTED_VOLUME,
    FIRST_SAMPLE,
    IS_ALERT,
    LOWER,
    MAX_TOTAL,
    MEDIAN_VOLUME,
    PERIOD,
    RESIDUAL_ANOMALY,
    SCORED_COUNT,
    TOTAL_ANOMALY,
    UPPER,
    clip_value,
    compute_medians,
)
from polyadic.stream.kernels.slices import ANOMALY
from polyadic.stream.kernels.volume import observe_volume

_LARGE_CELL_COUNT = 1 << 15


@compile_shared_kernel
def observe_slice(
    parameters: HostArray,
    ring: HostArray,
    ratios: HostArray,
    series: HostArray,
    position: int,
    profile: HostArray,
    bin_sums: HostArray,
    totals: HostArray,
    cells: HostArray,
    scores: HostArray,
    statistics: HostArray,
) -> tuple[HostArray, HostArray]:
    """Complete the anomaly score of one slice, and return its report and its new profile.

    An empty ``profile`` or ``bin_sums`` is skipped.
    """
    report, total = allocate_zeros(DEVIATIONS + len(totals) + len(scores)), totals[0] ** 2.0
    volume = clip_value(totals[0], 0.0, MAX_TOTAL) if totals[0] < np.inf else np.inf
    medians, ratio = compute_medians(ring, position, int(parameters[PERIOD]), len(totals)), 0.0
    report[EXPECTED_VOLUME] = report[MEDIAN_VOLUME] = np.inf
    is_known = parameters[PERIOD] > parameters[CYCLE] and medians[FIRST_SAMPLE + 2, 0] < np.inf
    if medians[LOWER, 0] < np.inf:
        if not parameters[SCORED_COUNT] and 0 < volume < np.inf and medians[LOWER, 0]:
            initialize_variances(parameters, totals, medians)
        ratio = observe_volume(parameters, ring, ratios, series, position, volume, medians, report)
        ratio = observe_rows(parameters, ratios, position, totals, medians, ratio, report)
    # The median stands in for a missing total and, once a week is known, for an alert that the
    # previous week did not have. Other periods may yet turn out to be part of a week.
    index, last_week = position % len(ring), (position - int(parameters[PERIOD])) % len(series)
    is_ignored = is_known and ratio > 1 and not series[last_week, IS_ALERT]
    series[position % len(series), IS_ALERT] = ratio > 1
    for j in range(len(totals)):
        middle = (medians[LOWER, j] + medians[UPPER, j]) / 2
        is_stored = totals[j] < np.inf and not is_ignored
        ring[index, j] = clip_value(totals[j], 0.0, MAX_TOTAL) if is_stored else middle
    # Below the threshold the score falls steeply, so that it does not mask a weak burst; above
    # it, slowly, since the errors of totals have heavy tails.
    report[TOTAL_ANOMALY] = ALERT_THRESHOLD * (ratio**0.3 if ratio > 1 else 10 * ratio - 9)
    observe_scores(parameters, series, position, volume, scores, statistics[ANOMALY], report)
    statistics[ANOMALY] = clip_value(report[RESIDUAL_ANOMALY], report[TOTAL_ANOMALY], np.inf)
    # A large, mature profile learns from a third of the slices, spread by the golden ratio.
    is_due = len(profile) and (
        len(cells) < _LARGE_CELL_COUNT
        or profile[SAMPLE_COUNT] < 2.5
        or position * 0.618 % 1 < 1 / 3
    )
    if is_due and 0 < total < np.inf:
        profile = blend_profile(profile, cells, total, statistics[ANOMALY] > ALERT_THRESHOLD)
        if len(bin_sums):
            add_to_bin(bin_sums, cells, total)
    return report, profile
