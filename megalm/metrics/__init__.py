"""Where a run's metrics go: the console, a JSONL file, TensorBoard, Weights & Biases and plots."""
