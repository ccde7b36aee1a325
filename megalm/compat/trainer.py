"""The flags of Hugging Face's Trainer, which run_clm, QuRater and ProLong share."""

import importlib.util
import json
import math
import os
from pathlib import Path
from typing import Any

from megalm.compat.run import FSDP_STAGES, NEVER, fsdp_values, global_batch, outputs_in, run_in
from megalm.compat.table import Call, Option, Values
from megalm.config.flags import BOOLEANS, shortened
from megalm.errors import UserError

SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}
LOGGERS = ("tensorboard", "wandb")
# The megalm flag for each config.json key that --config_overrides may set.
CONFIG_KEYS = {
    **{name: name for name in ("hidden_size", "num_attention_heads", "max_position_embeddings", "vocab_size")},
    **dict(rope_theta="rotary_base", attention_dropout="attention_dropout", rms_norm_eps="norm_epsilon"),
    **dict(num_hidden_layers="num_layers", intermediate_size="ffn_hidden_size", num_key_value_heads="num_query_groups"),
    **dict(n_layer="num_layers", n_embd="hidden_size", n_inner="ffn_hidden_size", n_head="num_attention_heads"),
    **dict(n_positions="max_position_embeddings", attn_pdrop="attention_dropout", initializer_range="init_method_std"),
    "rope_scaling.type": "rotary_scaling",
    "rope_scaling.rope_type": "rotary_scaling",
    "rope_scaling.factor": "rotary_scaling_factor",
    "rope_scaling.original_max_position_embeddings": "rotary_original_length",
}

OPTIONS = {
    "model_name_or_path": Option(to="init_from"),
    "config_name": Option(),
    "config_overrides": Option(),
    "tokenizer_name": Option(to="tokenizer_model"),
    "output_dir": Option(),
    "overwrite_output_dir": Option(bool),
    "resume_from_checkpoint": Option(),
    "do_train": Option(bool),
    "do_eval": Option(bool),
    "seed": Option(int, 42, "seed"),
    # Batches and length.
    "per_device_train_batch_size": Option(int, 8, least=1),
    "gradient_accumulation_steps": Option(int, 1, least=0),
    "max_steps": Option(int, -1),
    "num_train_epochs": Option(float, 3.0, least=0),
    # Optimizer.
    "learning_rate": Option(float, 5e-5, "lr"),
    "lr_scheduler_type": Option(str, "linear", choices=tuple(SCHEDULES)),
    "warmup_steps": Option(int, 0, least=0),
    "warmup_ratio": Option(float, 0.0, least=0),
    "weight_decay": Option(float, 0.0, "weight_decay"),
    "adam_beta1": Option(float, 0.9, "adam_beta1"),
    "adam_beta2": Option(float, 0.999, "adam_beta2"),
    "adam_epsilon": Option(float, 1e-8, "adam_eps"),
    "max_grad_norm": Option(float, 1.0, "clip_grad"),
    # Precision, memory and speed.
    "bf16": Option(bool, to="bf16"),
    "fp16": Option(bool, to="fp16"),
    "no_cuda": Option(bool),
    "use_cpu": Option(bool),
    "deepspeed": Option(to="deepspeed_config"),
    "fsdp": Option(),
    "gradient_checkpointing": Option(bool, to="checkpoint_activations"),
    "torch_compile": Option(bool, to="compile"),
    "ddp_timeout": Option(float, 1800),
    # Evaluating, saving and reporting.
    "evaluation_strategy": Option(str, "no", choices=("no", "steps")),
    "eval_strategy": Option(choices=("no", "steps")),
    "eval_steps": Option(int, least=1),
    "save_strategy": Option(str, "steps", choices=("no", "steps")),
    "save_steps": Option(int, 500, least=1),
    "save_total_limit": Option(int, least=0),
    "logging_strategy": Option(str, "steps", choices=("no", "steps")),
    "logging_steps": Option(int, 500, least=1),
    "logging_dir": Option(),
    "report_to": Option(str, ("all",), many=True, choices=(*LOGGERS, "all", "none")),
    "run_name": Option(),
    "push_to_hub": Option(bool),
    "hub_model_id": Option(),
    "cache_dir": Option(),
    # Accepted for compatibility, with no effect.
    "optim": Option(choices=("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused")),
    **dict.fromkeys(("log_level", "log_level_replica"), Option()),
    **dict.fromkeys(("per_device_eval_batch_size", "eval_accumulation_steps", "dataloader_num_workers"), Option(int)),
    **dict.fromkeys(("use_fast_tokenizer", "disable_tqdm", "logging_first_step", "bf16_full_eval"), Option(bool)),
    **dict.fromkeys(("remove_unused_columns", "ddp_find_unused_parameters", "dataloader_pin_memory"), Option(bool)),
    **dict.fromkeys(("dataloader_drop_last", "save_safetensors", "hub_private_repo", "fp16_full_eval"), Option(bool)),
}


def trainer_values(call: Call, cp: int = 1) -> Values:
    """The megalm flags for all Trainer options but data, run length and warm-up. `cp` ranks share each sample."""
    if not call["output_dir"]:
        raise UserError("--output_dir is required.")
    if not (call["do_train"] or evaluates(call)):
        raise UserError("there is nothing to do. Give --do_train, --do_eval or both.")
    micro = call["per_device_train_batch_size"]
    accumulation = call["gradient_accumulation_steps"]
    if accumulation == 0:
        raise UserError(
            "--gradient_accumulation_steps is 0: one micro-batch on each rank is already more than the batch. "
            "Use a larger batch, a smaller --per_device_train_batch_size or fewer ranks."
        )
    values = {
        "micro_batch_size": micro,
        "global_batch_size": global_batch(call, micro * accumulation, cp),
        "lr_decay_style": SCHEDULES[call["lr_scheduler_type"]],
        "fp32": not (call["bf16"] or call["fp16"]),
        "cpu": call.first("no_cuda", "use_cpu"),
        "distributed_timeout_minutes": call["ddp_timeout"] / 60,
        "eval_interval": (call["eval_steps"] or call["logging_steps"]) if _evaluates_by_steps(call) else NEVER,
        "eval_iters": None if evaluates(call) else 0,
        "load": call["resume_from_checkpoint"] and run_in(call["resume_from_checkpoint"]),
    }
    return values | _model(call) | _sharding(call) | _saving(call) | _logging(call)


def evaluates(call: Call) -> bool:
    return bool(call["do_eval"] or _evaluates_by_steps(call))


def max_steps(call: Call) -> int | None:
    """The run's length, if a flag gives it in steps."""
    return call.native.get("train_iters") or max(0, call["max_steps"]) or None


def schedule(call: Call, steps: int | None) -> Values:
    """The run's length and warm-up. Without `steps`, the length comes later from the data's size."""
    if call["lr_scheduler_type"] == "constant":
        return {"train_iters": steps}
    if call["warmup_steps"] or not call["warmup_ratio"]:
        return {"train_iters": steps, "lr_warmup_iters": call["warmup_steps"]}
    if steps is None:
        return {"lr_warmup_fraction": call["warmup_ratio"]}
    return {"train_iters": steps, "lr_warmup_iters": math.ceil(steps * call["warmup_ratio"])}


def json_overrides(text: str | None) -> Values:
    try:
        entries = dict(json.loads(text or "{}"))
    except (ValueError, TypeError, RecursionError):
        raise UserError(f"--config_overrides_json takes a JSON object, not {shortened(text or '')!r}.") from None
    if "rope_scaling" in entries and isinstance(entries["rope_scaling"], dict | None):
        entries |= {f"rope_scaling.{key}": v for key, v in (entries.pop("rope_scaling") or {"type": "none"}).items()}
    return _overrides(entries, "--config_overrides_json")


def _overrides(entries: dict[str, Any], flag: str) -> Values:
    if unknown := ", ".join(repr(key) for key in entries if key not in CONFIG_KEYS):
        raise UserError(f"{flag} cannot change {unknown}. It takes {', '.join(CONFIG_KEYS)}.")
    return {CONFIG_KEYS[key]: value for key, value in entries.items()}


def _evaluates_by_steps(call: Call) -> bool:
    return bool(call.first("eval_strategy", "evaluation_strategy") == "steps")


def _model(call: Call) -> Values:
    weights = call["model_name_or_path"]
    config = call["config_name"]
    if weights and config and os.path.normpath(weights) != os.path.normpath(config):
        raise UserError("--config_name must be --model_name_or_path's own. Use --config_overrides to change it.")
    pairs = [pair.partition("=")[::2] for pair in (call["config_overrides"] or "").split(",") if pair]
    overrides = _overrides({key.strip(): value for key, value in pairs}, "--config_overrides")
    return {"model_config": None if weights else config} | overrides


def _sharding(call: Call) -> Values:
    words = set((call["fsdp"] or "").upper().split())
    if not words:
        return {}
    strategies = words - {"AUTO_WRAP", "OFFLOAD"}
    if len(strategies) > 1 or not strategies <= FSDP_STAGES.keys():
        raise UserError(f"--fsdp takes auto_wrap, offload and one of {', '.join(FSDP_STAGES).lower()}.")
    values = fsdp_values(call, next(iter(strategies), None))
    offload = "OFFLOAD" in words
    return values | {"offload_optimizer": offload, "offload_parameters": offload and values["zero_stage"] == 3}


def _saving(call: Call) -> Values:
    outputs = outputs_in(call, call["output_dir"])
    if not call["do_train"] or call.native.get("skip_train"):
        return {"skip_train": True}
    name = call["push_to_hub"] and (call["hub_model_id"] or Path(call["output_dir"]).resolve().name)
    return outputs | {
        "save_interval": call["save_steps"] if call["save_strategy"] == "steps" else None,
        "keep_last": call["save_total_limit"] or None,
        "push_to_hub": name or None,
    }


def _logging(call: Call) -> Values:
    values: Values = {"log_interval": call["logging_steps"] if call["logging_strategy"] == "steps" else NEVER}
    loggers = call["report_to"]
    if "all" in loggers:
        loggers = [name for name in LOGGERS if importlib.util.find_spec(name)]
    if "tensorboard" in loggers and call["do_train"]:
        values["tensorboard_dir"] = call["logging_dir"] or os.path.join(call["output_dir"], "runs")
    if "wandb" in loggers and not BOOLEANS.get(os.environ.get("WANDB_DISABLED", "").lower()):
        values["wandb_project"] = os.environ.get("WANDB_PROJECT") or "huggingface"
        values["wandb_exp_name"] = call["run_name"]
    return values
