"""The base class of hand-written forward and backward passes."""

from typing import Any

import torch


class Function(torch.autograd.Function):
    """An autograd function whose `apply` calls torch's C++ directly.

    torch's own `apply` first prepares the arguments for torch.func, in Python, which takes as long as a small matmul.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.apply = super(torch.autograd.Function, cls).apply  # type: ignore[method-assign]
