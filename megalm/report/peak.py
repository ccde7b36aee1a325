"""The arithmetic that a device can do at best, which MFU is measured against."""

import time

import torch

from megalm.report.devices import recognise


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """NaN for a GPU that is not listed. A CPU is measured, so ranks that share cores must call this together."""
    if device.type == "cuda":
        gpu = recognise(torch.cuda.get_device_name(device))
        return gpu.peak_flops(dtype == torch.float32) if gpu else float("nan")
    matrix = torch.ones(768, 768, dtype=dtype if dtype == torch.bfloat16 and cpu_has_bf16() else torch.float32)
    product = matrix @ matrix
    count, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < 0.1:
        torch.mm(matrix, matrix, out=product)
        count += 1
    return count * 2 * len(matrix) ** 3 / seconds


def cpu_has_bf16() -> bool:
    units: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # Older builds of torch cannot tell.
    return any(units.get(unit) for unit in ("avx512_bf16", "amx_bf16", "bf16"))
