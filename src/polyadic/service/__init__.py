"""Tracking of a file, pipe or directory, with checkpoints and restarts."""
