"""Tensor and sequence parallelism: the sharded layers, whose forward and backward passes are in `overlap/`.

Between these layers the hidden states are replicated on the TP ranks or, under sequence parallelism, split among them
along the tokens. The TP all-reduce then becomes a reduce-scatter, and each layer's input is all-gathered.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from megalm.distributed.collectives import Collective, Pending, all_gather, all_reduce, reduce_scatter
from megalm.distributed.lora import Adapters, LoRAOptions, TokenRows
from megalm.distributed.main_grad import MainGrad, ParameterProvider
from megalm.distributed.mesh import Mesh
from megalm.distributed.overlap.chunks import Overlap
from megalm.distributed.overlap.compiled import OpaquePasses
from megalm.distributed.overlap.passes import ColumnPasses, ParallelPasses, Passes, RowPasses
from megalm.distributed.sharding import LORA_A, TOKEN_ROWS
from megalm_kernels import Kernels
from megalm_kernels.autograd import direct


@dataclass(frozen=True)
class BuildContext:
    """What a module is built from, beside its spec. `build / "mlp"` is the context of its child of that name."""

    mesh: Mesh
    kernels: Kernels
    provider: ParameterProvider
    selective_recompute: bool = False
    prefix: str = ""
    overlap: Overlap | None = None
    compiled: bool = False  # Whether the layers will run under torch.compile.
    buffers: Mapping[str, Tensor] = field(default_factory=dict)  # The modules' state other than parameters, by name.
    fused_wgrad: bool = True  # False leaves linear layers' weight gradients to autograd, even if they have a main_grad.
    lora: LoRAOptions | None = None

    def __truediv__(self, child: str) -> "BuildContext":
        return replace(self, prefix=f"{self.prefix}{child}.")

    def parameter(self, name: str) -> nn.Parameter:
        """The module's parameter of this name. Raises KeyError unless the model's spec has it."""
        return self.provider.parameters[self.prefix + name]

    def buffer(self, name: str) -> Tensor:
        return self.buffers[self.prefix + name]

    def main_grad(self) -> MainGrad | None:
        """Where the gradient of the module's `weight` is accumulated."""
        return self.provider.main_grad(self.prefix + "weight")

    def adapters(self) -> Adapters | None:
        """A linear layer's LoRA adapters, if it has any."""
        if self.lora and self.prefix + LORA_A in self.lora.specs:
            return Adapters(self.prefix, self.lora, self.provider, self.mesh, self.compiled)
        return None

    def token_rows(self) -> TokenRows | None:
        """The rows of an embedding or head that LoRA trains, if there are any."""
        if self.lora and self.lora.tokens:
            return TokenRows(self.prefix + TOKEN_ROWS, self.lora, self.provider, self.mesh)
        return None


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


@direct
class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, passes: Passes) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.passes = passes
        return passes.forward(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        trained = ctx.needs_input_grad[1] or ctx.passes.main_grad is not None
        grad_inputs, grad_weight = ctx.passes.backward(grad, inputs, weight, trained)
        return grad_inputs, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None, None


@direct
class _FrozenLinearFunction(torch.autograd.Function):
    """Without a wgrad the input need not be saved: the backward pass reads only its shape."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, passes: Passes) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.shape = inputs.shape
        ctx.passes = passes
        return passes.forward(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = grad.new_empty(()).expand(ctx.shape)
        return ctx.passes.backward(grad, inputs, *ctx.saved_tensors, False)[0], None, None, None


class _Linear(nn.Module):
    parallel_passes: type[ParallelPasses]

    def __init__(self, build: BuildContext, bias: bool) -> None:
        super().__init__()
        self.weight = build.parameter("weight")
        self.bias = build.parameter("bias") if bias else None
        self.passes = self._passes(build)
        # A weight whose gradient goes to main_grad needs no node of its own in the autograd graph.
        self.detached = self.weight.detach() if self.passes.main_grad is not None and not build.compiled else None
        self.adapters = build.adapters()
        # The compiler itself drops what a backward pass does not read.
        self.function = _FrozenLinearFunction if build.lora and not build.compiled else LinearFunction

    def _linear(self, inputs: Tensor, bias: Tensor | None, keys: Tensor | None) -> Tensor:
        """`keys` are the tokens' keys for LoRA's dropout."""
        if self.adapters is not None:
            return self.adapters.forward(inputs, self.weight, bias, self.passes, keys)
        weight = self.detached if self.detached is not None and inputs.requires_grad else self.weight
        return self.function.apply(inputs, weight, bias, self.passes)

    def _passes(self, build: BuildContext) -> Passes | OpaquePasses:
        mesh = build.mesh
        # A row-parallel wgrad covers the next all-gather of sequence parallelism, or all-to-all of Ulysses.
        has_collective = mesh.ulysses.size > 1 or bool(mesh.layout.sequence_parallel and build.overlap)
        postpone_wgrad = has_collective and self.parallel_passes is RowPasses and not build.compiled
        main_grad = build.main_grad() if build.fused_wgrad else None
        if mesh.tp.size == 1:
            return Passes(main_grad, build.kernels.linear, postpone_wgrad)
        passes = self.parallel_passes(
            main_grad,
            build.kernels.linear,
            postpone_wgrad,
            group=mesh.tp,
            sequence_parallel=mesh.layout.sequence_parallel,
            overlap=build.overlap,
        )
        return OpaquePasses(passes) if build.compiled and build.overlap else passes


class ColumnParallelLinear(_Linear):
    """A linear layer whose outputs are split over the TP ranks."""

    parallel_passes = ColumnPasses

    def forward(self, hidden: Tensor, keys: Tensor | None = None, skip_bias_add: bool = False) -> Tensor:
        """With `skip_bias_add` the caller adds `self.bias`, as in a fused activation kernel."""
        return self._linear(hidden, None if skip_bias_add else self.bias, keys)


class RowParallelLinear(_Linear):
    """A linear layer whose inputs are split over the TP ranks, which then sum their outputs."""

    parallel_passes = RowPasses

    def forward(self, inputs: Tensor, keys: Tensor | None = None) -> Tensor:
        return self._linear(inputs, self.bias, keys)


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
        self.token_rows = build.token_rows()
        self.mesh = build.mesh

    def forward(self, tokens: Tensor) -> Tensor:
        if self.mesh.tp.size == 1:
            return self._lookup(tokens, tokens)
        rows = tokens - self.mesh.tp.rank * len(self.weight)
        clamped = rows.clamp(0, len(self.weight) - 1)
        partial = self._lookup(tokens, clamped) * (clamped == rows).unsqueeze(1)
        return reduce_from_tp_region(partial, self.mesh)

    def _lookup(self, tokens: Tensor, rows: Tensor) -> Tensor:
        hidden = _Lookup.apply(self.weight, rows, self.main_grad)
        if (trained := self.token_rows) is None:
            return hidden
        places, found = trained.find(tokens)
        return torch.where(found.unsqueeze(1), _Lookup.apply(trained.rows, places, trained.main_grad), hidden)
