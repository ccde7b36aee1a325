"""Pretraining: next-token prediction, causal or prefix-LM, on a blend of tokenized sources."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megalm.data.batch import Batch
from megalm.data.example import Example
from megalm.models.heads import LMHead
from megalm.tasks.pretrain.data import open_corpus
from megalm.training.run import Run
from megalm.training.task import EvaluationSet, Loss, Sums


class NextToken:
    terms = 1

    def __init__(self, seq_length: int, bands: int | None = None) -> None:
        """The sums are kept in `bands` of context length."""
        self.seq_length, self.by_position = seq_length, bands is not None
        self.band = -(-seq_length // (bands or 1))
        self.sums = dict.fromkeys(("loss", "weight"), -(-seq_length // self.band))

    def weights(self, example: Example) -> Sequence[float]:
        return [float(example.weights.sum(dtype=np.float64))]

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        value, losses = head(hidden, batch.scored, batch.targets, batch.weights * scales[0])
        weights = batch.weights[batch.scored].double()
        terms = torch.stack([losses * weights, weights])
        if self.by_position:
            sums = terms.new_zeros((2, self.sums["loss"])).index_add_(1, batch.places[batch.scored] // self.band, terms)
        else:
            sums = terms.sum(1)
        return Loss(value, {"loss": sums[0], "weight": sums[1]})

    def metrics(self, sums: Sums, evaluating: bool = False) -> dict[str, Any]:
        loss = float(sums["loss"].sum() / (sums["weight"].sum() or 1))
        metrics: dict[str, Any] = {"loss": loss}
        if evaluating:
            metrics["perplexity"] = math.exp(min(loss, 700))
        if evaluating and self.by_position:
            metrics["loss_by_position"] = [
                [min((band + 1) * self.band, self.seq_length), float(sums["loss"][band] / sums["weight"][band])]
                for band in np.flatnonzero(sums["weight"]).tolist()
            ]
        return metrics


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
