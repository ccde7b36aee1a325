"""The model: its torch-free spec, its modules, and a file for each family."""
