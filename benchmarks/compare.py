"""Times implementations of the same work in separate processes and alternating rounds, after checking they agree."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

from megalm.distributed.environ import ON_LOOPBACK, temporary_environ
from megalm.launch.cpu import start_up_variables
from megalm.launch.environment import Ranks, variables_of


@dataclass
class Side:
    """One implementation in a comparison. megalm's own have names that start with `megalm`.

    `work(*args)` is a top-level generator that runs on each rank, with the default process group initialised. Each
    `next` does the work once. The first value is not timed, and is compared with the other implementations'.
    """

    name: str
    work: Callable[..., Iterator[float]]
    args: tuple[Any, ...] = ()
    ranks: int = 1
    compared: bool = True  # False for a baseline that does different work, so its first value may differ.
    first: float = 0.0
    seconds: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)  # What each timed round yielded.
    peak_bytes: int = 0  # The maximum over ranks. On a CPU, this is the resident set size.

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def race(sides: Sequence[Side], repeats: int = 3, tolerance: float | None = 1e-4, warm_ups: int = 0) -> Sequence[Side]:
    """Fills in the sides' results. `tolerance` is relative; None is for sides that do different work."""
    with ExitStack() as stack:
        pipes = []
        for side in sides:
            pipes.append(_start(side, stack))
            side.first = _run_once(side, pipes[-1])[0]
            for _ in range(warm_ups):
                _run_once(side, pipes[-1])
            if (
                tolerance is not None
                and side.compared
                and not abs(side.first - sides[0].first) <= tolerance * abs(sides[0].first)
            ):
                raise RuntimeError(f"{side.name} computes {side.first}, but {sides[0].name} {sides[0].first}")
        for _ in range(repeats):
            for side, ranks in zip(sides, pipes, strict=True):
                value, seconds = _run_once(side, ranks)
                side.values.append(value)
                side.seconds.append(seconds)
    return sides


def speedup(ours: Side, theirs: Side) -> str:
    """Formats the median and the range of the per-round speedups of `ours` over `theirs`."""
    return ratio_range(theirs.seconds, ours.seconds)


def ratio_range(theirs: Sequence[float], ours: Sequence[float]) -> str:
    ratios = [slow / fast for slow, fast in zip(theirs, ours, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def this_device() -> Any:
    import torch

    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _start(side: Side, stack: ExitStack) -> list[Connection]:
    context = multiprocessing.get_context("spawn")
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    pipes = []
    for rank in range(side.ranks):
        ours, theirs = context.Pipe()
        process = context.Process(target=_rank_main, args=(side, rank, folder, theirs))
        # megalm starts its ranks with these variables; the baselines run as their users would start them.
        with temporary_environ(start_up_variables() if side.name.startswith("megalm") else {}):
            process.start()
        theirs.close()
        stack.callback(process.join)
        stack.callback(process.kill)
        pipes.append(ours)
    return pipes


def _run_once(side: Side, pipes: list[Connection]) -> tuple[float, float]:
    for pipe in pipes:
        pipe.send(None)
    answers: dict[Any, tuple[float, float, int]] = {}
    while len(answers) < len(pipes):
        for pipe in wait([pipe for pipe in pipes if pipe not in answers]):
            try:
                answers[pipe] = pipe.recv()
            except EOFError:
                raise ChildProcessError(f"a rank of {side.name} failed") from None
    values, seconds, peaks = zip(*(answers[pipe] for pipe in pipes), strict=True)
    side.peak_bytes = max(peaks)
    return values[-1], max(seconds)


def _rank_main(side: Side, rank: int, folder: str, pipe: Connection) -> None:
    ranks = Ranks(rank, side.ranks, rank, side.ranks)
    os.environ.update(ON_LOOPBACK | variables_of(ranks), HF_HUB_DISABLE_PROGRESS_BARS="1")
    import torch
    import torch.distributed as dist

    from megalm.launch.cpu import threads_for
    from megalm.metrics.hardware import peak_memory_bytes

    torch.set_num_threads(threads_for(ranks))
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(rank)
    store = dist.FileStore(f"{folder}/store", side.ranks)
    dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=side.ranks)
    work = side.work(*side.args)
    while pipe.recv() is None:
        start = time.perf_counter()
        value = float(next(work))
        if on_gpu:
            torch.cuda.synchronize()
        pipe.send((value, time.perf_counter() - start, peak_memory_bytes(this_device())))
