"""Sets a process up for training on the CPU: its share of the cores and its floating point."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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
