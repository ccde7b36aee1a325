"""Reads rows from users' files: JSON, CSV, Parquet and plain text, compressed or not."""
