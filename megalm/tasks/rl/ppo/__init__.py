"""`megalm ppo`: proximal policy optimisation against a reward model or a reward function."""
