"""Optimizer back ends and the loss scale."""
