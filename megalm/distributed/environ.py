"""The environment variables that gloo, NCCL and DeepSpeed read. Needs no torch."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
# Without this, each gloo group opens a socket from every rank to every other, and a large job runs out of files.
CONNECT_ON_FIRST_USE = {"TORCH_GLOO_LAZY_INIT": "1"}


def unless_set(variables: Mapping[str, str]) -> dict[str, str]:
    """Those of the variables that the user has not set."""
    return {name: value for name, value in variables.items() if name not in os.environ}


@contextmanager
def temporary_environ(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
