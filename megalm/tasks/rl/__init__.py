"""Reinforcement learning: rollouts, rewards and the algorithms that use them."""
