"""Reads devices.toml, the table of GPUs. Needs no torch."""

import tomllib
from dataclasses import dataclass
from importlib.resources import files


@dataclass(frozen=True)
class Gpu:
    name: str
    tflops: float
    tflops32: float
    memory_gib: float
    memory_tbs: float
    link_gbs: float
    network_gbs: float
    sustained: float
    source: str
    match: str | None = None
    bf16: bool = True
    fitted: bool = False

    def peak_flops(self, fp32: bool) -> float:
        return 1e12 * (self.tflops32 if fp32 else self.tflops)


def known_gpus() -> list[Gpu]:
    table = tomllib.loads(files("megalm.metrics").joinpath("devices.toml").read_text(encoding="utf-8"))
    return [Gpu(name, **entry) for name, entry in table.items() if name != "version"]


def recognise(driver_name: str) -> Gpu | None:
    return next((gpu for gpu in known_gpus() if gpu.match and gpu.match in driver_name), None)
