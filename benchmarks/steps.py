"""Whole training steps in one process, beside transformers."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from benchmarks.compare import Side, race, speedup, table, this_device
from benchmarks.workloads import GPT2, LLAMA, LLAMA_1B, Workload, megalm_steps, run_for, saved, transformers_steps
from megalm.metrics.hardware import peak_flops
from megalm.models.spec import model_flops

SIDE, COUNT = 2048, 8


def matmuls() -> Iterator[float]:
    matrix, product = torch.randn(SIDE, SIDE), torch.empty(SIDE, SIDE)
    for _ in itertools.count():
        for _ in range(COUNT):
            torch.mm(matrix, matrix, out=product)
        yield 0.0


def rows_for(workload: Workload, repeats: int) -> Iterator[Sequence[object]]:
    with saved(workload) as folder:
        config = run_for(f"--model-config {folder}").config
        peers = [
            Side(f"transformers {how}", transformers_steps, (workload, folder, how)) for how in ("eager", "compiled")
        ]
        ours, *_ = sides = [Side("megalm", megalm_steps, (workload, folder)), *peers]
        yardstick = Side("matmul", matmuls, compared=False)
        if torch.cuda.is_available():  # One GPU cannot hold all three, so they cannot take turns.
            for side in sides:
                race([side], repeats, warm_ups=2)
                print(f"{side.name}: first loss {side.first:.4f}, {side.median:.3f} s a step", flush=True)
                if abs(side.first / ours.first - 1) > 1e-2:
                    raise RuntimeError(f"{side.name} computes another loss than megalm")
        else:
            race([*sides, yardstick], repeats, 1e-5, warm_ups=1)
    if torch.cuda.is_available():
        ceiling = peak_flops(this_device(), torch.bfloat16)
    else:
        ceiling = COUNT * 2 * SIDE**3 / yardstick.median
    tokens = workload.batch * workload.length
    flops = model_flops(config, [workload.length] * workload.batch, tokens)
    for side in sides:
        against = ["", ""] if side is ours else [speedup(ours, side), f"{ours.peak_bytes / side.peak_bytes:.0%}"]
        share = f"{flops / side.median / ceiling:.0%} of {ceiling / 1e9:,.0f} GFLOP/s"
        yield [
            workload.name,
            side.name,
            f"{tokens / side.median:,.0f}",
            share,
            f"{side.peak_bytes / 1e6:,.0f}",
            *against,
        ]


def run(repeats: int = 5) -> str:
    workloads = [LLAMA_1B] if torch.cuda.is_available() else [GPT2, LLAMA]
    header = ["Model", "Trainer", "Tokens/s", "Share of the ceiling", "Peak MB", "megalm's speed", "megalm's memory"]
    return table(header, (row for workload in workloads for row in rows_for(workload, repeats)))


if __name__ == "__main__":
    print(run())
