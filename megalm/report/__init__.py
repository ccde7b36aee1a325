"""What a run tells its user: console, JSONL, TensorBoard and plots."""
