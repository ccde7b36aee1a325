"""Chooses a model's attention kernels when a run starts. On a GPU each is first compared with the blocked kernel."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megalm_kernels.attention.blocked import BLOCKED
from megalm_kernels.attention.candidates import candidates, first_that_takes
from megalm_kernels.attention.dispatch import ALIGNMENT, attention
from megalm_kernels.attention.dropout import NO_DROPOUT, Dropout
from megalm_kernels.attention.kernel import Kernel, Options
from megalm_kernels.probes import cause_of, check_close
from megalm_kernels.segments import Segments

# Each kind of mask that the kernels treat differently, as the arguments of `Segments.build`.
MASKS = {
    "rows": ([0, 256, 512],),
    "irregular rows": ([0, 70, 140],),
    "documents": ([0, 150, 151, 200],),
    "prefixes": ([0, 150, 151, 200], [60, 0, 49]),
    "shared prompts": ([0, 90, 150, 151, 200], [0, 0, 0, 0], [False, True, True, False]),
}
PROBE_WINDOW = 20  # Short enough that one key too many shows in the result.


@dataclass(frozen=True)
class AttentionNeeds:
    """What a model asks of the attention kernels."""

    heads: int  # The query heads on one rank.
    group: int  # The query heads for each KV head.
    head_size: int
    windows: Collection[int | None]
    dropout: float


@dataclass(frozen=True)
class AttentionChoice:
    needs: AttentionNeeds
    kernels: tuple[Kernel, ...]
    notices: tuple[str, ...] = ()

    @property
    def names(self) -> str:
        """The `kernels` argument of `attention`."""
        return ",".join(kernel.name for kernel in self.kernels)

    def describe(self, length: int, packed: bool) -> str:
        """Names the kernels that train on rows of `length` tokens. Unless `packed`, each is one causal segment."""
        masks = {"": Segments.build(np.array([0, length]))}
        if packed:
            offsets = np.array([0, 2, length + 1])
            masks = {"": Segments.build(offsets), " with prefixes": Segments.build(offsets, np.diff(offsets))}
        uses: dict[str, str] = {}
        for window in sorted(self.needs.windows, key=lambda window: window or 0):
            options = Options(1.0, window if window and window < length else None, Dropout(self.needs.dropout, 0))
            for detail, segments in masks.items():
                kernel = first_that_takes(self.kernels, self.needs.heads, segments, options)
                uses.setdefault(kernel.name, (" in sliding windows" if window else "") + detail if uses else "")
        return ", and ".join(name + use for name, use in uses.items())


def select_attention(
    needs: AttentionNeeds, device: torch.device, dtype: torch.dtype, packages: bool
) -> AttentionChoice:
    """The fastest kernels that work here. With `packages`, those from outside torch are tried too."""
    head_size = -(-needs.head_size // ALIGNMENT) * ALIGNMENT
    kernels = candidates(device, dtype, head_size, bool(needs.dropout), packages)
    if device.type != "cuda":
        return AttentionChoice(needs, kernels)
    inputs = torch.randn(512, 4 * needs.group + 4, head_size, generator=torch.Generator().manual_seed(0), device="cpu")
    return checked_choice(needs, kernels, inputs.to(device, dtype))


@torch.inference_mode(False)
@torch.enable_grad()
def checked_choice(needs: AttentionNeeds, kernels: Sequence[Kernel], inputs: Tensor) -> AttentionChoice:
    """Gives each kind of call to the first of `kernels` that takes it. One that fails on any call gets none."""
    used = {BLOCKED}
    for segments, options in _calls(needs, inputs):
        kernel = next(kernel for kernel in kernels if kernel.takes(segments, options))
        try:
            if kernel is not BLOCKED:
                _probe(kernel, inputs[: segments.offsets[-1]].clone(), needs.group, segments, options)
        except Exception as error:  # The libraries, their compilers and the driver share no exception class.
            notice = f"Not using {kernel.name}: it failed on {inputs.device} ({cause_of(error)})."
            rest = checked_choice(needs, [other for other in kernels if other is not kernel], inputs)
            return AttentionChoice(needs, rest.kernels, (notice, *rest.notices))
        used.add(kernel)
    return AttentionChoice(needs, tuple(kernel for kernel in kernels if kernel in used))


def _calls(needs: AttentionNeeds, inputs: Tensor) -> Iterator[tuple[Segments, Options]]:
    """Small calls of each kind that the model can make. Evaluation has no dropout, and short rows have no window."""
    windows = dict.fromkeys([None, *(min(window, PROBE_WINDOW) for window in needs.windows if window)])
    rates = dict.fromkeys([0.0, needs.dropout])
    for mask, window, rate in itertools.product(MASKS.values(), windows, rates):
        segments = Segments.build(*map(np.array, mask)).to(inputs.device)
        # The scale is not the kernels' default, so that a kernel that ignored it would fail.
        yield segments, Options(1.5 * inputs.shape[2] ** -0.5, window, Dropout(rate, 1))


def _probe(kernel: Kernel, inputs: Tensor, group: int, segments: Segments, options: Options) -> None:
    grad, q, k, v = inputs.requires_grad_().split([2 * group, 2 * group, 2, 2], 1)
    scale, window, dropout = options
    seed = torch.tensor(dropout.seed, device="cpu")
    out = attention(q, k, v, segments, dropout.rate, seed, window=window, scale=scale, kernels=kernel.name)
    grad = grad.detach().contiguous()  # As in training. torch caches cuDNN's plans without the gradient's strides.
    eager = [out, *torch.autograd.grad(out, (q, k, v), grad)]
    with torch.no_grad():
        compiled = _both_passes(kernel, [grad, q, k, v], segments, options)
        check_close(compiled, eager)
        if not dropout.rate:
            check_close(eager, _both_passes(BLOCKED, [x.float() for x in (grad, q, k, v)], segments, options))
            return
        # Kernels draw different masks. But the output is linear in v, so these sums agree if both passes draw the same.
        forward_sums = (out.float() * grad).sum(0).unflatten(0, (2, group)).sum(1)
        check_close([(v.float() * eager[3]).sum(0)], [forward_sums])
    _probe(kernel, inputs, group, segments, options._replace(dropout=NO_DROPOUT))


def _both_passes(kernel: Kernel, tensors: list[Tensor], segments: Segments, options: Options) -> list[Tensor]:
    """The output and the gradients, from the calls that the custom operator makes under torch.compile."""
    grad, q, k, v = tensors
    out, lse = kernel.forward(q, k, v, segments, options)
    return [out, *kernel.backward(grad, q, k, v, out, lse.T.contiguous().T, segments, options)]
