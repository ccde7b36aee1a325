"""The life of one rank, whoever started it."""

import traceback

import torch
import torch.distributed as dist

from megalm.errors import UserError
from megalm.launch import cpu
from megalm.launch import cpu as malloc
from megalm.launch.environment import LaunchSpec, Ranks, exported, gpus_bound_to_tasks, variables_of
from megalm.training.callbacks.stop import GRACE


def run(job: LaunchSpec, ranks: Ranks, store: dist.Store) -> None:
    """Makes the default process group and calls the entry. The caller ends the group, with `finish`."""
    if job.kind == "cuda":
        device = torch.device("cuda", 0 if gpus_bound_to_tasks() else ranks.local_rank)
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
        malloc.keep_freed_memory()
    with exported(variables_of(ranks)), cpu.tuned(ranks, flush_denormals=job.kind == "cpu"):
        # No device_id: it would make NCCL serialise all of a group's sends and receives on one communicator.
        backend = "nccl" if job.kind == "cuda" else "gloo"
        timeout = job.timeout + GRACE
        dist.init_process_group(backend, store=store, rank=ranks.rank, world_size=ranks.world, timeout=timeout)
        job.entry(device, *job.args)


def wait_for_all(job: LaunchSpec) -> None:
    if dist.get_world_size() > 1:
        dist.barrier(device_ids=[torch.cuda.current_device()] if job.kind == "cuda" else None)


def finish(job: LaunchSpec) -> None:
    """Waits for all ranks, since one that closes its connections early can cut off another's last message."""
    wait_for_all(job)
    dist.destroy_process_group()


def explain(error: BaseException, rank: int) -> tuple[int, str]:
    """The exit status, and what to tell the user."""
    if isinstance(error, UserError):
        return 2, f"error: {error}"
    if isinstance(error, OSError):  # A full disk or a missing permission, as the command line shows them.
        return 1, f"error: rank {rank}: {error}"
    return 1, f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
