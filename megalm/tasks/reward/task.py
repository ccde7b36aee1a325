"""A reward model: -log sigmoid(chosen's score - rejected's), as a mean over the global batch's pairs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megalm.data.batch import Batch
from megalm.data.example import Example, texts_apart
from megalm.data.rows.dataset import Arrays
from megalm.inference.forward import mean_output
from megalm.models.config import ModelConfig
from megalm.models.heads import ScalarHead
from megalm.tasks.finetune.task import Finetune
from megalm.tasks.reward.data import REFERENCES, groups_in, groups_of, texts_of
from megalm.training.model import Model
from megalm.training.run import Run
from megalm.training.task import Loss, Sums


class Preference:
    """An example is two texts, the better first. Its label `groups` [1, groups] says which ones it is in."""

    terms = 1

    def __init__(self, groups: Sequence[str] = ()) -> None:
        self.groups = groups
        self.sums = {"loss": 1, "margin": 1, "wins": 1 + len(groups), "pairs": 1 + len(groups)}

    def weights(self, example: Example) -> Sequence[float]:
        return [1.0]

    def loss(self, head: ScalarHead, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        chosen, rejected = head.at_ends(hidden, batch.extras).view(-1, 2).unbind(1)
        margins = chosen - rejected
        loss = -F.logsigmoid(margins).sum()
        member = torch.ones_like(margins)[:, None]  # The first column is of all pairs.
        member = torch.cat([member, batch.extras.get("groups", member.new_zeros((0, len(self.groups))))], 1)
        wins = (member * (margins > 0)[:, None]).sum(0)
        sums = {"loss": loss, "margin": margins.sum(), "wins": wins, "pairs": member.sum(0)}
        return Loss(loss * scales[0], head.once(sums))

    def metrics(self, sums: Sums, evaluating: bool = False) -> dict[str, Any]:
        pairs = np.where(sums["pairs"], sums["pairs"], 1)
        overall, *by_group = (sums["wins"] / pairs).tolist()
        metrics = {name: float(sums[name][0] / pairs[0]) for name in ("loss", "margin")} | {"accuracy": overall}
        for name, accuracy, count in zip(self.groups, by_group, sums["pairs"][1:], strict=True):
            metrics |= {f"accuracy/{name}": accuracy} if evaluating and count else {}
        return metrics


class Reward(Preference, Finetune):
    def __init__(self, job: Run, state: dict[str, Any] | None) -> None:
        Finetune.__init__(self, job, state)
        Preference.__init__(self, groups_in(self.splits.evaluation.values(), job.settings.reward.accuracy_by))
        self.seq_length = job.seq_length

    def example(self, arrays: Arrays) -> Example:
        own = groups_of(arrays)
        return texts_apart(texts_of(arrays), groups=np.array([[name in own for name in self.groups]], np.float32))

    def finish(self, model: Model, say: Callable[[str], None]) -> ModelConfig:
        """Finds the offset at which the reference answers average zero."""
        if not self.settings.reward.normalize:
            return replace(model.config, score_offset=0.0)
        part = self.splits.extra.get(REFERENCES) or self.splits.train
        assert part
        tokens = self.settings.run.micro_batch_size * 2 * self.seq_length
        offset = mean_output(model, len(part), lambda rows: [texts_of(arrays)[0] for arrays in part.read(rows)], tokens)
        say(f"score offset: {offset:.4f}, the mean of {len(part):,} reference answers")
        return replace(model.config, score_offset=offset)
