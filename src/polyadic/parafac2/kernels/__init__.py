"""Compiled loops of PARAFAC2."""
