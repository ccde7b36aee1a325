"""The forward and backward passes of column- and row-parallel linear layers.

Under sequence parallelism, chunk j is the j-th piece of every rank's tokens, so each chunk is one ordinary all-gather
or reduce-scatter. Those pieces are evenly spaced in the whole sequence, and a strided batched matmul reads or writes
them in place. Every collective is waited for before the memory that it uses is read or freed, as NCCL requires.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from megalm.distributed.collectives import Pending, all_gather, all_reduce, reduce_scatter
from megalm.distributed.main_grad import MainGrad, wgrad
from megalm.distributed.mesh import Group
from megalm.distributed.overlap.chunks import Overlap
from megalm_kernels.matmul import add_product, linear, matmul

Gradients = tuple[Tensor, Tensor | None]  # The input's, and the weight's unless it is frozen or has a main_grad.


@dataclass(frozen=True)
class Passes:
    """The passes of a linear layer that is not split, and so has no collectives."""

    main_grad: MainGrad | None = None
    linear: Callable[..., Tensor] = linear
    postpone_wgrad: bool = False  # Whether wgrad waits, to overlap a later collective.

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.linear(inputs, weight, bias)

    def backward(self, grad: Tensor, inputs: Tensor, weight: Tensor, trained: bool) -> Gradients:
        return matmul(grad, weight), wgrad(grad, inputs, self.main_grad, self.postpone_wgrad) if trained else None


@dataclass(frozen=True, kw_only=True)
class ParallelPasses(Passes):
    group: Group
    sequence_parallel: bool
    overlap: Overlap | None  # With None, no collective is cut into chunks or started early.

    def _chunks(self, tokens: int, hidden_size: int, width: int, itemsize: int) -> int:
        if self.overlap is None:
            return 1
        chunks = self.overlap.chunks(tokens, hidden_size, width, itemsize)
        return min(chunks, tokens // self.group.size if self.sequence_parallel else tokens)

    def _reduce(self, summand: Tensor) -> Pending:
        return (reduce_scatter if self.sequence_parallel else all_reduce)(summand, self.group)

    def _matmul_reduce(self, inputs: Tensor, matrix: Tensor, chunks: int) -> Tensor:
        """Sums `inputs @ matrix` over the ranks. Each chunk's reduction overlaps the next chunk's matmul."""
        ranks = self.group.size if self.sequence_parallel else 1
        result = inputs.new_empty((inputs.shape[0] // ranks, matrix.shape[1]))
        pieces = zip(_by_rank(inputs, ranks, chunks), result.tensor_split(chunks), strict=True)
        if self.sequence_parallel:
            matrices = matrix.expand(ranks, -1, -1)
            started = [reduce_scatter(piece.bmm(matrices).flatten(0, 1), self.group, out) for piece, out in pieces]
        else:
            started = [all_reduce(matmul(piece[0], matrix, out), self.group) for piece, out in pieces]
        for reduction in started:
            reduction.wait()
        return result

    def _start_all_gathers(self, part: Tensor, chunks: int) -> tuple[Tensor, list[Pending]]:
        """Starts each chunk's all-gather. The buffer that they fill has the tokens in the order of the chunks."""
        ranks = self.group.size
        gathered = part.new_empty((ranks * part.shape[0], part.shape[1]))
        pieces = part.tensor_split(chunks)
        slots = gathered.split([ranks * piece.shape[0] for piece in pieces])
        return gathered, [all_gather(piece, self.group, slot) for piece, slot in zip(pieces, slots, strict=True)]

    def _matmul_gathered(self, started: list[Pending], tokens: int, matrix: Tensor, bias: Tensor | None) -> Tensor:
        """Multiplies each chunk as it arrives. The product has the tokens in the order of the sequence."""
        ranks = self.group.size
        product = matrix.new_empty((tokens, matrix.shape[1]))
        matrices = matrix.expand(ranks, -1, -1)
        for gathering, out in zip(started, _by_rank(product, ranks, len(started)), strict=True):
            chunk = gathering.wait().view(ranks, -1, matrix.shape[0])
            if bias is None:
                torch.bmm(chunk, matrices, out=out)
            else:
                torch.baddbmm(bias, chunk, matrices, out=out)
        return product


class ColumnPasses(ParallelPasses):
    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.sequence_parallel:
            return self.linear(inputs, weight, bias)
        tokens = inputs.shape[0] * self.group.size
        width, hidden_size = weight.shape
        chunks = self._chunks(tokens, hidden_size, width, inputs.itemsize)
        if chunks == 1:
            return self.linear(all_gather(inputs, self.group).wait(), weight, bias)
        _, started = self._start_all_gathers(inputs, chunks)
        return self._matmul_gathered(started, tokens, weight.t(), bias)

    def backward(self, grad: Tensor, inputs: Tensor, weight: Tensor, trained: bool) -> Gradients:
        """Only this rank's tokens were saved, so under sequence parallelism wgrad all-gathers the input again."""
        main_grad = self.main_grad
        deferred = main_grad.wgrad_store.deferred if main_grad else None
        if trained and deferred is None:
            # Overlap the input's all-gather with dgrad, and dgrad's reduction with wgrad.
            gathering = self._gather(inputs)
            reduction = self._reduce(matmul(grad, weight))
            grad_weight = wgrad(grad, gathering.wait(), main_grad)
            return reduction.wait(), grad_weight
        if trained and main_grad and deferred is not None:
            gather = cache(partial(self._gather, inputs))
            if self.overlap:
                deferred.insert(-1, gather)  # Overlap the all-gather with the deferred wgrad before this one.
            deferred.append(lambda: add_product(main_grad.buffer, grad.t(), gather().wait()))
        width, hidden_size = weight.shape
        chunks = self._chunks(grad.shape[0], hidden_size, width, grad.itemsize)
        if chunks == 1:
            return self._reduce(matmul(grad, weight)).wait(), None
        return self._matmul_reduce(grad, weight, chunks), None

    def _gather(self, inputs: Tensor) -> Pending:
        return all_gather(inputs, self.group) if self.sequence_parallel else Pending(inputs, self.group)


class RowPasses(ParallelPasses):
    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        hidden_size, width = weight.shape
        chunks = self._chunks(inputs.shape[0], hidden_size, width, inputs.itemsize)
        if chunks == 1:
            hidden = self._reduce(self.linear(inputs, weight, None)).wait()
        else:
            hidden = self._matmul_reduce(inputs, weight.t(), chunks)
        return hidden if bias is None else hidden + bias

    def backward(self, grad: Tensor, inputs: Tensor, weight: Tensor, trained: bool) -> Gradients:
        """The gradient's all-gather overlaps the previous row-parallel layer's wgrad, and then dgrad's chunks."""
        if not self.sequence_parallel:
            return Passes.backward(self, grad, inputs, weight, trained)
        tokens = inputs.shape[0]
        hidden_size, width = weight.shape
        chunks = self._chunks(tokens, hidden_size, width, grad.itemsize)
        if chunks == 1:
            gathering = all_gather(grad, self.group)
            self._run_postponed_wgrad()
            gathered = gathering.wait()
            grad_inputs = matmul(gathered, weight)
        else:
            gathered, started = self._start_all_gathers(grad, chunks)
            self._run_postponed_wgrad()
            if trained:
                inputs = _in_chunk_order(inputs, self.group.size, chunks)
            grad_inputs = self._matmul_gathered(started, tokens, weight, None)
        return grad_inputs, wgrad(gathered, inputs, self.main_grad, self.postpone_wgrad) if trained else None

    def _run_postponed_wgrad(self) -> None:
        if self.main_grad:
            self.main_grad.wgrad_store.run_postponed()


def _by_rank(whole: Tensor, ranks: int, chunks: int) -> tuple[Tensor, ...]:
    """A view of each chunk of [tokens, width], as [ranks, the chunk's tokens on one rank, width]."""
    return whole.unflatten(0, (ranks, -1)).tensor_split(chunks, 1)


def _in_chunk_order(whole: Tensor, ranks: int, chunks: int) -> Tensor:
    """A copy of [tokens, width] whose tokens are in the order in which chunked all-gathers deliver them."""
    pieces = _by_rank(whole, ranks, chunks)
    ordered = whole.new_empty(whole.shape)
    slots = ordered.split([ranks * piece.shape[1] for piece in pieces])
    torch._foreach_copy_([slot.view_as(piece) for slot, piece in zip(slots, pieces, strict=True)], pieces)
    return ordered
