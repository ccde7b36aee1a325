"""The update rules. Each names its own state, so the back ends, checkpoints and the planner need not know it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from megalm.config.settings import OptimizerFlags
from megalm.distributed.sharding import MATRICES

if TYPE_CHECKING:
    from torch import Tensor

EXP_AVG, EXP_AVG_SQ = "exp_avg", "exp_avg_sq"


class GradScale(NamedTuple):
    """What the update must still do to the gradients. Both are scalars on the device, so the host never waits."""

    divisor: Tensor  # Dividing the gradients by this undoes the loss scale and clips them.
    found_inf: Tensor  # 1 if the gradient norm is not finite. The update then changes nothing.


class Optimizer(ABC):
    state_names: ClassVar[tuple[str, ...]]  # The names of the optimizer's fp32 state tensors, which checkpoints store.

    @abstractmethod
    def step(
        self, master: Tensor, grad: Tensor, state: Mapping[str, Tensor], steps: Tensor, lr: float, scale: GradScale
    ) -> None:
        """Updates a flat shard of fp32 weights and its state in place, and counts the update in `steps`."""


@dataclass(frozen=True)
class AdamW(Optimizer):
    state_names = (EXP_AVG, EXP_AVG_SQ)

    beta1: float
    beta2: float
    eps: float
    weight_decay: float

    def step(
        self, master: Tensor, grad: Tensor, state: Mapping[str, Tensor], steps: Tensor, lr: float, scale: GradScale
    ) -> None:
        import torch  # The planner imports this module without torch.

        # The kernel behind torch.optim.AdamW(fused=True). That wrapper would import the compiler, for seconds.
        steps.add_(1)
        torch._fused_adamw_(
            [master],
            [grad],
            [state[EXP_AVG]],
            [state[EXP_AVG_SQ]],
            [],
            [steps],
            lr=lr,
            beta1=self.beta1,
            beta2=self.beta2,
            weight_decay=self.weight_decay,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=scale.divisor,
            found_inf=scale.found_inf,
        )
        steps.sub_(scale.found_inf)


def optimizer_for(group: str, flags: OptimizerFlags) -> Optimizer:
    """The update rule of one optimizer group of parameters."""
    decays = group == MATRICES or flags.weight_decay_on == "all"
    return AdamW(flags.adam_beta1, flags.adam_beta2, flags.adam_eps, flags.weight_decay if decays else 0.0)
