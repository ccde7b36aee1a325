"""`megalm dpo`: direct preference optimization."""
