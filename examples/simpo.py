"""A task: `megalm custom --task examples/simpo.py:SimPO --init-from MODEL --train-data pairs.jsonl`."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import megalm


class SimPO(megalm.Task):
    """Preferences without a reference model, on rows of `prompt`, `chosen` and `rejected`."""

    metrics = ("accuracy",)
    beta = 2.0
    margin = 0.5

    def encode(self, row: Mapping[str, Any]) -> megalm.Example:
        answers = [[*self.tokenize(row[column]), self.end_token] for column in ("chosen", "rejected")]
        return megalm.Example(self.tokenize(row["prompt"]), answers)

    def loss(self, outputs: list[Tensor], labels: Tensor) -> Mapping[str, Tensor]:
        chosen, rejected = (log_probs.mean() for log_probs in outputs)
        return {"loss": -F.logsigmoid(self.beta * (chosen - rejected) - self.margin), "accuracy": chosen > rejected}
