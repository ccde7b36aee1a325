"""A device's peak FLOP/s, which MFU is measured against, and a rank's peak memory."""

import re
import resource
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from megalm.metrics.devices import recognise

if TYPE_CHECKING:
    import torch


def peak_flops(device: "torch.device", dtype: "torch.dtype") -> float:
    """The device's peak FLOP/s, or NaN for an unknown GPU. Ranks that share CPU cores must call this together."""
    import torch

    if device.type == "cuda":
        gpu = recognise(torch.cuda.get_device_name(device))
        return gpu.peak_flops(dtype == torch.float32) if gpu else float("nan")
    matrix = torch.ones(768, 768, dtype=dtype if dtype == torch.bfloat16 and cpu_has_bf16() else torch.float32)
    product = matrix @ matrix
    count = 0
    start = time.perf_counter()
    while (seconds := time.perf_counter() - start) < 0.1:
        torch.mm(matrix, matrix, out=product)
        count += 1
    return count * 2 * len(matrix) ** 3 / seconds


def cpu_has_bf16() -> bool:
    import torch

    units: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # Older builds of torch cannot tell.
    return any(units.get(unit) for unit in ("avx512_bf16", "amx_bf16", "bf16"))


def peak_memory_bytes(device: "torch.device") -> int:
    """Peak allocated memory on a GPU, or this process's peak resident set size on a CPU. Does not synchronise."""
    if device.type == "cuda":
        import torch

        return torch.cuda.max_memory_allocated(device)
    # On Linux ru_maxrss survives exec, so it may be the parent process's peak.
    status = Path("/proc/self/status")
    if status.exists() and (peak := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
        return int(peak[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
