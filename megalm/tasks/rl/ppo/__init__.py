"""`megalm ppo`."""
