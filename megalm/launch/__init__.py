"""Starts local ranks, or joins the ranks that an external launcher (torchrun, srun, ...) started."""
