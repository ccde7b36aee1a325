"""`megalm reward`: trains a reward model."""
