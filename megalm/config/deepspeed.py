"""Reads a DeepSpeed configuration file and turns it into flags. A value in the file wins, unless it is "auto"."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from megalm.config.flags import flag_name, flag_values, flags_of, shortened, with_flags_set
from megalm.config.refusals import Refusals, is_misspelling, read_settings_file
from megalm.config.settings import LossScaleFlags, Settings
from megalm.errors import UserError

ZERO = "zero_optimization."
PARAMS = "scheduler.params."
AUTO = "auto"


def _keys(section: str, names: str) -> list[str]:
    return [section + name for name in names.split()]


DEPRECATED_KEYS = {
    ZERO + "allgather_size": ZERO + "allgather_bucket_size",
    ZERO + "cpu_offload_use_pin_memory": ZERO + "offload_optimizer.pin_memory",
    ZERO + "stage3_gather_fp16_weights_on_model_save": ZERO + "stage3_gather_16bit_weights_on_model_save",
    **{ZERO + name: f"{ZERO}stage3_{name}" for name in ("prefetch_bucket_size", "param_persistence_threshold")},
    ZERO + "model_persistence_threshold": ZERO + "stage3_model_persistence_threshold",
    **{ZERO + name: f"{ZERO}stage3_{name}" for name in ("max_live_parameters", "max_reuse_distance")},
}
DEPRECATED_OFFLOADS = {
    ZERO + "cpu_offload": ZERO + "offload_optimizer.device",
    **dict.fromkeys(_keys(ZERO, "cpu_offload_param cpu_offload_params"), ZERO + "offload_param.device"),
}

# Keys that are translated into megalm's flags.
TRANSLATED = (
    *_keys("", "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"),
    *_keys("", "bf16.enabled optimizer.type scheduler.type"),
    *_keys("fp16.", "enabled loss_scale loss_scale_window initial_scale_power hysteresis min_loss_scale"),
    *_keys("optimizer.params.", "lr betas eps weight_decay adam_w_mode"),
    *_keys("scheduler.params.", "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type total_num_steps"),
    *_keys("scheduler.params.", "warmup_min_ratio cos_min_ratio"),
    *_keys(ZERO, "stage offload_optimizer.device offload_param.device mics_shard_size"),
)
# Boolean and numeric keys that are passed to DeepSpeed unchanged. They affect only speed and memory.
SWITCHES = (
    *_keys(ZERO, "overlap_comm contiguous_gradients reduce_scatter allgather_partitions round_robin_gradients"),
    *_keys(ZERO, "use_multi_rank_bucket_allreduce offload_optimizer.pin_memory offload_param.pin_memory"),
)
SIZES = (
    *_keys(ZERO, "reduce_bucket_size allgather_bucket_size sub_group_size"),
    *_keys(ZERO + "stage3_", "prefetch_bucket_size param_persistence_threshold model_persistence_threshold"),
    *_keys(ZERO + "stage3_", "max_live_parameters max_reuse_distance"),
)
# Patterns for the keys that change only speed, memory, logging or DeepSpeed's own checkpoints, or that DeepSpeed itself
# does not read. They have no effect here, and a note at start-up lists them.
IGNORED = (
    *_keys("", "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level disable_python_gc"),
    *_keys("", "prescale_gradients gradient_predivide_factor sparse_gradients disable_allgather graph_harvesting"),
    *_keys("", "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer dataloader_drop_last vocabulary_size"),
    *_keys("", "communication_data_type seq_parallel_communication_data_type data_types.grad_accum_dtype"),
    *_keys("", "elastic_checkpoint max_grad_norm use_data_before_expert_parallelism use_node_local_storage"),
    *_keys("", "tensorboard.* wandb.* comet.* csv_monitor.* monitor_config.* flops_profiler.* timers.*"),
    *_keys(
        "", "comms_config.* comms_logger.* compile compile.* autotuning.* hybrid_engine.* activation_checkpointing.*"
    ),
    *_keys("", "aio.* checkpoint.* nebula.* datastates.* pipeline.* tensor_parallel.*"),
    *_keys("optimizer.", "legacy_fusion params.torch_adam params.fused params.foreach params.fp32_optimizer_states"),
    *_keys("optimizer.", "params.max_grad_norm params.set_grad_none"),
    *_keys("fp16.", "auto_cast fp16_master_weights_and_grads fp16_opt_level opt_level"),
    *_keys("bf16.", "immediate_grad_update check_*overflow bf16_master_weights_and_grads bf16_optimizer_states"),
    *_keys("bf16.", "auto_cast loss_scale loss_scale_window initial_scale_power hysteresis min_loss_scale"),
    *_keys(ZERO, "*gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save elastic_checkpoint"),
    *_keys(
        ZERO, "load_from_fp32_weights pipeline_loading_checkpoint ignore_unused_parameters legacy_stage1 grad_hooks"
    ),
    *_keys(ZERO, "memory_efficient_linear override_module_apply log_trace_cache_warnings enable_sanity_checks"),
    *_keys(ZERO, "*module_granularity_threshold *use_all_reduce_for_fetch_params *allgather_sequential leaf_module.*"),
    *_keys(ZERO, "zero_hpz_partition_size mics_hierarchical_params_gather parameter_alignment"),
    *_keys(ZERO, "retain_gpu_grad_partition_until_step compute_grad_norm save_muon_momentum_buffer_in_memory"),
    *_keys(ZERO + "offload_param.", "nvme_path buffer_count buffer_size max_in_cpu"),
    *_keys(ZERO + "offload_optimizer.", "nvme_path buffer_count fast_init pipeline_read pipeline_write ratio"),
    *_keys(ZERO + "offload_optimizer.", "super_offload cpuadam_cores_perc pipeline"),
)
# Keys with only one supported value: that value, and why any other is rejected.
FIXED: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(
        _keys(ZERO + "zero_quantized_", "weights gradients nontrainable_weights"),
        (False, "quantizing would make the result depend on the layout"),
    ),
    "gradient_allreduce_op": ("mean", "the loss is always a mean over the global batch"),
    "optimizer.params.bias_correction": (True, "AdamW always corrects its bias"),
    "optimizer.params.amsgrad": (False, "AMSGrad is not supported"),
    "scheduler.params.last_batch_iteration": (-1, "a resumed run finds its own place in the schedule"),
    "fp16.consecutive_hysteresis": (False, "the hysteresis is restored when the scale grows"),
}
# For each DeepSpeed scheduler: its --lr-decay-style, and those of its parameters that not every scheduler takes.
SCHEDULERS = {
    "WarmupLR": ("constant", ("warmup_min_lr", "warmup_max_lr")),
    "WarmupDecayLR": ("linear", ("warmup_min_lr", "warmup_max_lr", "total_num_steps")),
    "WarmupCosineLR": ("cosine", ("warmup_min_ratio", "cos_min_ratio", "total_num_steps")),
}
CHOICES = {
    "optimizer.type": ("AdamW", "Adam"),
    "scheduler.type": tuple(SCHEDULERS),
    **dict.fromkeys(_keys(ZERO, "offload_optimizer.device offload_param.device"), ("cpu", "none")),
}
ADAM_KERNELS = ("fusedadam", "cpuadam", "deepspeedcpuadam")  # Implementations of the optimizer type Adam.
COMMENT_STARTS = ("_", "#", "//", "comment")


def _key_error(key: str, problem: str) -> UserError:
    return UserError(f"{shortened(key)} {problem}")


def _shown(value: Any) -> str:
    return shortened(json.dumps(value))


def read_entries(path: str) -> dict[str, Any]:
    """The file's values by dotted key, with deprecated keys renamed. Values of "auto" and null are left out."""
    entries, refusals = _checked_entries(path)
    refusals.raise_any()
    return entries


def _checked_entries(path: str) -> tuple[dict[str, Any], Refusals]:
    """The entries that megalm accepts, and the refusals of the others."""
    entries: dict[str, Any] = {}
    for key, value in _read_json(path):
        key = re.sub(r"^bfloat16\.", "bf16.", key)  # The section's old name.
        if key == "zero_optimization" and isinstance(value, bool):
            key, value = ZERO + "stage", int(value)
        if key in DEPRECATED_OFFLOADS and isinstance(value, bool):
            entries.setdefault(DEPRECATED_OFFLOADS[key], "cpu" if value else "none")
        elif value not in (None, AUTO):
            entries[DEPRECATED_KEYS.get(key, key)] = value
    # This is the key's old name.
    if entries.get("optimizer.params.max_grad_norm") and "gradient_clipping" not in entries:
        entries["gradient_clipping"] = entries.pop("optimizer.params.max_grad_norm")
    if str(entries.get("optimizer.type")).lower() in ADAM_KERNELS:
        entries["optimizer.type"] = "Adam"
    refusals = Refusals(prefix=f"--deepspeed_config {path}: ")
    accepted = {}
    for key, value in entries.items():
        with refusals.collecting():
            accepted[key] = _checked(key, value)
    if "scheduler.type" in entries.keys() - accepted.keys():
        accepted = {key: value for key, value in accepted.items() if not key.startswith(PARAMS)}
    return accepted, refusals


def tuning_in(path: str) -> dict[str, Any]:
    """The keys of `zero_optimization` that are passed to DeepSpeed unchanged."""
    entries = read_entries(path)
    tuning = {key: entries[key] for key in SWITCHES if key in entries}
    tuning |= {key: int(entries[key]) for key in SIZES if key in entries}
    return {key.removeprefix(ZERO): value for key, value in tuning.items()}


def shard_size_in(path: str) -> int | None:
    """The size of a ZeRO group, if the file asks for MiCS, which is DeepSpeed's name for hybrid sharding."""
    size: int | None = _zero(_ConfigFile(read_entries(path))).get("zero_group_size")
    return size


def _read_json(path: str) -> list[tuple[str, Any]]:
    try:
        # json.loads detects a byte-order mark and UTF-16.
        document = json.loads(read_settings_file(Path(path), "--deepspeed_config"))
        if not isinstance(document, dict):
            raise UserError(f"--deepspeed_config {path} must hold a JSON object, in braces.")
        return list(_flattened(document))
    except ValueError as error:
        raise UserError(f"--deepspeed_config {path} is not valid JSON: {error}.") from None
    except RecursionError:
        raise UserError(f"--deepspeed_config {path} is nested too deeply to be DeepSpeed's settings.") from None


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    if prefix and section.get("enabled") is False:  # DeepSpeed ignores the other keys of a disabled section.
        if prefix in ("fp16.", "bf16.", "bfloat16."):
            yield prefix + "enabled", False
        return
    for key, value in section.items():
        if key.lower().startswith(COMMENT_STARTS):
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _checked(key: str, value: Any) -> Any:
    if key in CHOICES:
        if matching := [option for option in CHOICES[key] if str(value).lower() == option.lower()]:
            return matching[0]
        raise _key_error(key, f"cannot be {_shown(value)}. Use {' or '.join(CHOICES[key])}.")
    if key in FIXED:
        allowed, reason = FIXED[key]
        if value != allowed:
            raise _key_error(key, f"cannot be {_shown(value)}: {reason}. Drop it.")
    elif key in SWITCHES:
        if not isinstance(value, bool):
            raise _key_error(key, f"takes true or false, not {_shown(value)}.")
    elif key in SIZES:
        least = 1 if key in _keys(ZERO, "reduce_bucket_size allgather_bucket_size") else 0
        if type(value) not in (int, float) or not least <= value < math.inf:
            raise _key_error(key, f"takes a number of at least {least}, not {_shown(value)}.")
        if key.endswith("allgather_bucket_size") and int(value) % 2:
            raise _key_error(key, f"must be even. Use {int(value) + 1}.")
    elif key not in TRANSLATED and not _is_ignored(key):
        close = [other for other in (*TRANSLATED, *SWITCHES, *SIZES, *IGNORED) if is_misspelling(shortened(key), other)]
        raise _key_error(key, "is not supported. " + (f"Did you mean {close[0]}?" if close else "Drop it."))
    return value


def _is_ignored(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in IGNORED)


S = TypeVar("S", bound=Settings)
FLAGS = {flag.name: flag for flag in flags_of(Settings)}


def apply_deepspeed_config(settings: S, dp: int | None) -> S:
    """Applies --deepspeed-config. `dp` is None for a run that does not train, which ignores batch sizes."""
    return with_flags_set(settings, **_flags_from_file(settings, dp))


def notices(settings: Settings, dp: int | None) -> list[str]:
    """Start-up notes on the flags that the file sets or overrides. `settings` must not have the file applied."""
    path = settings.layout.deepspeed_config
    if not path:
        return []
    typed = flag_values(settings)
    new = {name: value for name, value in _flags_from_file(settings, dp).items() if value != typed[name]}
    overruled = [name for name in new if typed[name] != FLAGS[name].default]
    idle = [key for key, value in read_entries(path).items() if value and _is_ignored(key)]
    lists = {
        "overrules": [_format_flag(name, typed[name]) for name in overruled],
        "sets": [_format_flag(name, value) for name, value in new.items() if value not in (None, FLAGS[name].default)]
        + [_format_flag(name, new[name]) for name in overruled if new[name] == FLAGS[name].default and new[name]],
        "has keys with no effect here:": idle,
    }
    return [f"note: {path} {verb} {', '.join(words)}." for verb, words in lists.items() if words]


def _format_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag_name(name if value else f"no_{name}")
    return f"{flag_name(name)} {format(value, '.12g') if isinstance(value, float) else value}"


@dataclass(frozen=True)
class _ConfigFile:
    entries: dict[str, Any]

    def read(self, key: str, like: str, value: Any = None) -> Any:
        """The key's value (or `value`, a part of it), validated as for the flag `like`. None if the key is absent."""
        if key not in self.entries:
            return None
        return FLAGS[like].read(self.entries[key] if value is None else value, key)

    def flags(self, section: str = "", **keys: str) -> dict[str, Any]:
        return {name: self.read(section + key, name) for name, key in keys.items() if section + key in self.entries}


def _flags_from_file(settings: Settings, dp: int | None) -> dict[str, Any]:
    path = settings.layout.deepspeed_config
    if not path:
        return {}
    entries, refusals = _checked_entries(path)
    file = _ConfigFile(entries)
    values: dict[str, Any] = {}
    with refusals.collecting():
        values |= _zero(file)
    with refusals.collecting():
        values |= _batch(file, settings, dp) if dp else {}
    for section in (_precision, _optimizer):
        with refusals.collecting():
            values |= section(file, settings)
    with refusals.collecting():
        values |= _scheduler(file, values.get("lr", settings.optimizer.lr))
    refusals.raise_any()
    return values


def _zero(file: _ConfigFile) -> dict[str, Any]:
    values = file.flags(ZERO, zero_stage="stage")
    for name, section in (("offload_optimizer", "offload_optimizer"), ("offload_parameters", "offload_param")):
        if device := file.entries.get(f"{ZERO}{section}.device"):
            values[name] = device == "cpu"
    if file.entries.get(ZERO + "mics_shard_size") not in (None, 0, -1):  # Both numbers turn MiCS off.
        values |= file.flags(ZERO, zero_group_size="mics_shard_size") | {"num_distributed_optimizer_instances": None}
    return values


def _batch(file: _ConfigFile, settings: Settings, dp: int) -> dict[str, Any]:
    values = file.flags(global_batch_size="train_batch_size", micro_batch_size="train_micro_batch_size_per_gpu")
    key = "gradient_accumulation_steps"
    steps = file.read(key, "global_batch_size")
    if steps is None:
        return values
    micro = values.get("micro_batch_size", settings.training.micro_batch_size)
    if micro and "global_batch_size" not in values:
        return values | {"global_batch_size": FLAGS["global_batch_size"].read(micro * steps * dp, "the global batch")}
    total = values.get("global_batch_size", settings.training.global_batch_size)
    micro = values.get("micro_batch_size", max(1, total // (steps * dp)))
    if micro * steps * dp != total:
        problem = f'{steps} x micro-batch {micro} x --dp {dp} is not the global batch of {total}. Use "auto".'
        raise _key_error(key, problem)
    return values | {"micro_batch_size": micro}


def _precision(file: _ConfigFile, settings: Settings) -> dict[str, Any]:
    values = file.flags(fp16="fp16.enabled", bf16="bf16.enabled")
    chosen = [name for name, on in values.items() if on]
    if len(chosen) > 1:
        raise _key_error("fp16.enabled", "and bf16.enabled exclude each other. Turn one off.")
    if chosen:
        values = {name: False for name in ("fp16", "bf16", "fp32") if getattr(settings.training, name)}
        values[chosen[0]] = True
    if not values.get("fp16", settings.training.fp16):
        return values | (flag_values(LossScaleFlags()) if settings.training.fp16 else {})
    if file.read("fp16.loss_scale", "lr"):
        return values | flag_values(LossScaleFlags()) | file.flags("fp16.", loss_scale="loss_scale")
    if "fp16.loss_scale" in file.entries:
        values["loss_scale"] = None
    elif settings.scaling.loss_scale:
        return values
    if (power := file.read("fp16.initial_scale_power", "seed")) is not None:
        if power > 127:
            raise _key_error("fp16.initial_scale_power", f"{power} is beyond fp32. Use 16, say.")
        values["initial_loss_scale"] = 2.0**power
    return values | file.flags("fp16.", **{key: key for key in ("loss_scale_window", "hysteresis", "min_loss_scale")})


def _optimizer(file: _ConfigFile, settings: Settings) -> dict[str, Any]:
    kind = file.entries.get("optimizer.type")
    if kind and settings.optimizer.optimizer != "adam":
        raise _key_error("optimizer.type", f"is {kind}, but --optimizer is {settings.optimizer.optimizer}. Drop one.")
    section = "optimizer.params."
    values = file.flags(section, lr="lr", adam_eps="eps", weight_decay="weight_decay")
    betas = file.entries.get(section + "betas", ["auto", "auto"])
    if not isinstance(betas, list) or len(betas) != 2:
        raise _key_error(section + "betas", "takes two numbers, such as [0.9, 0.999].")
    for name, beta in zip(("adam_beta1", "adam_beta2"), betas, strict=True):
        values |= {} if beta == "auto" else {name: file.read(section + "betas", name, str(beta))}
    coupled = kind == "Adam" and file.read(section + "adam_w_mode", "fp16") is False
    if coupled and values.get("weight_decay", settings.optimizer.weight_decay):
        raise _key_error(section + "adam_w_mode", "cannot be false: decay is always decoupled. Drop it.")
    return values | file.flags(clip_grad="gradient_clipping")


def _scheduler(file: _ConfigFile, lr: float) -> dict[str, Any]:
    kind = file.entries.get("scheduler.type")
    style, params = SCHEDULERS[kind] if kind else ("", ())
    for key in file.entries:
        if key.startswith(PARAMS) and not kind:
            raise _key_error(key, f"needs a scheduler.type: {' or '.join(SCHEDULERS)}.")
        name = key.removeprefix(PARAMS)
        if name not in params and any(name in others for _, others in SCHEDULERS.values()):
            raise _key_error(key, f"is not a parameter of {kind}. Drop it.")
    if not kind:
        return {}
    values: dict[str, Any] = {"lr_decay_style": style, "lr_warmup_style": "log", "lr_lag": True}
    values |= {name: flag.default for name, flag in FLAGS.items() if name.startswith("lr_wsd_")}
    values |= file.flags(PARAMS, lr="warmup_max_lr", lr_warmup_init="warmup_min_lr", lr_warmup_style="warmup_type")
    values |= file.flags(PARAMS, lr_warmup_iters="warmup_num_steps", lr_decay_iters="total_num_steps")
    if "lr_warmup_iters" in values:
        values |= {"lr_warmup_samples": None, "lr_warmup_fraction": None}
    if "lr_decay_iters" in values or style == "constant":
        values = {"lr_decay_iters": None, "lr_decay_samples": None} | values
    if style == "linear" and "lr_warmup_init" in values:
        values["min_lr"] = values["lr_warmup_init"]
    for name, key in (("lr_warmup_init", "warmup_min_ratio"), ("min_lr", "cos_min_ratio")):
        if (ratio := file.read(PARAMS + key, name)) is not None:
            values[name] = lr * ratio
    return values
