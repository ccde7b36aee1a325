"""Builds the task under trial on a rank: the real one, on the trial's samples and weights."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from megalm.data.example import Example
from megalm.data.pretraining.masks import Row, make_example
from megalm.data.rows.dataset import Subset, cached_rows
from megalm.tasks.dpo.task import DPO
from megalm.tasks.finetune.data import RowData
from megalm.tasks.pretrain.data import open_corpus
from megalm.tasks.sft.task import SFT
from megalm.training.model import Model
from megalm.training.objective import NextToken
from megalm.training.run import Run
from megalm.training.task import Task
from megalm.verify.trial import Trial, VerifySettings

Fill = Callable[[Model], None]  # Gives the reference model its weights.


@contextmanager
def task_of(run: Run[Any, Trial], fill: Fill) -> Iterator[Task]:
    rows = run.data.rows
    if not rows:
        yield _Pretraining(run)
        return
    dtypes = {name: array.dtype.str for name, array in rows[0].items()}
    with tempfile.TemporaryDirectory(prefix="megalm-verify-") as folder:
        data = RowData(Subset(cached_rows(Path(folder, "rows"), dtypes, lambda _: rows)), {}, {}, [], None)
        if run.task == "sft":
            yield SFT(run.with_data(data), None)
        else:
            yield _Dpo(run.with_data(data), fill, run.data.starts_with_adapters)


class _Dpo(DPO):
    def __init__(self, run: Run[Any, RowData], fill: Fill, starts_with_adapters: bool) -> None:
        super().__init__(run, None)
        self.fill = fill
        self.starts_with_adapters = starts_with_adapters

    def reference_model(self) -> Model:
        model = self.empty_reference(self.starts_with_adapters)
        self.fill(model)
        return model


class _Pretraining(Task[VerifySettings, Trial]):
    def __init__(self, run: Run[VerifySettings, Trial]) -> None:
        super().__init__(run, None, NextToken(run.seq_length, z_loss_coeff=run.settings.next_token.z_loss_coeff))
        self.corpus = open_corpus(run.data.corpus_run, None) if run.data.corpus_run else None

    def examples(self, samples: Sequence[int]) -> list[Example]:
        if self.corpus is None:
            return [self._random(index) for index in samples]
        size = self.run.config.vocab_size  # A shrunk model may have a smaller vocabulary than the data.
        return [replace(e, tokens=e.tokens % size, targets=e.targets % size) for e in self.corpus.train(samples)]

    def _random(self, index: int) -> Example:
        """A random example of a few documents. Its share of scored tokens varies, and every fourth has none."""
        key, length = (self.settings.training.seed, index), self.run.seq_length
        generator = np.random.default_rng(key)
        tokens = generator.integers(0, self.run.config.vocab_size, length + 1)
        ends = np.unique(generator.integers(1, length + 1, 3))
        scored = generator.random(length + 1) < (1.0, 0.3, 0.7, 0.0)[index % 4]
        return make_example(Row(tokens, ends, scored), length, self.settings.masks, None, key)
