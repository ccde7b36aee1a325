"""Layers whose weights are split over the TP ranks. They do all the communicating, so the model does none."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from megalm.parallel.mesh import Mesh
from megalm.parallel.regions import gather_stream, leave_tp, sum_to_stream
from megalm.parallel.sinks import Sink, Weights
from megalm_kernels import Kernels
from megalm_kernels.matmul import add_product, matmul


@dataclass(frozen=True)
class Site:
    """What a module is built from. `site / "mlp"` is the site of its child of that name."""

    mesh: Mesh
    kernels: Kernels
    weights: Weights
    prefix: str = ""

    def __truediv__(self, child: str) -> "Site":
        return replace(self, prefix=f"{self.prefix}{child}.")

    def parameter(self, name: str) -> Any:
        return self.weights.parameter(self.prefix + name)

    def sink(self) -> Sink | None:
        return self.weights.sink(self.prefix + "weight")


def _weight_gradient(grad: Tensor, inputs: Callable[[], Tensor], sink: Sink | None) -> Tensor | None:
    if sink is None:
        return matmul(grad.t(), inputs())
    sink.backlog.run(lambda: add_product(sink.buffer, grad.t(), inputs()))
    return None


class _Column(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        mesh: Mesh,
        sink: Sink | None,
        linear: Callable[..., Tensor],
    ) -> Tensor:
        ctx.save_for_backward(stream, weight)  # Only this rank's tokens are kept; the rest are gathered again.
        ctx.mesh, ctx.sink = mesh, sink
        return linear(gather_stream(stream, mesh).wait(), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stream, weight = ctx.saved_tensors
        mesh, sink = ctx.mesh, ctx.sink
        # The inputs travel during the first matmul, unless the second is put off; the result, during the second.
        early = None if sink and sink.backlog.deferred is not None else gather_stream(stream, mesh)
        grad_stream = sum_to_stream(matmul(grad, weight), mesh)
        grad_weight = _weight_gradient(grad, lambda: (early or gather_stream(stream, mesh)).wait(), sink)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_stream.wait(), grad_weight, grad_bias, None, None, None


class _Row(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        mesh: Mesh,
        sink: Sink | None,
        linear: Callable[..., Tensor],
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.mesh, ctx.sink = mesh, sink
        if mesh.tp.size == 1:
            return linear(inputs, weight, bias)
        stream = sum_to_stream(linear(inputs, weight, None), mesh).wait()
        return stream if bias is None else stream + bias

    @staticmethod
    def backward(ctx: Any, grad_stream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        gathering = gather_stream(grad_stream, ctx.mesh)
        grad_bias = grad_stream.sum(0) if ctx.needs_input_grad[2] else None
        grad = gathering.wait()
        return matmul(grad, weight), _weight_gradient(grad, lambda: inputs, ctx.sink), grad_bias, None, None, None


class _Linear(nn.Module):
    def __init__(self, site: Site) -> None:
        super().__init__()
        self.weight, self.bias = site.parameter("weight"), site.parameter("bias")
        self.mesh, self.sink, self.linear = site.mesh, site.sink(), site.kernels.linear


class ColumnLinear(_Linear):
    """From the stream to this rank's share of the outputs, for every token."""

    def forward(self, stream: Tensor) -> Tensor:
        return _Column.apply(stream, self.weight, self.bias, self.mesh, self.sink, self.linear)


class ColumnLinearBeforeBias(_Linear):
    """Hands its bias on, for a kernel that adds it."""

    def forward(self, stream: Tensor) -> tuple[Tensor, Tensor | None]:
        # A copy, since under ZeRO-3 a parameter exists only while its own module runs.
        bias = None if self.bias is None else self.bias.clone()
        return _Column.apply(stream, self.weight, None, self.mesh, self.sink, self.linear), bias


class RowLinear(_Linear):
    """From each rank's share of the inputs back to the stream."""

    def forward(self, inputs: Tensor) -> Tensor:
        return _Row.apply(inputs, self.weight, self.bias, self.mesh, self.sink, self.linear)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor, sink: Sink | None) -> Tensor:
        ctx.rows, ctx.sink, ctx.shape = rows, sink, weight.shape
        return weight.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, sink = ctx.rows, ctx.sink
        if sink is None:
            summed = grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, rows, grad.float())
            return summed.to(grad.dtype), None, None
        sink.buffer.index_add_(0, rows, grad.float())
        return None, None, None


class VocabEmbedding(nn.Module):
    """Each TP rank looks up the tokens whose rows it holds."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.weight, self.mesh, self.sink = site.parameter("weight"), site.mesh, site.sink()

    def forward(self, tokens: Tensor) -> Tensor:
        if self.mesh.tp.size == 1:
            return _Lookup.apply(self.weight, tokens, self.sink)
        rows = tokens - self.mesh.tp.rank * len(self.weight)
        held = rows.clamp(0, len(self.weight) - 1)
        return leave_tp(_Lookup.apply(self.weight, held, self.sink) * (held == rows).unsqueeze(1), self.mesh)
