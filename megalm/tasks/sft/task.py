"""Supervised fine-tuning: next-token prediction on the scored part of each example."""

from collections.abc import Sequence

import numpy as np

from megalm.data.example import Example
from megalm.data.pretraining.corpus import short_names
from megalm.data.rows.dataset import Arrays
from megalm.errors import UserError
from megalm.inference.completions import completion_text, evaluate_generation
from megalm.inference.config import SamplingParams
from megalm.metrics.samples import NAMES
from megalm.tasks.finetune.data import RowData
from megalm.tasks.finetune.task import Finetune
from megalm.tasks.sft.config import SftSettings
from megalm.tokenizer.load import Tokenizer
from megalm.training.objective import Metrics, NextToken, with_source
from megalm.training.run import Run
from megalm.training.start import State
from megalm.training.task import Split

BATCH_SIZE = 32  # Prompts that each DP rank generates answers for at once.


class SFT(Finetune[SftSettings, Tokenizer | None]):
    def __init__(self, run: Run[SftSettings, RowData[Tokenizer | None]], state: State | None) -> None:
        settings = run.settings
        by_source = settings.source_reports.log_loss_by_source
        sources = short_names([path for _, path in settings.data.weighted_sources()]) if by_source else []
        flags = settings.next_token
        super().__init__(run, state, NextToken(run.seq_length, None, flags.z_loss_coeff, sources, flags.loss_function))
        rows = self.rows_to_complete() if run.settings.sft.eval_new_tokens else []
        texts = (np.split(arrays["tokens"], arrays["asked"]) for _, arrays in rows)
        self.exchanges = [(prompt, answer) for prompt, answer in texts if len(prompt) and len(answer)]
        if rows and not self.exchanges:
            raise UserError("--eval-new-tokens found no prompt in the rows. For token ids, give --prompt-column.")

    def example(self, arrays: Arrays) -> Example:
        tokens = arrays["tokens"].astype(np.int64)
        weights = arrays["scored"][1:].astype(np.float32)
        offsets = np.array([0, len(weights)])
        return Example(tokens[:-1], tokens[1:], weights, np.arange(len(weights)), offsets, np.zeros(1, np.int64))

    def examples(self, samples: Sequence[int]) -> list[Example]:
        if not self.settings.source_reports.log_loss_by_source:
            return super().examples(samples)
        files = [part.rows.path for part in self.data.train_parts]
        return [with_source(self.example_of(row), files.index(row.rows.path)) for row in self.locate(samples)]

    def evaluate(self, split: Split, step: int) -> Metrics:
        """With --eval-new-tokens, also generates each row's last answer and compares it with the row's own."""
        metrics = super().evaluate(split, step)
        tokenizer, new_tokens = self.data.resources, self.settings.sft.eval_new_tokens
        if not (metrics and tokenizer and new_tokens):
            return metrics
        temperature = self.settings.samples.eval_temperature
        stops, seed = self.run.config.eos_token_ids, self.settings.training.seed
        sampling = SamplingParams(
            new_tokens, temperature or 1.0, greedy=not temperature, stop_tokens=stops, seed=seed, batch_size=BATCH_SIZE
        )
        special = [*stops, *(tokenizer.vocabulary[token] for token in tokenizer.special_tokens())]
        references = [completion_text(tokenizer, *exchange, special) for exchange in self.exchanges]
        prompts = [prompt for prompt, _ in self.exchanges]
        table = self.settings.samples.table_path(step)
        return metrics | evaluate_generation(self.model, tokenizer, prompts, references, sampling, table)

    def evaluation_metric_names(self) -> list[str]:
        generated = ["completion_length", "stopped", *NAMES] if self.exchanges else []
        return super().evaluation_metric_names() + generated
