"""Runs a function on every rank: in this process, on an external launcher's ranks, or on new local ranks."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from megalm.distributed.environ import ON_LOOPBACK, temporary_environ
from megalm.errors import UserError
from megalm.launch import environment
from megalm.launch.cpu import restart_if_on_cpu, start_up_variables
from megalm.launch.devices import Devices, allocator_variables
from megalm.launch.environment import HANDLED_SIGNALS, STOP_SIGNALS, LaunchSpec, Ranks, launcher_ranks
from megalm.launch.imports import preload
from megalm.launch.memory import describe_out_of_memory, describe_signal
from megalm.metrics.streams import survive_lost_output

T = TypeVar("T")

# The supervisor takes this process's sys.path, so that it imports the same megalm and finds the entry point's module.
SUPERVISOR = "import sys; sys.path[:] = sys.argv[2:]; from megalm.launch.supervisor import main; main(int(sys.argv[1]))"


def begin() -> None:
    """Tunes the allocators, guards the log and starts heartbeats. Call it first in a training program."""
    restart_if_on_cpu()
    os.environ.update(allocator_variables())
    survive_lost_output()
    with suppress(UserError):  # `launch` reports a bad environment.
        if ranks := launcher_ranks():
            preload("torch")
            from megalm.launch import external

            external.check_in(ranks)


def launch(
    world: int,
    devices: Devices,
    timeout_minutes: float,
    entry: Callable[..., None],
    *args: Any,
    tp: int = 1,
    memory_advice: str = "",
    modules: Sequence[str] = (),
    interactive: bool = False,
) -> int:
    """Calls `entry(device, *args)` on `world` ranks with the default process group up. Returns the exit status.

    `entry` must be a top-level function of an importable module, and `args` must be picklable.
    """
    if _group_exists():  # The caller owns the process group, and handles the errors.
        import torch

        device = torch.device("cuda", torch.cuda.current_device()) if devices.kind == "cuda" else torch.device("cpu")
        entry(device, *args)
        return 0
    timeout = timedelta(minutes=timeout_minutes)
    spec = LaunchSpec(devices.kind, timeout, entry, args, tp, memory_advice, tuple(modules), interactive)
    if environment.under_torchrun():
        threading.Thread(target=_stop_when_orphaned, args=(os.getppid(),), daemon=True).start()
    if ranks := launcher_ranks():
        from megalm.launch import external

        fail_together(_check_world, ranks, world)
        return external.run(spec, ranks)
    return _run_single_rank(spec) if world == 1 else _run_local_ranks(spec, world)


def fail_together(function: Callable[..., T], *args: Any) -> T:
    """Calls a function that every rank of an external launcher runs before `launch`, such as parsing or validation.

    If it raises, one rank prints the error and all ranks exit. Without a launcher, the error propagates.
    """
    try:
        return function(*args)
    except Exception as error:
        if not _group_exists() and (ranks := launcher_ranks()):
            from megalm.launch import external

            external.abort_all(error, ranks)
        raise


def _group_exists() -> bool:
    return "torch.distributed" in sys.modules and sys.modules["torch.distributed"].is_initialized()


def _check_world(ranks: Ranks, world: int) -> None:
    if ranks.world != world:
        raise UserError(
            f"the launcher started {ranks.world} ranks, but --tp x --pp x --cp x --dp is {world}. "
            f"Start {world}, or one process, which starts the rest."
        )


def _run_single_rank(spec: LaunchSpec) -> int:
    preload("torch")
    import torch.distributed as dist

    from megalm.launch import rank

    try:
        with temporary_environ(ON_LOOPBACK):
            rank.run(spec, Ranks(0, 1, 0, 1), dist.HashStore())
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except Exception as error:
        if not (message := describe_out_of_memory(error, 0, spec.memory_advice)):
            raise
        print(message, file=sys.stderr)
        return 1
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return 0


def _run_local_ranks(spec: LaunchSpec, world: int) -> int:
    """Pipes the spec to a supervisor, which kills the ranks when the pipe closes, even if this process is killed."""
    # Before a GPU's ranks are forked only torch is imported. Other modules may initialise CUDA, which a fork breaks.
    preloaded = ["torch", "megalm.launch.rank", *spec.modules] if spec.device_type == "cpu" else ["torch"]
    payload = pickle.dumps((world, preloaded, spec.memory_advice, pickle.dumps(spec)))
    sys.stdout.flush()
    read_fd, write_fd = os.pipe()
    # The supervisor inherits this mask, so signals stay pending until both processes have their handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
    try:
        command = [sys.executable, "-P", "-c", SUPERVISOR, str(read_fd), *sys.path]
        env = environment.without_torchrun() | ON_LOOPBACK | (start_up_variables() if spec.device_type == "cpu" else {})
        stdin = None if spec.interactive and sys.stdin else subprocess.DEVNULL
        supervisor = subprocess.Popen(command, pass_fds=[read_fd], stdin=stdin, env=env)
        previous = {stop: signal.signal(stop, lambda sent, _: supervisor.send_signal(sent)) for stop in STOP_SIGNALS}
        if spec.interactive and os.isatty(0):  # The terminal signals rank 0 too, which decides what Ctrl-C means.
            previous[signal.SIGINT] = signal.signal(signal.SIGINT, signal.SIG_IGN)
    finally:
        os.close(read_fd)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        with suppress(BrokenPipeError), open(write_fd, "wb", closefd=False) as pipe:
            pipe.write(payload)
        status = supervisor.wait()
    finally:
        os.close(write_fd)
        supervisor.send_signal(signal.SIGINT)
        supervisor.wait()
        for number, handler in previous.items():
            signal.signal(number, handler)
    if status < 0:
        print(f"error: the ranks were {describe_signal(-status, spec.memory_advice)}", file=sys.stderr)
    return 128 - status if status < 0 else status


def _stop_when_orphaned(torchrun_pid: int) -> None:
    """Sends this process SIGTERM once torchrun is gone. SIGKILL and SIGUSR1 end torchrun but not its workers."""
    while os.getppid() == torchrun_pid:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
