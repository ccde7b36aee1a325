"""Activation checkpointing: full, selective, and in tiles of the sequence."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


def checkpoint_activations(function: Callable[..., Tensor], hidden: Tensor, *rest: Any) -> Tensor:
    """Saves only `hidden`, and reruns `function` in the backward pass. The function must seed its own dropout."""
    if not torch.is_grad_enabled():
        return function(hidden, *rest)
    return checkpoint(function, hidden, *rest, use_reentrant=False, preserve_rng_state=False)


def in_tiles(function: Callable[..., Tensor], hidden: Tensor, tiles: int, *per_token: Tensor) -> Tensor:
    """Applies a per-token function one tile of tokens at a time, so that only one tile's activations exist at once.

    `per_token` are further arguments, whose last dimension is the tokens.
    """
    if tiles == 1:
        return function(hidden, *per_token)
    parts = zip(hidden.tensor_split(tiles), *(tensor.tensor_split(tiles, -1) for tensor in per_token), strict=True)
    return torch.cat([checkpoint_activations(function, *part) for part in parts])


def recompute_in_backward(value: Tensor, recompute: Callable[[], Tensor], enabled: bool) -> AbstractContextManager[Any]:
    """Operations inside this block do not save `value`: their backward pass calls `recompute` for it."""
    if not enabled:
        return nullcontext()
    dropped = weakref.ref(value)

    def pack(tensor: Tensor) -> Tensor | None:
        if tensor is dropped():
            return None
        return tensor if tensor.is_leaf else tensor.detach()  # An output that saved itself would never be freed.

    def unpack(tensor: Tensor | None) -> Tensor:
        with torch.no_grad():
            return recompute() if tensor is None else tensor

    return saved_tensors_hooks(pack, unpack)
