"""Runs the parts of `make gpu-check` within one time limit, and writes one report. It installs nothing."""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from megalm.files import atomic_write
from megalm.launch.devices import allocator_variables, find_gpus

GRACE_SECONDS = 10.0  # How long an interrupted part has to print what it found.
MOST_TEST_WORKERS = 12
LINES_SHOWN = 25
MARKED_FOR_GPU = re.compile(r"mark\.gpu|NEEDS_GPU|BACKENDS|[=*]GPU\b")  # The marker, or a name in tests/support for it.


class Part(NamedTuple):
    name: str
    arguments: tuple[str, ...]  # Of `python`.
    seconds: float  # The least time that the part gets, if so much is left. It also gets a share of any spare time.
    packages: tuple[str, ...] = ()  # The part cannot run without these.
    timed: bool = True  # A timed part has the machine to itself. Neighbours that are not timed run at the same time.
    default: bool = True


class Result(NamedTuple):
    name: str
    verdict: str
    output: str = ""


def parts_for(cpu: bool) -> list[Part]:
    def own(module: str) -> tuple[str, ...]:
        return "-m", f"benchmarks.gpu_check.{module}", *(["--cpu"] if cpu else [])

    def benchmark(module: str, shrunken: str) -> tuple[str, ...]:
        code = f"from benchmarks.{module} import *; print({shrunken})"
        return ("-c", code) if cpu else ("-m", f"benchmarks.{module}")

    return [
        Part("mfu", own("mfu"), 90),
        Part("nccl", own("nccl"), 40),
        Part("attention", own("attention"), 35),
        Part("decoding", own("decoding"), 60),
        Part("tests", pytest_arguments(), 200, ("pytest", "pytest_timeout", "hypothesis", "transformers"), timed=False),
        Part("tasks", own("tasks"), 200, ("tokenizers",), timed=False),
        Part("kernels", benchmark("kernels", "table('cpu', 4, 128, 1, 1, 'eager')"), 70, () if cpu else ("triton",)),
        Part("loss", benchmark("loss", "run([(8, 16, 64)], 1, 'eager')"), 50),
        Part("steps", ("-m", "benchmarks.steps"), 300, ("transformers",), default=False),
        Part("generate", ("-m", "benchmarks.generate"), 200, ("transformers",), default=False),
        Part("experts", ("-m", "benchmarks.experts"), 300, ("transformers",), default=False),
    ]


def pytest_arguments() -> tuple[str, ...]:
    """Names only the files that may have GPU tests, since every worker imports all the files that are named."""
    # The kernels' many short tests go last, where they fill the workers that the long ones leave idle.
    paths = sorted(Path("tests").rglob("test_*.py"), key=lambda path: (path.parent.name == "kernels", path))
    files = [str(path) for path in paths if MARKED_FOR_GPU.search(path.read_text(encoding="utf-8"))]
    workers = min(MOST_TEST_WORKERS, (os.cpu_count() or 1) - 1)
    parallel = ["-n", str(workers), "--maxschedchunk=1"] if workers > 1 and find_spec("xdist") else []
    options = ["-q", "-m", "gpu", "-rfE", "--tb=short", "--timeout=150", "--continue-on-collection-errors"]
    return "-m", "pytest", *options, *parallel, *files


class Running:
    """A part's process. Its output goes to a file, so that none is lost however it ends."""

    def __init__(self, part: Part) -> None:
        self.name = part.name
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.started = time.monotonic()
        self.verdict: str | None = None
        self.process = subprocess.Popen(
            [sys.executable, "-u", *part.arguments],
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=subprocess.STDOUT,
            env=os.environ | allocator_variables() | ({} if part.timed else {"OMP_NUM_THREADS": "1"}),
            start_new_session=True,
        )

    def has_ended(self) -> bool:
        if self.verdict is None and self.process.poll() is not None:
            outcome = "FAILED" if self.process.returncode else "passed"
            self.verdict = f"{outcome} in {time.monotonic() - self.started:.0f} s"
        return self.verdict is not None

    def interrupt(self) -> None:
        """On Ctrl-C's signal pytest prints the failures so far, and any other part prints where it was."""
        if not self.has_ended():
            self.verdict = f"STOPPED after {time.monotonic() - self.started:.0f} s"
            self._signal(signal.SIGINT)

    def result(self, deadline: float) -> Result:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(max(0, deadline - time.monotonic()))
        self._signal(signal.SIGKILL)
        self.process.wait()
        with self.log:
            self.log.seek(0)
            return Result(self.name, str(self.verdict), self.log.read())

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for a group of dead processes.
            os.killpg(self.process.pid, number)


def run_together(parts: Sequence[Part], seconds: float, signals: Sequence[int]) -> list[Result]:
    """Runs the parts at once, for at most `seconds` and the grace time, or until a signal has come."""
    results, running = [], []
    for part in parts:
        if missing := [name for name in part.packages if find_spec(name) is None]:
            results.append(Result(part.name, f"NOT RUN: {', '.join(missing)} not installed"))
        elif seconds <= 0 or signals:
            results.append(Result(part.name, f"NOT RUN: {'interrupted' if signals else 'no time was left'}"))
        else:
            running.append(Running(part))
    deadline = time.monotonic() + seconds
    while [each for each in running if not each.has_ended()] and time.monotonic() < deadline and not signals:
        time.sleep(0.05)
    for each in running:
        each.interrupt()
    deadline = time.monotonic() + GRACE_SECONDS
    return results + [each.result(deadline) for each in running]


def in_rounds(parts: Sequence[Part]) -> list[list[Part]]:
    rounds: list[list[Part]] = []
    for part in parts:
        if rounds and not (part.timed or rounds[-1][-1].timed):
            rounds[-1].append(part)
        else:
            rounds.append([part])
    return rounds


def run_parts(parts: Sequence[Part], deadline: float, report: Path, heading: str) -> list[Result]:
    """Rewrites the report after each round. Ctrl-C or SIGTERM ends the check with the report complete."""
    results: list[Result] = []
    signals: list[int] = []
    stops = (signal.SIGINT, signal.SIGTERM)
    handlers = {number: signal.signal(number, lambda sent, _: signals.append(sent)) for number in stops}
    try:
        rounds = in_rounds(parts)
        wanted = [max(part.seconds for part in together) for together in rounds]
        for number, together in enumerate(rounds):
            left = deadline - GRACE_SECONDS - time.monotonic()
            seconds = min(left, wanted[number] * max(1, left / sum(wanted[number:])))
            for result in run_together(together, seconds, signals):
                results.append(result)
                print(f"\n## {result.name}: {result.verdict}\n", *result.output.splitlines()[-LINES_SHOWN:], sep="\n")
            sys.stdout.flush()
            with atomic_write(report) as temporary:
                temporary.write_text(report_of(results, heading), encoding="utf-8")
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
    return results


def summary_of(results: Sequence[Result]) -> str:
    """Each part's verdict, and its last line unless that is part of a table."""
    lines = []
    for name, verdict, output in results:
        last = output.strip().rpartition("\n")[2]
        lines.append(f"- {name}: {verdict}." + (f" {last}" if last and not last.startswith("|") else ""))
    return "\n".join(lines)


def report_of(results: Sequence[Result], heading: str) -> str:
    sections = [f"# GPU check\n\n{heading}\n\n{summary_of(results)}"]
    for name, verdict, output in results:
        lines = (line if line.startswith("|") else f"    {line}".rstrip() for line in output.splitlines())
        # A table must be set apart from the log around it.
        body = re.sub(r"(?m)(^\|.*\n?)+", lambda table: f"\n{table[0]}\n", "\n".join(lines))
        sections.append(f"## {name}: {verdict}\n\n{body}")
    return "\n\n".join(section.strip() for section in sections) + "\n"


def main(words: Sequence[str]) -> int:
    started = time.monotonic()
    parts = {part.name: part for part in parts_for(cpu="--cpu" in words)}
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__, allow_abbrev=False)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all but the last three)")
    parser.add_argument("--seconds", type=float, default=570, help="the time limit of all parts together")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.md"), help="the report to write")
    parser.add_argument("--cpu", action="store_true", help="run shrunken parts on the CPU, to test the check itself")
    flags = parser.parse_intermixed_args(words)
    if unknown := [name for name in flags.parts if name not in parts]:
        parser.error(f"there is no part {unknown[0]!r}. Use {', '.join(parts)}.")
    if not flags.seconds > GRACE_SECONDS:
        parser.error(f"--seconds must be above {GRACE_SECONDS:g}, the time that a part gets to stop.")
    if flags.output.is_dir():
        parser.error(f"--output {flags.output} is a folder. Name a file, such as {flags.output / 'gpu-check.md'}.")
    if flags.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        devices = "Shrunken, on the CPU: these figures say nothing of a GPU"
    elif gpus := find_gpus():
        devices = f"GPUs: {len(gpus)}"
    else:
        print("error: torch sees no GPU here. `make test` checks what can be checked without one.", file=sys.stderr)
        return 2
    heading = f"{devices}. Python {sys.version.split()[0]}, torch {version('torch')}."
    chosen = [part for part in parts.values() if (part.name in flags.parts if flags.parts else part.default)]
    results = run_parts(chosen, started + flags.seconds, flags.output, heading)
    print(f"\n{heading}\n{summary_of(results)}\nThe report is {flags.output}.")
    if again := [result.name for result in results if not result.verdict.startswith("passed")]:
        print(f'To give these all the time: make gpu-check CHECK="{" ".join(again)}"')
    return int(bool(again))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
