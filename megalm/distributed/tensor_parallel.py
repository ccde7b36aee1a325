"""Tensor and sequence parallelism: the sharded layers, and all the collectives between TP ranks.

Between these layers the hidden states are replicated on the TP ranks or, under sequence parallelism, split among them
along the tokens. The TP all-reduce then becomes a reduce-scatter, and each layer's input is all-gathered.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from megalm.distributed.collectives import Collective, Pending, all_gather, all_reduce, reduce_scatter
from megalm.distributed.main_grad import MainGrad, ParameterProvider
from megalm.distributed.mesh import Mesh
from megalm_kernels import Kernels
from megalm_kernels.matmul import add_product, matmul


@dataclass(frozen=True)
class BuildContext:
    """What a module is built from, beside its spec. `build / "mlp"` is the context of its child of that name."""

    mesh: Mesh
    kernels: Kernels
    provider: ParameterProvider
    selective_recompute: bool = False
    prefix: str = ""

    def __truediv__(self, child: str) -> "BuildContext":
        return replace(self, prefix=f"{self.prefix}{child}.")

    def parameter(self, name: str) -> nn.Parameter:
        """The module's parameter of this name. Raises KeyError unless the model's spec has it."""
        return self.provider.parameters[self.prefix + name]

    def main_grad(self) -> MainGrad | None:
        """Where the gradient of the module's `weight` is accumulated."""
        return self.provider.main_grad(self.prefix + "weight")


def all_gather_hidden(hidden: Tensor, mesh: Mesh) -> Pending:
    """All-gathers every token's hidden state under sequence parallelism. Otherwise the rank has them already."""
    return all_gather(hidden, mesh.tp) if mesh.layout.sequence_parallel else Pending(hidden, mesh.tp)


def reduce_hidden(partial: Tensor, mesh: Mesh) -> Pending:
    """The TP all-reduce, or the reduce-scatter under sequence parallelism. It may overwrite `partial`."""
    return (reduce_scatter if mesh.layout.sequence_parallel else all_reduce)(partial, mesh.tp)


def sequence_parallel_part(per_token: Tensor, mesh: Mesh) -> Tensor:
    """The entries of the tokens whose hidden states this TP rank holds."""
    return per_token.chunk(mesh.tp.size)[mesh.tp.rank] if mesh.layout.sequence_parallel else per_token


def _gathered(hidden: Tensor, mesh: Mesh) -> Tensor:
    return all_gather_hidden(hidden, mesh).wait()


def _reduced(partial: Tensor, mesh: Mesh) -> Tensor:
    return reduce_hidden(partial if mesh.layout.sequence_parallel else partial.clone(), mesh).wait()


def copy_to_tp_region(hidden: Tensor, mesh: Mesh) -> Tensor:
    """Gives each TP rank every token's hidden state, and sums the ranks' gradients in the backward pass."""
    return Collective.apply(hidden, mesh, _gathered, _reduced) if mesh.tp.size > 1 else hidden


def reduce_from_tp_region(partial: Tensor, mesh: Mesh) -> Tensor:
    """Sums the TP ranks' partial hidden states, differentiably."""
    return Collective.apply(partial, mesh, _reduced, _gathered) if mesh.tp.size > 1 else partial


def _wgrad(grad: Tensor, inputs: Callable[[], Tensor], main_grad: MainGrad | None) -> Tensor | None:
    if main_grad is None:
        return matmul(grad.t(), inputs())
    main_grad.wgrad_store.run(lambda: add_product(main_grad.buffer, grad.t(), inputs()))
    return None


class _ColumnParallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, layer: "_Linear") -> Tensor:
        ctx.save_for_backward(hidden, weight)  # Only this rank's tokens are saved: wgrad all-gathers the rest again.
        ctx.mesh = layer.mesh
        ctx.main_grad = layer.main_grad
        return layer.linear(all_gather_hidden(hidden, layer.mesh).wait(), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        mesh = ctx.mesh
        trained = ctx.needs_input_grad[1]
        deferred = ctx.main_grad and ctx.main_grad.wgrad_store.deferred is not None
        # Overlap the input's all-gather with dgrad, and dgrad's reduction with wgrad.
        gathering = all_gather_hidden(hidden, mesh) if trained and not deferred else None
        grad_hidden = reduce_hidden(matmul(grad, weight), mesh)
        grad_weight = None
        if trained:
            grad_weight = _wgrad(grad, lambda: (gathering or all_gather_hidden(hidden, mesh)).wait(), ctx.main_grad)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_hidden.wait(), grad_weight, grad_bias, None


class _RowParallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, layer: "_Linear") -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.mesh = layer.mesh
        ctx.main_grad = layer.main_grad
        if layer.mesh.tp.size == 1:
            return layer.linear(inputs, weight, bias)
        hidden = reduce_hidden(layer.linear(inputs, weight, None), layer.mesh).wait()
        return hidden if bias is None else hidden + bias

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        gathering = all_gather_hidden(grad_hidden, ctx.mesh)
        grad_bias = grad_hidden.sum(0) if ctx.needs_input_grad[2] else None
        grad = gathering.wait()
        grad_inputs = matmul(grad, weight)
        grad_weight = _wgrad(grad, lambda: inputs, ctx.main_grad) if ctx.needs_input_grad[1] else None
        return grad_inputs, grad_weight, grad_bias, None


class _Linear(nn.Module):
    def __init__(self, build: BuildContext, bias: bool) -> None:
        super().__init__()
        self.weight = build.parameter("weight")
        self.bias = build.parameter("bias") if bias else None
        self.main_grad = build.main_grad()
        self.mesh = build.mesh
        self.linear = build.kernels.linear


class ColumnParallelLinear(_Linear):
    """A linear layer whose outputs are split over the TP ranks."""

    def forward(self, hidden: Tensor, skip_bias_add: bool = False) -> Tensor:
        """With `skip_bias_add` the caller adds `self.bias`, as in a fused activation kernel."""
        return _ColumnParallel.apply(hidden, self.weight, None if skip_bias_add else self.bias, self)


class RowParallelLinear(_Linear):
    """A linear layer whose inputs are split over the TP ranks, which then sum their outputs."""

    def forward(self, inputs: Tensor) -> Tensor:
        return _RowParallel.apply(inputs, self.weight, self.bias, self)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor, main_grad: MainGrad | None) -> Tensor:
        ctx.rows = rows
        ctx.main_grad = main_grad
        ctx.shape = weight.shape
        return weight.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.main_grad is None:
            summed = grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.rows, grad.float())
            return summed.to(grad.dtype), None, None
        ctx.main_grad.buffer.index_add_(0, ctx.rows, grad.float())
        return None, None, None


class VocabParallelEmbedding(nn.Module):
    """Each TP rank looks up the tokens whose rows it holds, and the ranks sum their results."""

    def __init__(self, build: BuildContext) -> None:
        super().__init__()
        self.weight = build.parameter("weight")
        self.main_grad = build.main_grad()
        self.mesh = build.mesh

    def forward(self, tokens: Tensor) -> Tensor:
        if self.mesh.tp.size == 1:
            return _Lookup.apply(self.weight, tokens, self.main_grad)
        rows = tokens - self.mesh.tp.rank * len(self.weight)
        clamped = rows.clamp(0, len(self.weight) - 1)
        partial = _Lookup.apply(self.weight, clamped, self.main_grad) * (clamped == rows).unsqueeze(1)
        return reduce_from_tp_region(partial, self.mesh)
