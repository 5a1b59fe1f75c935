"""Numba kernels of the denoising layer."""
