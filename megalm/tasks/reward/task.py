"""A reward model: -log sigmoid(chosen's score - rejected's), as a mean over the global batch's pairs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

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
from megalm.tasks.finetune.data import RowData
from megalm.tasks.finetune.task import Finetune
from megalm.tasks.reward.config import RewardSettings
from megalm.tasks.reward.data import REFERENCES, groups_in, groups_of, texts_of
from megalm.training.objective import Loss, Metrics, Objective, Sums
from megalm.training.run import Run
from megalm.training.start import State


class Preference(Objective):
    """The pairwise preference loss. An example is two texts, chosen first; its label `groups` is for --accuracy-by."""

    def __init__(self, groups: Sequence[str] = ()) -> None:
        self.groups = groups
        self.sums = {"loss": 1, "margin": 1, "wins": 1 + len(groups), "pairs": 1 + len(groups)}

    def loss(self, head: ScalarHead, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        chosen, rejected = head.at_ends(hidden, batch.extras).view(-1, 2).unbind(1)
        margins = chosen - rejected
        loss = -F.logsigmoid(margins).sum()
        member = torch.ones_like(margins)[:, None]  # The first column counts every pair, and the others each group's.
        member = torch.cat([member, batch.extras.get("groups", member.new_zeros((0, len(self.groups))))], 1)
        wins = (member * (margins > 0)[:, None]).sum(0)
        sums = {"loss": loss, "margin": margins.sum(), "wins": wins, "pairs": member.sum(0)}
        return Loss(loss * scales[0], head.once(sums))

    def metrics(self, sums: Sums, evaluating: bool = False) -> Metrics:
        pairs = np.where(sums["pairs"], sums["pairs"], 1)
        overall, *by_group = (sums["wins"] / pairs).tolist()
        metrics = {name: float(sums[name][0] / pairs[0]) for name in ("loss", "margin")} | {"accuracy": overall}
        groups = zip(self.groups, by_group, sums["pairs"][1:], strict=True)
        return metrics | {f"accuracy/{name}": accuracy for name, accuracy, count in groups if evaluating and count}


class Reward(Finetune[RewardSettings]):
    def __init__(self, run: Run[RewardSettings, RowData], state: State | None) -> None:
        self.groups = groups_in(run.data.evaluation.values(), run.settings.reward.accuracy_by)
        super().__init__(run, state, Preference(self.groups))

    def example(self, arrays: Arrays) -> Example:
        own = groups_of(arrays)
        return texts_apart(texts_of(arrays), groups=np.array([[name in own for name in self.groups]], np.float32))

    def on_train_end(self, say: Callable[[str], None]) -> ModelConfig:
        """Finds the offset at which the reference answers' scores average zero."""
        model = self.model
        if not self.settings.reward.normalize:
            return replace(model.config, score_offset=0.0)
        part = self.data.extra.get(REFERENCES) or self.data.train
        assert part
        tokens = self.run.micro_batch_size * 2 * self.run.seq_length
        offset = mean_output(model, len(part), lambda rows: [texts_of(arrays)[0] for arrays in part.read(rows)], tokens)
        say(f"score offset: {offset:.4f}, the mean of {len(part):,} reference answers")
        return replace(model.config, score_offset=offset)
