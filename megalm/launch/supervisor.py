"""The supervisor: the process that megalm starts to fork and watch local ranks.

It imports torch once and then forks, which would be unsafe in a parent that has used threads or CUDA. It runs no
training code, so it can always forward a signal, report the first failure and kill every rank.
"""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

from megalm.launch.environment import HANDLED_SIGNALS, STOP_SIGNALS, Ranks
from megalm.launch.imports import preload
from megalm.launch.memory import describe_signal


def main(parent_fd: int) -> NoReturn:
    # There is nothing to save or clean up yet, so any signal may simply end this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)
    with open(parent_fd, "rb", closefd=False) as pipe:
        world, modules, memory_advice, spec = pickle.load(pipe)
    preload(*modules)
    signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
    try:
        with tempfile.TemporaryDirectory(prefix="megalm-") as folder:
            status, message = _supervise(parent_fd, world, spec, Path(folder) / "store", memory_advice)
    except OSError as error:
        status, message = 1, f"error: cannot start the ranks: {error}. They need memory, and some space in TMPDIR."
    if message:
        with suppress(OSError):  # The exit status must get through even if stderr is closed.
            # On a terminal, the newline ends an unfinished progress bar.
            print(f"\n{message}" if os.isatty(2) else message, file=sys.stderr, flush=True)
    os._exit(status)


def _supervise(parent_fd: int, world: int, spec: bytes, store: Path, memory_advice: str) -> tuple[int, str]:
    context = multiprocessing.get_context("fork")
    processes: list[BaseProcess] = []
    pipes = [context.Pipe(duplex=False) for _ in range(world)]

    def forward(number: int, _: object) -> None:
        for process in processes:
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    try:
        for rank, (_, sender) in enumerate(pipes):
            process = context.Process(target=_run_rank, args=(spec, Ranks(rank, world, rank, world), store, sender))
            process.start()
            processes.append(process)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent process closes `parent_fd`'s pipe.
        for number in STOP_SIGNALS:
            signal.signal(number, forward)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)
        return _watch(parent_fd, processes, [receiver for receiver, _ in pipes], memory_advice)
    finally:
        # Stop every rank before killing any, or the survivors would report lost connections.
        for ending in (signal.SIGSTOP, signal.SIGKILL):
            forward(ending, None)
        for started in processes:
            started.join()


def _watch(
    parent_fd: int, processes: list[BaseProcess], reports: list[Connection], memory_advice: str
) -> tuple[int, str]:
    while True:
        # The timeout catches a dead rank whose child processes still hold its sentinel open.
        running = [process.sentinel for process in processes if process.exitcode is None]
        ready = wait([parent_fd, *reports, *running], timeout=1 if running else 0)
        if parent_fd in ready:
            return 1, ""
        failed = next((report for report in reports if report in ready), None)
        if failed:
            time.sleep(0.2)  # A peer's lost-connection error can arrive before the death that caused it.
        for rank, process in enumerate(processes):
            if code := process.exitcode:
                ending = f"exited with status {code}." if code > 0 else f"was {describe_signal(-code, memory_advice)}"
                return code if code > 0 else 128 - code, f"error: rank {rank} {ending}"
        if failed:
            return failed.recv()
        if not running:
            return 0, ""


def _run_rank(pickled_spec: bytes, ranks: Ranks, store: Path, report: Connection) -> None:
    import torch.distributed as dist

    from megalm.launch import rank
    from megalm.launch.watchdog import Watchdog

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)
    faulthandler.enable()
    orphan_guard = threading.Thread(target=_die_with_supervisor, daemon=True)
    orphan_guard.start()
    memory_advice = ""
    try:
        spec = pickle.loads(pickled_spec)
        memory_advice = spec.memory_advice
        if spec.interactive and ranks.rank == 0:
            sys.stdin = open(0, closefd=False)  # noqa: SIM115  multiprocessing closed it.
            if sys.stdin.isatty():
                signal.signal(signal.SIGINT, signal.default_int_handler)
        file_store = dist.FileStore(str(store), ranks.world)
        file_store.set_timeout(spec.timeout)
        # The watchdog has its own store, since a store that is waiting for a key blocks its other users.
        watchdog = Watchdog(dist.FileStore(f"{store}-watchdog", -1), ranks, spec.timeout)
        threading.Thread(target=watchdog.run, args=(lambda message: report.send((1, message)),), daemon=True).start()
        rank.run(spec, ranks, file_store)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        rank.finish(spec)
    except BaseException as error:
        with suppress(OSError):
            sys.stdout.flush()
        report.send(rank.describe_failure(error, ranks.rank, memory_advice))
        orphan_guard.join()  # Wait to be killed: exiting would bury the cause under peers' connection errors.


def _die_with_supervisor() -> None:
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
        os._exit(1)
