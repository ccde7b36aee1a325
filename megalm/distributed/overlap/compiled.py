"""Overlapped passes as custom operators, for --compile.

Traced collectives lose their overlap: the compiler reorders the backward pass, and copies what was written in place.
"""

import torch
from torch import Tensor

from megalm.distributed.main_grad import MainGrad, WeightGradStore
from megalm.distributed.mesh import group_named
from megalm.distributed.overlap.chunks import Overlap
from megalm.distributed.overlap.passes import ColumnPasses, Gradients, ParallelPasses, RowPasses


class OpaquePasses:
    """Has the methods of `Passes`. Each is one node of a compiled graph, which runs the eager pass."""

    def __init__(self, passes: ParallelPasses) -> None:
        assert passes.overlap and passes.group.handle
        self.column = isinstance(passes, ColumnPasses)
        self.group = passes.group.handle.group_name
        self.sequence_parallel = passes.sequence_parallel
        self.overlap = list(passes.overlap)
        self.main_grad = passes.main_grad.buffer if passes.main_grad else None

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _forward(inputs, weight, bias, self.column, self.group, self.sequence_parallel, self.overlap)

    def backward(self, grad: Tensor, inputs: Tensor, weight: Tensor, trained: bool) -> Gradients:
        grad_inputs, grad_weight = _backward(
            grad, inputs, weight, self.main_grad, trained, self.column, self.group, self.sequence_parallel, self.overlap
        )
        return grad_inputs, grad_weight if trained and self.main_grad is None else None


def _passes(
    column: bool, group: str, sequence_parallel: bool, overlap: list[int], main_grad: Tensor | None = None
) -> ParallelPasses:
    return (ColumnPasses if column else RowPasses)(
        main_grad=None if main_grad is None else MainGrad(main_grad, WeightGradStore()),
        group=group_named(group),
        sequence_parallel=sequence_parallel,
        overlap=Overlap(*overlap),
    )


@torch.library.custom_op("megalm::tp_linear", mutates_args=())
def _forward(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    column: bool,
    group: str,
    sequence_parallel: bool,
    overlap: list[int],
) -> Tensor:
    return _passes(column, group, sequence_parallel, overlap).forward(inputs, weight, bias)


@_forward.register_fake
def _(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, column: bool, group: str, sequence_parallel: bool, _: list[int]
) -> Tensor:
    ranks = group_named(group).size if sequence_parallel else 1
    tokens = inputs.shape[0] * ranks if column else inputs.shape[0] // ranks
    return inputs.new_empty((tokens, weight.shape[0]))


@torch.library.custom_op("megalm::tp_linear_backward", mutates_args=("main_grad",))
def _backward(
    grad: Tensor,
    inputs: Tensor,
    weight: Tensor,
    main_grad: Tensor | None,
    trained: bool,
    column: bool,
    group: str,
    sequence_parallel: bool,
    overlap: list[int],
) -> tuple[Tensor, Tensor]:
    passes = _passes(column, group, sequence_parallel, overlap, main_grad)
    grad_inputs, grad_weight = passes.backward(grad, inputs, weight, trained)
    return grad_inputs, weight.new_empty(0) if grad_weight is None else grad_weight


@_backward.register_fake
def _(
    grad: Tensor, inputs: Tensor, weight: Tensor, main_grad: Tensor | None, trained: bool, *_: object
) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(inputs.shape), weight.new_empty(weight.shape if trained and main_grad is None else 0)
