"""Trains any task on any layout: the run, the trainer, the step and the callbacks."""
