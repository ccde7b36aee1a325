"""The Triton version of each operation. Importing a module here imports Triton."""
