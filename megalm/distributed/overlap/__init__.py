"""The passes of tensor-parallel linear layers, whose collectives overlap their matmuls."""
