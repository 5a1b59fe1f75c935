"""The forecast of a slice's shape, ``x / sum|x|``, from the profiles of its phase.

A *profile* holds the mean shape at one phase of a week, and the *innovation*: the error of that
mean for the latest slice. Its *siblings* are the profiles at the same phase of each day. The
forecast is the mean plus a linear combination of these predictors:

- the innovations of a week earlier, of a day earlier, and of the days in between;
- the difference to the siblings, of which the similar ones have the most weight.

Ridge regression on a sample of the latest slices gives the weights. So the forecast follows a
timetable that repeats exactly, and averages the noise of counts.
"""

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.stream.kernels.profiles import FOOTER_LENGTH, WEIGHT

# These constants were tuned on NYC taxis, Hangzhou's metro, Oslo's bikes and New York flights.
#: The slices per sample of the regression in the first three weeks and after them, or more if
#: slices are large; and the weight that remains per sample.
SAMPLE_INTERVALS, _SAMPLE_DECAY = (11, 17), 0.95
#: The weights before the first sample, and the penalty on a deviation from them.
_PRIOR_WEIGHTS, _PENALTY = np.array([0.0, 0.1, 0.1, 0.8]), 0.3
#: The ratio of squared distances to the siblings at which a first slice is discarded.
_HOLIDAY_RATIO = 2.0


def create_moments() -> HostArray:
    """Return the products of the predictors and the target, summed over no sample."""
    return np.zeros((len(_PRIOR_WEIGHTS), len(_PRIOR_WEIGHTS) + 1))


def split_profiles(profiles: list[HostArray]) -> tuple[HostArray, HostArray]:
    """Return the cells of ``profiles`` as (profile, mean or innovation, cell), and the footers."""
    table = np.array(profiles)
    return table[:, :-FOOTER_LENGTH].reshape(len(table), 2, -1), table[:, -FOOTER_LENGTH:]


def join_profiles(cells: HostArray, footers: HostArray) -> list[HostArray]:
    """Invert `split_profiles`."""
    return [
        np.concatenate([c.ravel(), f], dtype=np.float32)
        for c, f in zip(cells, footers, strict=True)
    ]


def predict_shape(siblings: list[HostArray], moments: HostArray) -> HostArray | None:
    """Return the expected shape at the phase of ``siblings[0]``; None if no sibling has one."""
    cells, footers = split_profiles(siblings)
    if not (weights := footers[:, WEIGHT]).any():
        return None
    if not weights[0]:
        return np.asarray(np.average(cells[:, 0].astype(float), 0, weights))
    gram = moments[:, :-1] + _PENALTY * np.eye(len(moments))
    coefficients = np.linalg.solve(gram, moments[:, -1] + _PENALTY * _PRIOR_WEIGHTS)
    shape = cells[0, 0] + coefficients @ _compute_predictors(cells, weights)
    return np.asarray(shape.clip(0) if cells[:, 0].min() >= 0 else shape)


def add_sample(
    moments: HostArray, siblings: list[HostArray], profile: HostArray, weight: float
) -> HostArray:
    """Return ``moments`` with the slice that turned ``siblings[0]`` into ``profile``."""
    cells, footers = split_profiles([*siblings, profile])
    rows = np.concatenate([_compute_predictors(cells[:-1], footers[:-1, WEIGHT]), cells[-1:, 1]])
    products = rows @ rows.T
    # A sample is normalised by its own size, so that an outlier has no more weight than others.
    size = products[-1, -1] + products.trace() / len(products)
    return _SAMPLE_DECAY * moments + products[:-1] * (weight / size) if size > 1e-30 else moments


def revise_first_sample(siblings: list[HostArray], profile: HostArray) -> HostArray:
    """Return ``profile`` without its first slice, if only its second one resembles a sibling.

    The first was then a holiday, which raised no alert because nothing was expected yet.
    """
    cells, footers = split_profiles(siblings)
    size, others = cells.shape[2], cells[1:, 0][footers[1:, WEIGHT] > 0]
    shapes = cells[0, 0], cells[0, 0] + profile[size : 2 * size]
    first, second = (np.vecdot(others - x, others - x).min(initial=np.inf) for x in shapes)
    if first <= _HOLIDAY_RATIO * second:
        return profile
    return np.concatenate([shapes[1], np.zeros(size), footers[0]], dtype=np.float32)


def _compute_predictors(cells: HostArray, weights: HostArray) -> HostArray:
    """Return the predictors, given the siblings from a week earlier to a day earlier."""
    differences = cells[:, 0] - cells[0, 0]
    similarities = np.sign(weights) / (np.vecdot(differences, differences) + 1e-30)
    similarities[0] = similarities[1:].max(initial=1e-30)  # The weight of the profile itself.
    predictors = np.empty((4, cells.shape[2]), np.float32)
    predictors[0], predictors[1] = cells[0, 1], cells[-1, 1]
    predictors[2] = cells[1:-1, 1].sum(axis=0) / 3
    predictors[3] = similarities / similarities.sum() @ differences
    return predictors
