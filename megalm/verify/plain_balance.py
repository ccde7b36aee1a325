"""The balancing of experts over a whole global batch, in plain torch. It shares no code with the trainer's."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from megalm.config.experts import BalanceFlags
from megalm.models.config import ModelConfig

Picks = Mapping[str, Tensor]  # One example's picks [tokens, k], by layer.


class PlainBalance:
    def __init__(self, config: ModelConfig, flags: BalanceFlags) -> None:
        self.config = config
        self.flags = flags
        self.counts: dict[str, Tensor] = {}  # How often each of a layer's experts is picked in this step.
        self.previous = self.counts  # The counts that this step's global balance loss uses.
        self.steps = 0

    def start_step(self, picks: Sequence[Picks]) -> None:
        counts = {layer: self._count(torch.cat([example[layer] for example in picks])) for layer in picks[0]}
        self.steps += 1
        self.previous = counts if self.steps <= self.flags.moe_aux_loss_exact_iters else self.counts
        self.counts = counts

    def loss(self, logits: Mapping[str, Tensor], picks: Picks) -> Tensor:
        """One example's part of the auxiliary losses of all the layers."""
        terms = []
        for layer, each in logits.items():
            scores = each.sigmoid() if self.config.moe_router_score_function == "sigmoid" else each.softmax(1)
            probabilities = (scores / scores.sum(1, keepdim=True)).sum(0)
            counts = self._count(picks[layer]) if self.flags.balances_sequences else self.previous[layer]
            balance = self.config.num_experts * (counts / counts.sum() * probabilities).sum()
            z_loss = each.logsumexp(1).square().sum()
            tokens = self.counts[layer].sum() / self.config.moe_router_topk
            terms.append((self.flags.moe_aux_loss_coeff * balance + self.flags.moe_z_loss_coeff * z_loss) / tokens)
        return torch.stack(terms).sum()

    def bias_updates(self) -> dict[str, Tensor]:
        """What the step adds to each expert bias, by its name."""
        rate = self.flags.moe_router_bias_update_rate
        return {
            f"{layer}.mlp.router.expert_bias": rate * (counts.mean() - counts).sign()
            for layer, counts in self.counts.items()
            if self.config.moe_router_enable_expert_bias
        }

    def _count(self, picks: Tensor) -> Tensor:
        return picks.flatten().bincount(minlength=self.config.num_experts).double()
