"""Runs users' own tasks and callbacks, which are written against `megalm/plugins/interface.py`."""
