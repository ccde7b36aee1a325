"""Memory and time against the length of a packed row, and the longest row under a memory cap."""

import resource
from collections.abc import Callable, Iterator
from dataclasses import replace

from benchmarks.compare import Side, race, table
from benchmarks.plan_probe import LiveTensors
from benchmarks.workloads import Workload, llama_sizes, megalm_steps, saved, transformers_steps

SMALL = Workload("small", "llama", llama_sizes(2, 64, 192, 8, 2, 2048), 1, document=2048, even=True)
WIDE_VOCABULARY = replace(SMALL, sizes=llama_sizes(2, 64, 192, 4, 2, 128256), document=None)
LONG = "--reset-attention-mask --checkpoint-activations --mlp-tiles 8"
CAP = 4 << 30


def _measured(workload: Workload, folder: str, length: int, cp: int = 1) -> Side:
    side = Side("megalm", megalm_steps, (replace(workload, length=length), folder, f"{LONG} --cp {cp}"), cp)
    return race([side], 1)[0]


def scaling() -> str:
    """What a row adds is the peak less that of a row of one document."""
    with saved(SMALL) as folder:
        idle = {cp: _measured(SMALL, folder, 2048, cp).peak_bytes for cp in (1, 2, 4, 8)}
        cases = [*((length << 10, 1) for length in (16, 64, 128, 512)), *((128 << 10, cp) for cp in (2, 4, 8))]
        rows = []
        for length, cp in cases:
            side = _measured(SMALL, folder, length, cp)
            added = side.peak_bytes - idle[cp]
            figures = (f"{side.peak_bytes / 2**30:.2f}", f"{added / 2**20:,.0f}", f"{added * cp / length:,.0f}")
            rows.append([f"{length:,}", cp, *figures, f"{side.median:.1f}", f"{side.median / length * 1e6:.0f}"])
    header = [
        "Row",
        "CP",
        "Peak GiB of a rank",
        "MiB added by the row",
        "Bytes a token, all ranks",
        "s a step",
        "µs a token",
    ]
    return table(header, rows)


def _tensor_peaks(folder: str, cp: int, lengths: tuple[int, int]) -> Iterator[float]:
    """Yields how much higher the peak of a rank's tensors is in a step on the second length than on the first."""
    peaks = []
    for length in lengths:
        with LiveTensors() as live:
            next(megalm_steps(replace(SMALL, length=length), folder, f"{LONG} --cp {cp}"))
        peaks.append(live.peak)
    yield peaks[1] - peaks[0]


def tensors(sizes: tuple[int, ...] = (1, 2, 4, 8)) -> str:
    """The row's tensors alone, as a GPU's allocator would count them. The resident set also has malloc's gaps."""
    with saved(SMALL) as folder:
        sides = [Side("megalm", _tensor_peaks, (folder, cp, (2048, 128 << 10)), cp) for cp in sizes]
        added = [race([side], 0)[0].first for side in sides]
    rows = [[cp, f"{size / 2**20:,.1f}", f"{added[0] / size:.1f}"] for cp, size in zip(sizes, added, strict=True)]
    return table(["CP", "MiB of tensors added by a row of 131,072", "Divided by"], rows)


def _capped(work: Callable[..., Iterator[float]], *args: object) -> Iterator[float]:
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    try:
        yield from work(*args)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "allocate memory" not in str(error):
            raise
        yield float("inf")


def longest_row() -> str:
    """Rows are one document, so that both sides do the same work. megalm stops at eight times the peer's failure."""
    with saved(WIDE_VOCABULARY) as folder:

        def attempt(name: str, work: Callable[..., Iterator[float]], length: int, how: str) -> list[object]:
            side = Side(name, _capped, (work, replace(WIDE_VOCABULARY, length=length), folder, how))
            fits = race([side], 0, None)[0].first != float("inf")
            return [name, length, f"{side.peak_bytes / 2**30:.2f}" if fits else "out of memory"]

        rows, length = [], 512
        while not rows or rows[-1][2] != "out of memory":
            length *= 2
            rows.append(attempt("transformers, gradient checkpointing", transformers_steps, length, "checkpointed"))
        rows.append(attempt("megalm", megalm_steps, 8 * length, "--checkpoint-activations"))
    return table(["Trainer", "Row", f"Peak GiB, under a cap of {CAP >> 30}"], rows)


def run() -> str:
    return f"{scaling()}\n\n{tensors()}\n\n{longest_row()}"


if __name__ == "__main__":
    print(run())
