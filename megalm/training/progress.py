"""How far a run has come. With the weights, the moments and the data's position, this is all its state."""

from dataclasses import dataclass
from typing import Any

from megalm.config.settings import RunFlags, Settings
from megalm.optim.loss_scale import LossScale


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


def batch_size(run: RunFlags, samples: int) -> int:
    """For the step that follows so many samples."""
    if not run.rampup_batch_size or samples >= run.rampup_batch_size[2]:
        return run.global_batch_size
    start, increment, ramp = run.rampup_batch_size
    return start + increment * (samples * ((run.global_batch_size - start) // increment) // ramp)


def run_end(run: RunFlags, step: int = 0, samples: int = 0) -> tuple[int, int]:
    """The steps and samples at the end of a run that has come so far. A last batch that is not full is left out."""
    while True:
        size = batch_size(run, samples)
        left = run.train_iters - step if run.train_iters else ((run.train_samples or 0) - samples) // size
        if left <= 0 or run.skip_train:
            return step, samples
        count = left if size == run.global_batch_size else 1
        step, samples = step + count, samples + count * size
