"""The time for a token against the length of a row, with a sliding window and without one."""

from dataclasses import replace

from benchmarks.compare import Side, race, speedup, table
from benchmarks.workloads import Workload, llama_sizes, megalm_steps, saved

WINDOW = 512
TOKENS = 32 << 10  # In every step, so that the optimizer's share is the same at each length.
# Narrow, so that attention is a large part of the step and any growth in its time shows.
MODEL = Workload("small", "llama", llama_sizes(2, 64, 192, 4, 2, 2048), batch=1)
CASES = [*((WINDOW, length << 10) for length in (2, 4, 8, 16, 32)), (0, 2 << 10), (0, 8 << 10)]


def run(repeats: int = 5) -> str:
    with saved(MODEL) as folder:
        sides = []
        for window, length in CASES:
            workload = replace(MODEL, length=length, batch=TOKENS // length)
            flags = f"--sliding-window {window} --micro-batch-size 1"
            sides.append(Side("megalm", megalm_steps, (workload, folder, flags)))
        race(sides, repeats, None)
    rows = (
        [window or "none", f"{length:,}", f"{side.median / TOKENS * 1e6:.1f}", speedup(sides[0], side)]
        for (window, length), side in zip(CASES, sides, strict=True)
    )
    return table(["Window", "Row", "µs a token", "Time over the first line's"], rows)


if __name__ == "__main__":
    print(run())
