"""The arithmetic that a device can do at best, which MFU is measured against."""

import time

import torch

# Dense TFLOP/s in 16 bits and in fp32, from the makers' data sheets. The first name found in the device's wins.
GPUS = {
    "V100": (125, 15.7),
    "A100": (312, 19.5),
    "H100 PCIe": (756, 51),
    "H100 NVL": (835, 60),
    "H200 NVL": (835, 60),
    "H100": (989, 67),
    "H200": (989, 67),
    "B200": (2250, 75),
    "MI300X": (1307, 163),
}


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """NaN for a GPU that is not listed. A CPU is measured, so ranks that share cores must call this together."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        return next((1e12 * rates[dtype == torch.float32] for gpu, rates in GPUS.items() if gpu in name), float("nan"))
    matrix = torch.ones(768, 768, dtype=dtype if dtype == torch.bfloat16 and cpu_has_bf16() else torch.float32)
    product = matrix @ matrix
    count, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < 0.1:
        torch.mm(matrix, matrix, out=product)
        count += 1
    return count * 2 * len(matrix) ** 3 / seconds


def cpu_has_bf16() -> bool:
    return any(torch.cpu.get_capabilities().get(unit) for unit in ("avx512_bf16", "amx_bf16", "bf16"))
