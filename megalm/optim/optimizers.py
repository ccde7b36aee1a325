"""The update rules. Each names its own state, so the back ends, checkpoints and the planner need not know it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from megalm.config.settings import OptimizerFlags
from megalm.distributed.sharding import MATRICES

if TYPE_CHECKING:
    from torch import Tensor

    from megalm_kernels.adamw import AdamWStep

EXP_AVG, EXP_AVG_SQ = "exp_avg", "exp_avg_sq"


class GradScale(NamedTuple):
    """What the update must still do to the gradients. Both are scalars on the device, so the host never waits."""

    divisor: Tensor  # Dividing the gradients by this undoes the loss scale and clips them.
    found_inf: Tensor  # 1 if the gradient norm is not finite. The update then changes nothing.


@dataclass(frozen=True)
class AdamW:
    state_names: ClassVar = (EXP_AVG, EXP_AVG_SQ)  # The fp32 state tensors, under the names that checkpoints store.

    beta1: float
    beta2: float
    eps: float
    weight_decay: float

    def step(self, lr: float, number: Tensor, scale: GradScale) -> AdamWStep:
        """The kernel's argument for update number `number`."""
        from megalm_kernels.adamw import AdamWStep  # The planner imports this module without torch.

        return AdamWStep(lr, self.beta1, self.beta2, self.eps, self.weight_decay, number, *scale)


def optimizer_for(group: str, flags: OptimizerFlags) -> AdamW:
    """The update rule of one optimizer group of parameters."""
    decays = group == MATRICES or flags.weight_decay_on == "all"
    return AdamW(flags.adam_beta1, flags.adam_beta2, flags.adam_eps, flags.weight_decay if decays else 0.0)
