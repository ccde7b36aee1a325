"""Runs a function on every rank: in this process, on the ranks that a launcher gave, or on ranks started here."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from megalm.errors import UserError
from megalm.launch.cpu import restart_if_on_cpu, start_up_variables
from megalm.launch.devices import Devices
from megalm.launch.environment import (
    HANDLED_SIGNALS,
    ON_LOOPBACK,
    STOP_SIGNALS,
    LaunchSpec,
    Ranks,
    exported,
    launcher_ranks,
    under_torchrun,
    without_torchrun,
)

T = TypeVar("T")

# Takes this process's import path first, so that it finds the same megalm and the entry's module.
KEEPER = "import sys; sys.path[:] = sys.argv[2:]; from megalm.launch.supervisor import main; main(int(sys.argv[1]))"


def begin() -> None:
    """For the first line of a training program, before any work that may take one rank much longer than the others."""
    restart_if_on_cpu()
    with suppress(UserError):  # `launch` reports it.
        if ranks := launcher_ranks():
            from megalm.launch import external as given

            given.check_in(ranks)


def launch(
    world: int, devices: Devices, timeout_minutes: float, entry: Callable[..., None], *args: Any, tp: int = 1
) -> int:
    """Calls `entry(device, *args)` on `world` ranks with the default process group made. Returns the exit status.

    The entry is a function at the top level of an importable module, and the arguments can be pickled.
    Each run of `tp` ranks should be on one node.
    """
    if _group_exists():  # A caller that made the group also ends it, and sees its errors.
        import torch

        entry(
            torch.device("cuda", torch.cuda.current_device()) if devices.kind == "cuda" else torch.device("cpu"), *args
        )
        return 0
    job = LaunchSpec(devices.kind, timedelta(minutes=timeout_minutes), entry, args, tp)
    if under_torchrun():
        threading.Thread(target=_stop_when_orphaned, args=(os.getppid(),), daemon=True).start()
    if ranks := launcher_ranks():
        from megalm.launch import external as given

        fail_together(_check_world, ranks, world)
        return given.run(job, ranks)
    return _run_here(job) if world == 1 else _start_ranks(job, world)


def fail_together(function: Callable[..., T], *args: Any) -> T:
    """Calls a function that each of a launcher's ranks calls before `launch`, such as parsing or validation.

    Its error is then printed by one rank, and ends them all. A single process just raises it.
    """
    try:
        return function(*args)
    except Exception as error:
        if not _group_exists() and (ranks := launcher_ranks()):
            from megalm.launch import external as given

            given.refuse(error, ranks)
        raise


def _group_exists() -> bool:
    return "torch.distributed" in sys.modules and sys.modules["torch.distributed"].is_initialized()


def _check_world(ranks: Ranks, world: int) -> None:
    if ranks.world != world:
        raise UserError(
            f"the launcher started {ranks.world} ranks, but --tp x --pp x --cp x --dp is {world}. "
            f"Start {world}, or one process, which starts the rest."
        )


def _run_here(job: LaunchSpec) -> int:
    import torch.distributed as dist

    from megalm.launch import rank

    try:
        with exported(ON_LOOPBACK):
            rank.run(job, Ranks(0, 1, 0, 1), dist.HashStore())
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return 0


def _start_ranks(job: LaunchSpec, world: int) -> int:
    """Hands the job to a keeper, over a pipe whose closing, even by SIGKILL, tells it to end the ranks."""
    work = pickle.dumps((world, job.kind, pickle.dumps(job)))
    sys.stdout.flush()
    theirs, ours = os.pipe()
    # The keeper inherits this mask, so a signal waits until each side is ready for it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
    try:
        command = [sys.executable, "-P", "-c", KEEPER, str(theirs), *sys.path]
        environment = without_torchrun() | ON_LOOPBACK | (start_up_variables() if job.kind == "cpu" else {})
        keeper = subprocess.Popen(command, pass_fds=[theirs], stdin=subprocess.DEVNULL, env=environment)
        before = {number: signal.signal(number, lambda sent, _: keeper.send_signal(sent)) for number in STOP_SIGNALS}
    finally:
        os.close(theirs)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        with suppress(BrokenPipeError), open(ours, "wb", closefd=False) as pipe:
            pipe.write(work)
        status = keeper.wait()
    finally:
        os.close(ours)
        keeper.send_signal(signal.SIGINT)
        keeper.wait()
        for number, handler in before.items():
            signal.signal(number, handler)
    if status < 0:
        print(f"error: the ranks were ended by {signal.Signals(-status).name}.", file=sys.stderr)
    return 128 - status if status < 0 else status


def _stop_when_orphaned(torchrun: int) -> None:
    """SIGKILL and SIGUSR1 end torchrun but not its workers."""
    while os.getppid() == torchrun:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
