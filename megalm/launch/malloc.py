"""Stops glibc from handing each large temporary back to the kernel, only to fault it in again page by page.

Keeping everything on the heap ends the faults, but glibc's per-thread cache holds on to the slivers that aligning a
tensor leaves, so freed neighbours never merge and the heap grows. That cache can be turned off only as a process
starts. Where it is still on, the largest blocks go back to the kernel as before.
"""

import ctypes
import os
import platform
import sys

from megalm.launch.devices import torch_has_gpu_support

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = 1, -1, -3, -4
NO_CACHE = "glibc.malloc.tcache_count=0"


def start_up_variables() -> dict[str, str]:
    """What a new CPU rank needs in its environment."""
    if not _ours_to_tune() or NO_CACHE in _tunables():
        return {}
    return {"GLIBC_TUNABLES": ":".join([*_tunables(), NO_CACHE])}


def restart_if_on_cpu() -> None:
    """Replaces this process by itself with those variables, once. For the first line of a training program."""
    if (variables := start_up_variables()) and ("--cpu" in sys.argv or not torch_has_gpu_support()):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)


def keep_freed_memory() -> None:
    if not _ours_to_tune():
        return
    blocks = {M_MMAP_MAX: 0, M_MXFAST: 0} if NO_CACHE in _tunables() else {M_MMAP_THRESHOLD: 32 << 20}
    for setting, value in (blocks | {M_TRIM_THRESHOLD: -1}).items():
        ctypes.CDLL(None).mallopt(setting, value)


def _ours_to_tune() -> bool:
    """Whether this is glibc, and the user has not tuned it."""
    theirs = [
        name for name in (*os.environ, *_tunables()) if name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "glibc.malloc."))
    ]
    return platform.libc_ver()[0] == "glibc" and theirs in ([], [NO_CACHE])


def _tunables() -> list[str]:
    return [setting for setting in os.environ.get("GLIBC_TUNABLES", "").split(":") if setting]
