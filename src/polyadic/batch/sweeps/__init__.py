"""Implementations of the Sweeper protocol."""
