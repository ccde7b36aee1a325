"""Rotary position embeddings. Angles are computed in float64: at position 500,000, float32 is off by 0.01 radians."""

import math

import torch
from torch import Tensor

from megalm.models.blocks import RopeSpec
from megalm.models.config import LongRope, RotaryScaling


class Rotary:
    """Computes the cosines and sines for positions. It is not a module, so that casting a model cannot round it."""

    def __init__(self, spec: RopeSpec, device: torch.device) -> None:
        scaling = spec.scaling
        pairs = torch.arange(spec.channels // 2, dtype=torch.float64, device="cpu")
        frequencies = spec.base ** (-2 * pairs / spec.channels)
        self.amplitude = 1.0
        if isinstance(scaling, LongRope):
            frequencies = frequencies / frequencies.new_tensor(scaling.short_factor)
            extension = math.log(max(1.0, scaling.factor), scaling.original_length or 0)
            self.amplitude = scaling.attention_factor or math.sqrt(1 + extension)
        elif scaling:
            share = _interpolation(scaling, frequencies, pairs, spec.base)
            frequencies = frequencies * (1 - share + share / scaling.factor)
            if scaling.kind == "yarn":
                self.amplitude = scaling.attention_factor or 1 + 0.1 * math.log(max(1.0, scaling.factor))
        self.frequencies = frequencies.to(device)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions.unsqueeze(1) * self.frequencies
        return (angles.cos() * self.amplitude).float(), (angles.sin() * self.amplitude).float()


def _interpolation(scaling: RotaryScaling, frequencies: Tensor, pairs: Tensor, base: float) -> Tensor:
    """How far each pair of channels is scaled: 0 keeps its frequency, and 1 divides it by the whole factor."""
    if scaling.kind == "linear":
        return torch.ones_like(frequencies)
    # How many full turns each pair of channels makes within the original context.
    turns = (scaling.original_length or 0) * frequencies / (2 * math.pi)
    if scaling.kind == "llama3":
        return ((scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    fast, slow = (len(pairs) * math.log(turns[0] / n) / math.log(base) for n in (scaling.beta_fast, scaling.beta_slow))
    if scaling.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(pairs) - 1)
    return ((pairs - fast) / (slow - fast or 1e-3)).clamp(0, 1)
