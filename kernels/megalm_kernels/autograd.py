"""Takes torch's Python wrappers off hand-written forward and backward passes."""

from typing import Any, TypeVar

import torch

FunctionT = TypeVar("FunctionT", bound=type[torch.autograd.Function])


def direct(function: FunctionT) -> FunctionT:
    """Has torch's C++ call an autograd function's passes directly.

    The wrappers prepare for torch.func's transforms, which megalm does not use, and take as long as a small matmul.
    """
    private: Any = function
    private.apply = super(torch.autograd.Function, private).apply
    private._backward_cls.apply = function.backward
    return function
