"""Supervised fine-tuning: next-token prediction on the scored part of each example."""

from typing import Any

import numpy as np

from megalm.data.example import Example
from megalm.data.rows_cache import Arrays
from megalm.engine.job import Job
from megalm.tasks.finetune import Finetune
from megalm.tasks.language import NextToken


class Sft(NextToken, Finetune):
    def __init__(self, job: Job, state: dict[str, Any] | None) -> None:
        NextToken.__init__(self, job.seq_length)
        Finetune.__init__(self, job, state)

    def example(self, arrays: Arrays) -> Example:
        tokens, weights = arrays["tokens"].astype(np.int64), arrays["scored"][1:].astype(np.float32)
        length = len(weights)
        return Example(
            tokens[:-1], tokens[1:], weights, np.arange(length), np.array([0, length]), np.zeros(1, np.int64)
        )
