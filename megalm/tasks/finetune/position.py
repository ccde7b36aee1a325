"""A run's position in its training rows: what a checkpoint stores of it, and where a resumed run goes on."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from megalm.data.pretraining.blend import Position, carry_over, differences, percent, restore
from megalm.data.rows.dataset import RowId, Subset, in_epochs
from megalm.data.rows.mixture import Mixture
from megalm.errors import UserError
from megalm.tasks.finetune.config import FinetuneSettings
from megalm.training.start import State

CHANGES = {"examples": "the examples (rows, columns, tokenizer or length)", "share": "--eval-share", "seed": "--seed"}


@dataclass(frozen=True)
class RowOrder:
    """Which row each sample of the run is."""

    train: Subset | Mixture
    settings: FinetuneSettings
    first: int  # The sample at which the run began this data, from which --epochs are counted.
    blend: Position | None  # Only a mixture has one.
    changes: Sequence[str] = ()  # What has changed in the data since the checkpoint.

    def locate(self, samples: Sequence[int]) -> list[RowId]:
        seed = self.settings.training.seed
        if isinstance(self.train, Subset):
            return self.train.locate(in_epochs([sample - self.first for sample in samples], len(self.train), seed))
        assert self.blend
        return self.train.draw(self.blend, samples, seed)

    def stored(self, samples: int) -> State:
        """What a checkpoint stores after so many samples."""
        state = _recognised_by(self.train, self.settings) | {"first": self.first}
        return state | {"blend": self.blend.stored(samples)} if self.blend else state

    def describe(self, samples: int) -> list[str]:
        """Lines for the log of a run that ends after so many samples."""
        used = samples - self.first
        return [
            *(f"data changed: {change}" for change in self.changes),
            f"data: the run reads {used:,} examples, or {used / len(self.train):.2f} epochs",
            *(
                f"data: {cursor.name} supplies {percent(cursor.share)} of them, and ends at "
                f"{cursor.taken / cursor.size:.2f} epochs"
                for cursor in (self.blend.after(samples) if self.blend else ())
            ),
        ]


def row_order(train: Subset | Mixture, settings: FinetuneSettings, state: State | None) -> RowOrder:
    """The order of a new run, or of one that resumes from `state`. Changed data needs --allow-data-change."""
    samples = state["progress"]["samples"] if state else 0
    blend = train.start(samples, settings.training.seed) if isinstance(train, Mixture) else None
    if state is None:
        return RowOrder(train, settings, 0, blend)
    stored, current = state["data"], _recognised_by(train, settings)
    if "examples" not in stored:
        raise UserError("that checkpoint is of a pretraining run. Give it as --init-from, with a new --save folder.")
    changes = [words for name, words in CHANGES.items() if stored[name] != current[name]]
    notes: list[str] = []
    if blend and "blend" in stored:
        old = restore(stored["blend"])
        changes += differences(old, blend)
        names = {cursor.identity: cursor.name for cursor in blend.cursors}
        blend, notes = carry_over(old, blend, samples) if changes else (old.renamed(names), [])
    if changes and not settings.data.allow_data_change:
        raise UserError(
            f"the data is not what the checkpoint was trained on. Changed: {', '.join(changes)}. Go back to its "
            "settings, or add --allow-data-change."
        )
    if stored["source"] != current["source"] and stored["examples"] != current["examples"]:
        rows = "the rows; --epochs count from here" if blend else "the rows, whose first epoch starts here"
        return RowOrder(train, settings, samples, blend, [rows, *changes[1:], *notes])
    return RowOrder(train, settings, stored["first"], blend, [*changes, *notes])


def _recognised_by(train: Subset | Mixture, settings: FinetuneSettings) -> State:
    if isinstance(train, Subset):
        digests = {"source": train.rows.notes["source"] or train.rows.digest, "examples": train.rows.digest}
    else:
        digests = {
            "source": _digest(source.identity for source in train.sources),
            "examples": _digest(source.part.rows.digest for source in train.sources),
        }
    return digests | {"share": settings.data.eval_share, "seed": settings.training.seed}


def _digest(digests: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()
