"""Runs a benchmark's work on the code of the first release, as a baseline."""

import io
import pkgutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

COMMIT = "3a7d1e6"
PACKAGES = ("megalm", "megalm_kernels", "benchmarks")


@contextmanager
def unpacked_release() -> Iterator[str]:
    """A temporary folder with the release's files, from this checkout's git history."""
    checkout = Path(__file__).parents[1]
    archive = subprocess.run(["git", "-C", checkout, "archive", COMMIT], stdout=subprocess.PIPE, check=True).stdout
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        yield folder


def import_from(checkout: str | None) -> None:
    """From now on this process imports megalm and the benchmarks from `checkout`. None keeps this checkout's."""
    if checkout is not None:
        sys.path[:0] = [checkout, f"{checkout}/kernels"]
        for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
            del sys.modules[name]


def megalm_steps_in(checkout: str | None, *arguments: Any) -> Iterator[float]:
    """`workloads.megalm_steps`, as the code in `checkout` runs it."""
    import_from(checkout)
    return pkgutil.resolve_name("benchmarks.workloads:megalm_steps")(*arguments)
