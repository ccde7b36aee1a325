"""Runs a function on real ranks, in a fraction of a second.

The ranks are forked from one server that has torch loaded. It also imports each function's module, once, so a test
module's own imports are not paid for again by every rank. The standard forkserver cannot do that after it has started.
"""

import atexit
import faulthandler
import functools
import importlib
import importlib.util
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class RankFailure(AssertionError):
    """A rank raised, died or hung. The message holds its traceback, or every rank's stack."""


def run_ranks(world, function, *args, timeout=120, device="cpu", preload=()):
    """Each rank's `function(*args)`, with the default process group made: gloo, or NCCL for device="cuda".

    `function` is defined at the top level of a module. Tensors come back on the CPU. `preload` names further modules
    for the server to import once. The ranks get the caller's environment, working folder, stdout and stderr.
    """
    module = sys.modules[function.__module__]
    server, connection = _server(frozenset(item for item in os.environ.items() if item[0].startswith("HF_")))
    with tempfile.TemporaryDirectory(prefix="megalm-ranks-") as name:
        folder = Path(name)
        (folder / "work").write_bytes(pickle.dumps((function, args)))
        context = (dict(os.environ), os.getcwd(), sys.path, preload, module.__name__, module.__file__)
        try:
            connection.send((context, folder, world, device, timeout))
            for descriptor in (1, 2):
                send_handle(connection, descriptor, server.pid)
            failure = connection.recv()
        except BaseException:
            _stop(server, connection)
            _server.cache_clear()
            raise
        if failure:
            raise RankFailure(failure)
        return [torch.load(folder / f"result{rank}", map_location="cpu", weights_only=False) for rank in range(world)]


@functools.cache
def _server(hub_variables):
    """One for each setting of these variables, which the hub's client reads only when it is imported."""
    ours, theirs = multiprocessing.Pipe()
    server = subprocess.Popen(
        [sys.executable, "-P", __file__, str(theirs.fileno())],
        pass_fds=[theirs.fileno()],
        stdin=subprocess.DEVNULL,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    theirs.close()
    atexit.register(_stop, server, ours)
    return server, ours


def _stop(server, connection):
    connection.close()
    server.wait()


def _serve(connection):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller closes the connection, and that ends the ranks.
    importlib.import_module("torch._dynamo")
    while True:
        context, *run = connection.recv()
        for descriptor in (1, 2):
            received = recv_handle(connection)
            os.dup2(received, descriptor)
            os.close(received)
        try:
            _adopt(*context)
        except BaseException:
            connection.send(traceback.format_exc())
        else:
            connection.send(_run(connection, context, *run))


def _adopt(environment, folder, path, preload, name, file):
    os.environ.clear()
    os.environ.update(environment, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")  # As on megalm's own ranks.
    os.chdir(folder)
    sys.path[:] = path
    for other in preload:
        importlib.import_module(other)
    if name in sys.modules:
        return
    if not Path(file).name.startswith("test_"):
        importlib.import_module(name)
        return
    # The name that pytest's importlib mode gives a test module need not be importable.
    spec = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Unpickling imports the top package, and through it any other test module that an argument's class is in.
    top = sys.modules.setdefault(name.partition(".")[0], type(sys)("parent"))
    top.__path__ = [str(Path(__file__).parents[1])]
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _run(caller, context, folder, world, device, timeout):
    """What went wrong, or None."""
    # CUDA does not survive a fork, and a test module may have touched it to decide what to skip.
    processes = multiprocessing.get_context("spawn" if device == "cuda" else "fork")
    ranks, running = [], {}
    try:
        for rank in range(world):
            ours, theirs = processes.Pipe()
            ranks.append(processes.Process(target=_rank, args=(theirs, context, folder, rank, world, device, timeout)))
            ranks[-1].start()
            theirs.close()
            running[ours] = rank
        deadline = time.monotonic() + timeout
        while running:
            ready = wait([caller, *running], max(0, deadline - time.monotonic()))
            if caller in ready:
                raise EOFError
            if not ready:
                for rank in running.values():
                    os.kill(ranks[rank].pid, signal.SIGUSR2)
                time.sleep(0.5)
                stacks = (f"rank {rank}:\n{_stack(folder, rank)}" for rank in running.values())
                return f"still running after {timeout} s:\n" + "\n".join(stacks)
            failures = []
            for pipe in ready:
                rank = running.pop(pipe)
                try:
                    if error := pipe.recv():
                        failures.append(f"rank {rank} failed:\n{error}")
                except EOFError:
                    ranks[rank].join()
                    return f"rank {rank} died with exit code {ranks[rank].exitcode}:\n{_stack(folder, rank)}"
            if failures:
                return failures[0]
        return None
    finally:
        for process in ranks:
            process.kill()
        for process in ranks:
            process.join()


def _stack(folder, rank):
    file = folder / f"stack{rank}"
    return file.read_text() if file.exists() else ""


def _rank(pipe, context, folder, rank, world, device, timeout):
    with open(folder / f"stack{rank}", "w") as stacks:
        faulthandler.enable(stacks)
        faulthandler.register(signal.SIGUSR2, stacks)
        error = None
        try:
            _adopt(*context)
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
            torch.set_num_threads(1)
            if device == "cuda":
                torch.cuda.set_device(rank)
            store, patience = dist.FileStore(str(folder / "store"), world), timedelta(seconds=timeout + 60)
            backend = "nccl" if device == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=patience)
            function, args = pickle.loads((folder / "work").read_bytes())
            torch.save(function(*args), folder / f"result{rank}")
        except BaseException:
            error = traceback.format_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        pipe.send(error)
        # Stay until killed: leaving would give the others connection errors, which hide the cause.
        multiprocessing.parent_process().join()
        os._exit(1)


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os._exit(0)
