"""What the steps since the last logged one had in common, and which of them stood out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from megalm.training.objective import Metrics


@dataclass
class Interval:
    """A checkpoint stores these fields, so that a resumed run logs what an unbroken one would."""

    means: dict[str, tuple[float, float]] = field(default_factory=dict)  # Each metric's weighted sum, and its weight.
    maxima: dict[str, tuple[float, int]] = field(default_factory=dict)  # Each metric's largest value, and its step.

    def add(self, step: int, loss: float, grad_norm: float, means: Mapping[str, tuple[float, float]]) -> None:
        for name, (total, weight) in {"loss_mean": (loss, 1.0), **means}.items():
            total_so_far, weight_so_far = self.means.get(name, (0.0, 0.0))
            self.means[name] = total_so_far + total, weight_so_far + weight
        for name, value in (("loss", loss), ("grad_norm", grad_norm)):
            if math.isfinite(value) and (name not in self.maxima or value > self.maxima[name][0]):
                self.maxima[name] = value, step

    def metrics(self) -> Metrics:
        metrics: Metrics = {name: total / weight for name, (total, weight) in self.means.items() if weight}
        for name, (value, step) in self.maxima.items():
            metrics |= {f"{name}_max": value, f"{name}_max_step": step}
        return metrics
