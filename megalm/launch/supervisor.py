"""The process between a launcher and the ranks that it starts.

It imports torch once and forks the ranks, which a launcher that has used threads or CUDA could not safely do. It runs
no training code, so it can always pass on a signal, report the first failure and end every rank.
"""

import faulthandler
import importlib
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


def main(lifeline: int) -> NoReturn:
    # There is nothing to save or clean up yet, so any signal may simply end this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)
    with open(lifeline, "rb", closefd=False) as pipe:
        world, kind, job = pickle.load(pipe)
    # torch's optimizers and custom operators import its compiler on first use. That may look at a GPU, hence CPU only.
    importlib.import_module("torch._dynamo" if kind == "cpu" else "torch")
    signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
    with tempfile.TemporaryDirectory(prefix="megalm-") as folder:
        status, message = _keep(lifeline, world, job, Path(folder) / "store")
    if message:
        print("\n" * sys.stderr.isatty() + message, file=sys.stderr, flush=True)  # Below an unfinished progress bar.
    os._exit(status)


def _keep(lifeline: int, world: int, job: bytes, store: Path) -> tuple[int, str]:
    context = multiprocessing.get_context("fork")
    processes: list[BaseProcess] = []
    pipes = [context.Pipe(duplex=False) for _ in range(world)]

    def forward(number: int, _: object) -> None:
        for process in processes:
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    try:
        for rank, (_, theirs) in enumerate(pipes):
            process = context.Process(target=_rank, args=(job, Ranks(rank, world, rank, world), store, theirs))
            process.start()
            processes.append(process)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher answers Ctrl-C by closing the lifeline.
        for number in STOP_SIGNALS:
            signal.signal(number, forward)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)
        return _watch(lifeline, processes, [ours for ours, _ in pipes])
    finally:
        # All are frozen before any is killed, or the last would report their lost connections.
        for ending in (signal.SIGSTOP, signal.SIGKILL):
            forward(ending, None)
        for started in processes:
            started.join()


def _watch(lifeline: int, processes: list[BaseProcess], reports: list[Connection]) -> tuple[int, str]:
    while True:
        # The time-out is for a dead rank whose own children still hold its sentinel open.
        running = [process.sentinel for process in processes if process.exitcode is None]
        ready = wait([lifeline, *reports, *running], timeout=1 if running else 0)
        if lifeline in ready:
            return 1, ""
        failed = next((report for report in reports if report in ready), None)
        if failed:
            time.sleep(0.2)  # If a rank died, this is only its peer's lost connection, and can arrive first.
        for rank, process in enumerate(processes):
            if process.exitcode:
                return _death(rank, process.exitcode)
        if failed:
            explained: tuple[int, str] = failed.recv()
            return explained
        if not running:
            return 0, ""


def _death(rank: int, code: int) -> tuple[int, str]:
    if code > 0:
        return code, f"error: rank {rank} exited with status {code}."
    hint = " The kernel does that when memory runs out." if -code == signal.SIGKILL else ""
    return 128 - code, f"error: rank {rank} was ended by {signal.Signals(-code).name}.{hint}"


def _rank(work: bytes, ranks: Ranks, store: Path, report: Connection) -> None:
    import torch.distributed as dist

    from megalm.launch import rank
    from megalm.launch import watchdog as stalls

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)
    faulthandler.enable()
    watcher = threading.Thread(target=_die_with_keeper, daemon=True)
    watcher.start()
    try:
        job = pickle.loads(work)
        file_store = dist.FileStore(str(store), ranks.world)
        file_store.set_timeout(job.timeout)
        # A file of its own, since a store that is waiting for a key blocks its other users.
        watch = stalls.Watchdog(dist.FileStore(f"{store}-stalls", -1), ranks.rank, ranks.world, job.timeout)
        threading.Thread(target=watch.keep, args=(lambda message: report.send((1, message)),), daemon=True).start()
        rank.run(job, ranks, file_store)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        rank.finish(job)
    except BaseException as error:
        with suppress(OSError):
            sys.stdout.flush()
        report.send(rank.explain(error, ranks.rank))
        watcher.join()  # Until killed: leaving would give the others connection errors, which hide the cause.


def _die_with_keeper() -> None:
    if keeper := multiprocessing.parent_process():
        keeper.join()
        os._exit(1)
