"""What every task on rows shares: epochs, evaluation sets, and its position in the data."""

from collections.abc import Sequence
from functools import partial

from megalm.data.example import Example
from megalm.data.pretraining.corpus import EvalSet
from megalm.data.rows.dataset import Arrays, RowId, Subset
from megalm.tasks.finetune.data import F, R, RowData
from megalm.tasks.finetune.position import row_order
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
        trains = not run.settings.training.skip_train  # --skip-train may evaluate a checkpoint on any data.
        self.order = row_order(run.data.train, run.settings, state) if run.data.train and trains else None
        self.first_sample = self.order.first if self.order else 0  # The epochs are counted from this sample.

    def example(self, arrays: Arrays) -> Example:
        """Builds an example from `arrays`, the flat, read-only arrays that the task's encoder made of one row."""
        raise NotImplementedError

    def example_of(self, row: RowId) -> Example:
        """Override this in place of `example` if an example also depends on which row it is."""
        return self.example(row.read())

    def locate(self, samples: Sequence[int]) -> list[RowId]:
        """The training rows with these sample numbers. Each epoch has its own order."""
        assert self.order
        return self.order.locate(samples)

    def rows(self, samples: Sequence[int]) -> list[Arrays]:
        return [row.read() for row in self.locate(samples)]

    def examples(self, samples: Sequence[int]) -> list[Example]:
        return [self.example_of(row) for row in self.locate(samples)]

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
        assert self.order
        return self.order.stored(samples)

    def describe(self, samples: int) -> list[str]:
        return [*self.data.lines, *(self.order.describe(samples) if self.order else ())]

    def _read(self, part: Subset, indices: Sequence[int]) -> list[Example]:
        return [self.example_of(row) for row in part.locate(indices)]
