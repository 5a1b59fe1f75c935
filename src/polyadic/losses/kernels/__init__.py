"""Compiled elementwise loops of the losses."""
