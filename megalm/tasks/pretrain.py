"""Pretraining, causal or prefix-LM, on a blend of tokenized sources."""

from collections.abc import Sequence
from typing import Any

from megalm.data.example import Example
from megalm.engine.job import Run
from megalm.engine.task import EvaluationSet, Sums
from megalm.tasks.language import NextToken
from megalm.tasks.pretrain_job import open_corpus


class Pretrain(NextToken):
    def __init__(self, job: Run, state: dict[str, Any] | None) -> None:
        masks, self.trains = job.settings.masks, not job.settings.run.skip_train
        super().__init__(job.seq_length, job.settings.evaluation.loss_by_position)
        self.corpus, self.packed = open_corpus(job, state), masks.prefix_lm or masks.reset_attention_mask

    def step(self, indices: Sequence[int]) -> list[Example]:
        return self.corpus.train(indices)

    def evaluation(self, split: Any) -> Sequence[EvaluationSet]:
        return self.corpus.evaluation(split)

    def set_metrics(self, sums: Sums) -> dict[str, Any]:
        return self.metrics(sums)

    def position(self, samples: int) -> dict[str, Any]:
        return self.corpus.position(samples)

    def describe(self, samples: int) -> list[str]:
        if not self.trains:
            return []
        changes = [f"data changed: {change}" for change in self.corpus.changes]
        return [
            *(line if line.startswith("warning") else f"data: {line}" for line in self.corpus.describe(samples)),
            *changes,
        ]
