"""This process's rank and rendezvous address, read from an external launcher's environment variables."""

import os
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from megalm.errors import UserError

# Each launcher's variables for rank, world size, local rank and local world size. The first launcher found wins.
LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", ("OMPI_COMM_WORLD_LOCAL_SIZE",)),
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun's tasks have a step.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ()),
)
NODE_COUNTS = ("GROUP_WORLD_SIZE", "CROSS_SIZE", "OMPI_MCA_orte_num_nodes")  # Under torchrun, deepspeed and mpirun.
TORCHRUN_PREFIXES = ("TORCHELASTIC_", "ROLE_", "GROUP_RANK", "GROUP_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Ranks:
    rank: int
    world: int
    local_rank: int
    local_world: int


def launcher_ranks() -> Ranks | None:
    """This process's rank among those that an external launcher started; None if it is the only process."""
    for rank_name, world_name, local_name, size_names in LAUNCHERS:
        if not (os.environ.get(rank_name) and os.environ.get(world_name)):
            continue
        if rank_name == "SLURM_PROCID" and _in_srun_shell():
            return None
        rank, world, local_rank = map(_number, (rank_name, world_name, local_name))
        if not 0 <= rank < world:
            raise UserError(f"{rank_name}={rank} does not fit {world_name}={world}. Unset both to run one process.")
        local_world = max((_number(name) for name in size_names), default=0) or _slurm_tasks_here()
        return Ranks(rank, world, local_rank, max(local_world, local_rank + 1)) if world > 1 else None
    return None


def launcher_nodes() -> int | None:
    """The number of nodes, if the launcher gives it. Unlike `local_world`, it is the same for every rank."""
    # mpirun uses srun only to reach the other nodes, so Slurm's count is then too low, and absent on mpirun's own node.
    names = NODE_COUNTS if "OMPI_COMM_WORLD_SIZE" in os.environ else (*NODE_COUNTS, "SLURM_STEP_NUM_NODES")
    return next((nodes for nodes in map(_number, names) if nodes > 0), None)


def rendezvous_address() -> tuple[str, int]:
    """The address and port of the rendezvous store for an external launcher's ranks."""
    address = os.environ.get("MASTER_ADDR")
    port = _number("MASTER_PORT")
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        address = address or ("127.0.0.1" if _number("SLURM_STEP_NUM_NODES") == 1 else first_host(nodes))
        # The port is below the kernel's ephemeral range, and differs between jobs and steps that share a node.
        port = port or 10_000 + (_number("SLURM_JOB_ID") * 17 + _number("SLURM_STEP_ID")) % 19_997
    if not (address and port):
        raise UserError(
            "the environment names several ranks but not MASTER_ADDR and MASTER_PORT. "
            "Set both, or unset RANK and WORLD_SIZE to have megalm start the ranks."
        )
    return address, port


def first_host(nodes: str) -> str:
    """The first name in a Slurm host list such as `gpu[07-09,12],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def gpus_bound_to_tasks() -> bool:
    """Whether srun shows each task only its own GPUs."""
    bindings = [os.environ.get(name, "") for name in ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")]
    unbound = any(text.endswith("none") for text in bindings)
    return any(bindings) and not unbound and not (under_torchrun() or _in_srun_shell()) and _slurm_tasks_here() > 1


def without_torchrun() -> dict[str, str]:
    """The environment for local ranks, less torchrun's variables, which describe only the parent process."""
    return {name: value for name, value in os.environ.items() if not name.startswith(TORCHRUN_PREFIXES)}


def variables_of(ranks: Ranks) -> dict[str, str]:
    """The environment variables from which DeepSpeed and other libraries read the rank and world size."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    return dict(zip(names, map(str, (ranks.rank, ranks.world, ranks.local_rank, ranks.local_world)), strict=True))


def _in_srun_shell() -> bool:
    """Whether this command was typed in the shell of `srun --pty`, whose other tasks do not run it.

    SLURM_PTY_PORT is also set if srun runs this program itself, and the tasks of an srun in that shell inherit it.
    """
    task = _number("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_PROCID") or task == os.getpid():
        return False
    task_input = Path(f"/proc/{task}/fd/0")
    # The shell's standard input is a terminal, while srun's other tasks read a pipe.
    return not os.path.exists(task_input) or task_input.is_char_device()


def _slurm_tasks_here() -> int:
    """The number of srun tasks on this node, from per-node counts such as `8(x2),4`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    return counts[_number("SLURM_NODEID")] if counts else 0


def _number(name: str) -> int:
    text = os.environ.get(name) or "0"
    try:
        return int(text)
    except ValueError:
        raise UserError(f"the environment variable {name} must be a whole number, not {text!r}.") from None


# Signals that ask a run to save and exit. Parent processes must forward them to the ranks, and survive them.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
HANDLED_SIGNALS = (signal.SIGINT, *STOP_SIGNALS)


@dataclass(frozen=True)
class LaunchSpec:
    """Each rank calls `entry(device, *args)`. `tp` serves only to warn of a TP group that spans nodes."""

    device_type: str
    timeout: timedelta
    entry: Callable[..., None]
    args: tuple[Any, ...]
    tp: int = 1
    memory_advice: str = ""  # The flags that would help, for the message about a rank that ran out of memory.
    modules: tuple[str, ...] = ()  # What every rank needs, and would otherwise import during its first step.
    interactive: bool = False  # Whether rank 0 reads standard input, and at a terminal handles Ctrl-C.
