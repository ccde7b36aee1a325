"""Pretraining: next-token prediction, causal or prefix-LM, on a blend of tokenized sources."""

import math
from collections.abc import Sequence

from megalm.data.example import Example
from megalm.data.pretraining.corpus import EvalSet
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tasks.pretrain.data import open_corpus
from megalm.training.objective import Metrics, NextToken, Sums, with_source
from megalm.training.run import Run
from megalm.training.start import State
from megalm.training.task import Split, Task


class Pretrain(Task[PretrainSettings]):
    batch_unit = "samples of"

    def __init__(self, run: Run[PretrainSettings], state: State | None) -> None:
        settings = run.settings
        self.corpus = open_corpus(run, state)
        sources = self.corpus.source_names() if settings.source_reports.log_loss_by_source else []
        bands = settings.evaluation.loss_by_position
        flags = settings.next_token
        super().__init__(run, state, NextToken(run.seq_length, bands, flags.z_loss_coeff, sources, flags.loss_function))
        self.packed = run.settings.masks.prefix_lm or run.settings.masks.reset_attention_mask

    def examples(self, samples: Sequence[int]) -> list[Example]:
        examples = self.corpus.train(samples)
        if self.settings.source_reports.log_loss_by_source:
            return list(map(with_source, examples, self.corpus.source_numbers(samples)))
        return examples

    def evaluation_sets(self, split: Split) -> Sequence[EvalSet]:
        return self.corpus.evaluation(split)

    def evaluation_counts(self, sets: Sequence[EvalSet]) -> list[int]:
        """The same for every source, so that no source's samples depend on the blend's weights."""
        flags = self.settings.training
        equal_part = math.ceil((flags.eval_iters or 0) / max(1, sum(part.pooled for part in sets)))
        batches = self.settings.data.eval_iters_per_source or equal_part
        return [min(part.size, batches * flags.global_batch_size) for part in sets]

    def metrics_of_set(self, sums: Sums) -> Metrics:
        return self.metrics(sums)

    def position(self, samples: int) -> State:
        return self.corpus.position(samples)

    def describe(self, samples: int) -> list[str]:
        if self.settings.training.skip_train:
            return []
        lines = [line if line.startswith("warning") else f"data: {line}" for line in self.corpus.describe(samples)]
        return lines + [f"data changed: {change}" for change in self.corpus.changes]
