"""The head of reward models, raters and value models."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalm.parallel.layers import BuildContext
from megalm.parallel.regions import gather_sequence


class ScalarHead(nn.Module):
    def __init__(self, build: BuildContext) -> None:
        super().__init__()
        self.weight, self.bias, self.mesh = build.parameter("weight"), build.parameter("bias"), build.mesh

    def forward(self, hidden: Tensor) -> Tensor:
        """fp32 [T, labels] for the whole micro-batch. Every TP and CP rank must compute the same loss from it."""
        scores = F.linear(hidden.float(), self.weight.float(), None if self.bias is None else self.bias.float())
        return gather_sequence(scores, self.mesh)

    def at_ends(self, hidden: Tensor, extras: Mapping[str, Tensor]) -> Tensor:
        """[texts, labels] at the mark `ends`, with no offset taken off. Padding alone gives no rows."""
        scores = self(hidden)
        # Not index_select, whose backward adds repeats in any order on a GPU: TP ranks must get the same bits.
        return scores[extras["ends"]] if extras else scores[:0]

    def once(self, sums: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Every CP rank has the same sums for metrics, and the engine adds the ranks' up."""
        return {name: torch.zeros_like(value) for name, value in sums.items()} if self.mesh.cp.rank else sums
