"""Runs any task on any layout: the schedule runner, the step and the loop."""
