"""Muon on sharded matrices: each is gathered on one rank, orthogonalised there, and sent back."""
