"""Direct preference optimization. The reference scores each batch before the policy, or all rows before training."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from megalm.checkpoint.source import ModelSource
from megalm.data.batch import Batch
from megalm.data.example import Example
from megalm.data.rows.dataset import RowId
from megalm.models.heads import LMHead
from megalm.tasks.dpo.config import DpoSettings
from megalm.tasks.dpo.loss import REFERENCE, DpoLoss, pair_example
from megalm.tasks.dpo.precompute import ReferenceLogProbs
from megalm.tasks.finetune.data import RowData
from megalm.tasks.finetune.task import Finetune
from megalm.training.loader import Load
from megalm.training.model import Model
from megalm.training.objective import sequence_log_probs
from megalm.training.reference import locate_reference, required
from megalm.training.run import Run
from megalm.training.start import State
from megalm.training.step import run_schedule

SAMPLES_PER_BLOCK = 1 << 16  # How many samples are mapped to rows at once.


class DPO(Finetune[DpoSettings]):
    batch_unit = "pairs, of texts up to"

    def __init__(self, run: Run[DpoSettings, RowData], state: State | None) -> None:
        super().__init__(run, state, DpoLoss(run.settings.dpo))
        self.reference: Model | None = None
        self.precomputed: ReferenceLogProbs | None = None
        taken = state["progress"]["samples"] if state else 0
        self.samples_left = range(taken, run.schedule(state["progress"]["step"] if state else 0, taken).last_sample)

    def setup(self, model: Model, checkpoint: ModelSource | None) -> None:
        super().setup(model, checkpoint)
        if self.settings.dpo.precompute_ref_log_probs:
            self.precomputed = self._precompute(checkpoint)
        else:
            self.reference = self.reference_model()

    def example_of(self, row: RowId) -> Example:
        return pair_example(row.read(), **({REFERENCE: self.precomputed.of(row)} if self.precomputed else {}))

    def annotate(self, load: Load) -> Load:
        """Runs the reference on the policy's own micro-batches, so its results arise on the ranks that need them."""
        if self.reference is None:
            return load
        results: dict[int, Tensor] = {}

        def score(head: LMHead, hidden: Tensor, batch: Batch) -> Tensor:
            results[id(batch)] = sequence_log_probs(head, hidden, batch)
            return results[id(batch)]

        run_schedule(self.reference, "forward", load.batches, score)
        batches = [
            replace(batch, extras={**batch.extras, REFERENCE: results[id(batch)]})
            if results and batch.extras
            else batch
            for batch in load.batches
        ]
        return replace(load, batches=batches, flops=load.flops * (1 + self.forward_share))

    def describe(self, samples: int) -> list[str]:
        flags = self.settings.dpo
        losses = " + ".join(name if weight == 1 else f"{weight:g} x {name}" for name, weight in flags.losses.items())
        how = ", whose log-probabilities are precomputed" if self.precomputed else ""
        notices = self.reference.notices if self.reference else []
        return [
            *super().describe(samples),
            f"loss: {losses}, with beta {flags.beta:g}, against {required(self.run.reference).folder}{how}",
            *(f"reference model: {notice}" for notice in notices if notice not in self.model.notices),
        ]

    def _precompute(self, checkpoint: ModelSource | None) -> ReferenceLogProbs:
        """Computes the rows that are missing. A resumed policy takes the reference's weights meanwhile."""
        parts = [*self.data.train_parts, *self.data.evaluation.values()]
        log_probs = ReferenceLogProbs(self.run, self.model, [part.rows for part in parts], checkpoint)
        missing = log_probs.missing(self._rows_to_come())
        if missing and checkpoint:
            reference = locate_reference(required(self.run.reference), self.settings)
            self.load_weights(self.model, reference.folder, reference.new_tokens)
        log_probs.compute(missing)
        if missing and checkpoint:
            self.model.load(checkpoint, moments=True)
        return log_probs

    def _rows_to_come(self) -> Iterator[RowId]:
        """The rows that the rest of the run trains or evaluates on."""
        for start in range(0, len(self.samples_left), SAMPLES_PER_BLOCK):
            yield from self.locate(self.samples_left[start : start + SAMPLES_PER_BLOCK])
        counts = self.evaluation_counts(self.evaluation_sets("valid"))
        for part, count in zip(self.data.evaluation.values(), counts, strict=True):
            yield from part.locate(range(count))
