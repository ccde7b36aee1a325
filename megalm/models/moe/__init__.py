"""Mixtures of experts: the spec of a sparse feed-forward block, its module, and its router."""
