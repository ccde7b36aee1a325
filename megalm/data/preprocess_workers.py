"""Tokenizing processes that give results in order, and end when their parent does."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from megalm.errors import UserError

T = TypeVar("T")
JOBS_AHEAD = 4  # For each worker: enough to ride out one long document, and what bounds the memory.


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """Processes that each run `work`. The standard pools' workers would outlive a killed parent."""

    def __init__(self, work: Callable[[Any], Any], count: int) -> None:
        # A fork shares the loaded tokenizer and starts at once, but is not safe on macOS.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self.idle: SimpleQueue[Connection] = SimpleQueue()
        self.processes = []
        for _ in range(count):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(work, theirs), daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.idle.put(ours)
        self.callers = ThreadPoolExecutor(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
        self.callers.shutdown(cancel_futures=True)
        for process in self.processes:
            process.join()

    def map(self, jobs: Iterable[tuple[T, Any]]) -> Iterator[tuple[T, Any]]:
        """For each (label, argument), the label and `work(argument)`. If `jobs` fails, those before it still finish."""
        pending: deque[tuple[T, Future[Any]]] = deque()
        jobs, failure = iter(jobs), None
        while True:
            try:
                label, argument = next(jobs)
            except StopIteration:
                break
            except (UserError, OSError) as error:
                failure = error
                break
            pending.append((label, self.callers.submit(self._call, argument)))
            while pending and (len(pending) >= JOBS_AHEAD * len(self.processes) or pending[0][1].done()):
                label, future = pending.popleft()
                yield label, future.result()
        for label, future in pending:
            yield label, future.result()
        if failure:
            raise failure

    def _call(self, argument: Any) -> Any:
        connection = self.idle.get()
        try:
            connection.send(argument)
            result = connection.recv()
        except (EOFError, OSError):
            raise UserError(
                "a tokenizing process died, most likely for lack of memory. Use fewer --workers, or a lower "
                "--max-record-mb with --skip-bad-lines."
            ) from None
        finally:
            self.idle.put(connection)
        if isinstance(result, UserError):
            raise result
        return result


def _serve(work: Callable[[Any], Any], connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        while True:
            argument = connection.recv()
            try:
                result = work(argument)
            except Exception as error:  # tokenizers raises plain Exception.
                result = UserError(f"the tokenizer failed on the input ({error!r}).")
            connection.send(result)
    except (EOFError, OSError):
        return


def _follow_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
