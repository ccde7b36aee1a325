"""Times attention's forward and backward passes on each kernel that the device has, with Llama 3 8B's heads."""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.compare import table, this_device
from benchmarks.gpu_check import on_cpu
from benchmarks.kernels import microseconds, step
from megalm_kernels.attention import attention
from megalm_kernels.attention.blocked import BLOCKED
from megalm_kernels.attention.candidates import candidates
from megalm_kernels.attention.dropout import NO_DROPOUT
from megalm_kernels.attention.kernel import Options
from megalm_kernels.attention.selection import AttentionNeeds, select_attention
from megalm_kernels.segments import Segments

HEADS, KV_HEADS, ROWS, DOCUMENTS = 32, 8, 2, 16


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.unflatten(0, (ROWS, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(0, 1)


def timings(versions: dict[str, Callable[..., Tensor]], inputs: list[Tensor], lengths: np.ndarray) -> Iterator[str]:
    """The cells of a row for each version. The first version's results are those that the others must give."""
    grads = [torch.randn_like(inputs[0])]
    # The forward pass has two matmuls over the causal half, and the backward pass four.
    flops = 6 * float(np.square(lengths).sum()) * HEADS * inputs[0].shape[2]
    expected = None
    for name, version in versions.items():
        results = step(version, inputs, grads)
        expected = expected or results
        for got, want in zip(results, expected, strict=True):
            if not (got - want).float().norm() <= 2e-2 * want.float().norm():
                raise RuntimeError(f"{name} differs from {next(iter(versions))}")
        seconds = microseconds(partial(step, version, inputs, grads), calls=10) / 1e6
        yield f"{name} | {1e3 * seconds:.2f} | {flops / seconds / 1e12:.3g}"


def main() -> int:
    device = this_device()
    tokens, size = (64, 8) if on_cpu() else (16384, 128)
    dtype = torch.float32
    if device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    choice = select_attention(AttentionNeeds(HEADS, HEADS // KV_HEADS, size, [None], 0.0), device, dtype, packages=True)
    print(*choice.notices, sep="\n")
    torch.manual_seed(0)
    shapes = [(tokens, heads, size) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    inputs = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    rows = np.arange(ROWS + 1) * tokens // ROWS
    documents = np.sort([0, tokens, *np.random.default_rng(0).choice(range(1, tokens), DOCUMENTS - 1, replace=False)])
    print(table([f"{tokens:,} tokens, {dtype}", "Kernel", "ms", "TFLOP/s"], []))
    for mask, offsets in {f"{ROWS} rows": rows, f"{DOCUMENTS} documents": documents}.items():
        segments = Segments.build(offsets).to(device)
        versions: dict[str, Callable[..., Tensor]] = {}
        versions["megalm's choice"] = partial(attention, segments=segments, kernels=choice.names)
        for kernel in candidates(device, dtype, size, False, True):
            failed = any(kernel.name in notice for notice in choice.notices)
            if kernel is not BLOCKED and not failed and kernel.takes(segments, Options(size**-0.5, None, NO_DROPOUT)):
                versions[kernel.name] = partial(attention, segments=segments, kernels=kernel.name)
        if offsets is rows:
            versions["torch's SDPA"] = sdpa
        for cells in timings(versions, inputs, np.diff(offsets)):
            print(f"| {mask} | {cells} |")
    return int(bool(choice.notices))


if __name__ == "__main__":
    sys.exit(main())
