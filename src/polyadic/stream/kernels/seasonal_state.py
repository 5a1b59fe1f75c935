"""The layout of the arrays of `polyadic.stream.season`, and the medians that its kernels share.

A *total* is the square root of the sum of ``|x|``: first over the slice (its *volume*), then over
each row of each mode. Ring buffers are indexed by the position in time, and infinity in them marks
a missing value.
"""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.arrays import allocate_empty
from polyadic.kernels.compiled.jit import compile_kernel

#: Indices into ``parameters``. Without a period, `PERIOD` and `CYCLE` hold a default lag.
(
    PERIOD,
    CYCLE,
    IS_PERIODIC,
    SCORED_COUNT,
    MEAN_VOLUME,
    VOLUME_BASE_VARIANCE,
    VOLUME_RELATIVE_VARIANCE,
    VOLUME_VARIANCE_RATIO,
    VOLUME_LIMIT,
    SHIFT_END,
    RECOVERY_END,
    ROW_BASE_VARIANCE,
    ROW_QUANTILE,
    SILENCE_WEIGHT,
    SCORE_AUTOCORRELATION,
    SEASONAL_REGRESSION,
) = range(16)
#: A regression has 3 weights and their 3 x 3 covariance. The relative variance of each total
#: starts at `ROW_STATE`, and the level of each follows.
LEVEL_REGRESSION, ROW_STATE = SEASONAL_REGRESSION + 12, SEASONAL_REGRESSION + 24
#: The columns of ``series``; the scores follow.
VOLUME, RESIDUAL_SCORE, DEVIATION, SLOW_LEVEL, MEDIUM_LEVEL, FAST_LEVEL, IS_ALERT, FIRST_SCORE = (
    range(8)
)
#: Indices into a report. The deviation of each total starts at `DEVIATIONS`; then come the
#: expected scores.
EXPECTED_VOLUME, MEDIAN_VOLUME, VOLUME_SHIFT, RESIDUAL_ANOMALY, TOTAL_ANOMALY, DEVIATIONS = range(6)
#: The rows of the result of `compute_medians`.
LOWER, UPPER, FIRST_SAMPLE = range(3)
#: An anomaly score above this raises an alert.
ALERT_THRESHOLD = 5.0
#: The number of earlier periods whose median is expected.
PERIOD_COUNT = 5
#: The memory of the variances, in slices. Tuned on NYC taxi trips.
VARIANCE_MEMORY = 256
#: The noise of a total is at least 0.25%, so a change in volume below 2.5% never alerts.
MIN_VARIANCE = 0.0025**2
#: Errors are clipped at this many standard deviations before they are learned.
CLIP = 3.0
MAX_TOTAL = 1e30


@compile_kernel
def sort_pair(first: float, second: float) -> tuple[float, float]:
    return (first if first < second else second), (second if first < second else first)


@compile_kernel
def clip_value(value: float, first: float, second: float) -> float:
    """Return the median of three values."""
    low, high = sort_pair(first, second)
    return low if value < low else high if value > high else value


@compile_kernel
def compute_learning_rate(count: float, is_alert: bool) -> float:
    """Return the weight of a new error in a variance that has learned ``count`` errors."""
    return clip_value(2 / (count + 4), 1 / VARIANCE_MEMORY, 1.0) * (0.25 if is_alert else 1.0)


@compile_kernel
def compute_medians(ring: HostArray, position: int, lag: int, width: int) -> HostArray:
    """Return the lower and upper median of ``width`` columns, over the last multiples of ``lag``.

    The samples of each column follow in the other rows, latest first.
    """
    rows = allocate_empty((FIRST_SAMPLE + PERIOD_COUNT, width))
    for k in range(PERIOD_COUNT):
        index = (position - (k + 1) * lag) % len(ring)
        padding = np.inf if (k + 1) * lag > len(ring) else 0.0
        for j in range(width):
            rows[FIRST_SAMPLE + k, j] = ring[index, j] + padding
    for j in range(width):  # A sorting network; missing values come last.
        a, b = sort_pair(rows[2, j], rows[3, j])
        d, e = sort_pair(rows[5, j], rows[6, j])
        c, e = sort_pair(rows[4, j], e)
        c, d = sort_pair(c, d)
        a, d = sort_pair(a, d)
        a, c = sort_pair(a, c)
        b, e = sort_pair(b, e)
        b, d = sort_pair(b, d)
        b, c = sort_pair(b, c)
        rows[LOWER, j] = c if e < np.inf else b if c < np.inf else a
        rows[UPPER, j] = c if d < np.inf else b if b < np.inf else a
    return rows
