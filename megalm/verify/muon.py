"""Muon's update of one unsharded matrix, written as its definition. Only the constants are the trainer's."""

import torch
from torch import Tensor

from megalm.optim.optimizers import Muon


def muon_update(rule: Muon, gradient: Tensor, momentum: Tensor, dtype: torch.dtype) -> Tensor:
    """What is subtracted from the matrix at a learning rate of 1, without decay. `momentum` includes `gradient`."""
    direction = (1 - rule.momentum) * gradient + rule.momentum * momentum if rule.nesterov else momentum
    tall = direction.shape[0] > direction.shape[1]
    x = (direction.T if tall else direction).to(dtype)
    x = x / x.norm().clamp(min=1e-7)
    for a, b, c in rule.coefficients:
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return rule.factor(direction.shape) * (x.T if tall else x).float()
