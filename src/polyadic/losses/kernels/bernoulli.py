"""The compiled terms of the Bernoulli loss. NumPy's float64 exp and log1p are scalar on AVX2."""

import math

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel

#: The Taylor coefficients of ``exp(x)`` and of ``2 artanh(x) / x`` in ``x^2``, highest first.
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(12, -1, -1))
_ARTANH_SERIES = tuple(2 / k for k in range(29, 0, -2))
#: Adding this rounds to an integer, and leaves ``1023 +`` that integer in the low bits.
_ROUNDING_SHIFT = 1.5 * 2**52 + 1023
_LOG_2 = math.log(2)


@compile_kernel
def compute_bernoulli_terms(data: HostArray, model: HostArray) -> HostArray:
    """Return the three rows of `Bernoulli.compute_terms`, to a relative error of 1e-14."""
    terms = np.empty((3, len(model)))
    values, gradient, curvature = terms[0], terms[1], terms[2]
    for i in range(len(model)):  # exp(-|model|) = 2^k exp(remainder)
        exponent = -min(abs(model[i]), 60.0)
        bits = np.float64(exponent / _LOG_2 + _ROUNDING_SHIFT).view(np.int64)
        remainder = exponent - _LOG_2 * np.int32(np.int32(bits & 2047) - 1023)
        series = 0.0
        for coefficient in _EXP_SERIES:
            series = series * remainder + coefficient
        values[i] = series * np.int64(bits << 52).view(np.float64)
    for i in range(len(model)):
        odds, sign = values[i], 1 - 2 * data[i]
        margin, reciprocal = sign * model[i], 1 / ((1 + odds) * (2 + odds))
        t, series = odds * (1 + odds) * reciprocal, 0.0
        for coefficient in _ARTANH_SERIES:
            series = series * (t * t) + coefficient
        values[i] = t * series + (0.0 if margin <= 0 else margin)
        complement = (2 + odds) * reciprocal
        error = complement * (1.0 if margin > 0 else odds)
        gradient[i] = sign * error
        curvature[i] = max(odds * complement * complement, error / (2 + abs(margin)))
    return terms
