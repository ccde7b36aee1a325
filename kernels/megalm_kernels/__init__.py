"""Fused operations for transformer training, each in a torch version and a Triton version."""
