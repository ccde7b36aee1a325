"""Evaluates every --eval-interval steps, and at the end of the run."""

from typing import TYPE_CHECKING

from megalm.training.callbacks import Callback

if TYPE_CHECKING:
    from megalm.training.trainer import Trainer


def evaluation_due(trainer: "Trainer") -> bool:
    return trainer.finished or trainer.progress.step % trainer.run.settings.training.eval_interval == 0


class Evaluate(Callback):
    """A step is evaluated before it is saved, since a resume starts after that step and would not make up for it.

    A run that is leaving saves first, since its time may be short.
    """

    def on_step_end(self, trainer: "Trainer") -> None:
        if evaluation_due(trainer) and not trainer.leaving:
            trainer.evaluate("valid")

    def on_train_end(self, trainer: "Trainer") -> None:
        if evaluation_due(trainer):
            trainer.evaluate("valid")
        if trainer.finished:
            trainer.evaluate("test")
