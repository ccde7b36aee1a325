"""The public classes for a user's task, callback or model family. Whatever is here must keep working for ever."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Example:
    """What a task makes of one row: a prompt, and one or more completions that each follow it."""

    prompt: Sequence[int]
    completions: Sequence[Sequence[int]]
    labels: Sequence[float] = ()  # Any numbers that the loss needs.
    weight: float = 1.0  # A step's loss is the mean of its examples' losses, under these weights.


class Task:
    """A task for `megalm custom --task`. Its loss sees one whole example at a time, whatever the layout."""

    num_labels: ClassVar[int] = 0  # 0 keeps the LM head. N replaces it with a head that gives N scores for a text.
    metrics: ClassVar[Sequence[str]] = ()  # The names, other than `loss`, in the dictionary that `loss` returns.

    # megalm sets these two before it calls `encode`.
    tokenize: Callable[[str | Sequence[Mapping[str, Any]]], list[int]]  # Messages get the chat template, as a prompt.
    end_token: int

    def encode(self, row: Mapping[str, Any]) -> Example | None:
        """The row's example, or None to drop the row. An exception reports the row as bad. Must be thread-safe."""
        raise NotImplementedError

    def loss(self, outputs: list[Tensor], labels: Tensor) -> Tensor | Mapping[str, Tensor]:
        """One example's loss, or a dictionary of `loss` and each of `metrics`. All tensors are fp32.

        `outputs` has a vector for each completion: its tokens' log-probabilities or, with `num_labels`, its scores.
        """
        raise NotImplementedError


class Training(Protocol):
    """The run, as a callback sees it."""

    @property
    def step(self) -> int:
        """The number of steps that the run has taken."""

    @property
    def rank(self) -> int:
        """This process's rank, from 0."""

    def say(self, line: str) -> None:
        """Adds a line to the log. Only rank 0's lines are shown."""

    def save(self) -> None:
        """Has the current step saved, if any rank asks."""

    def stop(self) -> None:
        """Has the run save the current step and leave, if any rank asks. The same command goes on from there."""

    def generate(self, prompts: Sequence[str], max_new_tokens: int) -> list[str]:
        """Each prompt's greedy continuation. All ranks must call this together, with the same arguments."""


class Callback:
    """Hooks for `--callbacks`. Each rank has its own instance, and every hook is called on all ranks."""

    def on_start(self, training: Training) -> None:
        """Called before the first step of each start, once the model has its weights."""

    def on_log(self, training: Training, metrics: Mapping[str, Any]) -> Mapping[str, float] | None:
        """Called with a logged step's metrics. Any that it returns are logged with them."""
        return None

    def on_evaluate(self, training: Training, metrics: Mapping[str, Any]) -> Mapping[str, float] | None:
        """Called with a validation's metrics, such as `eval_loss`. Any that it returns are logged with them."""
        return None

    def on_step(self, training: Training) -> None:
        """Called after each step and its evaluation, before the step is saved."""

    def on_end(self, training: Training) -> None:
        """Called when the run has finished or has been stopped, and not after an error."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """A model family, as its differences from one that megalm has. A file in MEGALM_FAMILIES defines it as FAMILY."""

    name: str  # Its --arch.
    like: str  # The --arch of the family that it differs from.
    model_type: str  # `model_type` in its config.json.
    architecture: str  # transformers' class for its language model.
    # The model's fields are those under `models` in a checkpoint's index.json.
    preset: Mapping[str, Any] = field(default_factory=dict)  # Fields that have another value in this family.
    # For a field: its key in config.json and transformers' default for that key, or None if there is no such key.
    keys: Mapping[str, tuple[str, Any] | None] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)  # Keys of config.json for which other values are refused.
    modules: Mapping[str, str] = field(default_factory=dict)  # transformers' names for modules, by megalm's.
