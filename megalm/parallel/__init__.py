"""Process groups, differentiable collectives, sharded layers and gradient sinks."""
