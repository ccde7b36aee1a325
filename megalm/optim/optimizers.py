"""The update rules. Each names its own state, so the back ends, checkpoints and the planner need not know it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from megalm.config.settings import OptimizerFlags
from megalm.distributed.sharding import MATRICES, ShardSpec, Specs

if TYPE_CHECKING:
    from torch import Tensor

    from megalm_kernels.adamw import AdamWStep

EXP_AVG, EXP_AVG_SQ = "exp_avg", "exp_avg_sq"
MOMENTUM = "momentum_buffer"
HIDDEN = "hidden"  # The optimizer group of the layers' matrices when Muon trains them.

# The (a, b, c) of each Newton-Schulz iteration X = aX + (bA + cAA)X, with A = XX^T. More iterations repeat the list.
COEFFICIENTS = {
    "simple": ((3.4445, -4.7750, 2.0315),),
    "quintic": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}
# What an orthogonalised update is multiplied by, from the matrix's numbers of outputs and inputs.
SCALE_MODES: dict[str, Callable[[int, int], float]] = {
    "spectral": lambda outputs, inputs: math.sqrt(max(outputs, inputs)),
    "shape_scaling": lambda outputs, inputs: math.sqrt(max(1, outputs / inputs)),
    "unit_rms_norm": lambda outputs, inputs: math.sqrt(outputs / inputs),
}
ADAMW_UPDATE_RMS = 0.2  # The spectral mode gives updates a root mean square of about 1, and AdamW's have about this.


class GradScale(NamedTuple):
    """What the update must still do to the gradients. Both are scalars on the device, so the host never waits."""

    divisor: Tensor  # Dividing the gradients by this undoes the loss scale and clips them.
    found_inf: Tensor  # 1 if the gradient norm is not finite, or is a spike. The update then changes nothing.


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


@dataclass(frozen=True)
class Muon:
    """Muon needs whole matrices, so it is not applied to a flat shard as AdamW is: see `muon/update.py`."""

    state_names: ClassVar = (MOMENTUM,)

    momentum: float
    nesterov: bool
    weight_decay: float
    coefficients: tuple[tuple[float, float, float], ...]  # One entry for each iteration.
    scale_mode: str
    extra_scale_factor: float

    @classmethod
    def from_flags(cls, flags: OptimizerFlags) -> Muon:
        muon = flags.muon
        coefficients = tuple(islice(cycle(COEFFICIENTS[muon.muon_coefficient_type]), muon.muon_num_ns_steps))
        extra = muon.muon_extra_scale_factor or (ADAMW_UPDATE_RMS if muon.muon_scale_mode == "spectral" else 1.0)
        return cls(
            muon.muon_momentum, muon.muon_nesterov, flags.weight_decay, coefficients, muon.muon_scale_mode, extra
        )

    def factor(self, shape: tuple[int, ...]) -> float:
        """What the learning rate is multiplied by, for a whole matrix of this shape."""
        return self.extra_scale_factor * SCALE_MODES[self.scale_mode](*shape)


def optimizer_group(spec: ShardSpec, optimizer: str) -> str:
    """A parameter's optimizer group under `--optimizer`. Parameters of different groups never share a flat buffer."""
    group = spec.param.optimizer_group
    return HIDDEN if optimizer == "muon" and group == MATRICES and spec.unit not in ("embedding", "head") else group


def optimizer_for(group: str, flags: OptimizerFlags) -> AdamW | Muon:
    """The update rule of one optimizer group of parameters."""
    if group == HIDDEN:
        return Muon.from_flags(flags)
    decays = group == MATRICES or flags.weight_decay_on == "all"
    return AdamW(flags.adam_beta1, flags.adam_beta2, flags.adam_eps, flags.weight_decay if decays else 0.0)


def state_elements(specs: Specs, flags: OptimizerFlags) -> int:
    """The number of fp32 values in these parameters' optimizer state, without master weights."""
    return sum(
        spec.numel * len(optimizer_for(optimizer_group(spec, flags.optimizer), flags).state_names)
        for spec in specs.values()
        if spec.param.trainable
    )
