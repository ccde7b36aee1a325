"""One small forward and backward pass of each operation, to learn whether its Triton version works on a device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megalm_kernels.adamw import AdamWStep
from megalm_kernels.routes import Routes
from megalm_kernels.vocab import VocabShard

ROWS = 16
# Relative to the largest value. Several bf16 ulps, because the probe looks for a miscompiled kernel, not for rounding.
PROBE_TOLERANCE = 0.05

Draw = Callable[..., Tensor]
Operation = Callable[..., Any]


def _with_gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor], draw: Draw) -> list[Tensor]:
    return [*outputs, *torch.autograd.grad(outputs, inputs, [draw(*y.shape).detach() for y in outputs])]


def _norm(parameters: int, last_arguments: tuple[float, ...] = ()) -> Callable[[Operation, Draw, int], list[Tensor]]:
    def probe(norm: Operation, draw: Draw, width: int) -> list[Tensor]:
        x, residual = draw(ROWS, width), draw(ROWS, width)
        weights = [draw(width) for _ in range(parameters)]
        without_residual = _with_gradients(norm(x, *weights, 1e-5)[:1], [x, *weights], draw)
        outputs = norm(x, *weights, 1e-5, residual, *last_arguments)
        return without_residual + _with_gradients(outputs, [x, residual, *weights], draw)

    return probe


def _bias_gelu(bias_gelu: Operation, draw: Draw, width: int) -> list[Tensor]:
    x, bias = draw(ROWS, width), draw(width)
    return _with_gradients([bias_gelu(x, bias, True), bias_gelu(x, None, False)], [x, bias], draw)


def _swiglu(swiglu: Operation, draw: Draw, width: int) -> list[Tensor]:
    gate_up = draw(ROWS, 2 * width)
    return _with_gradients([swiglu(gate_up)], [gate_up], draw)


def _rotary(rotary: Operation, draw: Draw, width: int) -> list[Tensor]:
    qkv = draw(ROWS, 4, width)
    angles = draw(ROWS, width // 2).detach().float()
    return _with_gradients(rotary(qkv, angles.cos(), angles.sin(), 2, 1), [qkv], draw)


def _decode_attention(decode_attention: Operation, draw: Draw, width: int) -> list[Tensor]:
    """An empty row, a short one, and one that spans two chunks."""
    q, k, v = draw(3, 4, width).detach().split([2, 1, 1], 1)
    keys, values = draw(2, 3, 1, 272, width).detach()
    positions = torch.tensor([0, 5, 260], device=q.device)
    # Large queries give a few keys most of the weight, so that a wrong one shows.
    return [*decode_attention(4 * q, k, v, keys, values, positions), keys, values]


def _qk_norm_rotary(qk_norm_rotary: Operation, draw: Draw, width: int) -> list[Tensor]:
    qkv, weights = draw(ROWS, 4, width), [draw(width), draw(width)]
    angles = draw(ROWS, width // 2).detach().float()
    outputs = qk_norm_rotary(qkv, angles.cos(), angles.sin(), 2, 1, *weights, 1e-5, 1.0)
    return _with_gradients(outputs, [qkv, *weights], draw)


def _loss(blocked_loss: Operation, draw: Draw, width: int) -> list[Tensor]:
    hidden, weight = draw(ROWS, 16), draw(width, 16)
    targets = torch.arange(ROWS, device=hidden.device) % width
    scales = draw(ROWS).detach().float()
    results = []
    for gather, softcap in ((None, None), (lambda stats: stats.unsqueeze(0), None), (None, 5.0)):
        grad = torch.zeros_like(weight, dtype=torch.float32)
        vocab = VocabShard(0, width, gather)
        options = dict(scales=scales, grad_weight=grad, softcap=softcap, z_loss_coeff=0.01)
        results += [*blocked_loss(hidden, weight, targets, vocab, **options), grad]
    return results


def _adamw(adamw: Operation, draw: Draw, width: int) -> list[Tensor]:
    """An update and a skipped one. The learning rate is large, so that an error in the update shows in the weights."""
    results = []
    for skipped in (0.0, 1.0):
        weights = draw(width).detach()
        master = weights.float().clone()
        grad, exp_avg, exp_avg_sq = (draw(width).detach().float() for _ in range(3))
        scalars = (master.new_full((), value) for value in (3.0, 0.5, skipped))
        step = AdamWStep(1.0, 0.8, 0.95, 0.5, 0.5, *scalars)
        adamw(master, grad, exp_avg, exp_avg_sq.abs_(), step, None if weights.dtype == master.dtype else weights, True)
        results += [master, grad, exp_avg, exp_avg_sq, weights]
    return results


def _routes(tokens: int, device: torch.device) -> Routes:
    """Two picks of four groups. Groups 0 and 1 share the first picks, 2 is empty, and every second token drops one."""
    odd = torch.arange(tokens, device=device) % 2
    return Routes.build(torch.stack([odd, 3 + odd], 1), 4)


def _experts(experts: Operation, draw: Draw, width: int) -> list[Tensor]:
    """With few tokens and with many, because the matmuls then have other tiles."""
    hidden, results = 64, []
    up, down = draw(4 * 2 * width, hidden) / hidden**0.5, draw(4 * hidden, width) / width**0.5
    for tokens in (ROWS // 4, 2 * ROWS + 2):
        inputs = [draw(tokens, hidden), draw(tokens, 2).float(), up, down]
        results += _with_gradients([experts(*inputs, _routes(tokens, up.device))], inputs, draw)
    return results


def _permute(permute: Operation, draw: Draw, width: int) -> list[Tensor]:
    x = draw(ROWS, width).detach()
    return [permute(x, _routes(ROWS, x.device))[: 3 * ROWS // 2]]


def _combine(combine: Operation, draw: Draw, width: int) -> list[Tensor]:
    rows = draw(2 * ROWS, width).detach()
    return [combine(rows, _routes(ROWS, rows.device))]


PROBES = {
    "rms_norm": _norm(parameters=1, last_arguments=(1.0,)),  # A weight offset.
    "layer_norm": _norm(parameters=2),
    "bias_gelu": _bias_gelu,
    "swiglu": _swiglu,
    "geglu": _swiglu,
    "rotary": _rotary,
    "decode_attention": _decode_attention,
    "qk_norm_rotary": _qk_norm_rotary,
    "loss": _loss,
    "adamw": _adamw,
    "experts": _experts,
    "permute": _permute,
    "combine": _combine,
}


def run_probe(name: str, operation: Operation, width: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The operation's outputs and gradients on fixed random inputs. The global RNG state does not change."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(device, dtype).requires_grad_()

    with torch.inference_mode(False), torch.enable_grad():
        return [result.detach() for result in PROBES[name](operation, draw, width)]


def check_close(results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for got, want in zip(results, expected, strict=True):
        if not (got.float() - want.float()).abs().max() <= PROBE_TOLERANCE * want.float().abs().max() + 1e-3:
            raise ArithmeticError("its result differs from torch's")


def cause_of(error: Exception) -> str:
    """A failed probe's error in one line."""
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1]}"
