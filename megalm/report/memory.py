"""How much memory a rank has needed."""

import re
import resource
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def peak_memory_bytes(device: "torch.device") -> int:
    """The most that tensors have held on a GPU, or this process's largest resident size. Never waits for the device."""
    if device.type == "cuda":
        import torch

        return torch.cuda.max_memory_allocated(device)
    # On Linux ru_maxrss survives exec, so it can be the peak of whatever started this process.
    status = Path("/proc/self/status")
    if status.exists() and (peak := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
        return int(peak[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
