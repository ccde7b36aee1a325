"""From raw text to micro-batches."""
