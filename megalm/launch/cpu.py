"""Sets a process up for training on the CPU: its share of the cores and its floating point."""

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
def tuned(ranks: Ranks, flush_denormals: bool) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    # First, since the pool's threads inherit the mode when they start. A denormal costs a hundred normal operations.
    torch.set_flush_denormal(flush_denormals)
    torch.set_num_threads(threads_for(ranks))
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)


def threads_for(ranks: Ranks) -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0 and not (asked == "1" and _imposed_by_torchrun(ranks)):
        return int(asked)
    per_task = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if per_task.isdecimal() and os.environ.get("SLURM_STEP_NUM_TASKS") == str(ranks.world):
        return min(int(per_task), usable_cores())  # srun has shared the node out already.
    return max(1, usable_cores() // ranks.local_world)


def usable_cores() -> int:
    """Physical cores within the affinity mask and the container's quota."""
    mask = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores = len({_read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in mask})
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdecimal() else cores


def _imposed_by_torchrun(ranks: Ranks) -> bool:
    """torchrun sets OMP_NUM_THREADS=1 for several ranks, unless it was itself started with the variable."""
    if not under_torchrun() or ranks.local_world == 1:
        return False
    return "\0OMP_NUM_THREADS=" not in "\0" + _read(f"/proc/{os.getppid()}/environ")


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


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
