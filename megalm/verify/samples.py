"""The samples that both sides train on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from megalm.data.example import Example
from megalm.data.masks import Row, make_example
from megalm.engine.job import Run
from megalm.tasks.pretrain import Pretrain
from megalm.verify.trial import Trial

Read = Callable[[Sequence[int]], list[Example]]


def reader(trial: Trial) -> Read:
    if trial.data is None:
        return lambda indices: list(map(partial(_random, trial.job), indices))
    task, ids = Pretrain(trial.data, None), trial.job.config.vocab_size  # A shrunk model may have fewer than the data.
    return lambda indices: [replace(e, tokens=e.tokens % ids, targets=e.targets % ids) for e in task.step(indices)]


def _random(job: Run, index: int) -> Example:
    """A few documents. Each row has its own share of scored tokens, and every fourth has none."""
    key, length = (job.settings.run.seed, index), job.seq_length
    generator = np.random.default_rng(key)
    tokens = generator.integers(0, job.config.vocab_size, length + 1)
    ends = np.unique(generator.integers(1, length + 1, 3))
    scored = generator.random(length + 1) < (1.0, 0.3, 0.7, 0.0)[index % 4]
    return make_example(Row(tokens, ends, scored), length, job.settings.masks, None, key)
