"""Parallel maps that keep the order of their input and hold a bounded part of it in memory."""

import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from megalm.errors import UserError
from megalm.files import TEMPORARY_ADVICE, explaining_full_disk

JOBS_PER_WORKER = 4  # Jobs in flight: enough to keep the other workers busy while one has a long document.
Job = TypeVar("Job")
Result = TypeVar("Result")
_work: Callable[[Any], Any]  # Set in worker processes only, so that it is not pickled with every job.


def ordered_map(pool: Executor, work: Callable[[Job], Result], jobs: Iterable[Job], workers: int) -> Iterator[Result]:
    """Like `pool.map`, but reads `jobs` lazily. If reading fails, the results of the earlier jobs still come first."""
    pending: deque[Future[Result]] = deque()
    remaining = iter(jobs)
    while True:
        try:
            job = next(remaining)
        except (StopIteration, UserError, OSError) as end:
            yield from (future.result() for future in pending)
            if isinstance(end, StopIteration):
                return
            raise
        pending.append(pool.submit(work, job))
        if len(pending) >= JOBS_PER_WORKER * workers:
            yield pending.popleft().result()


@contextmanager
def process_map(work: Callable[[Job], Result], workers: int) -> Iterator[Callable[[Iterable[Job]], Iterator[Result]]]:
    """Starts tokenizer processes that exit when this one dies, and yields an `ordered_map` of `work` over them.

    Results come back through files, because the pool hangs if a worker is killed halfway through sending a large one.
    """
    # Forked workers share the loaded tokenizer and start at once, but forking is unsafe on macOS.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with tempfile.TemporaryDirectory(prefix="megalm-") as folder:
        pool = ProcessPoolExecutor(workers, context, _start_worker, (work, folder))
        try:
            pool.submit(int).result()  # Fork before the caller opens files or starts threads.
            yield lambda jobs: map(_take_result, ordered_map(pool, partial(_run_job, folder), jobs, workers))
        except BrokenExecutor:
            raise UserError(
                "a tokenizing process died, most likely for lack of memory. Use fewer --workers, or a lower "
                "--max-record-mb with --skip-bad-lines."
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[Any], Any], folder: str) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports Ctrl-C.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True).start()


def _exit_with_parent(folder: str) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)


def _run_job(folder: str, job: Any) -> Path:
    path = Path(folder, os.urandom(16).hex())
    result = pickle.dumps(_work(job))
    with explaining_full_disk(path, TEMPORARY_ADVICE):
        path.write_bytes(result)
    return path


def _take_result(path: Path) -> Any:
    result = pickle.loads(path.read_bytes())
    path.unlink()
    return result
