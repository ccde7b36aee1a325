"""Estimates memory and step time, and searches the layouts. Only `measure` needs torch."""
