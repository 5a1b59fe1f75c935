"""Compiled loops of the loss pass."""
