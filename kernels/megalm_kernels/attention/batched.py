"""Attention from torch's fixed-length fused kernels, with one call for each run of equal segments.

These kernels align a causal mask to the upper left. So a prefix is two calls: every query on the prefix's keys, and
the rest causally on its own. They merge by log-sum-exp, and each call's backward takes the merged output and norm.

The efficient kernel's own variable-length mode is not used. Its forward and backward index dropout's random numbers
differently, its log-sum-exp takes segments x longest segment, and ROCm's build differs in both mask and layout.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megalm_kernels.attention.dropout import Dropout
from megalm_kernels.segments import Run, Segments

aten = torch.ops.aten

MAX_GRID = 65_535  # a CUDA launch's batch dimension
MAX_DROPOUT_SCORES = 2**31 - 1  # the efficient kernel indexes its random numbers in 32 bits


@dataclass(frozen=True)
class Batched:
    """A fused kernel's two passes, on [B, L, heads, D] with a log-sum-exp of [B, L, heads], extended to segments."""

    kernel_forward: Callable[..., tuple[Tensor, Tensor]]
    kernel_backward: Callable[..., Sequence[Tensor]]

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, dropout: Dropout
    ) -> tuple[Tensor, Tensor]:
        results = (
            self._run_forward(_batch(run, q, k, v), run.prefix, scale, dropout.part(run.start))
            for run in _runs(segments, q.shape[1], dropout)
        )
        out, lse = _join(results, len(q))
        return out, lse

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        segments: Segments,
        scale: float,
        dropout: Dropout,
    ) -> tuple[Tensor, Tensor, Tensor]:
        results = (
            self._run_backward(_batch(run, grad, q, k, v, out, lse), run.prefix, scale, dropout.part(run.start))
            for run in _runs(segments, q.shape[1], dropout)
        )
        dq, dk, dv = _join(results, len(q))
        return dq, dk, dv

    def _run_forward(self, inputs: list[Tensor], prefix: int, scale: float, dropout: Dropout) -> Sequence[Tensor]:
        q, k, v = inputs
        if prefix in (0, q.shape[1]):
            return self.kernel_forward(q, k, v, not prefix, scale, dropout)
        out, lse = self.kernel_forward(q, k[:, :prefix], v[:, :prefix], False, scale, dropout)
        own, own_lse = self.kernel_forward(*(x[:, prefix:] for x in inputs), True, scale, dropout.part(0))
        share = torch.sigmoid(own_lse - lse[:, prefix:]).unsqueeze(3)
        out[:, prefix:] = torch.lerp(out[:, prefix:].to(share.dtype), own.to(share.dtype), share)
        lse[:, prefix:] = torch.logaddexp(lse[:, prefix:], own_lse)
        return out, lse

    def _run_backward(self, inputs: list[Tensor], prefix: int, scale: float, dropout: Dropout) -> Sequence[Tensor]:
        grad, q, k, v, out, lse = inputs
        if prefix in (0, q.shape[1]):
            return self.kernel_backward(*inputs, not prefix, scale, dropout)
        dq, dk, dv = self.kernel_backward(grad, q, k[:, :prefix], v[:, :prefix], out, lse, False, scale, dropout)
        own_dq, own_dk, own_dv = self.kernel_backward(*(x[:, prefix:] for x in inputs), True, scale, dropout.part(0))
        dq[:, prefix:].add_(own_dq)
        return dq, torch.cat([dk, own_dk], 1), torch.cat([dv, own_dv], 1)


def _runs(segments: Segments, heads: int, dropout: Dropout) -> Iterator[Run]:
    """The runs, cut to what one launch can take."""
    for start, rows, length, prefix in segments.runs():
        most = min(MAX_GRID, max(1, MAX_DROPOUT_SCORES // (heads * length**2))) if dropout.rate else MAX_GRID
        for first in range(0, rows, most):
            yield Run(start + first * length, min(most, rows - first), length, prefix)


def _batch(run: Run, *tensors: Tensor) -> list[Tensor]:
    return [x.narrow(0, run.start, run.rows * run.length).unflatten(0, (run.rows, run.length)) for x in tensors]


def _join(results: Iterator[Sequence[Tensor]], tokens: int) -> list[Tensor]:
    """Lay each run's tensors end to end as they arrive. A lone run's are not copied."""
    wholes: list[Tensor] = []
    start = 0
    for result in results:
        parts = [x.flatten(0, 1) for x in result]
        if len(parts[0]) == tokens:
            return [x.contiguous() for x in parts]
        wholes = wholes or [x.new_empty(tokens, *x.shape[1:]) for x in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[start : start + len(part)] = part
        start += len(parts[0])
    return wholes


def _swap(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _cpu_forward(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, dropout: Dropout
) -> tuple[Tensor, Tensor]:
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(*_swap(q, k, v), dropout.rate, causal, scale=scale)
    return out.transpose(1, 2), lse.transpose(1, 2)


def _cpu_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
    dropout: Dropout,
) -> list[Tensor]:
    inputs = _swap(grad, q, k, v, out, lse)
    return _swap(*aten._scaled_dot_product_flash_attention_for_cpu_backward(*inputs, dropout.rate, causal, scale=scale))


def _ungrouped(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """The efficient kernel wants a KV head for each query head."""
    group = q.shape[2] // k.shape[2]
    return [q, *(x.unsqueeze(3).expand(-1, -1, -1, group, -1).flatten(2, 3).contiguous() for x in (k, v))]


def _efficient_forward(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, dropout: Dropout
) -> tuple[Tensor, Tensor]:
    with dropout.seeding(q.device):
        out, lse, *_ = aten._efficient_attention_forward(
            *_ungrouped(q, k, v),
            bias=None,
            cu_seqlens_q=None,
            cu_seqlens_k=None,
            max_seqlen_q=None,
            max_seqlen_k=None,
            dropout_p=dropout.rate,
            custom_mask_type=int(causal),
            compute_log_sumexp=True,
            scale=scale,
        )
    return out, lse[:, :, : q.shape[1]].transpose(1, 2)


def _efficient_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
    dropout: Dropout,
) -> list[Tensor]:
    # CUDA reads the log-sum-exp in 32s and the generator's state on the host; ROCm reads both as they are, on the GPU.
    padding, state_device = (0, q.device) if torch.version.hip else (-q.shape[1] % 32, torch.device("cpu"))
    seed, offset = dropout.philox(state_device)
    dq, dk, dv, _ = aten._efficient_attention_backward(
        grad.contiguous(),
        *_ungrouped(q, k, v),
        bias=None,
        out=out.contiguous(),
        cu_seqlens_q=None,
        cu_seqlens_k=None,
        max_seqlen_q=q.shape[1],
        max_seqlen_k=k.shape[1],
        logsumexp=F.pad(lse.transpose(1, 2), (0, padding), value=math.inf).contiguous(),
        dropout_p=dropout.rate,
        philox_seed=seed,
        philox_offset=offset,
        custom_mask_type=int(causal),
        bias_requires_grad=False,
        scale=scale,
    )
    if k.shape[2] != q.shape[2]:
        dk, dv = (x.unflatten(2, (k.shape[2], -1)).sum(3) for x in (dk, dv))
    return [dq, dk, dv]


CPU_FLASH = Batched(_cpu_forward, _cpu_backward)
EFFICIENT = Batched(_efficient_forward, _efficient_backward)
