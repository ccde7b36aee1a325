"""`megalm demo` (pretraining) and `megalm demo-rlhf`."""
