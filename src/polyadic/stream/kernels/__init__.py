"""Numba kernels of the stream layer."""
