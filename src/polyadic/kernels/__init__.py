"""Contractions, small solves and compiled loops on plain arrays."""
