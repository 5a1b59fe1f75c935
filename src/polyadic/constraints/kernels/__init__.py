"""Numba kernels of the constraints layer."""
