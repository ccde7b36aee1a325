"""The versions of the kernels that this process can run, and how close each dtype must come to a float64 oracle.

Triton reads TRITON_INTERPRET when it is imported, so the interpreter's cases exist only in a process that starts
with it set. tests/kernels/test_interpreter.py starts one.
"""

import importlib
import os
from dataclasses import dataclass

import pytest
import torch

from megalm_kernels.choice import OPERATIONS, Kernels

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

# As a share of the largest expected value. The interpreter truncates to bf16, which doubles a rounding's error.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}
DTYPES = pytest.mark.parametrize("dtype", TOLERANCE, ids=["fp32", "fp16", "bf16"])


def triton_kernels():
    pytest.importorskip("triton")
    modules = {
        function: importlib.import_module(f"megalm_kernels.gpu.{name}") for name, function in OPERATIONS.values()
    }
    return Kernels(**{function: getattr(module, function) for function, module in modules.items()})


@dataclass(frozen=True)
class Backend:
    version: str
    device: str

    @property
    def kernels(self):
        return triton_kernels() if self.version == "triton" else Kernels()

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape).to(self.device, dtype)


BACKENDS = pytest.mark.parametrize(
    "backend",
    [pytest.param(Backend("triton", "cpu"), id="interpreter")]
    if INTERPRETED
    else [
        pytest.param(Backend("torch", "cpu"), id="torch-cpu"),
        pytest.param(Backend("torch", "cuda"), id="torch-cuda", marks=NEEDS_GPU),
        pytest.param(Backend("triton", "cuda"), id="triton-cuda", marks=NEEDS_GPU),
    ],
)


def assert_near(got, want, dtype):
    want = want.detach().double().cpu()
    scale = want.abs().max().item() if want.numel() else 0
    torch.testing.assert_close(got.detach().double().cpu(), want, rtol=0, atol=TOLERANCE[dtype] * scale)
