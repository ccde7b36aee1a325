"""The decoder in plain torch operations on whole tensors. It shares no code with the trainer's layers or kernels."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from megalm.data.example import Example
from megalm.models.config import ModelConfig


class PlainDecoder:
    """`weights` are named as in a checkpoint, and their type is the one computed in."""

    def __init__(self, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
        self.config, self.weights = config, weights
        table = weights["embedding.weight"]
        self.device, self.wide = table.device, torch.promote_types(table.dtype, torch.float32)

    def loss(self, example: Example) -> Tensor:
        """The weighted sum of the example's cross entropies."""
        config, weights = self.config, self.weights
        tokens, targets, positions, scores = (
            torch.tensor(array, device=self.device)
            for array in (example.tokens, example.targets, example.positions, example.weights)
        )
        x, seen = weights["embedding.weight"][tokens], _mask(example).to(self.device)
        if not config.rotary_percent:
            x = x + weights["positions.weight"][positions]
        for layer in (f"layers.{number}" for number in range(config.num_layers)):
            attended = x + self._attention(self._norm(x, f"{layer}.attention_norm"), layer, positions, seen)
            x = attended + self._mlp(
                self._norm(x if config.parallel_residual else attended, f"{layer}.mlp_norm"), layer
            )
        logits = self._linear(self._norm(x, "norm"), "embedding" if config.tied else "head")
        return (F.cross_entropy(logits.to(self.wide), targets, reduction="none") * scores).sum()

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        wide, bias = x.to(self.wide), self.weights.get(f"{name}.bias")
        if bias is not None:
            wide = wide - wide.mean(-1, keepdim=True)
        wide = wide / (wide.square().mean(-1, keepdim=True) + self.config.norm_epsilon).sqrt()
        return (wide * self.weights[f"{name}.weight"] + (0 if bias is None else bias)).to(x.dtype)

    def _attention(self, x: Tensor, layer: str, positions: Tensor, seen: Tensor) -> Tensor:
        config, name = self.config, f"{layer}.attention"
        q, k, v = (self._linear(x, f"{name}.{p}").view(len(x), -1, config.kv_channels).transpose(0, 1) for p in "qkv")
        if config.qk_norm:
            q, k = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
        if config.rotary_percent:
            q, k = self._rotate(q, positions), self._rotate(k, positions)
        k, v = (each.repeat_interleave(len(q) // len(each), 0) for each in (k, v))
        if x.itemsize == 2:  # Only ever a measure of rounding, and fused kernels round more than the formula does.
            mixed = F.scaled_dot_product_attention(q[None], k[None], v[None], seen)[0]
        else:
            mixed = (q @ k.mT / math.sqrt(config.kv_channels)).masked_fill(~seen, -math.inf).softmax(-1) @ v
        return self._linear(mixed.transpose(0, 1).flatten(1), f"{name}.out")

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """Channels i and i + half are one complex number."""
        config, half = self.config, self.config.rotary_channels // 2
        speeds = torch.tensor([_frequency(config, i) for i in range(half)], dtype=torch.float64, device=self.device)
        angles = torch.outer(positions.double(), speeds)
        turned = torch.complex(x[..., :half].double(), x[..., half : 2 * half].double()) * (1j * angles).exp()
        if (scaling := config.rotary_scaling) and scaling.kind == "yarn":
            turned = turned * (scaling.attention_factor or 1 + math.log(max(scaling.factor, 1)) / 10)
        return torch.cat([turned.real.to(x.dtype), turned.imag.to(x.dtype), x[..., 2 * half :]], -1)

    def _mlp(self, x: Tensor, layer: str) -> Tensor:
        up = self._linear(x, f"{layer}.mlp.up")
        if self.config.activation == "swiglu":
            inner = F.silu(self._linear(x, f"{layer}.mlp.gate")) * up
        else:
            inner = F.gelu(up, approximate="tanh" if self.config.activation == "gelu_tanh" else "none")
        return self._linear(inner, f"{layer}.mlp.down")


def _mask(example: Example) -> Tensor:
    seen = torch.zeros(len(example.tokens), len(example.tokens), dtype=torch.bool)
    for start, end, prefix in zip(example.offsets, example.offsets[1:], example.prefixes, strict=False):
        seen[start:end, start:end] = torch.ones(end - start, end - start, dtype=torch.bool).tril()
        seen[start : start + prefix, start : start + prefix] = True
    return seen


def _frequency(config: ModelConfig, pair: int) -> float:
    channels, base, scaling = config.rotary_channels, config.rotary_base, config.rotary_scaling
    frequency = 1 / base ** (2 * pair / channels)
    if scaling is None:
        return frequency
    kept, context = 0.0, scaling.original_length or 0
    if scaling.kind == "llama3":
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        kept = (context * frequency / math.tau - low) / (high - low)
    elif scaling.kind == "yarn":
        low, high = (
            channels / 2 * math.log(context / math.tau / n, base) for n in (scaling.beta_fast, scaling.beta_slow)
        )
        low, high = (math.floor(low), math.ceil(high)) if scaling.truncate else (low, high)
        low, high = max(low, 0), min(high, channels - 1)
        kept = 1 - (pair - low) / (high - low or 1e-3)
    kept = min(max(kept, 0), 1)
    return frequency * kept + frequency / scaling.factor * (1 - kept)
