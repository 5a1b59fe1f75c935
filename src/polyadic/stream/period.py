"""The period of a multivariate series, from its variogram.

``D(lag)`` is the mean squared difference of values ``lag`` apart. As in YIN (de Cheveigné and
Kawahara 2002), a period is a minimum of ``D`` far below its mean over the shorter lags. White
noise, trends and random walks have no such minimum.
"""

from collections.abc import Sequence

import numpy as np

from polyadic.kernels.arrays import HostArray

#: The largest ``D(period)``, relative to its mean over the shorter lags. Tuned, like the week's,
#: on NYC taxi trips, on Poisson streams, and on random walks and autoregressive noise.
_MAX_RATIO = 0.6
#: The same limit after twelve cycles. Tuned on Minneapolis police stops and on random walks.
_WEAK_RATIO = 0.8
#: A week must lower ``D`` to this fraction of that of whole days, and another multiple to that.
_WEEK_RATIO, _MULTIPLE_RATIO = 0.9, 0.6
#: A week must lower the distance between the shapes of days to this fraction. Tuned on Oslo bikes.
_SHAPE_RATIO = 0.4
#: The margin for sampling error, in units of ``1 / sqrt(number of pairs)``.
_MARGIN = 3.0


def find_period(series: HostArray, hints: Sequence[int] = ()) -> tuple[int, int] | None:
    """Return the period of the columns of ``series`` and a shorter cycle within it, or None.

    Non-finite values are missing. ``hints`` are lags, such as a day, that need less evidence.
    """
    count, variograms = len(series), _compute_variograms(series)
    if variograms is None:
        return None
    lags = np.arange(1, variograms.shape[1])
    # The geometric mean lets a period in a few of the columns count.
    ratios = np.exp(
        np.log(variograms[:, 1:] * lags / variograms[:, 1:].cumsum(axis=1)).mean(axis=0)
    )
    evidence = -np.log(ratios) * np.sqrt(count - lags)
    is_period = (ratios < _MAX_RATIO) & (evidence > 1.5 * _MARGIN) & (lags <= count // 3)
    if not is_period.any():  # A weak cycle, as in small counts, must have repeated more often.
        is_period = (ratios < _WEAK_RATIO) & (evidence > 1.5 * _MARGIN) & (lags <= count // 12)
    hinted = [lag for lag in hints if 1 < lag <= 0.6 * count and lag <= len(lags)]
    hinted = [lag for lag in hinted if ratios[lag - 1] < 0.8 and evidence[lag - 1] > _MARGIN / 2]
    if not (hinted or is_period.any()):
        return None
    logs = np.log(variograms).mean(axis=0)
    if is_period.any():
        # The first minimum that is nearly the deepest; its multiples locate it most precisely.
        is_deep = is_period & (ratios <= ratios[is_period].min() ** 0.4)
        run = np.split(lags[is_deep], 1 + np.flatnonzero(np.diff(lags[is_deep]) > 1))[0]
        multiples = np.arange(1, min(count // 2, len(lags)) // run[-1] + 1)
        cycle = int(run[logs[np.outer(run, multiples)].mean(axis=1).argmin()])
        # A minimum at the longest lag may lie beyond it, and one of chance does not repeat.
        is_period = (cycle < count // 3) & (
            ratios[min(2 * cycle, len(lags)) - 1] < 0.8 + 0.1 * (cycle <= count // 12)
        )
    if hinted and (not is_period.any() or cycle > 0.9 * hinted[0]):
        cycle = hinted[0]
    elif not is_period.any():
        return None
    period = cycle
    while (multiple := _find_multiple(logs, period, count, hints)) > 1:
        cycle, period = period if multiple == 7 else period * multiple, period * multiple
    if period % 7 and _has_weekly_shapes(series[:, 0], period):
        period *= 7
    return period, period // 7 if period % 7 == 0 and period > 7 * 3 else cycle


def _find_multiple(logs: HostArray, period: int, count: int, hints: Sequence[int]) -> int:
    """Return the first multiple of ``period`` at which ``log D`` is clearly lower, or else 1."""
    values = logs[period::period]
    for multiple in range(2, min(len(values), 12) + 1):
        lag = multiple * period
        is_likely = lag in hints or (multiple == 7 and period % 7 != 0)
        if lag > count * (0.6 if is_likely else 0.34):
            continue
        gain = values[: multiple - 1].mean() - values[multiple - 1]
        required = -np.log(_WEEK_RATIO if is_likely else _MULTIPLE_RATIO)
        is_lowest = multiple * period in hints or values[multiple - 1] <= values[:7].min() + 0.1
        if is_lowest and gain > max(
            required, (2 - is_likely) * _MARGIN / 1.5 / np.sqrt(count - lag)
        ):
            return multiple
    return 1


def _has_weekly_shapes(volumes: HostArray, day: int) -> bool:
    """Return whether days of ``day`` volumes, each divided by its mean, repeat after a week.

    This finds a week that changes in the level, such as those of the weather, would hide.
    """
    days = volumes[len(volumes) % day :].reshape(-1, day).astype(np.float64)
    if day < 12 or len(days) < 10:
        return False
    with np.errstate(invalid="ignore"):
        shapes = days / days.mean(axis=1, keepdims=True)
    distances = [((shapes[lag:] - shapes[:-lag]) ** 2).sum(axis=1) for lag in range(1, 8)]
    weekly, others = (d[np.isfinite(d)] for d in (distances[-1], np.concatenate(distances[:-1])))
    if len(weekly) < 3 or not len(others):
        return False
    # An outlier day has no effect beyond the 0.9 quantile.
    others = others.clip(max=np.sort(others)[len(others) * 9 // 10])
    return bool(weekly.mean() + 1e-9 < _SHAPE_RATIO * others.mean())


def _compute_variograms(series: HostArray) -> HostArray | None:
    """Return ``D`` of each column that varies, up to a lag of two thirds of its length."""
    is_observed, count = np.isfinite(series).all(axis=1), len(series)
    if (observed_count := int(is_observed.sum())) < 8:
        return None
    ordered = np.sort(series[is_observed].T.astype(np.float64))
    low, high = ordered[:, [observed_count // 20]], ordered[:, [-1 - observed_count // 20]]
    if not (varies := (high - low > 1e-5 * abs(high))[:, 0]).any():
        return None
    low, high = low[varies], high[varies]  # Winsorised, so that an outlier has no effect.
    values = (series.T[varies].clip(low, high) - low) / (high - low) * is_observed
    values -= values.sum(axis=1, keepdims=True) / observed_count * is_observed
    length, size = 2 * count // 3, 1 << int(1.67 * count).bit_length()
    power = abs(np.fft.rfft(values, size)) ** 2
    if (power.max(axis=1) < min(count / 8, 12) * power.mean(axis=1)).all():
        return None  # No peak stands out of white noise (Fisher's test).
    spectra = np.fft.rfft(np.concatenate([values**2, is_observed[None]]), size)
    products = np.concatenate(
        [(spectra[:-1] * spectra[-1].conj()).real - power, abs(spectra[-1:]) ** 2]
    )
    sums = np.fft.irfft(products, size)[:, : length + 1]
    variograms = np.where(sums[-1] > 3.5, sums[:-1] / sums[-1].clip(1), 0.1)
    return np.asarray(variograms.clip(1e-7))
