"""One AdamW update of a flat fp32 shard, with clipping, the cast to the compute dtype and zeroing, in torch."""

from typing import NamedTuple

import torch
from torch import Tensor


class AdamWStep(NamedTuple):
    """What all shards of an update share. The tensors are fp32 scalars on the device, so the host reads nothing."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    number: Tensor  # 1 for the first update. Skipped updates do not count.
    divisor: Tensor  # Dividing the gradients by this undoes the loss scale and clips them.
    found_inf: Tensor  # 1 skips the update.


def adamw(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: AdamWStep,
    weights: Tensor | None = None,
    zero_grad: bool = False,
) -> None:
    """Updates `master`, both moments and `weights`, a 16-bit copy of `master`. All are flat and contiguous.

    `grad` may be overwritten. With `zero_grad` it is left zero, even if the update is skipped.
    """
    # The kernel behind torch.optim.AdamW(fused=True). That wrapper would import the compiler, for seconds.
    torch._fused_adamw_(
        [master],
        [grad],
        [exp_avg],
        [exp_avg_sq],
        [],
        [step.number],
        lr=step.lr,
        beta1=step.beta1,
        beta2=step.beta2,
        weight_decay=step.weight_decay,
        eps=step.eps,
        amsgrad=False,
        maximize=False,
        grad_scale=step.divisor,
        found_inf=step.found_inf,
    )
    if weights is not None:
        weights.copy_(master)
    if zero_grad:
        grad.zero_()
