"""Objectives: each supplies examples and a loss."""
