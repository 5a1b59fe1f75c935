"""Elementwise losses, which compare a cell of the data with the same cell of a model."""
