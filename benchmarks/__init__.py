"""Polyadic beside its peers, in one run: ``python -m benchmarks [TOPIC [CASE ...]]``."""
