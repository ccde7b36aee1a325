"""Checks a layout against one process."""
