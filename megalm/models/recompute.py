"""Ways to keep less for the backward pass."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


def checkpoint_activations(function: Callable[..., Tensor], hidden: Tensor, *rest: Any) -> Tensor:
    """Keeps only `hidden`. A function that draws random numbers must seed them itself."""
    if not torch.is_grad_enabled():
        return function(hidden, *rest)
    return checkpoint(function, hidden, *rest, use_reentrant=False, preserve_rng_state=False)


def in_tiles(function: Callable[[Tensor], Tensor], hidden: Tensor, tiles: int) -> Tensor:
    """For a function of each token alone: only one tile's intermediate values exist at a time."""
    if tiles == 1:
        return function(hidden)
    return torch.cat([checkpoint_activations(function, tile) for tile in hidden.tensor_split(tiles)])


def rebuilt(value: Tensor, rebuild: Callable[[], Tensor], enabled: bool) -> AbstractContextManager[Any]:
    """Whatever would keep `value` inside this block calls `rebuild` for it in the backward pass."""
    if not enabled:
        return nullcontext()
    dropped = weakref.ref(value)

    def pack(tensor: Tensor) -> Tensor | None:
        if tensor is dropped():
            return None
        return tensor if tensor.is_leaf else tensor.detach()  # An output that kept itself would never be freed.

    def unpack(tensor: Tensor | None) -> Tensor:
        with torch.no_grad():
            return rebuild() if tensor is None else tensor

    return saved_tensors_hooks(pack, unpack)


def on_host(enabled: bool) -> AbstractContextManager[Any]:
    """Whatever is kept inside this block waits in host memory. The copies queue on the device's stream: no sync."""
    if not enabled:
        return nullcontext()

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        return host.copy_(tensor.detach(), non_blocking=True), tensor.device

    return saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1], non_blocking=True))
