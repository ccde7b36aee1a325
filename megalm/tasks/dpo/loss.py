"""DPO's losses and metrics, as TRL defines them. An example is a shared prompt with its chosen and rejected answer."""

from collections.abc import Callable, Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from megalm.data.batch import Batch
from megalm.data.example import Example, shared_prompt
from megalm.data.rows.dataset import Arrays
from megalm.models.heads import LMHead
from megalm.tasks.dpo.config import DpoFlags
from megalm.tasks.reward.data import texts_of
from megalm.training.objective import Loss, Metrics, Objective, Sums, sequence_log_probs

REFERENCE = "reference"  # The label with the reference model's log-probability of each answer.
PAIR_METRICS = (
    "rewards/chosen",
    "rewards/rejected",
    "rewards/margins",
    "rewards/accuracies",
    "logps/chosen",
    "logps/rejected",
)


def _margin(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]


# Each pair's loss, from its answers' log-ratios and lengths, both [pairs, 2] with the chosen answer first, and beta.
PAIR_LOSSES: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "sigmoid": lambda ratios, _, beta: -F.logsigmoid(beta * _margin(ratios)),
    "hinge": lambda ratios, _, beta: F.relu(1 - beta * _margin(ratios)),
    "ipo": lambda ratios, lengths, beta: (_margin(ratios / lengths) - 1 / (2 * beta)) ** 2,
}


def pair_example(arrays: Arrays, **labels: np.ndarray) -> Example:
    prompt, *answers = texts_of(arrays)
    return shared_prompt(prompt, answers, None, lengths=arrays["lengths"][1:].astype(np.float64), **labels)


class DpoLoss(Objective):
    """Two terms: a mean over the global batch's pairs, and for `sft` a mean over its chosen answers' tokens."""

    terms = 2
    sums = dict.fromkeys(("pair_loss", "pairs", "chosen_tokens", *PAIR_METRICS), 1)

    def __init__(self, flags: DpoFlags) -> None:
        self.beta = flags.beta
        self.pair_weights = {name: weight for name, weight in flags.losses.items() if name in PAIR_LOSSES}
        self.sft_weight = flags.losses.get("sft", 0.0)

    def weights(self, example: Example) -> Sequence[float]:
        return [1.0, float(example.labels["lengths"][0])]

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        log_probs = sequence_log_probs(head, hidden, batch).view(-1, 2)
        none = log_probs.detach()  # A micro-batch of padding alone has no pairs, and no labels.
        reference, lengths = (batch.extras.get(name, none).view(-1, 2) for name in (REFERENCE, "lengths"))
        ratios = log_probs - reference
        terms = (weight * PAIR_LOSSES[name](ratios, lengths, self.beta) for name, weight in self.pair_weights.items())
        pair_loss = sum(terms, none.new_zeros(())).sum()
        value = pair_loss * scales[0] - log_probs[:, 0].sum() * (self.sft_weight * scales[1])

        rewards = self.beta * ratios.detach()
        margins = _margin(rewards)
        by_pair = (*rewards.unbind(1), margins, margins > 0, *log_probs.unbind(1))
        sums = {name: values.sum() for name, values in zip(PAIR_METRICS, by_pair, strict=True)}
        sums |= {"pair_loss": pair_loss, "pairs": none.new_full((), len(ratios)), "chosen_tokens": lengths[:, 0].sum()}
        counts = head.mesh.cp.rank == 0  # Every CP rank has the same sums, and they are all-reduced.
        return Loss(value.float(), {name: total * counts for name, total in sums.items()})

    def metrics(self, sums: Sums, evaluating: bool = False) -> Metrics:
        total = {name: float(values[0]) for name, values in sums.items()}
        pairs = total["pairs"] or 1
        sft_loss = -total["logps/chosen"] / (total["chosen_tokens"] or 1)
        metrics = {"loss": total["pair_loss"] / pairs + self.sft_weight * sft_loss}
        if self.sft_weight:
            metrics["sft_loss"] = sft_loss
        return metrics | {name: total[name] / pairs for name in PAIR_METRICS}
