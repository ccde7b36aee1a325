"""What an objective gives the engine: examples and a loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from megalm.checkpoint.source import ModelSource
from megalm.data.batch import Batch
from megalm.data.example import Example
from megalm.models.config import ModelConfig
from megalm.training.model import Model

Sums = Mapping[str, np.ndarray]


class Loss(NamedTuple):
    value: Tensor  # Already scaled: summed over all micro-batches, replicas and CP ranks, it is the step's loss.
    sums: Mapping[str, Tensor]  # For metrics; added up in the same way.


class Summed(Protocol):
    @property
    def sums(self) -> Mapping[str, int]:
        """The length of each sum that a step gives, for the pipeline ranks that never compute a loss."""

    def metrics(self, sums: Sums, evaluating: bool = False) -> dict[str, Any]:
        """At least `loss`."""


class Objective(Summed, Protocol):
    terms: int  # Of the loss: each is a weighted mean over the global batch.

    def weights(self, example: Example) -> Sequence[float]:
        """The example's weight in each term of the loss."""

    def loss(self, head: Any, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        """Each term's scale holds the loss scale, and one over the term's weight in the whole global batch."""


class EvaluationSet(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def weight(self) -> float: ...

    @property
    def size(self) -> int: ...

    def examples(self, indices: Sequence[int]) -> list[Example]: ...


class Course(Summed, Protocol):
    """What the loop needs of every task, whatever its steps are."""

    packed: bool  # Whether attention sees anything but whole causal rows of one length.

    def position(self, samples: int) -> dict[str, Any]:
        """What a checkpoint must hold for the data to go on after so many samples."""

    def describe(self, samples: int) -> list[str]:
        """Lines for the log, about a run of so many samples."""


class Task(Objective, Course, Protocol):
    def step(self, indices: Sequence[int]) -> list[Example]:
        """A pure function of the seed and these sample numbers."""

    def evaluation(self, split: str) -> Sequence[EvaluationSet]:
        """For `valid` or `test`."""

    def set_metrics(self, sums: Sums) -> dict[str, Any]:
        """What is reported for each evaluation set apart, when there are several."""


@runtime_checkable
class Measuring(Protocol):
    """A task whose evaluations have more to say than its loss."""

    measures: list[str]  # The names that `measure` gives.

    def measure(self, model: Model, step: int) -> dict[str, float]:
        """All ranks call it together, and get the same."""


@runtime_checkable
class Finishing(Protocol):
    """A task with work to do after the last step."""

    def finish(self, model: Model, say: Callable[[str], None]) -> ModelConfig:
        """The model's settings as they are to be saved and exported. All ranks call it together.

        It runs again on a rerun, when `model.config` may already hold its result, and on the best step's weights.
        """


class Outcome(NamedTuple):
    """Still on the device, so that nobody has waited for it yet."""

    sums: Tensor  # This rank's part; see `read_sums`.
    grad_norm: Tensor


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
