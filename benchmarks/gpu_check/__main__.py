"""`make gpu-check`: ten minutes of GPU tests and benchmarks. It installs nothing, and writes one report."""

import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from megalm.files import atomic_write

REPORT = Path("runs/gpu-check.md")
PYTEST = ("pytest", "-q", "-m", "gpu", "--tb=short", "--continue-on-collection-errors")


class Part(NamedTuple):
    title: str
    arguments: tuple[str, ...]  # Of `python -m`.
    packages: tuple[str, ...]  # The part is skipped if one of these is not installed.
    timeout: float  # In seconds. The timeouts add up to under ten minutes.


PARTS = (
    Part("Kernel tests", (*PYTEST, "tests/kernels"), ("pytest", "pytest_timeout", "hypothesis", "triton"), 110),
    Part(
        "Parity with transformers",
        (*PYTEST, "tests/training/test_parity.py"),
        ("pytest", "pytest_timeout", "transformers"),
        170,
    ),
    Part("Kernels against eager, torch.compile and Liger", ("benchmarks.kernels",), ("triton",), 70),
    Part("The blocked loss", ("benchmarks.loss",), (), 50),
    Part("Whole steps of a 1B Llama", ("benchmarks.steps",), ("transformers",), 180),
)


def run_part(arguments: tuple[str, ...], packages: tuple[str, ...], limit: float) -> tuple[str, str]:
    """Run `python -m` with the arguments for at most `limit` seconds. Returns the verdict and the output."""
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        return f"not run: {', '.join(missing)} not installed", ""
    start = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output = process.communicate(timeout=limit)[0]
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
        os.killpg(process.pid, signal.SIGKILL)
        if isinstance(error, KeyboardInterrupt):
            raise
        return f"FAILED: stopped after {limit:g} s", process.communicate()[0]
    return f"{'FAILED' if process.returncode else 'passed'} in {time.monotonic() - start:.0f} s", output


def main() -> int:
    if not torch.cuda.is_available():
        print("error: torch sees no GPU here. `make test` checks what can be checked without one.", file=sys.stderr)
        return 2
    lines = [
        "# GPU check\n",
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}.",
    ]
    verdicts = []
    for title, *part in PARTS:
        verdict, output = run_part(*part)
        verdicts.append(verdict)
        print(f"{title}: {verdict}", flush=True)
        lines += [
            f"\n## {title}: {verdict}\n",
            *(line if line.startswith("|") else f"    {line}" for line in output.splitlines()),
        ]
        with atomic_write(REPORT) as temporary:
            temporary.write_text("\n".join(lines) + "\n")
    print(f"The report is {REPORT}.")
    return int(not all(verdict.startswith("passed") for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
