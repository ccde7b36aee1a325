"""The dynamic loss scale of fp16 training. Checkpoints store these fields by name."""

from dataclasses import dataclass

from megalm.config.settings import LossScaleFlags


@dataclass(frozen=True)
class LossScale:
    value: float
    clean_steps: int = 0
    overflows: int = 0  # Overflows since the scale last doubled.

    def after(self, overflow: bool, flags: LossScaleFlags) -> "LossScale":
        if flags.loss_scale:
            return self
        if overflow:
            halve = self.overflows + 1 >= flags.hysteresis
            return LossScale(max(flags.min_loss_scale, self.value / 2) if halve else self.value, 0, self.overflows + 1)
        if self.clean_steps + 1 >= flags.loss_scale_window:
            return LossScale(self.value * 2)
        return LossScale(self.value, self.clean_steps + 1, self.overflows)

    def can_fall(self, flags: LossScaleFlags) -> bool:
        return not flags.loss_scale and self.value > flags.min_loss_scale
