"""What upstream takes from its launcher: the number of ranks, the sharding and the precision."""

import math
import os

from megalm.compat.table import Call, Values
from megalm.errors import UserError
from megalm.launch.environment import launcher_ranks

# In the order of torch's codes, which start at 1.
FSDP_STAGES = {"FULL_SHARD": 3, "SHARD_GRAD_OP": 2, "NO_SHARD": 0, "HYBRID_SHARD": 3, "HYBRID_SHARD_ZERO2": 2}
PRECISIONS = {"no": "fp32", "fp16": "fp16", "bf16": "bf16"}


def global_batch(call: Call, each: int, sharing: int = 1) -> int:
    """Upstream's batch, in which every `sharing` ranks take `each` samples. megalm's layout flags only cut it anew."""
    if "global_batch_size" in call.native:
        return int(call.native["global_batch_size"])
    ranks, layout = launcher_ranks(), {"cp": sharing} | call.native
    world = ranks.world if ranks else math.prod(layout.get(axis, 1) for axis in ("dp", "tp", "pp", "cp"))
    if each * world % sharing:
        raise UserError(f"{world} ranks cannot share rows in groups of {sharing}. Start a multiple of {sharing}.")
    return each * world // sharing


def fsdp_stage(call: Call, strategy: str | None = None) -> int:
    """The ZeRO stage for a strategy's name, or else for FSDP_SHARDING_STRATEGY."""
    typed = (strategy or os.environ.get("FSDP_SHARDING_STRATEGY") or "FULL_SHARD").upper().strip("_")
    name = {str(code): name for code, name in enumerate(FSDP_STAGES, 1)}.get(typed, typed)
    if name not in FSDP_STAGES:
        raise UserError(f"FSDP_SHARDING_STRATEGY cannot be {typed!r}. Use 1 to 5, or {', '.join(FSDP_STAGES)}.")
    if name.startswith("HYBRID") and "zero_stage" not in call.native:
        call.notes.append(f"FSDP's {name} becomes ZeRO stage {FSDP_STAGES[name]}, over all ranks and not each node's")
    return FSDP_STAGES[name]


def accelerate_values(call: Call) -> Values:
    """`accelerate launch` hands its configuration file to the ranks as variables."""
    precision = _variable("MIXED_PRECISION") or "no"
    if precision not in PRECISIONS:
        raise UserError(f"accelerate's mixed_precision cannot be {precision}. Use {', '.join(PRECISIONS)}.")
    values: Values = {PRECISIONS[precision]: True, "clip_grad": 0}
    if _variable("USE_FSDP") == "true":
        return values | {"zero_stage": fsdp_stage(call)}
    if _variable("USE_DEEPSPEED") != "true":
        return values
    return values | {
        "deepspeed": True,
        "deepspeed_config": _variable("DEEPSPEED_CONFIG_FILE"),
        "zero_stage": _variable("DEEPSPEED_ZERO_STAGE") or 2,
        "clip_grad": _variable("GRADIENT_CLIPPING") or 0,
        "offload_optimizer": _offloads("OPTIMIZER"),
        "offload_parameters": _offloads("PARAM"),
    }


def _variable(name: str) -> str | None:
    value = os.environ.get(f"ACCELERATE_{name}", "")
    return None if value.lower() in ("", "none", "auto") else value


def _offloads(part: str) -> bool:
    device = _variable(f"DEEPSPEED_OFFLOAD_{part}_DEVICE")
    if device not in (None, "cpu"):
        raise UserError(f"accelerate's offload_{part.lower()}_device cannot be {device}. Use cpu or none.")
    return device == "cpu"
