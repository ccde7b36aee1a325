"""How far a run has come. With the weights, the optimizer state and the data's position, this is all its state."""

from dataclasses import dataclass
from typing import Any

from megalm.config.settings import RunFlags, Settings
from megalm.optim.loss_scale import LossScale


@dataclass
class Progress:
    step: int = 0
    samples: int = 0
    tokens: int = 0
    # The steps and samples that the learning-rate schedule counts: not fp16 overflows, nor --iterations-to-skip.
    scheduled_steps: int = 0
    scheduled_samples: int = 0
    skipped: int = 0  # Steps whose gradients were not finite.
    skipped_in_a_row: int = 0  # Consecutive skipped steps, apart from those that a lower loss scale may cure.
    scale: LossScale | None = None
    best: dict[str, Any] | None = None  # For --keep-best: the metric, its best value, that step and its folder.


def progress_from(stored: dict[str, Any] | None, settings: Settings) -> Progress:
    stored = dict(stored or {})
    flags = settings.scaling
    scale = stored.pop("scale", None)
    progress = Progress(**stored)
    if settings.training.fp16:
        initial = LossScale(flags.loss_scale or flags.initial_loss_scale)
        progress.scale = LossScale(**scale) if scale and not flags.loss_scale else initial
    return progress


def batch_size(flags: RunFlags, samples: int) -> int:
    """The global batch size of the step that follows so many samples."""
    if not flags.rampup_batch_size or samples >= flags.rampup_batch_size[2]:
        return flags.global_batch_size
    start, increment, ramp = flags.rampup_batch_size
    return start + increment * (samples * ((flags.global_batch_size - start) // increment) // ramp)


def run_end(flags: RunFlags, step: int = 0, samples: int = 0) -> tuple[int, int]:
    """The steps and samples at the end of a run that has come so far. A last batch that is not full is left out."""
    while True:
        size = batch_size(flags, samples)
        left = flags.train_iters - step if flags.train_iters else ((flags.train_samples or 0) - samples) // size
        if left <= 0 or flags.skip_train:
            return step, samples
        count = left
        if size != flags.global_batch_size:  # Skip to the ramp-up's next batch size.
            start, increment, ramp = flags.rampup_batch_size
            rises = (flags.global_batch_size - start) // increment
            next_rise = -(-((size - start) // increment + 1) * ramp // rises)
            count = min(left, -(-(next_rise - samples) // size))
        step, samples = step + count, samples + count * size
