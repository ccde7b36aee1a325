"""Tensor and sequence parallelism: the sharded layers and their collectives.

The stream is whole on every TP rank, or under sequence parallelism split among them along the tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from megalm.distributed.collectives import Pending, all_gather, all_reduce, reduce_scatter
from megalm.distributed.main_grad import MainGrad, ParameterProvider
from megalm.distributed.mesh import Mesh
from megalm_kernels import Kernels
from megalm_kernels.matmul import add_product, matmul


def all_gather_hidden(stream: Tensor, mesh: Mesh) -> Pending:
    """Every token's row."""
    return all_gather(stream, mesh.tp) if mesh.layout.sequence_parallel else Pending(stream, mesh.tp)


def reduce_hidden(partial: Tensor, mesh: Mesh) -> Pending:
    """The sum over TP ranks, laid out as the stream is. It may overwrite `partial`."""
    return (reduce_scatter if mesh.layout.sequence_parallel else all_reduce)(partial, mesh.tp)


def _gathered(stream: Tensor, mesh: Mesh) -> Tensor:
    return all_gather_hidden(stream, mesh).wait()


def _summed(partial: Tensor, mesh: Mesh) -> Tensor:
    return reduce_hidden(partial if mesh.layout.sequence_parallel else partial.clone(), mesh).wait()


class Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, mesh: Mesh, there: Callable[..., Tensor], back: Callable[..., Tensor]
    ) -> Tensor:
        ctx.mesh, ctx.back = mesh, back
        return there(tensor, mesh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(grad, ctx.mesh), None, None, None


def copy_to_tp_region(stream: Tensor, mesh: Mesh) -> Tensor:
    return Collective.apply(stream, mesh, _gathered, _summed) if mesh.tp.size > 1 else stream


def reduce_from_tp_region(partial: Tensor, mesh: Mesh) -> Tensor:
    return Collective.apply(partial, mesh, _summed, _gathered) if mesh.tp.size > 1 else partial


def sequence_parallel_part(per_token: Tensor, mesh: Mesh) -> Tensor:
    """The entries of the tokens whose stream this rank holds."""
    return per_token.chunk(mesh.tp.size)[mesh.tp.rank] if mesh.layout.sequence_parallel else per_token


@dataclass(frozen=True)
class BuildContext:
    """What a module is built from. `build / "mlp"` is the site of its child of that name."""

    mesh: Mesh
    kernels: Kernels
    weights: ParameterProvider
    prefix: str = ""

    def __truediv__(self, child: str) -> "BuildContext":
        return replace(self, prefix=f"{self.prefix}{child}.")

    def parameter(self, name: str) -> Any:
        return self.weights.parameter(self.prefix + name)

    def main_grad(self) -> MainGrad | None:
        return self.weights.main_grad(self.prefix + "weight")


def _weight_gradient(grad: Tensor, inputs: Callable[[], Tensor], main_grad: MainGrad | None) -> Tensor | None:
    if main_grad is None:
        return matmul(grad.t(), inputs())
    main_grad.wgrad_store.run(lambda: add_product(main_grad.buffer, grad.t(), inputs()))
    return None


class _ColumnParallel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        mesh: Mesh,
        main_grad: MainGrad | None,
        linear: Callable[..., Tensor],
    ) -> Tensor:
        ctx.save_for_backward(stream, weight)  # Only this rank's tokens are kept; the rest are gathered again.
        ctx.mesh, ctx.main_grad = mesh, main_grad
        return linear(all_gather_hidden(stream, mesh).wait(), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stream, weight = ctx.saved_tensors
        mesh, main_grad = ctx.mesh, ctx.main_grad
        # The inputs travel during the first matmul, unless the second is put off; the result, during the second.
        early = None if main_grad and main_grad.wgrad_store.deferred is not None else all_gather_hidden(stream, mesh)
        grad_stream = reduce_hidden(matmul(grad, weight), mesh)
        grad_weight = _weight_gradient(grad, lambda: (early or all_gather_hidden(stream, mesh)).wait(), main_grad)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_stream.wait(), grad_weight, grad_bias, None, None, None


class _RowParallel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        mesh: Mesh,
        main_grad: MainGrad | None,
        linear: Callable[..., Tensor],
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.mesh, ctx.main_grad = mesh, main_grad
        if mesh.tp.size == 1:
            return linear(inputs, weight, bias)
        stream = reduce_hidden(linear(inputs, weight, None), mesh).wait()
        return stream if bias is None else stream + bias

    @staticmethod
    def backward(ctx: Any, grad_stream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        gathering = all_gather_hidden(grad_stream, ctx.mesh)
        grad_bias = grad_stream.sum(0) if ctx.needs_input_grad[2] else None
        grad = gathering.wait()
        return matmul(grad, weight), _weight_gradient(grad, lambda: inputs, ctx.main_grad), grad_bias, None, None, None


class _Linear(nn.Module):
    def __init__(self, build: BuildContext) -> None:
        super().__init__()
        self.weight, self.bias = build.parameter("weight"), build.parameter("bias")
        self.mesh, self.main_grad, self.linear = build.mesh, build.main_grad(), build.kernels.linear


class ColumnParallelLinear(_Linear):
    """From the stream to this rank's share of the outputs, for every token."""

    def forward(self, stream: Tensor) -> Tensor:
        return _ColumnParallel.apply(stream, self.weight, self.bias, self.mesh, self.main_grad, self.linear)


class ColumnLinearBeforeBias(_Linear):
    """Hands its bias on, for a kernel that adds it."""

    def forward(self, stream: Tensor) -> tuple[Tensor, Tensor | None]:
        # A copy, since under ZeRO-3 a parameter exists only while its own module runs.
        bias = None if self.bias is None else self.bias.clone()
        return _ColumnParallel.apply(stream, self.weight, None, self.mesh, self.main_grad, self.linear), bias


class RowParallelLinear(_Linear):
    """From each rank's share of the inputs back to the stream."""

    def forward(self, inputs: Tensor) -> Tensor:
        return _RowParallel.apply(inputs, self.weight, self.bias, self.mesh, self.main_grad, self.linear)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor, main_grad: MainGrad | None) -> Tensor:
        ctx.rows, ctx.main_grad, ctx.shape = rows, main_grad, weight.shape
        return weight.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, main_grad = ctx.rows, ctx.main_grad
        if main_grad is None:
            summed = grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, rows, grad.float())
            return summed.to(grad.dtype), None, None
        main_grad.buffer.index_add_(0, rows, grad.float())
        return None, None, None


class VocabParallelEmbedding(nn.Module):
    """Each TP rank looks up the tokens whose rows it holds."""

    def __init__(self, build: BuildContext) -> None:
        super().__init__()
        self.weight, self.mesh, self.main_grad = build.parameter("weight"), build.mesh, build.main_grad()

    def forward(self, tokens: Tensor) -> Tensor:
        if self.mesh.tp.size == 1:
            return _Lookup.apply(self.weight, tokens, self.main_grad)
        rows = tokens - self.mesh.tp.rank * len(self.weight)
        held = rows.clamp(0, len(self.weight) - 1)
        return reduce_from_tp_region(
            _Lookup.apply(self.weight, held, self.main_grad) * (held == rows).unsqueeze(1), self.mesh
        )
