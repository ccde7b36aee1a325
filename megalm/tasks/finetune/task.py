"""What every task on rows shares: epochs, evaluation sets, and its position in the data."""

from collections.abc import Sequence
from functools import partial

from megalm.data.example import Example
from megalm.data.pretraining.corpus import EvalSet
from megalm.data.rows.dataset import Arrays, Subset, in_epochs
from megalm.tasks.finetune.data import F, R, RowData, data_position, resume_point
from megalm.training.objective import Objective
from megalm.training.run import Run
from megalm.training.start import State
from megalm.training.task import Split, Task


class Finetune(Task[F, RowData[R]]):
    """A task that trains on rows. A subclass gives `example`, and its loss if that is not next-token prediction."""

    def __init__(self, run: Run[F, RowData[R]], state: State | None, objective: Objective | None = None) -> None:
        super().__init__(run, state, objective)
        self.data = run.data
        self.keep_best = run.settings.training.keep_best
        self.first_sample, self.data_changes = resume_point(run.data, run.settings, state)

    def example(self, arrays: Arrays) -> Example:
        """Builds an example from `arrays`, the flat, read-only arrays that the task's encoder made of one row."""
        raise NotImplementedError

    def rows(self, samples: Sequence[int]) -> list[Arrays]:
        """The training rows with these sample numbers. Each epoch has its own order."""
        train = self.data.train
        assert train
        numbers = [sample - self.first_sample for sample in samples]
        return train.read(in_epochs(numbers, len(train), self.settings.training.seed))

    def examples(self, samples: Sequence[int]) -> list[Example]:
        return [self.example(arrays) for arrays in self.rows(samples)]

    def evaluation_sets(self, split: Split) -> Sequence[EvalSet]:
        parts = self.data.evaluation if split == "valid" else {}
        total = sum(map(len, parts.values()))
        return [EvalSet(name, len(part) / total, len(part), partial(self._read, part)) for name, part in parts.items()]

    def rows_to_complete(self) -> list[tuple[str, Arrays]]:
        """For evaluations that generate text: as many rows as --eval-iters allows, each with its set's name."""
        flags, parts = self.settings.training, self.data.evaluation
        total = sum(map(len, parts.values()))
        wanted = total if flags.eval_iters is None else min(total, flags.eval_iters * flags.global_batch_size)
        counts = {name: -(-wanted * len(part) // total) for name, part in parts.items()}
        return [(name, arrays) for name, part in parts.items() for arrays in part.read(range(counts[name]))]

    def position(self, samples: int) -> State:
        return data_position(self.data, self.settings, self.first_sample)

    def describe(self, samples: int) -> list[str]:
        lines = [*self.data.lines, *(f"data changed: {change}" for change in self.data_changes)]
        if self.data.train and not self.settings.training.skip_train:
            used = samples - self.first_sample
            lines.append(f"data: the run reads {used:,} examples, or {used / len(self.data.train):.2f} epochs")
        return lines

    def _read(self, part: Subset, indices: Sequence[int]) -> list[Example]:
        return [self.example(arrays) for arrays in part.read(indices)]
