"""The learning-rate schedule: warm-up, an optional constant phase, and decay. Needs no torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from megalm.config.flags import flag_name
from megalm.config.settings import OptimizerFlags, RunFlags
from megalm.errors import UserError

# For each decay style: the share of (peak - floor) that is left after a share x of the decay.
SHAPES: dict[str, Callable[[float], float]] = {
    "constant": lambda x: 1.0,
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "exponential": lambda x: 2 * 0.5**x - 1,
}


@dataclass(frozen=True)
class LRSchedule:
    """The learning rate rises from `start` until `warmup`, stays at `peak` until `hold`, and decays until `end`."""

    peak: float
    floor: float
    warmup: float
    hold: float
    end: float
    shape: str
    in_samples: bool  # Whether `warmup`, `hold` and `end` count samples or steps.
    start: float = 0.0
    logarithmic: bool = False
    lags: bool = False  # Runs one step behind, like DeepSpeed's schedulers, which first step after an update.

    def at(self, steps: int, samples: int) -> float:
        """The learning rate after this many optimizer steps, which consumed this many samples."""
        done = samples if self.in_samples else steps
        behind = done - self.lags
        if behind < 0:
            return 0.0 if self.shape == "cosine" else self.start
        if behind < self.warmup:
            if self.logarithmic:
                return self.start + (self.peak - self.start) * math.log(behind + 1, max(2, math.ceil(self.warmup)))
            return self.start + (self.peak - self.start) * behind / self.warmup
        done = done if self.shape == "cosine" else behind  # DeepSpeed's cosine makes up for its lag.
        share = 1.0 if done >= self.end else max(0.0, done - self.hold) / (self.end - self.hold)
        return self.floor + (self.peak - self.floor) * SHAPES[self.shape](share)


def build_lr_schedule(flags: OptimizerFlags, run: RunFlags, last_step: int, last_sample: int) -> LRSchedule:
    parts = ("lr_warmup", "lr_decay", "lr_wsd_decay")
    steps, samples = (
        [name for part in parts if getattr(flags, name := f"{part}_{unit}") is not None]
        for unit in ("iters", "samples")
    )
    if steps and samples:
        raise UserError(f"{flag_name(steps[0])} counts steps but {flag_name(samples[0])} counts samples. Use one unit.")
    if flags.lr_lag and samples:
        raise UserError(
            f"a DeepSpeed scheduler (--lr-lag) counts steps, but {flag_name(samples[0])} counts samples. "
            f"Use {flag_name(samples[0].replace('samples', 'iters'))}."
        )
    in_samples = bool(samples) or (not steps and not flags.lr_lag and run.train_samples is not None)
    unit = "samples" if in_samples else "iters"
    warmup, end, anneal = (getattr(flags, f"{part}_{unit}") for part in parts)
    if end and flags.lr_decay_style == "constant":
        raise UserError(f"--lr-decay-{unit} has no effect with --lr-decay-style constant. Drop one of them.")
    if warmup and end and warmup > end:
        raise UserError(f"--lr-warmup-{unit} {warmup} is more than --lr-decay-{unit} {end}. Use {end // 10}, say.")
    end = end or ((run.train_samples or last_sample) if in_samples else (run.train_iters or last_step))
    if flags.lr_warmup_fraction is not None:
        if warmup is not None:
            raise UserError(f"--lr-warmup-fraction and --lr-warmup-{unit} both set the warm-up. Give one.")
        warmup = flags.lr_warmup_fraction * end
    warmup = max(2, math.ceil(warmup or 0)) if flags.lr_lag else warmup or 0
    for name in ("min_lr", "lr_warmup_init"):
        if (value := getattr(flags, name)) > flags.lr:
            raise UserError(f"{flag_name(name)} {value} is above --lr {flags.lr}. Use {flags.lr / 10:g}, say.")
    if not warmup and (flags.lr_warmup_init or flags.lr_warmup_style != "linear"):
        raise UserError(f"--lr-warmup-init and --lr-warmup-style shape a warm-up. Give --lr-warmup-{unit}.")
    plain = LRSchedule(flags.lr, flags.min_lr, warmup, warmup, end, flags.lr_decay_style, in_samples)
    plain = replace(plain, start=flags.lr_warmup_init, logarithmic=flags.lr_warmup_style == "log", lags=flags.lr_lag)
    if (flags.lr_decay_style == "WSD") != (anneal is not None):
        raise UserError(f"--lr-decay-style WSD and --lr-wsd-decay-{unit} go together. Give both or neither.")
    if anneal is None:
        if flags.lr_wsd_decay_style != OptimizerFlags.lr_wsd_decay_style:
            raise UserError("--lr-wsd-decay-style needs --lr-decay-style WSD.")
        return plain
    if anneal > end - warmup and not run.skip_train:
        raise UserError(f"--lr-wsd-decay-{unit} {anneal} reaches into the warm-up. Use at most {int(end - warmup)}.")
    return replace(plain, hold=end - anneal, shape=flags.lr_wsd_decay_style)
