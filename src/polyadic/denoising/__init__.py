"""Hyperspectral denoising."""
