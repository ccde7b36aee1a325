"""`megalm grpo`: group relative policy optimisation against reward functions or a reward model."""
