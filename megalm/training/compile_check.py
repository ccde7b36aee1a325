"""Checks, when a run starts, that a compiled backward pass really adds its weight gradient to `main_grad`.

That write is a side effect, which a compiler that dropped it would turn into a model that silently does not train.
"""

from functools import partial

import torch

from megalm.distributed.host import host_all_reduce
from megalm.distributed.main_grad import MainGrad, WeightGradStore
from megalm.distributed.mesh import Mesh
from megalm.distributed.overlap.passes import Passes
from megalm.distributed.tensor_parallel import LinearFunction
from megalm.models.recompute import checkpoint_activations
from megalm_kernels.probes import cause_of

SIZE = 16


def main_grad_notices(mesh: Mesh, dtype: torch.dtype, checkpointed: bool) -> list[str]:
    """A notice if compiled layers must leave their weight gradients to autograd. All ranks must call this."""
    try:
        failure = None if _accumulates(mesh.device, dtype, checkpointed) else "the gradient is wrong"
    except Exception as error:  # The compiler's stages share no exception class.
        failure = cause_of(error)
    if not host_all_reduce(failure is not None, mesh.host):
        return []
    return [
        f"Compiled layers add weight gradients in a pass of their own: fusing failed ({failure or 'on another rank'})."
    ]


@torch.enable_grad()
def _accumulates(device: torch.device, dtype: torch.dtype, checkpointed: bool) -> bool:
    inputs, weight = (torch.ones(SIZE, SIZE, dtype=dtype, device=device, requires_grad=True) for _ in range(2))
    bucket = torch.zeros(2, SIZE, SIZE, dtype=torch.float32, device=device)
    passes = Passes(MainGrad(bucket[1].data, WeightGradStore()))
    linear = torch.compile(lambda inputs: LinearFunction.apply(inputs, weight, None, passes), fullgraph=True)
    forward = partial(checkpoint_activations, linear) if checkpointed else linear
    for _ in range(2):
        forward(inputs).backward(torch.ones_like(inputs))
    return bool((bucket[0] == 0).all() and (bucket[1] == 2 * SIZE).all())
