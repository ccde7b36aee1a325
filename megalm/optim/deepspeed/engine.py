"""Configures and starts a DeepSpeed engine: on megalm's process groups, quietly, and without compiling anything."""

import importlib
import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from megalm.config.deepspeed import tuning_in
from megalm.distributed.environ import ON_LOOPBACK, temporary_environ
from megalm.distributed.mesh import Group
from megalm.distributed.sharding import VECTORS
from megalm.optim.backend import BackendConfig
from megalm.optim.buckets import deepspeed_reduces_to_owners


@dataclass(frozen=True)
class DataParallelUnit:
    """DeepSpeed's `mpu`. It shows only the group that ZeRO shards over, since megalm does every other reduction."""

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
def initialize_deepspeed(device: torch.device, group: Group) -> Iterator[DataParallelUnit]:
    """Import DeepSpeed and build engines only inside this block. Every rank must enter it together."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    # DeepSpeed takes LOCAL_RANK for the device's number, which it is not where Slurm binds a GPU to each task.
    variables = dict.fromkeys(("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"), str(device.index or 0))
    variables["DS_ACCELERATOR"] = device.type
    if not dist.is_initialized() or dist.get_world_size() == 1:
        variables |= ON_LOOPBACK
    with temporary_environ(variables):
        if not dist.is_initialized():
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        handle = group.handle or dist.new_group([dist.get_rank()], use_local_synchronization=True)
        _prepare(device, backend)
        if device.type == "cuda":  # NCCL reads its variables when a group is first used.
            dist.all_reduce(torch.zeros(1, device=device), group=handle)
        yield DataParallelUnit(handle)


def _prepare(device: torch.device, backend: str) -> None:
    import deepspeed
    from deepspeed.accelerator import cpu_accelerator, get_accelerator, set_accelerator
    from deepspeed.runtime.zero import partitioned_param_coordinator

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
    # ZeRO imports DeepSpeed's Muon, which megalm never calls. Its decorators would load the compiler for seconds.
    torch_compile = torch.compile
    torch.compile = lambda function, **_: function  # type: ignore[assignment]
    try:
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    finally:
        torch.compile = torch_compile
    # Otherwise DeepSpeed compiles a shared-memory operator for minutes, under a lock that outlives a killed build.
    deepspeed.ops.__compatible_ops__ = {}
    # This check spans all ranks, but pipeline stages hold different modules and reach it at different times.
    partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda numbers: None
    if device.type == "cpu":
        if get_accelerator().device_name() != "cpu":
            set_accelerator(cpu_accelerator.CPU_Accelerator())
        get_accelerator().is_fp16_supported = lambda: True  # torch needs no fp16 hardware on a CPU.
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


def start_engine(module: nn.Module, optimizer: Any, config: dict[str, Any], mpu: DataParallelUnit) -> Any:
    from deepspeed import DeepSpeedConfig, DeepSpeedEngine
    from deepspeed.runtime.engine import ZERO_OPTIMIZATION

    class Engine(DeepSpeedEngine):
        def _do_optimizer_sanity_check(self, optimizer: Any) -> str:
            """Stage 1 in bf16 would otherwise get an optimizer of another kind, which cannot skip a step."""
            return ZERO_OPTIMIZATION

        def _broadcast_model(self) -> None:
            """There is nothing to broadcast: the weights are still zeros."""

    parsed = DeepSpeedConfig(config, mpu)
    return Engine(None, module, optimizer, mpu=mpu, config=config, config_class=parsed, dont_change_device=True)


LARGEST_BUCKET = 200_000_000


def deepspeed_config(config: BackendConfig) -> dict[str, Any]:
    """The batch size, learning rate, loss scale and clipping are neutral here, because megalm handles them."""
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0.0,
        "fp16": {"enabled": config.dtype == torch.float16, "loss_scale": 1.0},
        "bf16": {"enabled": config.dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's CPU Adam compiles for minutes; torch's is fused too.
        "timers": {"throughput": {"enabled": False}},  # The timers would wait for the device.
        "zero_optimization": _zero_section(config),
    }


def _zero_section(config: BackendConfig) -> dict[str, Any]:
    layout = config.layout
    on_gpu = config.mesh.device.type == "cuda"
    stage = layout.zero_stage or 1  # Stage 0 is stage 1 on a group of one rank.
    units: Counter[str] = Counter()
    for spec in config.specs.values():
        units[spec.unit] += spec.numel
    layer = max((size for unit, size in units.items() if unit.startswith("layers")), default=max(units.values()))
    vectors = [spec.numel for spec in config.specs.values() if spec.param.optimizer_group == VECTORS]
    zero: dict[str, Any] = {
        "stage": stage,
        "overlap_comm": on_gpu,
        "reduce_bucket_size": min(layer, LARGEST_BUCKET),
        "stage3_prefetch_bucket_size": min(layer, LARGEST_BUCKET),
        "stage3_max_live_parameters": 2 * max(units.values()),  # Stops prefetching from running far ahead.
        "stage3_max_reuse_distance": 0,
        "stage3_param_persistence_threshold": max(vectors, default=0),
        "memory_efficient_linear": False,  # True would replace torch's `linear` for the whole process.
    }
    tuning = tuning_in(layout.deepspeed_config) if layout.deepspeed_config else {}
    for key, wanted in (
        ("offload_optimizer", layout.offload_optimizer and not config.frozen),
        ("offload_param", layout.offload_parameters),
    ):
        pinned = tuning.pop(f"{key}.pin_memory", True)
        if wanted:
            zero[key] = {"device": "cpu", "pin_memory": pinned and on_gpu}
    zero |= tuning
    zero["reduce_bucket_size"] = min(zero["reduce_bucket_size"], units.total())  # The bucket is allocated in full.
    # Stage 1 reduces once, at the end. Stage 2's overlap waits for the whole device after each backward pass, and so
    # for a pipeline's pending transfers, which may themselves be waiting for this rank.
    zero["overlap_comm"] &= stage == 3 or (stage == 2 and layout.pp == 1)
    to_owners = deepspeed_reduces_to_owners(config.mesh.layout.shards)
    zero.setdefault("use_multi_rank_bucket_allreduce", not to_owners)
    # Otherwise one rank has the first layers, and none of its all-reduce across groups overlaps the backward pass.
    zero.setdefault("round_robin_gradients", stage == 2 and config.mesh.layout.hybrid)
    return zero
