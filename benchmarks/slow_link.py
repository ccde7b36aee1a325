"""A simulated link between two CPU ranks, which delays their gloo transfers by sleeping.

A transfer starts once both ranks have posted it and the link has finished the transfers before it. It then takes its
bytes over the bandwidth. The link is full duplex: a collective uses both directions, and a send only one.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

# For each method of a process group, the bytes that cross the link in one direction, from the method's arguments.
TRAFFIC: dict[str, Callable[..., int]] = {
    "allreduce": lambda tensors, *_: tensors[0].nbytes,
    "all_gather_single": lambda whole, part, *_: part.nbytes,
    "reduce_scatter_single": lambda part, whole, *_: part.nbytes,
    "all_to_all_single": lambda received, sent, sizes, *_: sent.nbytes // (1 if 0 in (sizes or ()) else 2),
    "send": lambda tensors, *_: tensors[0].nbytes,
    "recv": lambda tensors, *_: tensors[0].nbytes,
}
SCALAR_BYTES = 1024  # Smaller transfers, such as the loss and the gradient norm, pass without delay.
MOST_TRANSFERS = 1 << 20


@dataclass
class Queue:
    posted: np.ndarray  # When each rank posted each transfer, in memory that both ranks share.
    sizes: list[int] = field(default_factory=list)
    finished: int = 0
    free_at: float = 0.0


class SlowLink:
    def __init__(self, folder: Path, methods: Collection[str] = tuple(TRAFFIC)) -> None:
        """Delays these methods of every process group in this process. Both ranks must give the same folder."""
        self.rank = dist.get_rank()
        self.seconds_per_byte = 0.0
        self.carried = 0  # Bytes so far, in one direction.
        self.exposed = 0.0  # Seconds so far in which this rank waited while the link was busy.
        path = folder / "posted"
        if self.rank == 0:
            np.memmap(path, np.float64, "w+", shape=(3, MOST_TRANSFERS, 2))
        dist.barrier()
        *by_sender, collectives = map(Queue, np.asarray(np.memmap(path, np.float64).reshape(3, -1, 2)))
        queues = {"send": by_sender[self.rank], "recv": by_sender[1 - self.rank]}
        for name in methods:
            setattr(dist.ProcessGroup, name, self._delayed(name, queues.get(name, collectives)))

    def _delayed(self, name: str, queue: Queue) -> Callable[..., Any]:
        method = getattr(dist.ProcessGroup, name)

        def post(group: dist.ProcessGroup, *arguments: Any) -> Any:
            size = TRAFFIC[name](*arguments)
            if size < SCALAR_BYTES:
                return method(group, *arguments)
            number = len(queue.sizes)
            queue.sizes.append(size)
            queue.posted[number, self.rank] = time.monotonic()
            self.carried += 0 if name == "recv" else size
            work = method(group, *arguments)
            return DelayedWork(lambda: self._wait(work, queue, number))

        return post

    def _wait(self, work: Any, queue: Queue, number: int) -> None:
        began = time.monotonic()
        work.wait()  # After this the other rank has posted the transfer too.
        while queue.finished <= number:
            start = max(queue.free_at, *queue.posted[queue.finished])
            queue.free_at = start + queue.sizes[queue.finished] * self.seconds_per_byte
            queue.finished += 1
            self.exposed += max(0.0, queue.free_at - max(start, began))
            time.sleep(max(0.0, queue.free_at - time.monotonic()))


@dataclass
class DelayedWork:
    wait: Callable[[], None]
