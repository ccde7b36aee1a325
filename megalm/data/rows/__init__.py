"""Fine-tuning data: rows, encoded by a task and cached."""
