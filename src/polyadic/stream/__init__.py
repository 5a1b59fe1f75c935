"""Trackers: one driver (`tracker.py`), and the algorithms that it holds."""
