"""The decoder in plain torch operations on whole tensors. It shares no code with the trainer's layers or kernels."""

import math
from collections.abc import Mapping
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from megalm.data.example import Example
from megalm.models.config import LongRope, ModelConfig, RotaryScaling


class PlainDecoder:
    """The reference model. `weights` have their checkpoint names, and their dtype is the compute dtype."""

    def __init__(self, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
        self.config, self.weights = config, weights
        table = weights["embedding.weight"]
        self.device, self.reduce_dtype = table.device, torch.promote_types(table.dtype, torch.float32)
        # Of the last example, by sparse layer: the router's logits, and the scores that decide which experts to pick.
        self.router_logits: dict[str, Tensor] = {}
        self.rankings: dict[str, Tensor] = {}
        self.z_loss = torch.zeros(())  # Of the last example: the weighted sum of its squared log-sum-exps.

    def loss(self, example: Example, picks: Mapping[str, Tensor] = {}) -> Tensor:
        """The weighted sum of the example's cross entropies."""
        return (self.cross_entropies(example, picks) * torch.tensor(example.weights, device=self.device)).sum()

    def cross_entropies(self, example: Example, picks: Mapping[str, Tensor] = {}) -> Tensor:
        """The cross entropy at each position. `picks` replace the sparse layers' own."""
        config, weights = self.config, self.weights
        tokens, targets, positions, loss_weights = (
            torch.tensor(array, device=self.device)
            for array in (example.tokens, example.targets, example.positions, example.weights)
        )
        x = self._weight("embedding")[tokens]
        if config.scale_embeddings:
            x = x * x.new_tensor(math.sqrt(config.hidden_size))
        full_mask, sliding_mask = (_mask(example, window).to(self.device) for window in (None, config.sliding_window))
        if not config.rotary_percent:
            x = x + weights["positions.weight"][positions]
        for number in range(config.num_layers):
            layer = f"layers.{number}"
            mask = full_mask if number in config.full_attention_layers else sliding_mask
            output = self._attention(self._norm_if_any(x, f"{layer}.attention_norm"), number, positions, mask)
            attended = x + self._norm_if_any(output, f"{layer}.attention_post_norm")
            mlp_input = x if config.parallel_residual else attended
            normed = self._norm_if_any(mlp_input, f"{layer}.mlp_norm")
            if f"{layer}.mlp.router.weight" in weights:
                output = self._experts(normed, layer, picks.get(layer))
            else:
                output = self._mlp(normed, f"{layer}.mlp")
            x = attended + self._norm_if_any(output, f"{layer}.mlp_post_norm")
        logits = self._linear(self._norm(x, "norm"), "embedding" if config.tied else "head").to(self.reduce_dtype)
        if softcap := config.final_logit_softcapping:
            logits = softcap * (logits / softcap).tanh()
        self.z_loss = (logits.logsumexp(1).square() * loss_weights).sum()
        return F.cross_entropy(logits, targets, reduction="none")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        output = F.linear(x, self._weight(name), self.weights.get(f"{name}.bias"))
        if not (self.config.lora and f"{name}.lora_B" in self.weights):
            return output
        block = name.rpartition(".")[0]  # Modules that transformers fuses share the A of the first of them.
        a = next(key for module in (name, f"{block}.q", f"{block}.gate") if (key := f"{module}.lora_A") in self.weights)
        return output + self.config.lora.scale * (x @ self.weights[a].T @ self.weights[f"{name}.lora_B"].T)

    def _weight(self, name: str) -> Tensor:
        weight, rows = self.weights[f"{name}.weight"], self.weights.get(f"{name}.token_rows")
        if self.config.lora is None or rows is None:
            return weight
        return weight.index_copy(0, torch.tensor(self.config.lora.tokens, device=self.device), rows)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        normed, bias = x.to(self.reduce_dtype), self.weights.get(f"{name}.bias")
        if bias is not None:
            normed = normed - normed.mean(-1, keepdim=True)
        normed = normed / (normed.square().mean(-1, keepdim=True) + self.config.norm_epsilon).sqrt()
        gain = self.weights[f"{name}.weight"]
        if self.config.zero_centered_norms and bias is None:
            gain = 1 + gain.to(self.reduce_dtype)
        return (normed * gain + (0 if bias is None else bias)).to(x.dtype)

    def _norm_if_any(self, x: Tensor, name: str) -> Tensor:
        return self._norm(x, name) if f"{name}.weight" in self.weights else x

    def _attention(self, x: Tensor, number: int, positions: Tensor, mask: Tensor) -> Tensor:
        config, name = self.config, f"layers.{number}.attention"
        q, k, v = (self._linear(x, f"{name}.{p}").view(len(x), -1, config.kv_channels).transpose(0, 1) for p in "qkv")
        if config.qk_norm and config.qk_norm_across_heads:
            q, k = (
                self._norm(each.transpose(0, 1).flatten(1), f"{name}.{p}_norm")
                .view(len(x), len(each), -1)
                .transpose(0, 1)
                for p, each in zip("qk", (q, k), strict=True)
            )
        elif config.qk_norm:
            q, k = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
        if config.rotary_percent and number not in config.no_rope_layers:
            local = bool(config.sliding_window) and number not in config.full_attention_layers
            q, k = self._rotate(q, positions, local), self._rotate(k, positions, local)
        divisor = math.sqrt(config.query_pre_attn_scalar or config.kv_channels)
        k, v = (each.repeat_interleave(len(q) // len(each), 0) for each in (k, v))
        if x.itemsize == 2:  # A 16-bit pass only estimates rounding error, which is larger in fused kernels.
            context = F.scaled_dot_product_attention(q[None], k[None], v[None], mask, scale=1 / divisor)[0]
        else:
            context = (q @ k.mT / divisor).masked_fill(~mask, -math.inf).softmax(-1) @ v
        return self._linear(context.transpose(0, 1).flatten(1), f"{name}.out")

    def _rotate(self, x: Tensor, positions: Tensor, local: bool) -> Tensor:
        """Applies RoPE by treating channels i and i + half as one complex number. A `local` layer has the window."""
        config, half = self.config, self.config.rotary_channels // 2
        base = config.local_rotary_base if local and config.local_rotary_base else config.rotary_base
        scaling = None if local and not config.local_rotary_scaling else config.rotary_scaling
        frequencies = [_frequency(config.rotary_channels, base, scaling, pair) for pair in range(half)]
        inv_freq = torch.tensor(frequencies, dtype=torch.float64, device=self.device)
        angles = torch.outer(positions.double(), inv_freq)
        rotated = torch.complex(x[..., :half].double(), x[..., half : 2 * half].double()) * (1j * angles).exp()
        if scaling and scaling.kind == "yarn":
            rotated = rotated * (scaling.attention_factor or 1 + math.log(max(scaling.factor, 1)) / 10)
        if scaling and scaling.kind == "longrope":
            ratio = math.log(max(scaling.factor, 1)) / math.log(scaling.original_length or 0)
            rotated = rotated * (scaling.attention_factor or (1 + ratio) ** 0.5)
        return torch.cat([rotated.real.to(x.dtype), rotated.imag.to(x.dtype), x[..., 2 * half :]], -1)

    def _experts(self, x: Tensor, layer: str, picks: Tensor | None) -> Tensor:
        config, name = self.config, f"{layer}.mlp"
        logits = x.to(self.reduce_dtype) @ self.weights[f"{name}.router.weight"].to(self.reduce_dtype).T
        scores = logits.sigmoid() if config.moe_router_score_function == "sigmoid" else logits.softmax(1)
        self.router_logits[layer] = logits
        self.rankings[layer] = scores.detach() + self.weights.get(f"{name}.router.expert_bias", 0)
        if picks is None:
            picks = self.rankings[layer].topk(config.moe_router_topk).indices
        picked = F.one_hot(picks, config.num_experts).sum(1)
        shares = scores * picked
        if config.moe_normalizes:
            shares = shares / shares.sum(1, keepdim=True)
        total = torch.zeros_like(x, dtype=self.reduce_dtype)
        for expert in range(config.num_experts):
            rows = picked[:, expert].nonzero()[:, 0]
            total = total.index_add(
                0, rows, shares[rows, expert, None] * self._mlp(x[rows], f"{name}.experts.{expert}")
            )
        routed = (config.moe_router_topk_scaling_factor * total).to(x.dtype)
        return routed + self._mlp(x, f"{name}.shared") if config.moe_shared_expert_intermediate_size else routed

    def _mlp(self, x: Tensor, name: str) -> Tensor:
        up = self._linear(x, f"{name}.up")
        if self.config.activation == "swiglu":
            inner = F.silu(self._linear(x, f"{name}.gate")) * up
        elif self.config.activation == "geglu":
            inner = F.gelu(self._linear(x, f"{name}.gate"), approximate="tanh") * up
        else:
            inner = F.gelu(up, approximate="tanh" if self.config.activation == "gelu_tanh" else "none")
        return self._linear(inner, f"{name}.down")


def _mask(example: Example, window: int | None) -> Tensor:
    """A continuation sees its shared prompt, and its window counts as if it came right after that prompt."""
    mask = torch.zeros(len(example.tokens), len(example.tokens), dtype=torch.bool)
    places = torch.arange(len(mask))
    prompt = slice(0, 0)
    for number, (start, end) in enumerate(pairwise(example.offsets)):
        mask[start:end, start:end] = torch.ones(end - start, end - start, dtype=torch.bool).tril()
        mask[start : start + example.prefixes[number], start : start + example.prefixes[number]] = True
        if example.continues is not None and example.continues[number]:
            mask[start:end, prompt] = True
            places[start:end] -= start - prompt.stop
        else:
            prompt = slice(start, end)
    return mask & (places[:, None] < places + window) & (places[:, None] > places - window) if window else mask


def _frequency(channels: int, base: float, scaling: RotaryScaling | None, pair: int) -> float:
    frequency = 1 / base ** (2 * pair / channels)
    if scaling is None:
        return frequency
    if isinstance(scaling, LongRope):
        return frequency / scaling.short_factor[pair]
    unscaled, context = 0.0, scaling.original_length or 0
    if scaling.kind == "llama3":
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        unscaled = (context * frequency / math.tau - low) / (high - low)
    elif scaling.kind == "yarn":
        low, high = (
            channels / 2 * math.log(context / math.tau / n, base) for n in (scaling.beta_fast, scaling.beta_slow)
        )
        low, high = (math.floor(low), math.ceil(high)) if scaling.truncate else (low, high)
        low, high = max(low, 0), min(high, channels - 1)
        unscaled = 1 - (pair - low) / (high - low or 1e-3)
    unscaled = min(max(unscaled, 0), 1)
    return frequency * unscaled + frequency / scaling.factor * (1 - unscaled)
