"""`megalm.run`: runs any command from Python, and returns its metrics."""

import inspect
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TextIO

from megalm.config.flags import words_of
from megalm.launch.environment import launcher_ranks
from megalm.metrics.jsonl import read_metrics
from megalm.plugins import caller


@dataclass(frozen=True)
class Result:
    """What a command left."""

    metrics: list[dict[str, Any]]  # The lines of its metrics file. Those of a resumed run include its earlier starts'.
    output: str  # Its standard output.

    @property
    def final(self) -> dict[str, Any]:
        """The last value of each metric."""
        return {name: value for record in self.metrics for name, value in record.items()}


class CommandError(Exception):
    """A command failed. The exception's text is the command's error message."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status  # The exit status: 2 for bad input, and otherwise mostly 1.


def run(command: str, /, *words: str | Path, **flags: object) -> Result:
    """Runs `megalm COMMAND WORDS FLAGS` in a new process, which starts as many ranks as its layout needs.

    A keyword is a flag: `tp=2` is `--tp 2`, True and False are a switch and its --no- form, a list gives several
    values, and None gives nothing. A class or a function stands for its `FILE.py:NAME`.
    """
    if caller.VARIABLE in os.environ:
        raise RuntimeError('megalm.run was called inside a run. Put it under `if __name__ == "__main__":`.')
    if launcher_ranks():
        raise RuntimeError("megalm.run starts its own ranks. Run this script with plain python, without a launcher.")
    values = {name: _as_flag_value(value) for name, value in flags.items() if value is not None}
    arguments = [sys.executable, "-m", "megalm", *command.split(), *map(str, words), *words_of(values)]
    with tempfile.TemporaryDirectory(prefix="megalm-run-") as folder:
        environment = os.environ | {caller.VARIABLE: folder, "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
        pipes: dict[str, Any] = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8", errors="replace")
        with subprocess.Popen(arguments, env=environment, **pipes) as process, ThreadPoolExecutor(2) as threads:
            output = threads.submit(_echo, process.stdout, sys.stdout)
            errors = threads.submit(_echo, process.stderr, sys.stderr)
            try:
                status = process.wait()
            except BaseException:
                process.terminate()  # A training run saves, and then leaves.
                raise
        if status:
            message = f"\n{errors.result()}".rpartition("\nerror: ")[2] if status == 2 else errors.result()[-2000:]
            raise CommandError(message.strip(), status)
        path = caller.metrics_file_in(Path(folder))
        return Result(read_metrics(path) if path and path.is_file() else [], output.result())


def _as_flag_value(value: object) -> object:
    if isinstance(value, list | tuple | range):
        return tuple(map(_as_flag_value, value))
    return _import_name(value) if inspect.isclass(value) or inspect.isfunction(value) else value


def _import_name(value: Any) -> str:
    module, name = sys.modules[value.__module__], value.__name__
    file = getattr(module, "__file__", None)
    if file is None or getattr(module, name, None) is not value:
        raise TypeError(f"the ranks must import {name}, so define it at the top level of a .py file.")
    return f"{value.__module__ if module.__package__ else os.path.abspath(file)}:{name}"


def _echo(pipe: IO[str] | None, stream: TextIO) -> str:
    lines = []
    for line in pipe or ():
        lines.append(line)
        print(line, end="", file=stream, flush=True)
    return "".join(lines)
