"""Loops that Numba compiles. Importing one loads Numba, so code that can do without waits."""
