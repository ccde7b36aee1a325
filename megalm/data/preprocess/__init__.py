"""Turns text into .bin/.idx files."""
