"""Starts DeepSpeed on a rank: on our process groups, quietly, and without compiling anything."""

import importlib
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from megalm.parallel.mesh import Group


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
