"""What the loop calls a step. Usually it is one gradient step, but a task may bring its own."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

from megalm.checkpoint.base import ModelSource
from megalm.engine.evaluation import evaluate
from megalm.engine.loader import Loader
from megalm.engine.model import Model
from megalm.engine.step import Outcome, train_step
from megalm.engine.task import Course, Measuring, Task


class StepOutput(NamedTuple):
    outcome: Outcome
    tokens: int  # This and `flops` are of the whole global batch.
    flops: float
    data_seconds: float = 0.0


class Update(Protocol):
    """All ranks make each call together."""

    @property
    def others(self) -> Mapping[str, Model]:
        """The models that it trains beside the run's own. They are saved with it, under these names."""

    def take(self, samples: range, following: range, step: int, lr: float, loss_scale: float) -> StepOutput:
        """`following` is what the next step will ask for."""

    def evaluate(self, split: str, step: int) -> dict[str, Any]:
        """For `valid` or `test`. Empty if there is nothing to evaluate."""

    def close(self) -> None: ...


@runtime_checkable
class Driving(Course, Protocol):
    """A task whose steps are its own."""

    measures: list[str]  # What its evaluations give.

    def update(self, model: Model, resumed: ModelSource | None) -> Update:
        """`model` has its weights by now. On a resume, the other models' are in the same checkpoint."""


class GradientStep:
    def __init__(self, model: Model, task: Task) -> None:
        self.model, self.task, self.loader = model, task, Loader(model, task, task.step)
        self.others: Mapping[str, Model] = {}

    def take(self, samples: range, following: range, step: int, lr: float, loss_scale: float) -> StepOutput:
        start = time.perf_counter()
        load = self.loader.load(samples, following)
        waited = time.perf_counter() - start
        outcome = train_step(self.model, self.task, load.batches, load.totals, step, lr, loss_scale)
        return StepOutput(outcome, load.tokens, load.flops, waited)

    def evaluate(self, split: str, step: int) -> dict[str, Any]:
        metrics = evaluate(self.model, self.task, split)
        if metrics and split == "valid" and isinstance(self.task, Measuring):
            metrics |= {f"eval_{name}": value for name, value in self.task.measure(self.model, step).items()}
        return metrics

    def close(self) -> None:
        self.loader.close()
