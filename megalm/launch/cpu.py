"""Tunes a rank for the CPU: its thread count, flushing of denormals, and glibc's malloc."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megalm.launch.devices import torch_has_gpu_support
from megalm.launch.environment import Ranks, under_torchrun


@contextmanager
def torch_cpu_settings(ranks: Ranks, flush_denormals: bool) -> Iterator[None]:
    import torch

    previous_threads = torch.get_num_threads()
    # Denormals are about 100 times slower. Set the mode before the thread pool starts, since its threads inherit it.
    torch.set_flush_denormal(flush_denormals)
    torch.set_num_threads(threads_for(ranks))
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(previous_threads)


def threads_for(ranks: Ranks) -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    # torchrun sets OMP_NUM_THREADS=1 for several ranks, unless it was itself started with the variable.
    imposed = requested == "1" and under_torchrun() and ranks.local_world > 1
    imposed = imposed and "\0OMP_NUM_THREADS=" not in "\0" + read_or_empty(f"/proc/{os.getppid()}/environ")
    if requested.isdecimal() and int(requested) > 0 and not imposed:
        return int(requested)
    per_task = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if per_task.isdecimal() and os.environ.get("SLURM_STEP_NUM_TASKS") == str(ranks.world):
        return min(int(per_task), usable_cores())  # srun has already divided the node's cores among its tasks.
    return max(1, usable_cores() // ranks.local_world)


def usable_cores() -> int:
    """The number of physical cores in the affinity mask, capped by the container's CPU quota."""
    mask = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({read_or_empty(siblings.format(cpu)) or cpu for cpu in mask})
    quota, _, period = read_or_empty("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdecimal() else cores


def read_or_empty(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = 1, -1, -3, -4  # mallopt's parameters, from malloc.h.
NO_TCACHE = "glibc.malloc.tcache_count=0"


def start_up_variables() -> dict[str, str]:
    """The environment that turns off malloc's per-thread cache, which glibc allows only at process start."""
    if not _may_tune_malloc() or NO_TCACHE in _tunables():
        return {}
    return {"GLIBC_TUNABLES": ":".join([*_tunables(), NO_TCACHE])}


def restart_if_on_cpu() -> None:
    """Re-executes a CPU run with `start_up_variables`, unless it has them. Call it first in a training program."""
    if (variables := start_up_variables()) and ("--cpu" in sys.argv or not torch_has_gpu_support()):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)


def keep_freed_memory() -> None:
    """Keeps freed tensors on the heap, so that the next ones do not page-fault their memory in again."""
    if not _may_tune_malloc():
        return
    # The per-thread cache fragments the heap without bound, so while it is on, blocks over 32 MiB still use mmap.
    settings = {M_MMAP_MAX: 0, M_MXFAST: 0} if NO_TCACHE in _tunables() else {M_MMAP_THRESHOLD: 32 << 20}
    for setting, value in (settings | {M_TRIM_THRESHOLD: -1}).items():
        ctypes.CDLL(None).mallopt(setting, value)


def _may_tune_malloc() -> bool:
    """Whether malloc is glibc's, and the user has not tuned it."""
    prefixes = ("MALLOC_MMAP", "MALLOC_TRIM", "glibc.malloc.")
    tuning = [name for name in (*os.environ, *_tunables()) if name.startswith(prefixes)]
    return platform.libc_ver()[0] == "glibc" and tuning in ([], [NO_TCACHE])


def _tunables() -> list[str]:
    return [setting for setting in os.environ.get("GLIBC_TUNABLES", "").split(":") if setting]
