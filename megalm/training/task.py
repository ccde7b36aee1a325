"""The base class of everything that the trainer can train."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import Any, Generic, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megalm.checkpoint.load import open_model
from megalm.checkpoint.recovery import verify_checksums
from megalm.checkpoint.source import ModelSource
from megalm.config.frozen import frozen_settings
from megalm.data.batch import Batch
from megalm.data.example import Example
from megalm.data.pretraining.corpus import EvalSet
from megalm.models.config import ModelConfig
from megalm.training.loader import Load, Loader
from megalm.training.model import Model, warm_start
from megalm.training.objective import Loss, Metrics, NextToken, Objective, Sums
from megalm.training.reference import required
from megalm.training.run import D, Run, S, without_dropout
from megalm.training.start import State
from megalm.training.step import Outcome, forward_only, read_sums, train_step

Split = Literal["valid", "test"]


class StepOutput(NamedTuple):
    outcome: Outcome
    tokens: int  # The tokens of the whole global batch, which `flops` also covers.
    flops: float
    data_seconds: float = 0.0  # How long this rank waited for its data.
    metrics: Mapping[str, float] = {}  # Further metrics, which every rank's host already has.


class Task(Objective, Generic[S, D]):
    """Examples and a loss. Every rank builds the task, and all ranks call each method that runs a model together.

    A subclass must give `examples`, and may override anything else. Its loss and metrics are those of the `objective`
    that it passes, which by default is next-token prediction.
    """

    packed = True  # False if every example is one causal row of the same length, which needs no attention mask.
    batch_unit = "examples, of texts up to"  # The words in the log between the batch size and the sequence length.
    keep_best: str | None = None  # The evaluation metric whose best step is saved, kept and exported.

    def __init__(self, run: Run[S, D], state: State | None, objective: Objective | None = None) -> None:
        """Builds the task on a rank. `state` is that of the checkpoint that the run resumes from, if any."""
        self.run = run
        self.settings = run.settings
        self.objective = objective or NextToken(run.seq_length)
        self.terms = self.objective.terms
        self.sums = self.objective.sums
        self.forward_share = 1 / 2 if run.config.lora else 1 / 3  # Of a training pass's FLOPs. LoRA has no wgrad.
        # The models that are trained beside the main one, by their names in checkpoints.
        self.other_models: dict[str, Model] = {}

    # Data

    def examples(self, samples: Sequence[int]) -> list[Example]:
        """The training examples with these sample numbers. They depend only on the numbers and the seed."""
        raise NotImplementedError

    def evaluation_sets(self, split: Split) -> Sequence[EvalSet]:
        return []

    def position(self, samples: int) -> State:
        """What a checkpoint stores as `state["data"]`, so that the data can go on after so many samples."""
        return {}

    def describe(self, samples: int) -> list[str]:
        """Opening lines for the log of a run that ends after so many samples."""
        return []

    # Loss

    def weights(self, example: Example) -> Sequence[float]:
        return self.objective.weights(example)

    def loss(self, head: Any, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        return self.objective.loss(head, hidden, batch, scales)

    def metrics(self, sums: Sums, evaluating: bool = False) -> Metrics:
        return self.objective.metrics(sums, evaluating)

    def interval_means(self, sums: Sums) -> dict[str, tuple[float, float]]:
        return self.objective.interval_means(sums)

    # Training

    def setup(self, model: Model, checkpoint: ModelSource | None) -> None:
        """Called once the model has its weights. On a resume, `checkpoint` also holds those of `other_models`."""
        self.model = model
        self.loader = Loader(model, self, self.examples)

    def prefetch(self, samples: range) -> None:
        """Reads the first step's samples, so that opening the data is not timed as part of that step."""
        self.loader.prefetch(samples).result()

    def annotate(self, load: Load) -> Load:
        """Adds what another model computes to the micro-batches, before each step and each batch of an evaluation."""
        return load

    def train_step(self, samples: range, next_samples: range, step: int, lr: float, loss_scale: float) -> StepOutput:
        """One optimizer step on these samples. `next_samples` are prefetched meanwhile."""
        start = time.perf_counter()
        load = self.loader.load(samples, next_samples)
        waited = time.perf_counter() - start
        load = self.annotate(load)
        outcome = train_step(self.model, self, load.batches, load.totals, step, lr, loss_scale)
        return StepOutput(outcome, load.tokens, load.flops, waited)

    def on_train_end(self, say: Callable[[str], None]) -> ModelConfig | None:
        """Work after the last step. A config that it returns replaces the one in the checkpoint and the export.

        It runs again on the best step's weights, and on a rerun, when `model.config` may already hold its result.
        """
        return None

    def close(self) -> None:
        self.loader.close()

    # Further models

    def reference_model(self) -> Model:
        """The model that the run started from, frozen and without dropout. See `RowRecipe.needs_reference`."""
        reference = required(self.run.reference)
        has_adapters = bool(self.run.config.lora and self._open(reference.folder).config.lora)
        return self.load_weights(self.empty_reference(has_adapters), reference.folder, reference.new_tokens)

    def empty_reference(self, has_adapters: bool) -> Model:
        """Under LoRA it shares the policy's frozen weights, and has adapters only if the run started from some."""
        config, mesh = without_dropout(self.run.config), self.model.mesh
        if config.lora:
            lora = config.lora if has_adapters else replace(config.lora, targets=())
            return Model(replace(config, lora=lora), self.settings, mesh, frozen=True, shares=self.model)
        return Model(config, frozen_settings(self.settings), mesh, frozen=True)

    def load_weights(self, model: Model, folder: str, new_tokens: tuple[int, ...] = ()) -> Model:
        """Fills another model from a checkpoint or a Hugging Face folder, as --init-from fills the main one."""
        source = self._open(folder)
        verify_checksums(source, model.mesh.host)
        warm_start(model, source, new_tokens)
        return model

    def _open(self, folder: str) -> ModelSource:
        """--lora-base belongs to the model that the run started from, and not to a reward model."""
        is_start = self.run.reference is not None and folder == self.run.reference.folder
        return open_model(folder, lora_base=self.settings.start.lora_base if is_start else None)

    # Evaluation

    def evaluate(self, split: Split, step: int) -> Metrics:
        """Evaluates a split, always on the same samples, each counted once. Empty if there is nothing to evaluate."""
        flags, sets = self.settings.training, self.evaluation_sets(split)
        if not sets or flags.eval_iters == 0:
            return {}
        counts, weights = self.evaluation_counts(sets), [1.0] * len(sets)
        if flags.eval_iters is not None:
            weights = [part.weight * sum(counts) / count for part, count in zip(sets, counts, strict=True)]
        sums = [self._evaluation_sums(part, count) for part, count in zip(sets, counts, strict=True)]
        return self._pooled_metrics(sets, weights, sums)

    def evaluation_counts(self, sets: Sequence[EvalSet]) -> list[int]:
        """How many examples an evaluation reads from the start of each set."""
        flags = self.settings.training
        if flags.eval_iters is None:
            return [part.size for part in sets]
        batches = [max(min(flags.eval_iters, 1), math.ceil(flags.eval_iters * part.weight)) for part in sets]
        return [min(part.size, count * flags.global_batch_size) for part, count in zip(sets, batches, strict=True)]

    def metrics_of_set(self, sums: Sums) -> Metrics:
        """What is reported for each evaluation set, beside the pooled metrics, when there are several sets."""
        return self.metrics(sums, evaluating=True)

    def evaluation_metric_names(self) -> list[str]:
        """The numbers that `evaluate` gives for the validation split, among which --keep-best may choose."""
        sets, ones = self.evaluation_sets("valid"), {name: np.ones(length) for name, length in self.sums.items()}
        metrics = self._pooled_metrics(sets, [1.0] * len(sets), [ones] * len(sets))
        return [name for name, value in metrics.items() if isinstance(value, int | float)]

    def _evaluation_sums(self, part: EvalSet, count: int) -> Sums:
        edges = [*range(0, count, self.settings.training.global_batch_size), count]
        spans = [range(start, end) for start, end in pairwise(edges)]
        with closing(Loader(self.model, self, part.examples)) as loader:
            loads = (self.annotate(loader.load(*pair)) for pair in pairwise([*spans, range(0)]))
            total = torch.stack([forward_only(self.model, self, load.batches) for load in loads]).sum(0)
        return read_sums([total], self, self.model.mesh)[0]

    def _pooled_metrics(self, sets: Sequence[EvalSet], weights: Sequence[float], sums: Sequence[Sums]) -> Metrics:
        weighted = list(zip(weights, sums, strict=True))
        pooled = {name: np.sum([weight * each[name] for weight, each in weighted], axis=0) for name in self.sums}
        metrics = self.metrics(pooled, evaluating=True)
        if len(sets) > 1:
            for part, each in zip(sets, sums, strict=True):
                metrics |= {f"{name}/{part.name}": value for name, value in self.metrics_of_set(each).items()}
        return metrics
