"""Choosing a rank, and judging a model."""
