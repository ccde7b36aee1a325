"""Sets up, runs and shuts down one rank, whether megalm or an external launcher started it."""

import traceback

import torch
import torch.distributed as dist

from megalm.distributed.environ import CONNECT_ON_FIRST_USE, temporary_environ, unless_set
from megalm.errors import UserError
from megalm.launch import cpu
from megalm.launch.environment import LaunchSpec, Ranks, gpus_bound_to_tasks, variables_of
from megalm.launch.imports import preload
from megalm.launch.memory import describe_out_of_memory
from megalm.training.callbacks.stop import GRACE


def run(spec: LaunchSpec, ranks: Ranks, store: dist.Store) -> None:
    """Initialises the default process group and calls the entry point. The caller destroys the group with `finish`."""
    if spec.device_type == "cuda":
        device = torch.device("cuda", 0 if gpus_bound_to_tasks() else ranks.local_rank)
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
        cpu.keep_freed_memory()
    cpu_settings = cpu.torch_cpu_settings(ranks, flush_denormals=spec.device_type == "cpu")
    with temporary_environ(variables_of(ranks) | unless_set(CONNECT_ON_FIRST_USE)), cpu_settings:
        # No device_id: it would make NCCL serialise all of a group's sends and receives on one communicator.
        backend = "nccl" if spec.device_type == "cuda" else "gloo"
        timeout = spec.timeout + GRACE
        dist.init_process_group(backend, store=store, rank=ranks.rank, world_size=ranks.world, timeout=timeout)
        preload(*spec.modules)
        spec.entry(device, *spec.args)


def barrier(spec: LaunchSpec) -> None:
    if dist.get_world_size() > 1:
        dist.barrier(device_ids=[torch.cuda.current_device()] if spec.device_type == "cuda" else None)


def finish(spec: LaunchSpec) -> None:
    """Destroys the process group after a barrier: a rank that disconnects early can cut off another's last message."""
    barrier(spec)
    dist.destroy_process_group()


def describe_failure(error: BaseException, rank: int, memory_advice: str = "") -> tuple[int, str]:
    """The exit status and the message for an exception that was raised on a rank."""
    if isinstance(error, UserError):
        return 2, f"error: {error}"
    if isinstance(error, KeyboardInterrupt):
        return 130, "interrupted"
    if message := describe_out_of_memory(error, rank, memory_advice):
        return 1, message
    if isinstance(error, OSError):  # Such as a full disk or a missing permission, which need no traceback.
        return 1, f"error: rank {rank}: {error}"
    return 1, f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
