"""The head of reward models, raters and value models."""

import torch.nn.functional as F
from torch import Tensor, nn

from megalm.parallel.layers import Site
from megalm.parallel.regions import whole_sequence


class ScalarHead(nn.Module):
    def __init__(self, site: Site) -> None:
        super().__init__()
        self.weight, self.bias, self.mesh = site.parameter("weight"), site.parameter("bias"), site.mesh

    def forward(self, hidden: Tensor) -> Tensor:
        """fp32 [T, labels] for the whole micro-batch. Every TP and CP rank must compute the same loss from it."""
        scores = F.linear(hidden.float(), self.weight.float(), None if self.bias is None else self.bias.float())
        return whole_sequence(scores, self.mesh)
