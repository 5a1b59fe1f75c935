"""Batch fits: the problem, its execution plan, the solver and the search over starts."""
