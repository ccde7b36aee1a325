"""Reads a DeepSpeed configuration file, and says of each key whether it is a setting, a tuning, idle or an error."""

import difflib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megalm.errors import UserError

ZERO = "zero_optimization."
AUTO = "auto"


def _under(section: str, names: str) -> list[str]:
    return [section + name for name in names.split()]


OLD_SPELLINGS = {
    "bfloat16.enabled": "bf16.enabled",
    ZERO + "allgather_size": ZERO + "allgather_bucket_size",
    ZERO + "cpu_offload_use_pin_memory": ZERO + "offload_optimizer.pin_memory",
    ZERO + "stage3_gather_fp16_weights_on_model_save": ZERO + "stage3_gather_16bit_weights_on_model_save",
    **{
        ZERO + name: f"{ZERO}stage3_{name}"
        for name in ("prefetch_bucket_size", "param_persistence_threshold", "max_live_parameters", "max_reuse_distance")
    },
}
OLD_OFFLOADS = {
    ZERO + "cpu_offload": ZERO + "offload_optimizer.device",
    **dict.fromkeys(_under(ZERO, "cpu_offload_param cpu_offload_params"), ZERO + "offload_param.device"),
}

# Translated into flags.
SETTINGS = (
    *_under("", "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"),
    *_under("", "bf16.enabled optimizer.type scheduler.type"),
    *_under("fp16.", "enabled loss_scale loss_scale_window initial_scale_power hysteresis min_loss_scale"),
    *_under("optimizer.params.", "lr betas eps weight_decay adam_w_mode"),
    *_under("scheduler.params.", "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type total_num_steps"),
    *_under("scheduler.params.", "warmup_min_ratio cos_min_ratio"),
    *_under(ZERO, "stage offload_optimizer.device offload_param.device"),
)
# Passed on to DeepSpeed. They change only speed and memory.
SWITCHES = (
    *_under(ZERO, "overlap_comm contiguous_gradients reduce_scatter allgather_partitions round_robin_gradients"),
    *_under(ZERO, "use_multi_rank_bucket_allreduce offload_optimizer.pin_memory offload_param.pin_memory"),
)
SIZES = (
    *_under(ZERO, "reduce_bucket_size allgather_bucket_size sub_group_size"),
    *_under(ZERO + "stage3_", "prefetch_bucket_size param_persistence_threshold model_persistence_threshold"),
    *_under(ZERO + "stage3_", "max_live_parameters max_reuse_distance"),
)
# About DeepSpeed's own reports, checkpoints and kernels, which are not used. The opening lines name them.
IDLE = (
    *_under("", "steps_per_print wall_clock_breakdown memory_breakdown dump_state prescale_gradients"),
    *_under("", "gradient_predivide_factor zero_allow_untested_optimizer zero_force_ds_cpu_optimizer"),
    *_under("", "optimizer.params.torch_adam optimizer.params.fused fp16.auto_cast"),
    *_under(ZERO, "stage3_gather_16bit_weights_on_model_save elastic_checkpoint load_from_fp32_weights"),
    *_under(ZERO, "ignore_unused_parameters memory_efficient_linear offload_optimizer.fast_init"),
)
# Keys that are honoured at just one value: that value, and what to do about any other.
FIXED: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(
        ("communication_data_type", "data_types.grad_accum_dtype"), ("fp32", "gradients are always summed in fp32")
    ),
    **dict.fromkeys(
        _under("activation_checkpointing.", "partition_activations cpu_checkpointing contiguous_memory_optimization")
        + _under("activation_checkpointing.", "synchronize_checkpoint_boundary profile"),
        (False, "see --checkpoint-activations, --sequence-parallel and --offload-activations"),
    ),
    **dict.fromkeys(
        _under(ZERO + "zero_quantized_", "weights gradients nontrainable_weights"),
        (False, "quantizing would make the result depend on the layout"),
    ),
    ZERO + "zero_hpz_partition_size": (1, "hpZ gives wrong results under tensor parallelism"),
    ZERO + "offload_optimizer.ratio": (1, "the optimizer is offloaded whole or not at all"),
    "optimizer.params.bias_correction": (True, "the optimizer is always AdamW"),
    "optimizer.params.amsgrad": (False, "the optimizer is always AdamW"),
    "scheduler.params.last_batch_iteration": (-1, "a resumed run finds its own place in the schedule"),
    "fp16.consecutive_hysteresis": (False, "the hysteresis is restored when the scale grows"),
    "sparse_gradients": (False, "gradients are dense"),
    **dict.fromkeys(
        ("tensorboard.enabled", "wandb.enabled", "csv_monitor.enabled", "flops_profiler.enabled"),
        (False, "see --tensorboard-dir, --wandb-project, --metrics-file and --profile"),
    ),
}


def refusal(path: str, key: str, complaint: str) -> UserError:
    return UserError(f"--deepspeed_config {path}: {key} {complaint}")


def read_entries(path: str) -> dict[str, Any]:
    """By dotted key, in today's spelling. What is "auto" or null is left out."""
    entries: dict[str, Any] = {}
    for key, value in _flattened(_read_json(path)):
        if key == "zero_optimization" and isinstance(value, bool):
            key, value = ZERO + "stage", int(value)
        if key in OLD_OFFLOADS and isinstance(value, bool):
            entries.setdefault(OLD_OFFLOADS[key], "cpu" if value else "none")
        elif value not in (None, AUTO):
            entries[OLD_SPELLINGS.get(key, key)] = value
    for key, value in entries.items():
        _check(path, key, value)
    return entries


def tuning_in(path: str) -> dict[str, Any]:
    """The keys of `zero_optimization` that DeepSpeed gets as they are."""
    entries = read_entries(path)
    tuning = {key: entries[key] for key in SWITCHES if key in entries}
    tuning |= {key: int(entries[key]) for key in SIZES if key in entries}
    return {key.removeprefix(ZERO): value for key, value in tuning.items()}


def _read_json(path: str) -> dict[str, Any]:
    try:
        document = json.loads(Path(path).read_bytes())  # From bytes, it detects a BOM and UTF-16.
    except OSError as error:
        raise UserError(f"cannot read --deepspeed_config {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"--deepspeed_config {path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise UserError(f"--deepspeed_config {path} must hold a JSON object, in braces.")
    return document


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    if prefix and section.get("enabled") is False:  # Then the rest of the section says nothing.
        if prefix in ("fp16.", "bf16.", "bfloat16."):
            yield prefix + "enabled", False
        return
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _check(path: str, key: str, value: Any) -> None:
    if key in FIXED:
        allowed, reason = FIXED[key]
        if value != allowed:
            raise refusal(path, key, f"cannot be {json.dumps(value)}: {reason}. Drop it.")
    elif key in SWITCHES:
        if not isinstance(value, bool):
            raise refusal(path, key, f"takes true or false, not {json.dumps(value)}.")
    elif key in SIZES:
        least = int("stage3" not in key)
        if type(value) not in (int, float) or not least <= value < math.inf:
            raise refusal(path, key, f"takes a number of at least {least}, not {json.dumps(value)}.")
        if key.endswith("allgather_bucket_size") and int(value) % 2:
            raise refusal(path, key, f"must be even. Use {int(value) + 1}.")
    elif "nvme" in key:
        raise refusal(path, key, 'is not supported: megalm offloads only to "cpu". Drop it.')
    elif key not in SETTINGS + IDLE:
        close = difflib.get_close_matches(key, [*SETTINGS, *SWITCHES, *SIZES, *IDLE], 1, cutoff=0.9)
        raise refusal(path, key, "is not supported. " + (f"Did you mean {close[0]}?" if close else "Drop it."))
