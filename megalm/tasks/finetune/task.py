"""What every task on rows shares: epochs, evaluation sets, and its place in the data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalm.data.example import Example
from megalm.data.rows.dataset import Arrays, Subset, in_epochs
from megalm.tasks.finetune.data import Splits, place_in, position_of
from megalm.training.run import Run
from megalm.training.task import EvaluationSet, Sums


@dataclass(frozen=True)
class RowSet:
    name: str
    weight: float
    part: Subset
    example: Callable[[Arrays], Example]

    @property
    def size(self) -> int:
        return len(self.part)

    def examples(self, indices: Sequence[int]) -> list[Example]:
        return [self.example(arrays) for arrays in self.part.read(indices)]


class OnRows:
    packed = True

    def __init__(self, job: Run, state: dict[str, Any] | None) -> None:
        self.settings, self.seed = job.settings, job.settings.run.seed
        self.splits: Splits = job.data
        self.first, self.changes = place_in(self.splits, job.settings, state)

    def rows(self, samples: Sequence[int]) -> list[Arrays]:
        """What the encoder made of these samples' rows. The arrays are flat and read-only."""
        assert self.splits.train
        chosen = in_epochs([sample - self.first for sample in samples], len(self.splits.train), self.seed)
        return self.splits.train.read(chosen)

    def sampled_rows(self) -> list[tuple[str, Arrays]]:
        """For evaluations that write text: each set's name and rows, as many in all as --eval-iters allows."""
        run, parts = self.settings.run, self.splits.evaluation
        total = sum(map(len, parts.values()))
        wanted = total if run.eval_iters is None else min(total, run.eval_iters * run.global_batch_size)
        counts = {name: -(-wanted * len(part) // total) for name, part in parts.items()}
        return [(name, arrays) for name, part in parts.items() for arrays in part.read(range(counts[name]))]

    def samples_table(self, step: int) -> Path | None:
        folder = self.settings.samples.samples_dir
        return Path(folder, f"step-{step:08d}.csv") if folder else None

    def position(self, samples: int) -> dict[str, Any]:
        return position_of(self.splits, self.settings, self.first)

    def describe(self, samples: int) -> list[str]:
        lines = [*self.splits.lines, *(f"data changed: {change}" for change in self.changes)]
        if self.splits.train and not self.settings.run.skip_train:
            used = samples - self.first
            lines.append(f"data: the run reads {used:,} examples, or {used / len(self.splits.train):.2f} epochs")
        return lines


class Finetune(OnRows, ABC):
    """A subclass adds `example` and an Objective's members, and may add Measuring's and Finishing's."""

    @abstractmethod
    def example(self, arrays: Arrays) -> Example: ...

    @abstractmethod
    def metrics(self, sums: Sums, evaluating: bool = False) -> dict[str, Any]: ...

    def set_metrics(self, sums: Sums) -> dict[str, Any]:
        return self.metrics(sums, evaluating=True)

    def step(self, indices: Sequence[int]) -> list[Example]:
        return [self.example(arrays) for arrays in self.rows(indices)]

    def evaluation(self, split: str) -> Sequence[EvaluationSet]:
        parts = self.splits.evaluation if split == "valid" else {}
        total = sum(map(len, parts.values()))
        return [RowSet(name, len(part) / total, part, self.example) for name, part in parts.items()]
