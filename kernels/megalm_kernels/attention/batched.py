"""Attention from torch's fixed-length fused kernels, with one call for each run of equal segments.

These kernels align the causal mask to the upper left, so a segment with a bidirectional prefix takes two calls: all
queries attend to the prefix's keys, and the suffix attends causally to itself. The two outputs are merged by their
log-sum-exp, and both backward calls receive the merged output and log-sum-exp. A shared prompt is merged in likewise,
from one further call in which the queries of all its continuations attend to its keys.

The memory-efficient kernel's variable-length mode is not used: its forward and backward index dropout's random numbers
differently, its log-sum-exp takes (segments x longest segment) memory, and its mask and layout differ on ROCm.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megalm_kernels.attention.dropout import Dropout
from megalm_kernels.attention.kernel import MAX_GRID, Kernel, Options
from megalm_kernels.segments import Run, Segments

aten = torch.ops.aten

CUDNN_MULTIPLE = 128  # cuDNN before 9.15.1 is wrong at other lengths
MAX_DROPOUT_SCORES = 2**31 - 1  # the memory-efficient kernel indexes dropout's random numbers in 32 bits


@dataclass(frozen=True)
class Batched:
    """Applies a fixed-length kernel to segments. The kernel takes [B, L, heads, D], and its LSE is [B, L, heads]."""

    kernel_forward: Callable[..., tuple[Tensor, Tensor]]
    kernel_backward: Callable[..., Sequence[Tensor]]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, options: Options) -> tuple[Tensor, Tensor]:
        results = (
            self._run_forward(_batch(run, q, k, v), run.prefix, options.part(run.start))
            for run in _runs(segments, q.shape[1], options.dropout)
        )
        out, lse = _concatenate(results, len(q))
        for start, end, stop in segments.shared_prompts:
            inputs = q[None, end:stop], k[None, start:end], v[None, start:end]
            on_prompt = self.kernel_forward(*inputs, False, options.part(len(q) + start))
            _merge(out[None, end:stop], lse[None, end:stop], *on_prompt)
        return out.contiguous(), lse

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        segments: Segments,
        options: Options,
    ) -> tuple[Tensor, Tensor, Tensor]:
        results = (
            self._run_backward(_batch(run, grad, q, k, v, out, lse), run.prefix, options.part(run.start))
            for run in _runs(segments, q.shape[1], options.dropout)
        )
        dq, dk, dv = _concatenate(results, len(q))
        for start, end, stop in segments.shared_prompts:
            queries, keys = (None, slice(end, stop)), (None, slice(start, end))
            inputs = grad[queries], q[queries], k[keys], v[keys], out[queries], lse[queries]
            on_prompt = self.kernel_backward(*inputs, False, options.part(len(q) + start))
            for total, term in zip((dq[queries], dk[keys], dv[keys]), on_prompt, strict=True):
                total.add_(term)
        return dq.contiguous(), dk.contiguous(), dv.contiguous()

    def _run_forward(self, inputs: list[Tensor], prefix: int, options: Options) -> Sequence[Tensor]:
        q, k, v = inputs
        if prefix in (0, q.shape[1]):
            return self.kernel_forward(q, k, v, not prefix, options)
        out, lse = self.kernel_forward(q, k[:, :prefix], v[:, :prefix], False, options)
        on_suffix = self.kernel_forward(*(x[:, prefix:] for x in inputs), True, options.part(0))
        _merge(out[:, prefix:], lse[:, prefix:], *on_suffix)
        return out, lse

    def _run_backward(self, inputs: list[Tensor], prefix: int, options: Options) -> Sequence[Tensor]:
        grad, q, k, v, out, lse = inputs
        if prefix in (0, q.shape[1]):
            return self.kernel_backward(*inputs, not prefix, options)
        dq, dk, dv = self.kernel_backward(grad, q, k[:, :prefix], v[:, :prefix], out, lse, False, options)
        suffix_dq, suffix_dk, suffix_dv = self.kernel_backward(*(x[:, prefix:] for x in inputs), True, options.part(0))
        dq[:, prefix:].add_(suffix_dq)
        return dq, torch.cat([dk, suffix_dk], 1), torch.cat([dv, suffix_dv], 1)


def _merge(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> None:
    """Updates `out` and `lse` in place with the same queries' attention on further keys."""
    weight = torch.sigmoid(other_lse - lse).unsqueeze(3)
    out.copy_(torch.lerp(out.to(weight.dtype), other_out.to(weight.dtype), weight))
    lse.copy_(torch.logaddexp(lse, other_lse))


def _runs(segments: Segments, heads: int, dropout: Dropout) -> Iterator[Run]:
    """The runs of equal segments, split so that each fits the limits of one kernel launch."""
    for run in segments.runs():
        yield from run.split(min(MAX_GRID, MAX_DROPOUT_SCORES // (heads * run.length**2)) if dropout.rate else MAX_GRID)


def _batch(run: Run, *tensors: Tensor) -> list[Tensor]:
    tokens = run.rows * run.length
    if tokens < tensors[0].shape[0]:
        tensors = tuple(x.narrow(0, run.start, tokens) for x in tensors)
    return [x.view(run.rows, run.length, *x.shape[1:]) for x in tensors]


def _concatenate(results: Iterator[Sequence[Tensor]], tokens: int) -> list[Tensor]:
    """Concatenate the runs' results along the token dimension as they are computed. A single run is not copied."""
    outputs: list[Tensor] = []
    start = 0
    for result in results:
        parts = [x.flatten(0, 1) for x in result]
        if parts[0].shape[0] == tokens:
            return parts
        outputs = outputs or [x.new_empty(tokens, *x.shape[1:]) for x in parts]
        for output, part in zip(outputs, parts, strict=True):
            output[start : start + len(part)] = part
        start += len(parts[0])
    return outputs


def _swap_length_and_heads(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _as_rows(segments: Segments, *tensors: Tensor) -> list[Tensor]:
    """View segments of one length as [rows, heads, length, D]."""
    return [x.view(-1, segments.longest, *x.shape[1:]).transpose(1, 2) for x in tensors]


def _cpu_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, options: Options) -> tuple[Tensor, Tensor]:
    q, k, v = _swap_length_and_heads(q, k, v)
    out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, options.dropout.rate, causal, scale=options.scale
    )
    return out.transpose(1, 2), lse.transpose(1, 2)


def _cpu_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    options: Options,
) -> list[Tensor]:
    inputs = _swap_length_and_heads(grad, q, k, v, out, lse)
    return _swap_length_and_heads(
        *aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *inputs, options.dropout.rate, causal, scale=options.scale
        )
    )


def _cpu_fused(q: Tensor, k: Tensor, v: Tensor, segments: Segments, options: Options) -> Tensor | None:
    if segments.causal_batch is None or torch.is_autocast_enabled("cpu"):
        return None
    q, k, v = _as_rows(segments, q, k, v)
    out, _ = torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True, scale=options.scale)
    return out.transpose(1, 2).flatten(0, 1)


def _cpu_takes(segments: Segments, options: Options) -> bool:
    return options.window is None and not options.dropout.rate


def _repeat_kv_heads(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Expand grouped-query K and V, because the memory-efficient kernel needs one KV head per query head."""
    group = q.shape[2] // k.shape[2]
    return [q, *(x.unsqueeze(3).expand(-1, -1, -1, group, -1).flatten(2, 3).contiguous() for x in (k, v))]


def _efficient_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, options: Options) -> tuple[Tensor, Tensor]:
    with options.dropout.seeding(q.device):
        out, lse, *_ = aten._efficient_attention_forward(
            *_repeat_kv_heads(q, k, v),
            bias=None,
            cu_seqlens_q=None,
            cu_seqlens_k=None,
            max_seqlen_q=None,
            max_seqlen_k=None,
            dropout_p=options.dropout.rate,
            custom_mask_type=int(causal),
            compute_log_sumexp=True,
            scale=options.scale,
            window_size=options.window,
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
    options: Options,
) -> list[Tensor]:
    # CUDA needs the log-sum-exp padded to a multiple of 32, and the RNG state on the CPU. ROCm needs neither.
    padding = 0 if torch.version.hip else -q.shape[1] % 32
    state_device = q.device if torch.version.hip else torch.device("cpu")
    seed, offset = options.dropout.philox(state_device)
    dq, dk, dv, _ = aten._efficient_attention_backward(
        grad.contiguous(),
        *_repeat_kv_heads(q, k, v),
        bias=None,
        out=out.contiguous(),
        cu_seqlens_q=None,
        cu_seqlens_k=None,
        max_seqlen_q=q.shape[1],
        max_seqlen_k=k.shape[1],
        logsumexp=F.pad(lse.transpose(1, 2), (0, padding), value=math.inf).contiguous(),
        dropout_p=options.dropout.rate,
        philox_seed=seed,
        philox_offset=offset,
        custom_mask_type=int(causal),
        bias_requires_grad=False,
        scale=options.scale,
        window_size=options.window,
    )
    if k.shape[2] != q.shape[2]:
        dk, dv = (x.unflatten(2, (k.shape[2], -1)).sum(3) for x in (dk, dv))
    return [dq, dk, dv]


def _efficient_takes(segments: Segments, options: Options) -> bool:
    """The kernel has a window only under a causal mask, and only on CUDA."""
    return options.window is None or not (segments.has_prefix or segments.shared_prompts or torch.version.hip)


def _efficient_fits(heads: int, segments: Segments, options: Options) -> bool:
    if not options.dropout.rate or torch.version.hip:
        return True
    on_prompts = [(end - start) * (stop - end) for start, end, stop in segments.shared_prompts]
    return heads * max([segments.longest**2, *on_prompts]) <= MAX_DROPOUT_SCORES


def _cudnn_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, options: Options) -> tuple[Tensor, Tensor]:
    out, lse, *_ = aten._scaled_dot_product_cudnn_attention.default(
        *_swap_length_and_heads(q, k, v), None, compute_log_sumexp=True, is_causal=causal, scale=options.scale
    )
    return out.transpose(1, 2), lse.flatten(2).transpose(1, 2)


def _cudnn_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, options: Options
) -> list[Tensor]:
    unused = q.new_empty((), dtype=torch.int64)
    grads = aten._scaled_dot_product_cudnn_attention_backward.default(
        *_swap_length_and_heads(grad, q, k, v, out),
        logsumexp=lse.transpose(1, 2).contiguous().unsqueeze(3),
        philox_seed=unused,
        philox_offset=unused,
        attn_bias=None,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=q.shape[1],
        max_k=k.shape[1],
        dropout_p=0.0,
        is_causal=causal,
        scale=options.scale,
    )
    return _swap_length_and_heads(*grads)


def _cudnn_fused(q: Tensor, k: Tensor, v: Tensor, segments: Segments, options: Options) -> Tensor:
    out, *_ = aten._scaled_dot_product_cudnn_attention.default(
        *_as_rows(segments, q, k, v), None, compute_log_sumexp=True, is_causal=True, scale=options.scale
    )
    return out.transpose(1, 2).flatten(0, 1)


def _cudnn_takes(segments: Segments, options: Options) -> bool:
    """cuDNN compiles a kernel for each shape, so it does not get the irregular lengths of fine-tuning batches."""
    plain = segments.causal_batch is not None and options.window is None and not options.dropout.rate
    return plain and segments.longest % CUDNN_MULTIPLE == 0 and len(segments.prefixes) <= MAX_GRID


_cpu = Batched(_cpu_forward, _cpu_backward)
_efficient = Batched(_efficient_forward, _efficient_backward)
_cudnn = Batched(_cudnn_forward, _cudnn_backward)
CPU_FLASH = Kernel("CPU flash attention", _cpu.forward, _cpu.backward, _cpu_takes, fused=_cpu_fused)
EFFICIENT = Kernel(
    "memory-efficient attention", _efficient.forward, _efficient.backward, _efficient_takes, _efficient_fits
)
CUDNN = Kernel("cuDNN", _cudnn.forward, _cudnn.backward, _cudnn_takes, fused=_cudnn_fused)
