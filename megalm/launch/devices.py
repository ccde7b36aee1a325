"""Chooses between the GPUs and the CPU, without starting CUDA in this process."""

import importlib.util
import json
import os
import runpy
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from megalm.distributed.environ import unless_set
from megalm.errors import UserError
from megalm.launch.environment import gpus_bound_to_tasks
from megalm.limits import LOCAL_RANKS

ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


@dataclass(frozen=True)
class Devices:
    kind: Literal["cuda", "cpu"]
    bf16: bool = False  # Every GPU in use computes in bf16 natively.
    notices: tuple[str, ...] = ()


def choose_device(force_cpu: bool, local_ranks: int, demo: bool, backend: str | None) -> Devices:
    if local_ranks > LOCAL_RANKS:
        raise UserError(f"{local_ranks:,} ranks are too many for one machine. Use at most {LOCAL_RANKS} on each.")
    gpus = [] if force_cpu else find_gpus()
    if not gpus:
        reason = "--cpu was given" if force_cpu else "there is no GPU"
        return Devices("cpu", notices=(f"note: using gloo, not nccl: {reason}.",) if backend == "nccl" else ())
    if backend == "gloo":
        raise UserError("--distributed-backend gloo cannot carry a GPU run. Use nccl, or add --cpu.")
    needed = 1 if gpus_bound_to_tasks() else local_ranks
    count = "1 GPU" if len(gpus) == 1 else f"{len(gpus)} GPUs"
    if needed > len(gpus):
        shortage = f"{needed} ranks on this machine need a GPU each, and it has {count}"
        if demo:
            return Devices("cpu", notices=(f"note: {shortage}: the demo runs on the CPU.",))
        raise UserError(f"{shortage}. Make --tp x --pp x --cp x --dp at most {len(gpus)} here, or add --cpu.")
    idle = f"warning: this run uses {needed} of this machine's {count}. A larger --dp would use the rest."
    return Devices("cuda", all(gpus[:needed]), (idle,) if needed < len(gpus) else ())


def find_gpus() -> list[bool]:
    """For each visible GPU, whether it has native bf16. Asks in a subprocess, to create no CUDA context here."""
    if not torch_has_gpu_support():
        return []
    probe = subprocess.run([sys.executable, "-P", "-c", PROBE], capture_output=True, text=True, check=False)
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}"
        raise UserError(f"torch failed while listing the GPUs ({cause}). Add --cpu to run without them.")
    print(probe.stderr, end="", file=sys.stderr)  # Passes on torch's warnings, such as that the driver is too old.
    return json.loads(probe.stdout.splitlines()[-1])


# torch.cuda.is_bf16_supported() also counts emulation, which is slower than fp32.
PROBE = """
import json, torch
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
print(json.dumps([bool(torch.version.hip) or torch.cuda.get_device_capability(n)[0] >= 8 for n in range(count)]))
"""


def allocator_variables() -> dict[str, str]:
    """The environment that lets CUDA's allocator grow its segments, so that uneven batches do not fragment memory."""
    if not _torch_version().get("cuda"):
        return {}
    tuned = any(name in os.environ for name in ALLOCATOR_VARIABLES)
    allocator = {} if tuned else {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    # NCCL registers the buffers of a CUDA graph's collectives, which is unsafe for memory that may be remapped.
    return allocator | unless_set({"NCCL_GRAPH_REGISTER": "0"})


def torch_has_gpu_support() -> bool:
    version = _torch_version()
    return bool(version.get("cuda") or version.get("hip"))


def _torch_version() -> dict[str, Any]:
    """The names in torch's version file, since importing torch takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise UserError("torch is not installed. Run `make demo`, or `pip install .` in the checkout.")
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))
