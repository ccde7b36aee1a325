"""Ring attention: each rank's keys and values visit every other rank, while that rank attends to the previous ones.

The partial outputs are merged by their log-sum-exp. Only a rank's own keys and values are saved, so they go round
again in the backward pass, and their gradients follow one step behind.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from megalm.distributed.collectives import Pending, ring_shift
from megalm.distributed.context_parallel.stripes import Call, Stripe, calls_between
from megalm.distributed.mesh import Group, group_named, to_device
from megalm_kernels.attention.batched import CUDNN, CUDNN_MULTIPLE
from megalm_kernels.attention.dispatch import Settings, backward_pass, forward_pass
from megalm_kernels.autograd import direct
from megalm_kernels.segments import Segments, segments_from

# On a CPU, calls on about this many tokens keep a call's results and scratch small. A GPU needs large calls.
CPU_CALL_TOKENS = 1024
VOID_LSE = 1e30  # Under this log-sum-exp a query's probabilities are zero, and so it adds to no gradient.


class DeviceCall(NamedTuple):
    """A `Call` whose arrays are on the device."""

    queries: slice | Tensor
    keys: slice | Tensor
    segments: Segments
    window: int | None
    void: Tensor | None

    def settings(self, whole: Settings, step: int, number: int) -> Settings:
        return whole._replace(window=self.window).part(step, number)


# A micro-batch's calls are worked out once, for all its layers and both passes.
_PLANS: WeakKeyDictionary[Segments, dict[tuple[Any, ...], list[list[DeviceCall]]]] = WeakKeyDictionary()


def ring_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments, settings: Settings, ring: Group) -> Tensor:
    """Attention of this rank's stripe on the whole sequence, which `segments` describes."""
    if torch.compiler.is_compiling():
        assert ring.handle
        return _opaque_forward(q, k, v, segments.host, ring.handle.group_name, *settings)[0]
    return _RingAttention.apply(q, k, v, segments, settings, ring)


def plan(segments: Segments, settings: Settings, ring: Group, device: torch.device) -> list[list[DeviceCall]]:
    """The kernel calls of each step. In step s, a rank has the keys of the rank s places before it."""
    multiple = CUDNN_MULTIPLE if CUDNN.name in settings.kernels and not settings.rate else 0
    plans = _PLANS.setdefault(segments, {})
    key = settings.window, multiple, ring.rank, ring.size
    if key not in plans:
        stripes = [Stripe((ring.rank - step) % ring.size, ring.size) for step in range(ring.size)]
        steps = (calls_between(segments, stripes[0], keys, settings.window, multiple) for keys in stripes)
        if device.type == "cpu":
            steps = ([part for call in calls for part in call.split(CPU_CALL_TOKENS)] for calls in steps)
        plans[key] = [[_on_device(call, device) for call in calls] for calls in steps]
    return plans[key]


def _on_device(call: Call, device: torch.device) -> DeviceCall:
    def moved(index: Any) -> Any:
        return to_device(index.copy(), device) if isinstance(index, np.ndarray) else index

    segments = Segments.build(call.offsets, call.prefixes).to(device)
    void = moved(call.void) if call.void is not None and len(call.void) else None
    return DeviceCall(moved(call.queries), moved(call.keys), segments, call.window, void)


def _visitors(k: Tensor, v: Tensor, ring: Group) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each step's keys and values, after starting to pass them on."""
    held, spare = k.new_empty(2, len(k), 2 * k.shape[1], k.shape[2])
    torch.cat([k, v], 1, out=held)
    for step in range(ring.size):
        arriving = ring_shift(held, ring, spare) if step < ring.size - 1 else None
        yield held[:, : k.shape[1]], held[:, k.shape[1] :]
        if arriving:
            held, spare = arriving.wait(), held


def _forward(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, settings: Settings, ring: Group
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp as [heads, tokens]."""
    steps = plan(segments, settings, ring, q.device)
    out = q.new_zeros(q.shape, dtype=torch.promote_types(q.dtype, torch.float32))
    lse = out.new_full((q.shape[1], len(q)), -torch.inf).T  # Finite after step 0, in which each query sees itself.
    for step, (keys, values) in enumerate(_visitors(k, v, ring)):
        for number, call in enumerate(steps[step]):
            inputs = q[call.queries], keys[call.keys], values[call.keys]
            part, part_lse = forward_pass(*inputs, call.segments, call.settings(settings, step, number))
            if call.void is not None:
                part_lse.index_fill_(1, call.void, -torch.inf)
            _merge(out, lse, call.queries, part, part_lse.T)
            del part  # Otherwise it would last through the next call.
    return out.to(q.dtype), lse.T


def _merge(out: Tensor, lse: Tensor, rows: slice | Tensor, part: Tensor, part_lse: Tensor) -> None:
    """Updates `out` and `lse` in place with some rows' attention on further keys."""
    if isinstance(rows, slice):
        out[rows].lerp_(part.to(out.dtype), torch.sigmoid(part_lse - lse[rows]).unsqueeze(2))
        lse[rows] = torch.logaddexp(lse[rows], part_lse)
        return
    largest = lse.scatter_reduce(0, rows[:, None].expand_as(part_lse), part_lse, "amax")
    merged = (lse - largest).exp_().index_add_(0, rows, (part_lse - largest[rows]).exp_()).log_().add_(largest)
    out.mul_((lse - merged).exp_().unsqueeze(2))
    out.index_add_(0, rows, part * (part_lse - merged[rows]).exp_().unsqueeze(2))
    lse.copy_(merged)


def _backward(
    grad: Tensor, saved: tuple[Tensor, ...], segments: Segments, settings: Settings, ring: Group
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, out, lse = saved
    grad = grad.contiguous()
    steps = plan(segments, settings, ring, q.device)
    tokens, kv_heads, channels = k.shape
    dq = lse.new_zeros(q.shape)
    dkv, spare = lse.new_zeros(2, tokens, 2 * kv_heads, channels)
    arriving = Pending(dkv, ring)
    # A rank's own keys come last, so that their gradients arrive from the other ranks during that step.
    for step, (keys, values) in chain(islice(enumerate(_visitors(k, v, ring)), 1, None), [(0, (k, v))]):
        for number, call in enumerate(steps[step]):
            rows = call.queries
            call_lse = lse[:, rows] if call.void is None else lse[:, rows].index_fill(1, call.void, VOID_LSE)
            inputs = grad[rows], q[rows], keys[call.keys], values[call.keys], out[rows], call_lse.contiguous()
            terms = backward_pass(inputs, call.segments, call.settings(settings, step, number))
            _add(dq, rows, terms[0])
            if number == 0:
                arriving.wait()
            _add(dkv[:, :kv_heads], call.keys, terms[1])
            _add(dkv[:, kv_heads:], call.keys, terms[2])
            del inputs, terms  # Otherwise they would last through the next call.
        if not steps[step]:
            arriving.wait()
        if step:
            arriving = ring_shift(dkv, ring, spare)
            dkv, spare = spare, dkv
    dk, dv = dkv.to(k.dtype).split(kv_heads, 1)
    return dq.to(q.dtype), dk, dv


def _add(total: Tensor, rows: slice | Tensor, term: Tensor) -> None:
    if isinstance(rows, slice):
        total[rows].add_(term)
    else:
        total.index_add_(0, rows, term.to(total.dtype))


@direct
class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, settings: Settings, ring: Group
    ) -> Tensor:
        ctx.arguments = segments, settings, ring
        out, lse = _forward(q, k, v, segments, settings, ring)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(grad, ctx.saved_tensors, *ctx.arguments), None, None, None


# Under torch.compile each pass is one custom operator: the calls change with the mask, and must keep their overlap.
_SETTINGS = "Tensor host, str ring, Tensor? seed, float scale, float rate, SymInt? window, str kernels"


@torch.library.custom_op(
    "megalm::ring_attention", mutates_args=(), schema=f"(Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> (Tensor, Tensor)"
)
def _opaque_forward(q: Tensor, k: Tensor, v: Tensor, host: Tensor, ring: str, *settings: Any) -> tuple[Tensor, Tensor]:
    return _forward(q, k, v, segments_from(host, None), Settings(*settings), group_named(ring))


@torch.library.custom_op(
    "megalm::ring_attention_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor[] saved, {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
)
def _opaque_backward(grad: Tensor, saved: list[Tensor], host: Tensor, ring: str, *settings: Any) -> tuple[Tensor, ...]:
    grads = _backward(grad, tuple(saved), segments_from(host, None), Settings(*settings), group_named(ring))
    return grads[0], *(x.clone(memory_format=torch.contiguous_format) for x in grads[1:])


@_opaque_forward.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _channels = q.shape
    return q.new_empty(q.shape), q.new_empty(heads, tokens, dtype=torch.promote_types(q.dtype, torch.float32))


@_opaque_backward.register_fake
def _(grad: Tensor, saved: list[Tensor], *_: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in saved[:3])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, host, ctx.ring, seed, *ctx.settings = inputs
    ctx.save_for_backward(q, k, v, *output, host, seed)
    ctx.mark_non_differentiable(output[1])


def _autograd_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, host, seed = ctx.saved_tensors
    return *_opaque_backward(grad, saved, host, ctx.ring, seed, *ctx.settings), *[None] * 7


_opaque_forward.register_autograd(_autograd_backward, setup_context=_setup_context)
