"""Rewards: the user's functions and a reward model, weighted and added up."""
