"""A callback: add `--callbacks examples/early_stopping.py:EarlyStopping` to a run with --save and a validation loss."""

import math
from collections.abc import Mapping
from typing import Any

import megalm


class EarlyStopping(megalm.Callback):
    """Saves each step whose validation loss is the best so far, and stops after some evaluations without one."""

    patience = 2

    def __init__(self) -> None:
        self.best = math.inf
        self.evaluations_since_best = 0

    def on_evaluate(self, training: megalm.Training, metrics: Mapping[str, Any]) -> Mapping[str, float]:
        if metrics["eval_loss"] < self.best:
            self.best = metrics["eval_loss"]
            self.evaluations_since_best = 0
            training.save()
        else:
            self.evaluations_since_best += 1
        if self.evaluations_since_best >= self.patience:
            training.say(f"the validation loss has not improved on {self.best:.4f}")
            training.stop()
        return {"best_loss": self.best}
