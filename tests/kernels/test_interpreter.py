"""Runs the Triton cases of the kernel tests in a process of their own, since the interpreter is chosen at import."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "names",
    [("operations", "loss", "choice", "adamw", "decode"), pytest.param(("experts",), marks=pytest.mark.slow)],
    ids=["dense", "experts"],
)
def test_triton_kernels_in_the_interpreter(names):
    pytest.importorskip("triton")
    files = [str(Path(__file__).with_name(f"test_{name}.py")) for name in names]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "interpreter", *files],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
