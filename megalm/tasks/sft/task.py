"""Supervised fine-tuning: next-token prediction on the scored part of each example."""

from typing import Any

import numpy as np

from megalm.data.example import Example
from megalm.data.rows.dataset import Arrays
from megalm.errors import UserError
from megalm.inference.completions import completion_text, evaluate_generation
from megalm.inference.config import SamplingParams
from megalm.metrics.samples import NAMES
from megalm.tasks.finetune.task import Finetune
from megalm.tasks.pretrain.task import NextToken
from megalm.training.model import Model
from megalm.training.run import Run

SAMPLED_AT_ONCE = 32  # By each replica.


class SFT(NextToken, Finetune):
    def __init__(self, job: Run, state: dict[str, Any] | None) -> None:
        NextToken.__init__(self, job.seq_length)
        Finetune.__init__(self, job, state)
        self.tokenizer, sampled = job.ready, self.sampled_rows() if job.settings.sft.eval_new_tokens else []
        texts = (np.split(arrays["tokens"], arrays["asked"]) for _, arrays in sampled)
        self.exchanges = [(prompt, answer) for prompt, answer in texts if len(prompt) and len(answer)]
        if sampled and not self.exchanges:
            raise UserError("--eval-new-tokens found no prompt in the rows. For token ids, give --prompt-column.")
        self.measures = ["completion_length", "stopped", *NAMES] if sampled else []

    def example(self, arrays: Arrays) -> Example:
        tokens, weights = arrays["tokens"].astype(np.int64), arrays["scored"][1:].astype(np.float32)
        length = len(weights)
        return Example(
            tokens[:-1], tokens[1:], weights, np.arange(length), np.array([0, length]), np.zeros(1, np.int64)
        )

    def measure(self, model: Model, step: int) -> dict[str, float]:
        """Samples each row's last answer anew, and compares the two."""
        if not self.exchanges:
            return {}
        temperature, tokenizer = self.settings.samples.eval_temperature, self.tokenizer
        sampling = SamplingParams(
            self.settings.sft.eval_new_tokens,
            temperature or 1.0,
            greedy=temperature is None,
            stop_tokens=model.config.eos_token_ids,
            seed=self.seed,
            batch_size=SAMPLED_AT_ONCE,
        )
        unspoken = [*sampling.stop_tokens, *(tokenizer.vocabulary[token] for token in tokenizer.special_tokens())]
        references = [completion_text(tokenizer, *exchange, unspoken) for exchange in self.exchanges]
        prompts = [prompt for prompt, _ in self.exchanges]
        return evaluate_generation(model, tokenizer, prompts, references, sampling, self.samples_table(step))
