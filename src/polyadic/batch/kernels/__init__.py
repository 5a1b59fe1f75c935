"""Numba kernels of the batch layer."""
