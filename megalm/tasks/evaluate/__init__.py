"""Benchmarks: `megalm eval`, and the same scores at each evaluation of a training run."""
