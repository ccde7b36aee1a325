"""Times the blocked loss's forward and backward against other losses, and with its soft cap and z-loss."""

import importlib
import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.compare import ratio_range, table
from megalm_kernels import VocabShard, select

Shape = tuple[int, int, int]  # tokens, hidden size, vocabulary
Step = Callable[[], Tensor]

SHAPES = {"cpu": [(2048, 512, 32000), (1024, 512, 128256)], "cuda": [(16384, 2048, 32000), (16384, 2048, 128256)]}
CHUNKS = {"cpu": (256, 512, 1024), "cuda": (1024, 4096, 16384)}
CHUNKED = "F.linear_cross_entropy"
STABILIZERS: dict[str, dict[str, float]] = {
    "z-loss": {"z_loss_coeff": 1e-4},
    "soft cap": {"softcap": 30.0},
    "both": {"softcap": 30.0, "z_loss_coeff": 1e-4},
}


def plain(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), targets)


def dtype_for(device: str) -> torch.dtype:
    has_bf16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def inputs(shape: Shape, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Hidden states, the head's weight, and targets."""
    tokens, width, vocabulary = shape
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, device=device, dtype=dtype_for(device))
    weight = torch.randn(vocabulary, width, device=device, dtype=hidden.dtype).mul_(width**-0.5)
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(vocabulary, (tokens,), device=device)


def ours(hidden: Tensor, weight: Tensor, targets: Tensor, options: Mapping[str, Any]) -> Step:
    scales = torch.full_like(targets, 1 / len(targets), dtype=torch.float32)
    blocked_loss = select("auto", hidden.device.type, hidden.dtype, {"loss": len(weight)}).blocked_loss
    vocab = VocabShard(0, len(weight))

    def step() -> Tensor:
        grad = torch.zeros_like(weight, dtype=torch.float32)  # The baselines also allocate a weight gradient.
        losses, _ = blocked_loss(hidden, weight, targets, vocab, scales=scales, grad_weight=grad, **options)
        return losses.mean()

    return step


def contenders(shape: Shape, device: str, backend: str) -> dict[str, Step]:
    hidden, weight, targets = inputs(shape, device)

    def baseline(function: Callable[..., Tensor]) -> Tensor:
        loss = function(hidden, weight, targets)
        torch.autograd.grad(loss, [hidden, weight])
        return loss.detach()

    baselines: dict[str, Callable[..., Tensor]] = {
        "compiled cross entropy": torch.compile(plain, dynamic=False, backend=backend)
    }
    if hasattr(F, "linear_cross_entropy"):
        for chunk in sorted({min(chunk, len(targets)) for chunk in CHUNKS[device]}):
            options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk, chunking_method=None)
            baselines[f"{CHUNKED}, chunk {chunk}"] = partial(F.linear_cross_entropy, options=options)
    if device == "cuda" and importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss()
        baselines["Liger"] = lambda hidden, weight, targets: liger(weight, hidden, targets)
    theirs = {name: partial(baseline, function) for name, function in baselines.items()}
    return {"megalm": ours(hidden, weight, targets, {}), **theirs}


def loss_and_peak(step: Step, device: str) -> tuple[float, int]:
    """The step's loss, and its peak tensor memory in bytes."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return step().item(), torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        loss = step().item()
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return loss, max(itertools.accumulate(size for _, size in changes))


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step().item()  # On a GPU this waits for the backward pass too, which is earlier in the same CUDA stream.
    return time.perf_counter() - start


def compare(shape: Shape, device: str, repeats: int, backend: str) -> list[str]:
    fp32 = dtype_for(device) == torch.float32
    steps = contenders(shape, device, backend)
    steps["compiled cross entropy"]()
    checked = {name: loss_and_peak(step, device) for name, step in steps.items()}
    our_loss, our_peak = checked["megalm"]
    for name, (loss, _) in checked.items():
        if not abs(loss - our_loss) <= (1e-5 if fp32 else 1e-2) * our_loss:
            raise RuntimeError(f"{name} gives a loss of {loss} at {shape}, and megalm {our_loss}")
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _, name in itertools.product(range(repeats), steps):
        times[name].append(seconds(steps[name]))
    chunked = sorted((name for name in steps if name.startswith(CHUNKED)), key=lambda n: statistics.median(times[n]))
    lines = []
    for name in (name for name in steps if name not in chunked[1:]):
        ratios = [theirs / ours for theirs, ours in zip(times[name], times["megalm"], strict=True)]
        peak = checked[name][1]
        lines.append(
            f"| {' x '.join(f'{n:,}' for n in shape)} | {name} | {statistics.median(times[name]) * 1e3:,.1f} "
            f"| {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) "
            f"| {peak / 1e6:,.0f} | {peak / our_peak:.2f}x |"
        )
    return lines


def run(shapes: Sequence[Shape] | None = None, repeats: int = 3, backend: str = "inductor") -> str:
    """A Markdown table. Of F.linear_cross_entropy's chunk sizes only the fastest is shown."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lines = [
        "| Tokens x hidden x vocabulary | Loss | ms | Time over megalm's (range) | Peak MB | Peak over megalm's |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for shape in shapes or SHAPES[device]:
        lines += compare(shape, device, repeats, backend)
    return "\n".join(lines)


def stabilizers(shapes: Sequence[Shape] | None = None, repeats: int = 9) -> str:
    """A Markdown table of the time with the z-loss and the soft cap, over the time without them."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows = []
    for shape in shapes or SHAPES[device]:
        tensors = inputs(shape, device)
        steps = [ours(*tensors, options) for options in ({}, *STABILIZERS.values())]
        _, *rounds = ([seconds(step) for step in steps] for _ in range(1 + repeats))  # The first is a warm-up.
        without, *others = zip(*rounds, strict=True)
        rows.append([" x ".join(f"{n:,}" for n in shape), *(ratio_range(times, without) for times in others)])
    return table(["Tokens x hidden x vocabulary", *STABILIZERS], rows)


if __name__ == "__main__":
    print(run(), stabilizers(), sep="\n\n")
