"""Running out of memory: recognising it, foreseeing it on a CPU, and the flags that would help. Needs no torch."""

import errno
import re
import signal
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from megalm.errors import UserError
from megalm.launch.cpu import read_or_empty

if TYPE_CHECKING:
    from megalm.training.run import Run

# torch has an exception class only for its GPU allocator. Its CPU allocator and CUDA's libraries raise RuntimeError.
CPU_FAILURE = re.compile(r"DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory|size calculation overflowed")
GPU_FAILURE = re.compile(r"(CUDA|Cuda|HIP)\b.*out of memory|_STATUS_ALLOC_FAILED")
# Flags whose value sets the size of the activations or of the KV cache.
BATCH_FLAGS = ("micro_batch_size", "rollout_batch_size", "batch_size", "micro_batch_tokens", "max_new_tokens")


def describe_out_of_memory(error: BaseException | None, rank: int, advice: str) -> str | None:
    """One line, if `error` or an error that caused it is a failed allocation."""
    if error is None:
        return None
    text = str(error) if isinstance(error, RuntimeError) else ""
    torch = sys.modules.get("torch")
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM or CPU_FAILURE.search(text):
        kind = "CPU"
    elif (torch and isinstance(error, torch.OutOfMemoryError)) or GPU_FAILURE.search(text):
        kind = "GPU"
    else:
        return describe_out_of_memory(error.__cause__, rank, advice)
    return f"error: rank {rank} ran out of memory on the {kind}. {advice}".rstrip()


def describe_signal(number: int, advice: str) -> str:
    hint = f" The kernel does that when memory runs out. {advice}" if number == signal.SIGKILL else ""
    return f"ended by {signal.Signals(number).name}.{hint}".rstrip()


def memory_advice(run: "Run", flags: Mapping[str, Any], device_type: str) -> str:
    """Which flags would lower this run's memory. `flags` has the value of each flag that the command takes."""
    layout, speed, on_gpu = run.settings.layout, run.settings.speed, device_type == "cuda"
    trains = flags.get("skip_train") is False
    replicas = run.layout.dp * layout.cp
    stage = layout.zero_stage or 0
    smaller = [name for name in BATCH_FLAGS if (flags.get(name) or 0) > 1]
    remedies = {
        **{f"a smaller --{name.replace('_', '-')} than {flags[name]}": True for name in smaller},
        "--checkpoint-activations": trains and speed.recompute != "full",
        "--sequence-parallel": trains and layout.tp > 1 and not layout.sequence_parallel,
        "a larger --ep": layout.ep < run.config.num_experts and run.layout.edp > 1 and not layout.deepspeed,
        f"--zero-stage {stage + 1}": trains and replicas > 1 and stage < (3 if layout.ep == 1 else 1),
        f"a larger --zero-group-size than {run.layout.shards}": run.layout.hybrid,
        "--offload-optimizer": trains and on_gpu and not layout.offload_optimizer and layout.ep == 1,
        "--bf16": not (trains or run.settings.training.bf16 or run.settings.training.fp16),
        "a shorter --seq-length": "seq_length" in flags,
        "a smaller --dp on this machine": not on_gpu and run.layout.dp > 1,
        f"a larger --tp or --pp on more {'GPUs' if on_gpu else 'machines'}": True,
    }
    *first, last = [remedy for remedy, helps in remedies.items() if helps]
    plan = " `megalm plan` lists the layouts that fit." if trains else ""
    return f"Try {', '.join([*first, f'or {last}']) if first else last}.{plan}"


def check_host_memory(needed: int, advice: str) -> None:
    """Refuses a CPU run whose model alone cannot fit. The kernel would grant the memory, and then kill the run."""
    sizes = {name: int(kib) << 10 for name, kib in re.findall(r"(\w+): +(\d+) kB", read_or_empty("/proc/meminfo"))}
    if "MemTotal" not in sizes:
        return
    quota = read_or_empty("/sys/fs/cgroup/memory.max")
    memory = min(sizes["MemTotal"], int(quota)) if quota.isdecimal() else sizes["MemTotal"]
    if needed > memory + sizes.get("SwapTotal", 0):
        raise UserError(
            f"the run would run out of memory: its model needs at least {needed / 2**30:,.1f} GiB on this machine, "
            f"which has {memory / 2**30:,.1f} GiB. {advice}"
        )
