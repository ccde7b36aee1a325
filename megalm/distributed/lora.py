"""LoRA on a parallel linear layer, and the trained rows of a frozen vocabulary table.

An adapter's branch has a collective of its own, on activations that are only as wide as the LoRA rank. It overlaps the
frozen matmul, whose passes so stay as they are. No wgrad needs the all-gathered input of sequence parallelism.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalm.distributed.collectives import Pending, all_gather, all_reduce, reduce_scatter
from megalm.distributed.main_grad import MainGrad, ParameterProvider
from megalm.distributed.mesh import Group, Mesh
from megalm.distributed.overlap.passes import Passes
from megalm.distributed.seeds import derive_seed
from megalm.distributed.sharding import LORA_A, LORA_B, VOCABULARY_MULTIPLE, ShardSpec, Slice, Specs
from megalm_kernels.autograd import direct
from megalm_kernels.matmul import add_product, matmul

MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)  # Odd multipliers that spread a key over all 64 bits.


class LoRAOptions(NamedTuple):
    specs: Specs  # The rank's parameters, which say where each adapter lies in a fused linear layer.
    scale: float
    dropout: float
    tokens: tuple[int, ...]  # The tokens whose rows are trained, in order.


class Branch(NamedTuple):
    """One of a fused linear layer's adapters."""

    column: int  # Its first output of the layer.
    row: int  # Its first row of the fused B.
    width: int


def dropout_keys(token_keys: Tensor, seed: int) -> Tensor:
    """A random odd int32 for each token, from the token's own int64 key and the step's seed."""
    mixed = token_keys ^ seed
    for multiplier in MIXERS:
        mixed = mixed * multiplier
        mixed = mixed ^ (mixed >> 32)
    return mixed.int() | 1


@dataclass(frozen=True)
class AdapterPasses:
    """The adapters' part of a linear layer's forward and backward passes."""

    branches: tuple[Branch, ...]
    rank: int
    scale: float
    column_parallel: bool
    group: Group
    sequence_parallel: bool
    dropout: float
    channel_keys: Tensor | None  # With dropout, a random odd int32 for each branch and each input on this rank.
    main_grads: tuple[Tensor, Tensor] | None  # A's and B's. None leaves the gradients to autograd.

    def start_forward(self, inputs: Tensor, a: Tensor, keys: Tensor | None) -> Pending:
        """Multiplies by A, and starts the collective that gives B its input."""
        if keys is None:
            low = F.linear(inputs, a)
        else:
            parts = enumerate(a.split(self.rank))
            low = torch.cat([F.linear(inputs * self._kept(keys, number), part) for number, part in parts], 1)
        return self._exchange(self._scaled(low, keys), gather=self.column_parallel)

    def add_outputs(self, outputs: Tensor, low: Tensor, b: Tensor) -> None:
        for columns, low_part, rows in zip(self._columns(outputs), self._ranks(low), self._rows(b), strict=True):
            columns.addmm_(low_part, rows.t())

    def start_backward(self, grad: Tensor, b: Tensor, keys: Tensor | None) -> Pending:
        parts = [matmul(columns, rows) for columns, rows in zip(self._columns(grad), self._rows(b), strict=True)]
        return self._exchange(self._scaled(_joined(parts, 1), keys), gather=not self.column_parallel)

    def wgrad_b(self, grad: Tensor, low: Tensor) -> Tensor | None:
        pairs = list(zip(self._columns(grad), self._ranks(low), strict=True))
        if self.main_grads is None:
            return _joined([matmul(columns.t(), low_part) for columns, low_part in pairs], 0)
        for rows, (columns, low_part) in zip(self._rows(self.main_grads[1]), pairs, strict=True):
            add_product(rows, columns.t(), low_part)
        return None

    def finish_backward(
        self, grad_low: Tensor, inputs: Tensor, a: Tensor, keys: Tensor | None, grad_inputs: Tensor | None
    ) -> Tensor | None:
        """Adds the adapters' dgrad to `grad_inputs`. Returns A's gradient, unless that goes to main_grad."""
        if keys is None:
            if grad_inputs is not None:
                grad_inputs.addmm_(grad_low, a)
            if self.main_grads is None:
                return matmul(grad_low.t(), inputs)
            add_product(self.main_grads[0], grad_low.t(), inputs)
            return None
        grads = []
        for number, (grad_part, part) in enumerate(zip(self._ranks(grad_low), a.split(self.rank), strict=True)):
            kept = self._kept(keys, number)
            if grad_inputs is not None:
                grad_inputs.addcmul_(matmul(grad_part, part), kept)
            if self.main_grads is None:
                grads.append(matmul(grad_part.t(), inputs * kept))
            else:
                add_product(self.main_grads[0].narrow(0, number * self.rank, self.rank), grad_part.t(), inputs * kept)
        return _joined(grads, 0) if grads else None

    def _kept(self, keys: Tensor, branch: int) -> Tensor:
        """The dropout mask. The product of a token's key and a channel's wraps around, and so is uniform in int32."""
        assert self.channel_keys is not None
        return keys.unsqueeze(1) * self.channel_keys[branch] >= int(self.dropout * 2**32) - 2**31

    def _scaled(self, low: Tensor, keys: Tensor | None) -> Tensor:
        scale = self.scale if keys is None else self.scale / (1 - self.dropout)
        return low if scale == 1 else low.mul_(scale)

    def _exchange(self, low: Tensor, gather: bool) -> Pending:
        if self.sequence_parallel:
            return (all_gather if gather else reduce_scatter)(low, self.group)
        return Pending(low, self.group) if gather else all_reduce(low, self.group)

    def _columns(self, outputs: Tensor) -> list[Tensor]:
        return [outputs.narrow(1, branch.column, branch.width) for branch in self.branches]

    def _rows(self, b: Tensor) -> list[Tensor]:
        return [b.narrow(0, branch.row, branch.width) for branch in self.branches]

    def _ranks(self, low: Tensor) -> list[Tensor]:
        return [low.narrow(1, number * self.rank, self.rank) for number in range(len(self.branches))]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


@direct
class LoRAFunction(torch.autograd.Function):
    """A frozen linear layer and its adapters. Their wgrads are too small for the zero-bubble schedule to defer."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        a: Tensor,
        b: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        keys: Tensor | None,
        frozen: Passes,
        adapters: AdapterPasses,
    ) -> Tensor:
        started = adapters.start_forward(inputs, a, keys)
        outputs = frozen.forward(inputs, weight, bias)
        low = started.wait()
        adapters.add_outputs(outputs, low, b)
        ctx.save_for_backward(inputs, a, b, weight, low, keys)
        ctx.frozen = frozen
        ctx.adapters = adapters
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, a, b, weight, low, keys = ctx.saved_tensors
        adapters = ctx.adapters
        started = adapters.start_backward(grad, b, keys)
        grad_b = adapters.wgrad_b(grad, low)
        grad_inputs = ctx.frozen.backward(grad, inputs, weight, False)[0] if ctx.needs_input_grad[0] else None
        grad_a = adapters.finish_backward(started.wait(), inputs, a, keys, grad_inputs)
        return grad_inputs, grad_a, grad_b, None, None, None, None, None


class Adapters(nn.Module):
    """The adapters of the linear layer whose parameters' names start with `prefix`."""

    def __init__(self, prefix: str, lora: LoRAOptions, provider: ParameterProvider, mesh: Mesh, compiled: bool) -> None:
        super().__init__()
        self.a = provider.parameters[prefix + LORA_A]
        self.b = provider.parameters[prefix + LORA_B]
        weight, a, b = (lora.specs[prefix + name] for name in ("weight", LORA_A, LORA_B))
        grad_a, grad_b = (None if compiled else provider.main_grad(prefix + name) for name in (LORA_A, LORA_B))
        self.passes = AdapterPasses(
            branches=_branches(weight, a, b) if weight.dim == 0 else (Branch(0, 0, weight.shape[0]),),
            rank=b.shape[1],
            scale=lora.scale,
            column_parallel=weight.dim == 0,
            group=mesh.tp,
            sequence_parallel=mesh.layout.sequence_parallel,
            dropout=lora.dropout,
            channel_keys=_channel_keys(a).to(mesh.device) if lora.dropout else None,
            main_grads=(grad_a.buffer, grad_b.buffer) if grad_a and grad_b else None,
        )
        # Matrices whose gradients go to main_grad need no nodes of their own in the autograd graph.
        self.detached = (self.a.detach(), self.b.detach()) if self.passes.main_grads else None

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, frozen: Any, keys: Tensor | None) -> Tensor:
        """`keys` turn dropout on. They are [ranks, tokens], with a row for each rank of sequence parallelism."""
        passes = self.passes
        if keys is not None:
            keys = keys[passes.group.rank] if passes.sequence_parallel and passes.column_parallel else keys.flatten()
        a, b = self.detached if self.detached and inputs.requires_grad else (self.a, self.b)
        return LoRAFunction.apply(inputs, a, b, weight, bias, keys, frozen, passes)


def _branches(weight: ShardSpec, a: ShardSpec, b: ShardSpec) -> tuple[Branch, ...]:
    """A column-parallel layer's adapters. Each starts at the module that its A is named after, and ends at the next."""
    columns, rows = ({_module(part): part.at for part in spec.slices} for spec in (weight, b))
    firsts = [_module(part) for part in a.slices]
    ends = [*(rows[module] for module in firsts[1:]), b.shape[0]]
    return tuple(
        Branch(columns[first], rows[first], end - rows[first]) for first, end in zip(firsts, ends, strict=True)
    )


def _module(part: Slice) -> str:
    return part.param.name.rpartition(".")[0]


def _channel_keys(a: ShardSpec) -> Tensor:
    """Depends only on each A's name and on an input's index in the unsharded layer."""
    keys = np.ones((len(a.slices), a.shape[1]), np.int32)
    for own, part in zip(keys, a.slices, strict=True):
        random = np.random.default_rng(derive_seed(part.param.name))
        whole = random.integers(-(2**31), 2**31, part.param.shape[1], np.int32) | 1
        held = whole[part.start : part.start + part.size] if a.dim == 1 else whole
        own[: len(held)] = held
    return torch.from_numpy(keys)


class TokenRows(nn.Module):
    """Trained rows that take the place of some tokens' rows in a frozen embedding or head.

    Every TP rank holds all of them, and computes the gradients of those in its own part of the vocabulary.
    """

    def __init__(self, name: str, lora: LoRAOptions, provider: ParameterProvider, mesh: Mesh) -> None:
        super().__init__()
        self.rows = provider.parameters[name]
        self.main_grad: MainGrad | None = provider.main_grad(name)
        table = lora.specs[name.rpartition(".")[0] + ".weight"].param
        start, size = mesh.tp_rank.span(table.shape[0], VOCABULARY_MULTIPLE)
        self.own = slice(bisect_left(lora.tokens, start), bisect_left(lora.tokens, start + size))
        self.tokens = torch.tensor(lora.tokens, device=mesh.device)
        self.places = self.tokens[self.own] - start  # Where this rank's tokens are in its part of the table.

    def find(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's row, and whether it has one."""
        rows = torch.searchsorted(self.tokens, tokens).clamp_(max=len(self.tokens) - 1)
        return rows, self.tokens[rows] == tokens

    @contextmanager
    def written_into(self, table: Tensor) -> Iterator[Tensor]:
        """Inside, the frozen table has the trained rows in place of its own. That spares a copy of it."""
        frozen = table.data.index_select(0, self.places)
        try:
            yield table.data.index_copy_(0, self.places, self.rows.data[self.own])
        finally:
            table.data.index_copy_(0, self.places, frozen)

    def loss(
        self,
        kernel: Callable[..., Any],
        table: Tensor,
        hidden: Tensor,
        _: Tensor,
        grad_weight: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Calls the loss kernel on the whole table, for a caller whose weight and its gradient are only the rows."""
        if grad_weight is not None and len(self.places):
            options |= {"grad_weight": grad_weight[self.own], "grad_rows": self.places}
        with self.written_into(table) as weight:
            return kernel(hidden, weight, **options)
