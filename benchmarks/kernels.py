"""Times each kernel's forward and backward on a GPU, against eager torch, torch.compile and Liger (if installed)."""

import importlib
import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from megalm_kernels import select
from megalm_kernels.adamw import AdamWStep, adamw

EPS = 1e-5
Q_HEADS, KV_HEADS = 32, 8
Operation = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    shapes: list[tuple[int, ...]]
    ours: Operation
    eager: Operation
    liger: Operation | None = None


def liger(module: str, function: str, *args: Any) -> Any:
    return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), function).apply(*args)


def cases(tokens: int, hidden: int, device: str, dtype: torch.dtype) -> dict[str, Case]:
    """The shapes are those of Llama 3 8B when `hidden` is 4,096."""
    ffn = hidden * 7 // 2
    head = hidden // Q_HEADS
    widths = {"rms_norm": hidden, "layer_norm": hidden, "bias_gelu": 4 * hidden, "swiglu": ffn, "rotary": head}
    k = select("triton" if device == "cuda" else "torch", device, dtype, widths | {"qk_norm_rotary": head})
    angles = torch.randn(tokens, head // 2, device=device)
    cos, sin = angles.cos(), angles.sin()
    cos2, sin2 = (table.repeat(1, 2).to(dtype) for table in (cos, sin))
    heads = [Q_HEADS, KV_HEADS, KV_HEADS]

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos2[:, None] + torch.cat([-second, first], -1) * sin2[:, None]

    def eager_rotary(qkv: Tensor) -> tuple[Tensor, ...]:
        q, key, v = qkv.split(heads, 1)
        return rotate(q), rotate(key), v

    def eager_qk_norm_rotary(qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> tuple[Tensor, ...]:
        q, key, v = qkv.split(heads, 1)
        return rotate(F.rms_norm(q, (head,), q_weight, EPS)), rotate(F.rms_norm(key, (head,), k_weight, EPS)), v

    def liger_rotary(qkv: Tensor) -> tuple[Tensor, ...]:
        *q_and_k, v = qkv.split(heads, 1)
        rotated = liger(
            "rope", "LigerRopeFunction", *(x.transpose(0, 1)[None] for x in q_and_k), cos2[None], sin2[None]
        )
        return *(x.squeeze(0).transpose(0, 1) for x in rotated), v

    def eager_swiglu(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    rows, vector = (tokens, hidden), (hidden,)
    return {
        "RMSNorm": Case(
            [rows, vector],
            lambda x, w: k.rms_norm(x, w, EPS)[0],
            lambda x, w: F.rms_norm(x, vector, w, EPS),
            lambda x, w: liger("rms_norm", "LigerRMSNormFunction", x, w, EPS),
        ),
        "add + RMSNorm": Case(
            [rows, rows, vector],
            lambda x, r, w: k.rms_norm(x, w, EPS, r),
            lambda x, r, w: (F.rms_norm(summed := x + r, vector, w, EPS), summed),
            lambda x, r, w: liger("fused_add_rms_norm", "LigerFusedAddRMSNormFunction", x, r, w, EPS),
        ),
        "add + LayerNorm": Case(
            [rows, rows, vector, vector],
            lambda x, r, w, b: k.layer_norm(x, w, b, EPS, r),
            lambda x, r, w, b: (F.layer_norm(summed := x + r, vector, w, b, EPS), summed),
            lambda x, r, w, b: (liger("layer_norm", "LigerLayerNormFunction", summed := x + r, w, b, EPS), summed),
        ),
        "bias + GELU": Case(
            [(tokens, 4 * hidden), (4 * hidden,)],
            lambda x, b: k.bias_gelu(x, b, True),
            lambda x, b: F.gelu(x + b, approximate="tanh"),
        ),
        "SwiGLU": Case(
            [(tokens, 2 * ffn)],
            k.swiglu,
            eager_swiglu,
            lambda x: liger("swiglu", "LigerSiLUMulFunction", *x.chunk(2, -1)),
        ),
        "rotary": Case(
            [(tokens, sum(heads), head)],
            lambda qkv: k.rotary(qkv, cos, sin, Q_HEADS, KV_HEADS),
            eager_rotary,
            liger_rotary,
        ),
        "QK-norm + rotary": Case(
            [(tokens, sum(heads), head), (head,), (head,)],
            lambda qkv, *weights: k.qk_norm_rotary(qkv, cos, sin, Q_HEADS, KV_HEADS, *weights, EPS),
            eager_qk_norm_rotary,
        ),
    }


def step(operation: Operation, inputs: list[Tensor], grad_outputs: list[Tensor]) -> list[Tensor]:
    outputs = as_list(operation(*inputs))
    return [*outputs, *torch.autograd.grad(outputs, inputs, grad_outputs)]


def as_list(outputs: Any) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def microseconds(call: Callable[[], Any], calls: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    wait()
    return (time.perf_counter() - start) / calls * 1e6


def compare(case: Case, device: str, dtype: torch.dtype, repeats: int, calls: int, backend: str) -> str:
    versions = {"megalm": case.ours, "eager": case.eager, "compiled": torch.compile(case.eager, backend=backend)}
    if case.liger and device == "cuda" and importlib.util.find_spec("liger_kernel"):
        versions["Liger"] = case.liger
    inputs = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in case.shapes]
    grad_outputs = [torch.randn(y.shape, device=device, dtype=dtype) for y in as_list(case.eager(*inputs))]
    expected = step(case.eager, inputs, grad_outputs)
    for name, version in versions.items():
        # Pass copies, because Liger overwrites its inputs and output gradients.
        results = step(
            version, [x.detach().clone().requires_grad_() for x in inputs], [x.clone() for x in grad_outputs]
        )
        for got, want in zip(results, expected, strict=True):
            if not (got - want).float().norm() <= 2e-2 * want.float().norm():
                raise RuntimeError(f"{name} differs from eager torch at {case.shapes}")
    steps = {name: partial(step, version, inputs, grad_outputs) for name, version in versions.items()}
    return timed_cells(steps, repeats, calls)


def plain_adamw(
    master: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: AdamWStep, weights: Tensor, zero_grad: bool
) -> None:
    """The update as expressions that torch.compile can fuse. Unlike the other versions, it cannot skip a step."""
    clipped = grad / step.divisor
    mean.lerp_(clipped, 1 - step.beta1)
    square.lerp_(clipped * clipped, 1 - step.beta2)
    update = mean / (1 - step.beta1**step.number) / ((square / (1 - step.beta2**step.number)).sqrt() + step.eps)
    master.mul_(1 - step.lr * step.weight_decay).sub_(step.lr * update)
    weights.copy_(master)
    if zero_grad:
        grad.zero_()


def compare_adamw(
    ours: Operation, size: int, device: str, dtype: torch.dtype, repeats: int, calls: int, backend: str
) -> str:
    """The eager side is torch's fused AdamW, followed by a cast and by zeroing."""
    versions = {"megalm": ours, "eager": adamw, "compiled": torch.compile(plain_adamw, backend=backend)}
    update = AdamWStep(0.1, 0.9, 0.95, 1e-8, 0.1, *(torch.tensor(value, device=device) for value in (3.0, 2.0, 0.0)))
    start = torch.rand(4, size, device=device)
    tensors = {name: [*map(torch.clone, start), start.new_zeros(size, dtype=dtype)] for name in versions}
    steps = {
        name: partial(versions[name], *state, update, weights, zero_grad=True)
        for name, (*state, weights) in tensors.items()
    }
    for call in steps.values():
        call()
    for name, results in tensors.items():
        for got, want in zip(results, tensors["eager"], strict=True):
            if not (got - want).float().norm() <= 1e-3 * want.float().norm():
                raise RuntimeError(f"{name} differs from eager torch in AdamW")
    return timed_cells(steps, repeats, calls)


def timed_cells(steps: Mapping[str, Callable[[], Any]], repeats: int, calls: int) -> str:
    """Times the versions in turns. The first is megalm's."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _, name in itertools.product(range(repeats), steps):
        times[name].append(microseconds(steps[name], calls))
    ratios = [min(theirs) / ours for ours, *theirs in zip(*times.values(), strict=True)]
    cells = [
        f"{statistics.median(times[n]):,.0f}" if n in times else "-" for n in ("megalm", "eager", "compiled", "Liger")
    ]
    return " | ".join([*cells, f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"])


def table(device: str, tokens: int, hidden: int, repeats: int, calls: int, backend: str = "inductor") -> str:
    dtype = torch.float32
    if device == "cuda":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    torch.manual_seed(0)
    lines = [
        f"| {tokens:,} x {hidden:,}, {dtype} | megalm µs | eager µs | compiled µs | Liger µs "
        "| Best peer's time over megalm's (range) |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, case in cases(tokens, hidden, device, dtype).items():
        lines.append(f"| {name} | {compare(case, device, dtype, repeats, calls, backend)} |")
    ours = select("triton" if device == "cuda" else "torch", device, dtype, {"adamw": hidden}).adamw
    cells = compare_adamw(ours, tokens * hidden, device, dtype, repeats, calls, backend)
    lines.append(f"| clip + AdamW + cast + zero | {cells} |")
    return "\n".join(lines)


def run() -> str:
    """A Markdown table, or one line that says why there is none."""
    if not torch.cuda.is_available():
        return "The kernel benchmark needs a GPU, and this machine has none."
    return table("cuda", tokens=16384, hidden=4096, repeats=5, calls=20)


if __name__ == "__main__":
    print(run())
