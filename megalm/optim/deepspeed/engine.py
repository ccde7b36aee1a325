"""Starts DeepSpeed on a rank: on our process groups, quietly, and without compiling anything."""

import importlib
import logging
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from megalm.config.deepspeed import tuning_in
from megalm.distributed.mesh import Group
from megalm.models.spec import unit_of
from megalm.optim.backend import BackendConfig


@dataclass(frozen=True)
class Sharers:
    """What DeepSpeed calls an `mpu`. It sees only the ranks that share the state: all other sums are ours."""

    handle: Any

    def get_data_parallel_group(self) -> Any:
        return self.handle

    def get_data_parallel_world_size(self) -> int:
        return dist.get_world_size(self.handle)

    def get_data_parallel_rank(self) -> int:
        return dist.get_rank(self.handle)

    def get_model_parallel_group(self) -> None:
        return None

    def get_model_parallel_world_size(self) -> int:
        return 1

    def get_model_parallel_rank(self) -> int:
        return 0


@contextmanager
def library(device: torch.device, group: Group) -> Iterator[Sharers]:
    """DeepSpeed may be imported, and engines built, inside. Every rank must enter together."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    # DeepSpeed takes LOCAL_RANK for the device's number, which it is not where Slurm binds a GPU to each task.
    variables = dict.fromkeys(("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"), str(device.index or 0))
    variables["DS_ACCELERATOR"] = device.type
    if not dist.is_initialized() or dist.get_world_size() == 1:
        loopback = "lo" if os.uname().sysname == "Linux" else "lo0"
        variables |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    with patch.dict(os.environ, variables):
        if not dist.is_initialized():
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        handle = group.handle or dist.new_group([dist.get_rank()], use_local_synchronization=True)
        _prepare(device, backend)
        if device.type == "cuda":  # NCCL reads its variables when a group is first used.
            dist.all_reduce(torch.zeros(1, device=device), group=handle)
        yield Sharers(handle)


def _prepare(device: torch.device, backend: str) -> None:
    import deepspeed
    from deepspeed.accelerator import cpu_accelerator, get_accelerator, set_accelerator
    from deepspeed.runtime.zero import partitioned_param_coordinator

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
    # ZeRO always imports Muon, which we never use, and whose decorators would spend seconds on loading the compiler.
    with patch("torch.compile", lambda function, **_: function):
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    # Else it compiles a shared-memory operator for minutes, under a lock that outlives a killed build.
    deepspeed.ops.__compatible_ops__ = {}
    # This check spans all ranks, but pipeline stages hold different modules and reach it at different times.
    partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda numbers: None
    if device.type == "cpu":
        if get_accelerator().device_name() != "cpu":
            set_accelerator(cpu_accelerator.CPU_Accelerator())
        get_accelerator().is_fp16_supported = lambda: True  # It asks for hardware that torch does not need.
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


def start_engine(module: nn.Module, optimizer: Any, config: dict[str, Any], sharers: Sharers) -> Any:
    from deepspeed import DeepSpeedConfig, DeepSpeedEngine
    from deepspeed.runtime.engine import ZERO_OPTIMIZATION

    class Engine(DeepSpeedEngine):
        def _do_optimizer_sanity_check(self, optimizer: Any) -> str:
            """Stage 1 in bf16 would otherwise get an optimizer of another kind, which cannot skip a step."""
            return ZERO_OPTIMIZATION

        def _broadcast_model(self) -> None:
            """The weights are still zeros."""

    parsed = DeepSpeedConfig(config, sharers)
    return Engine(None, module, optimizer, mpu=sharers, config=config, config_class=parsed, dont_change_device=True)


LARGEST_BUCKET = 200_000_000


def options_for(plan: BackendConfig) -> dict[str, Any]:
    """The batch, the rate, the loss scale and clipping are the trainer's, so DeepSpeed's own are all neutral."""
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0.0,
        "fp16": {"enabled": plan.dtype == torch.float16, "loss_scale": 1.0},
        "bf16": {"enabled": plan.dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,  # Its own CPU Adam compiles for minutes; torch's is fused too.
        "timers": {"throughput": {"enabled": False}},  # They would wait for the device.
        "zero_optimization": _zero(plan),
    }


def _zero(plan: BackendConfig) -> dict[str, Any]:
    layout, on_gpu = plan.settings.layout, plan.mesh.device.type == "cuda"
    stage = layout.zero_stage or 1  # Stage 0 is stage 1 with nobody to share with.
    units: Counter[str] = Counter()
    for name, spec in plan.specs.items():
        units[unit_of(name)] += spec.numel
    layer = max((size for unit, size in units.items() if unit.startswith("layers")), default=max(units.values()))
    vectors = [spec.numel for spec in plan.specs.values() if not spec.decays]
    zero: dict[str, Any] = {
        "stage": stage,
        "overlap_comm": on_gpu,
        "reduce_bucket_size": min(layer, LARGEST_BUCKET),
        "stage3_prefetch_bucket_size": min(layer, LARGEST_BUCKET),
        "stage3_max_live_parameters": 2 * max(units.values()),  # Or its prefetching runs ever further ahead.
        "stage3_max_reuse_distance": 0,
        "stage3_param_persistence_threshold": max(vectors, default=0),
        "memory_efficient_linear": False,  # It would replace torch's `linear` for the whole process.
    }
    tuning = tuning_in(layout.deepspeed_config) if layout.deepspeed_config else {}
    for key, wanted in (
        ("offload_optimizer", layout.offload_optimizer and not plan.frozen),
        ("offload_param", layout.offload_parameters),
    ):
        pinned = tuning.pop(f"{key}.pin_memory", True)
        zero |= {key: {"device": "cpu", "pin_memory": pinned and on_gpu}} if wanted else {}
    zero |= tuning
    zero["reduce_bucket_size"] = min(zero["reduce_bucket_size"], units.total())  # It is allocated whole.
    # Stage 1 reduces once, at the end. Stage 2's overlap waits for the whole device after each backward pass, and so
    # for a pipeline's pending transfers, which may themselves be waiting for this rank.
    zero["overlap_comm"] &= stage == 3 or (stage == 2 and layout.pp == 1)
    return zero
