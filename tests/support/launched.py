"""A small program over `launch`, for tests that need a real launcher: `launched.py WORLD BEHAVIOUR`."""

import ctypes
import json
import os
import signal
import sys
import time

from megalm.errors import UserError
from megalm.launch.devices import choose_device
from megalm.launch.environment import launcher_ranks
from megalm.launch.start import begin, fail_together, launch

MINUTES = float(os.environ.get("MINUTES", 1))


def say(**fields):
    os.write(1, json.dumps(fields).encode() + b"\n")


def entry(device, behaviour):
    import torch
    import torch.distributed as dist

    rank, total = dist.get_rank(), torch.ones(1, device=device)
    stops = []
    for number in (signal.SIGTERM, signal.SIGUSR1) if behaviour == "wait" else ():
        signal.signal(number, lambda sent, _: stops.append(sent))
    dist.all_reduce(total)
    say(
        rank=rank,
        total=total.item(),
        pids=[os.getpid(), os.getppid()],
        place=[os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")],
        elastic="TORCHELASTIC_RUN_ID" in os.environ,
        threads=torch.get_num_threads(),
        flushed=(torch.tensor(1e-30) * 1e-10).item() == 0,
    )
    if behaviour == "refuse":
        raise UserError("every rank refuses")
    if behaviour in ("raise", "die"):
        if rank == 0:
            dist.recv(total, 1)
        elif rank > 1:
            time.sleep(600)  # Like a rank inside NCCL, which no lost connection wakes.
        elif behaviour == "die":
            signal.raise_signal(signal.SIGKILL)
        raise ZeroDivisionError("the cause")
    if behaviour in ("hang", "freeze"):
        if rank == 1 and behaviour == "freeze":
            ctypes.PyDLL(None).sleep(600)  # Keeps the interpreter's lock.
        if rank == 1:
            time.sleep(600)  # The hung line.
        dist.all_reduce(total)
    if behaviour == "wait":
        while not stops:
            time.sleep(0.05)
        time.sleep(0.3)
        say(saved=rank, by=stops[0])


def validate(behaviour):
    if behaviour == "invalid" or (behaviour == "invalid-on-one" and launcher_ranks().rank == 1):
        raise UserError("bad flag")
    if behaviour == f"slow-{os.environ.get('SLURM_PROCID')}":
        time.sleep(3 * 60 * MINUTES)
    if behaviour == "die-early" and launcher_ranks().rank == 1:
        signal.raise_signal(signal.SIGKILL)


if __name__ == "__main__":
    from support import launched

    world, behaviour = int(sys.argv[1]), sys.argv[2]
    if launcher_ranks():
        begin()
    fail_together(validate, behaviour)
    try:
        sys.exit(launch(world, choose_device(True, world, False, None), MINUTES, launched.entry, behaviour))
    except KeyboardInterrupt:
        sys.exit(130)
