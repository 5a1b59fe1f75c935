"""The kernel that joins the stages of an update, since each call from Python takes 1 to 2 us."""

from typing import Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.arrays import allocate_empty, allocate_zeros
from polyadic.kernels.compiled.jit import compile_kernel
from polyadic.stream.kernels.anomaly import is_outlier, score_anomalies
from polyadic.stream.kernels.missing import fill_missing, solve_observed
from polyadic.stream.kernels.monitor import observe_slice
from polyadic.stream.kernels.online_cp import update_normal_equations
from polyadic.stream.kernels.slices import (
    ANOMALY,
    SQUARED_NORM,
    choose_unfolding,
    project_slices,
    write_grams,
)
from polyadic.stream.kernels.totals import compute_totals, discard_uncovered_totals

#: The results of `update_slice` in place of a slice count, when it has changed nothing.
NOT_FINITE, OUTLIER = -2.0, -1.0


@compile_kernel
def update_slice(
    source: HostArray,
    copy: bool,
    factors: HostArray,
    shape: HostArray,
    input_shape: HostArray,
    grams: HostArray,
    detector: HostArray,
    variances: HostArray,
    parameters: HostArray,
    ring: HostArray,
    ratios: HostArray,
    series: HostArray,
    position: int,
    profile: HostArray,
    bin_sums: HostArray,
    rhs: HostArray | None,
    mode_grams: Any,
    forgetting: float,
    missing_mask: HostArray | None,
    prior: Any,
    ridge: float,
    scores: HostArray,
    statistics: HostArray,
) -> tuple[float, float, HostArray, HostArray, HostArray | None, HostArray | None]:
    """Run `project_slices`, `score_anomalies` and `observe_slice` on one real slice.

    With a ``missing_mask``, `solve_observed` comes first; with ``rhs``, `update_normal_equations`
    comes last. Numba compiles neither for None. Returns the detector's slice count, the anomaly
    score, the slice, the report, and any new profile and factors: each array costs 0.6 us.
    """
    rank, (_, height, width), coverage = grams.shape[1], choose_unfolding(shape), 1.0
    partials, cells = allocate_zeros(0 if rhs is None else rank * (height + width)), source
    if missing_mask is not None:
        if not grams[-1, 0, 0]:
            write_grams(factors, shape, grams)
        equations, norms = allocate_empty((1, rank, rank)), allocate_empty(1)
        solve_observed(source, factors, shape, grams[-1], prior, ridge, equations, scores, True)
        cells = allocate_empty(source.shape)
        fill_missing(source, factors, shape, scores, cells, norms)
    is_finite, data = project_slices(
        cells, copy, factors, shape, grams, scores, statistics, missing_mask is None, partials
    )
    if missing_mask is not None:
        statistics[0, SQUARED_NORM], is_finite = norms[0], is_finite and norms[0] > 0
        coverage = 1 - np.count_nonzero(missing_mask) / missing_mask.size
    count, report = OUTLIER if is_finite else NOT_FINITE, partials
    new_profile = new_factors = None
    if is_finite and not is_outlier(detector, statistics[0]):
        count = score_anomalies(
            detector, variances, data, factors, shape, scores, statistics, coverage
        )
        totals = compute_totals(data[0], input_shape, ring.shape[1])
        if missing_mask is not None:
            discard_uncovered_totals(totals, missing_mask[0], input_shape)
        report, blended = observe_slice(
            parameters, ring, ratios, series, position, profile, bin_sums,
            totals, data[0], scores[0], statistics[0],
        )  # fmt: skip
        new_profile = blended if len(profile) else None
        if rhs is not None:
            decay = forgetting if statistics[0, SQUARED_NORM] else 1.0
            new_factors = update_normal_equations(
                rhs, mode_grams, factors, shape, grams, partials, scores, scores,
                decay, True, forgetting < 1,
            )  # fmt: skip
    return count, statistics[0, ANOMALY], data, report, new_profile, new_factors
