"""Atomic saves, resharding loads, and Hugging Face import and export."""
