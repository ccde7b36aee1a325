"""The decoder and its head."""
