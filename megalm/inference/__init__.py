"""Forward passes without training: generation and scoring."""
