"""Turns a DeepSpeed configuration file into flags. A value in the file wins; "auto", or no value, leaves the flag."""

import importlib.util
import json
from dataclasses import dataclass
from typing import Any, TypeVar

from megalm.config.deepspeed_file import IDLE, ZERO, read_entries, refusal
from megalm.config.flags import flag_name, flag_values, flags_of, with_flags_set
from megalm.config.settings import LossScaleFlags, Settings
from megalm.errors import UserError

S = TypeVar("S", bound=Settings)
FLAGS = {flag.name: flag for flag in flags_of(Settings)}
PARAMS = "scheduler.params."
# For each scheduler: the style of its decay, and the parameters that only it takes.
SCHEDULERS = {
    "WarmupLR": ("constant", ("warmup_min_lr", "warmup_max_lr")),
    "WarmupDecayLR": ("linear", ("warmup_min_lr", "warmup_max_lr", "total_num_steps")),
    "WarmupCosineLR": ("cosine", ("warmup_min_ratio", "cos_min_ratio", "total_num_steps")),
}


def apply_deepspeed_config(settings: S, dp: int) -> S:
    return with_flags_set(settings, **_values(settings, dp))


def notices(settings: Settings, dp: int) -> list[str]:
    """What the file changes, for the opening lines. `settings` are the flags as given, before they are settled."""
    path = settings.layout.deepspeed_config
    if not path:
        return []
    asked = flag_values(settings)
    new = {name: value for name, value in _values(settings, dp).items() if value != asked[name]}
    overruled = [name for name in new if asked[name] != FLAGS[name].default]
    lists = {
        "overrules": [_shown(name, asked[name]) for name in overruled],
        "sets": [_shown(name, value) for name, value in new.items() if value not in (None, FLAGS[name].default)]
        + [_shown(name, new[name]) for name in overruled if new[name] == FLAGS[name].default and new[name]],
        "has keys with no effect here:": [key for key, value in read_entries(path).items() if key in IDLE and value],
    }
    return [f"note: {path} {verb} {', '.join(words)}." for verb, words in lists.items() if words]


def check_installed() -> None:
    if importlib.util.find_spec("deepspeed") is None:
        raise UserError(
            "--deepspeed, --zero-stage 2 and 3 and offload need the deepspeed package, which is not installed. Run "
            "`pip install '.[deepspeed]'` in the checkout, or use --zero-stage 1 without them."
        )


def _shown(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag_name(name if value else f"no_{name}")
    return f"{flag_name(name)} {format(value, '.12g') if isinstance(value, float) else value}"


@dataclass(frozen=True)
class _File:
    path: str
    entries: dict[str, Any]

    def read(self, key: str, like: str, value: Any = None) -> Any:
        """The key's value, or this part of it, held to the type and limits of the flag `like`. None if it is absent."""
        if key not in self.entries:
            return None
        try:
            return FLAGS[like].read(self.entries[key] if value is None else value)
        except UserError as error:
            raise refusal(self.path, key, str(error).removeprefix(flag_name(like) + " ")) from None

    def flags(self, section: str = "", **keys: str) -> dict[str, Any]:
        return {name: self.read(section + key, name) for name, key in keys.items() if section + key in self.entries}

    def choice(self, key: str, options: tuple[str, ...]) -> str | None:
        value = self.entries.get(key)
        for option in options:
            if str(value).lower() == option.lower():
                return option if value else None
        if value is not None:
            raise refusal(self.path, key, f"cannot be {json.dumps(value)}. Use {' or '.join(options)}.")
        return None


def _values(settings: Settings, dp: int) -> dict[str, Any]:
    path = settings.layout.deepspeed_config
    if not path:
        return {}
    file = _File(path, read_entries(path))
    values = _zero(file) | _batch(file, settings, dp) | _precision(file, settings) | _optimizer(file, settings)
    return values | _scheduler(file, values.get("lr", settings.optimizer.lr))


def _zero(file: _File) -> dict[str, Any]:
    values = file.flags(ZERO, zero_stage="stage")
    for name, section in (("offload_optimizer", "offload_optimizer"), ("offload_parameters", "offload_param")):
        if device := file.choice(f"{ZERO}{section}.device", ("cpu", "none")):
            values[name] = device == "cpu"
    return values


def _batch(file: _File, settings: Settings, dp: int) -> dict[str, Any]:
    values = file.flags(global_batch_size="train_batch_size", micro_batch_size="train_micro_batch_size_per_gpu")
    key = "gradient_accumulation_steps"
    steps = file.read(key, "global_batch_size")
    if steps is None:
        return values
    if "global_batch_size" not in values and (micro := values.get("micro_batch_size", settings.run.micro_batch_size)):
        return values | {"global_batch_size": micro * steps * dp}
    whole = values.get("global_batch_size", settings.run.global_batch_size)
    micro = values.get("micro_batch_size", max(1, whole // (steps * dp)))
    if micro * steps * dp != whole:
        complaint = f'{steps} x micro-batch {micro} x --dp {dp} is not the global batch of {whole}. Use "auto".'
        raise refusal(file.path, key, complaint)
    return values | {"micro_batch_size": micro}


def _precision(file: _File, settings: Settings) -> dict[str, Any]:
    values = file.flags(fp16="fp16.enabled", bf16="bf16.enabled")
    chosen = [name for name, on in values.items() if on]
    if len(chosen) > 1:
        raise refusal(file.path, "fp16.enabled", "and bf16.enabled exclude each other. Turn one off.")
    if chosen:
        values = {name: False for name in ("fp16", "bf16", "fp32") if getattr(settings.run, name)} | {chosen[0]: True}
    if not values.get("fp16", settings.run.fp16):
        return values | (flag_values(LossScaleFlags()) if settings.run.fp16 else {})
    if file.read("fp16.loss_scale", "lr"):
        return values | flag_values(LossScaleFlags()) | file.flags("fp16.", loss_scale="loss_scale")
    if "fp16.loss_scale" in file.entries:
        values["loss_scale"] = None
    elif settings.scaling.loss_scale:
        return values
    if (power := file.read("fp16.initial_scale_power", "seed")) is not None:
        if power > 127:
            raise refusal(file.path, "fp16.initial_scale_power", f"{power} is beyond fp32. Use 16, say.")
        values["initial_loss_scale"] = 2.0**power
    same = ("loss_scale_window", "hysteresis", "min_loss_scale")
    return values | file.flags("fp16.", **{name: name for name in same})


def _optimizer(file: _File, settings: Settings) -> dict[str, Any]:
    kind, section = file.choice("optimizer.type", ("AdamW", "Adam")), "optimizer.params."
    values = file.flags(section, lr="lr", adam_eps="eps", weight_decay="weight_decay")
    betas = file.entries.get(section + "betas", ["auto", "auto"])
    if not isinstance(betas, list) or len(betas) != 2:
        raise refusal(file.path, section + "betas", "takes two numbers, such as [0.9, 0.999].")
    for name, beta in zip(("adam_beta1", "adam_beta2"), betas, strict=True):
        values |= {} if beta == "auto" else {name: file.read(section + "betas", name, str(beta))}
    coupled = kind == "Adam" and file.read(section + "adam_w_mode", "fp16") is False
    if coupled and values.get("weight_decay", settings.optimizer.weight_decay):
        raise refusal(file.path, section + "adam_w_mode", "cannot be false: weight decay is always decoupled. Drop it.")
    return values | file.flags(clip_grad="gradient_clipping")


def _scheduler(file: _File, lr: float) -> dict[str, Any]:
    kind = file.choice("scheduler.type", tuple(SCHEDULERS))
    style, own = SCHEDULERS[kind] if kind else ("", ())
    for key in file.entries:
        if key.startswith(PARAMS) and not kind:
            raise refusal(file.path, key, f"needs a scheduler.type: {' or '.join(SCHEDULERS)}.")
        name = key.removeprefix(PARAMS)
        if name not in own and any(name in others for _, others in SCHEDULERS.values()):
            raise refusal(file.path, key, f"is not a parameter of {kind}. Drop it.")
    if not kind:
        return {}
    values: dict[str, Any] = {"lr_decay_style": style, "lr_warmup_style": "log", "lr_lag": True}
    values |= {"lr_wsd_decay_iters": None, "lr_wsd_decay_samples": None}
    values["lr_wsd_decay_style"] = FLAGS["lr_wsd_decay_style"].default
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
