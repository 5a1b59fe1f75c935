"""Planted counts, binary data and outliers, and a user-defined loss."""

import numpy as np
import scipy.special
from planted import create_planted, reconstruct_tensor

import polyadic as pa


class Gamma(pa.Loss):
    """A negative log-likelihood without its constant, which is not defined at zero."""

    is_nonnegative = True

    def compute_value(self, data, model):
        return data / model + np.log(model / data**2)

    def compute_gradient(self, data, model):
        return (model - data) / model**2


def create_counts(shape=(20, 18, 16), rank=3, scale=1.0, seed=0):
    rng = np.random.default_rng(seed)
    factors = [rng.gamma(0.6, size=(size, rank)) for size in shape]
    return rng.poisson(scale * reconstruct_tensor(factors)).astype(float), factors


def create_binary(shape=(24, 22, 20)):
    logits, factors = create_planted(shape, 2)
    probabilities = scipy.special.expit(2 * logits)
    return np.random.default_rng(1).random(shape) < probabilities, probabilities, factors


def add_spikes(X, size):
    rng = np.random.default_rng(2)
    return X + size * abs(X).max() * (rng.random(X.shape) < 0.05) * rng.choice([-1, 1], X.shape)
