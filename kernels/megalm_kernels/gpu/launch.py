"""What every Triton operation needs around its kernel: layout, launch, autograd and torch.compile."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megalm_kernels.autograd import direct


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


@functools.cache
def processors(device: torch.device) -> int:
    """A GPU's streaming multiprocessors, or 1 in Triton's interpreter."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def contiguous_like(x: Tensor) -> Tensor:
    """An empty contiguous tensor. `new_empty` takes the host twice as long if it is given a shape as one argument."""
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def unit_stride(x: Tensor) -> Tensor:
    """`x` with a last stride of 1, which the kernels' vector loads need. The other strides may be anything."""
    return x if x.stride(-1) == 1 else x.contiguous()


def as_rows(x: Tensor) -> Tensor:
    return unit_stride(x if x.dim() == 2 else x.reshape(-1, x.shape[-1]))


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run a kernel on the device of its first argument, unless the grid is empty."""
    if 0 in grid:
        return
    if args[0].is_cuda and args[0].get_device() != torch.cuda.current_device():
        with torch.cuda.device(args[0].device):
            kernel.run(*args, grid=grid, warmup=False, **constants)
    else:
        kernel.run(*args, grid=grid, warmup=False, **constants)


def operator(
    fake: Callable[..., Any], save: Callable[..., None] | None = None, backward: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function that launches kernels traceable and, given `save` and `backward`, differentiable.

    torch.compile sees a custom operator whose outputs are shaped by `fake`. Eager calls bypass the dispatcher,
    whose Python layers can take longer than the kernel.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        traced = torch.library.custom_op(f"megalm::{function.__name__.lstrip('_')}", function, mutates_args=())
        traced.register_fake(fake)
        eager = function
        if save is not None and backward is not None:
            traced.register_autograd(backward, setup_context=save)

            def forward(ctx: Any, *inputs: Any) -> Any:
                output = function(*inputs)
                save(ctx, inputs, output)
                return output

            methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
            node: Any = type(function.__name__, (torch.autograd.Function,), methods)
            eager = direct(node).apply

        def call(*inputs: Any) -> Any:
            return traced(*inputs) if torch.compiler.is_compiling() else eager(*inputs)

        return call

    return decorate
