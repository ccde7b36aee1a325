"""Rotary angles. They are worked out in float64: at position 500,000, float32 is off by hundredths of a radian."""

import math

import torch
from torch import Tensor

from megalm.models.config import ModelConfig, RotaryScaling


class Rotary:
    """Not a module, so that casting the model cannot round the frequencies."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        channels, scaling = config.rotary_channels, config.rotary_scaling
        pairs = torch.arange(channels // 2, dtype=torch.float64, device="cpu")
        frequencies = config.rotary_base ** (-2 * pairs / channels)
        self.amplitude = 1.0
        if scaling:
            slowed = _slowed(scaling, frequencies, pairs, config.rotary_base)
            frequencies = frequencies * (1 - slowed + slowed / scaling.factor)
            if scaling.kind == "yarn":
                self.amplitude = scaling.attention_factor or 1 + 0.1 * math.log(max(1.0, scaling.factor))
        self.frequencies = frequencies.to(device)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions.unsqueeze(1) * self.frequencies
        return (angles.cos() * self.amplitude).float(), (angles.sin() * self.amplitude).float()


def _slowed(scaling: RotaryScaling, frequencies: Tensor, pairs: Tensor, base: float) -> Tensor:
    """For each pair of channels: 0 keeps its frequency, and 1 divides it by the whole factor."""
    if scaling.kind == "linear":
        return torch.ones_like(frequencies)
    turns = (scaling.original_length or 0) * frequencies / (2 * math.pi)  # Over the original context.
    if scaling.kind == "llama3":
        return ((scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    fast, slow = (len(pairs) * math.log(turns[0] / n) / math.log(base) for n in (scaling.beta_fast, scaling.beta_slow))
    if scaling.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(pairs) - 1)
    return ((pairs - fast) / (slow - fast or 1e-3)).clamp(0, 1)
