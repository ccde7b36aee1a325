"""Checkpoints: atomic saving, loading into any layout, and Hugging Face import and export."""
