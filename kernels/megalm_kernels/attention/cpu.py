"""Attention on a CPU: each pass goes to torch's flash kernel or to the blocked one, whichever is faster for it.

The flash kernel computes many masked scores, since it takes 512 keys at a time, but it is a single call. The limits
here were measured on two cores with AVX2.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megalm_kernels.attention.batched import CPU_FLASH
from megalm_kernels.attention.blocked import BLOCKED, work
from megalm_kernels.attention.kernel import Kernel, Options
from megalm_kernels.segments import Segments

LEAST_WORK = 25e6  # In a run of equal segments. With less, the blocked kernel's many calls cost more than it saves.
LONGEST = 4096  # In longer segments, few of the flash kernel's scores are masked.
MOST_THREADS = 4  # More would wait for Python between the blocked kernel's calls.
LEAST_FORWARD_HEAD_SIZE = 64  # With narrower heads, the flash kernel's fused softmax wins the forward pass.


def _blocked_is_faster(q: Tensor, segments: Segments) -> bool:
    _, heads, head_size = q.shape
    return (
        work(heads * segments.scores_per_run, head_size) >= LEAST_WORK
        and segments.longest <= LONGEST
        and q.dtype == torch.float32
        and torch.get_num_threads() <= MOST_THREADS
    )


def _forward(q: Tensor, k: Tensor, v: Tensor, segments: Segments, options: Options) -> tuple[Tensor, Tensor]:
    kernel = BLOCKED if q.shape[2] >= LEAST_FORWARD_HEAD_SIZE and _blocked_is_faster(q, segments) else CPU_FLASH
    return kernel.forward(q, k, v, segments, options)


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, segments: Segments, options: Options
) -> Sequence[Tensor]:
    kernel = BLOCKED if _blocked_is_faster(q, segments) else CPU_FLASH
    return kernel.backward(grad, q, k, v, out, lse, segments, options)


def _fused(q: Tensor, k: Tensor, v: Tensor, segments: Segments, options: Options) -> Tensor | None:
    return None if _blocked_is_faster(q, segments) else CPU_FLASH.fused(q, k, v, segments, options)


CPU = Kernel("CPU flash or blocked attention", _forward, _backward, CPU_FLASH.takes, fused=_fused)
