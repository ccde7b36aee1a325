"""DPO's loss in plain torch operations. It shares no code with the task's loss."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megalm.data.example import Example
from megalm.models.config import ModelConfig
from megalm.tasks.dpo.config import DpoFlags
from megalm.verify.plain import PlainDecoder
from megalm.verify.plain_balance import Picks


class PlainDpo:
    """`frozen` are the reference model's weights, and `frozen_dtype` its dtype if that is not the policy's."""

    def __init__(
        self, flags: DpoFlags, config: ModelConfig, frozen: Mapping[str, Tensor], frozen_dtype: torch.dtype | None
    ) -> None:
        self.flags = flags
        self.config = config
        self.frozen = frozen
        self.frozen_dtype = frozen_dtype

    def __call__(
        self,
        policy: PlainDecoder,
        pair: Example,
        picks: Picks,
        reference_picks: Picks,
        batch: Sequence[Example],
        exact: bool,
    ) -> Tensor:
        """The pair's share of the batch's loss.

        To measure rounding, only one of the two models is rounded. In both, the errors would largely cancel,
        which a layout's need not.
        """
        dtype = self.frozen_dtype if self.frozen_dtype and not exact else torch.float64
        biases = {name: weight for name, weight in self.frozen.items() if name.endswith("expert_bias")}
        reference = PlainDecoder(self.config, {name: weight.to(dtype) for name, weight in self.frozen.items()} | biases)
        chosen, rejected = _answers(policy, pair, picks)
        chosen_before, rejected_before = _answers(reference, pair, reference_picks)
        gains = chosen - chosen_before, rejected - rejected_before
        beta = self.flags.beta
        margin = gains[0].sum() - gains[1].sum()
        chosen_tokens = sum(int(each.offsets[2] - each.offsets[1]) for each in batch)
        losses = {
            "sigmoid": F.softplus(-beta * margin) / len(batch),
            "hinge": (1 - beta * margin).clamp(min=0) / len(batch),
            "ipo": (gains[0].mean() - gains[1].mean() - 0.5 / beta).square() / len(batch),
            "sft": -chosen.sum() / chosen_tokens,
        }
        return torch.stack([weight * losses[name] for name, weight in self.flags.losses.items()]).sum()


def _answers(model: PlainDecoder, pair: Example, picks: Picks) -> tuple[Tensor, Tensor]:
    """The log-probability of each token of the chosen and of the rejected answer, which follow the prompt."""
    log_probs = -model.cross_entropies(pair, picks).double()
    _, start, middle, end = pair.offsets.tolist()
    return log_probs[start:middle], log_probs[middle:end]
