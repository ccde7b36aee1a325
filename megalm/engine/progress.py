"""How far a run has come. With the weights, the moments and the data's position, this is all its state."""

from dataclasses import dataclass
from typing import Any

from megalm.config.settings import Settings
from megalm.optim.scale import LossScale


@dataclass
class Progress:
    step: int = 0
    samples: int = 0
    tokens: int = 0
    # What the rate schedule counts: a step that fp16 skips, or that --iterations-to-skip names, does not move it.
    scheduled_steps: int = 0
    scheduled_samples: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0  # Not counting skips that a lower loss scale may cure.
    scale: LossScale | None = None
    best: dict[str, Any] | None = None  # For --keep-best: the metric, its best value, that step and its folder.


def progress_from(stored: dict[str, Any] | None, settings: Settings) -> Progress:
    stored, flags = dict(stored or {}), settings.scaling
    scale = stored.pop("scale", None)
    progress = Progress(**stored)
    if settings.run.fp16:
        fresh = LossScale(flags.loss_scale or flags.initial_loss_scale)
        progress.scale = LossScale(**scale) if scale and not flags.loss_scale else fresh
    return progress
