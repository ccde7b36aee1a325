"""Slurm: sbatch files and requeueing."""
