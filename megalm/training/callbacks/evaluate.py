"""Evaluates every --eval-interval steps and at the end of the run, and keeps the best step for --keep-best."""

import math
from pathlib import Path

from megalm.checkpoint.run_folder import is_step, step_folder
from megalm.checkpoint.save import Checkpointer
from megalm.distributed.host import on_rank_zero
from megalm.distributed.mesh import Group
from megalm.errors import UserError
from megalm.training.loop import Callback, Trainer
from megalm.training.progress import Progress
from megalm.training.task import Task

LOWER_IS_BETTER = {"loss", "perplexity", "kl", "bits"}


def _evaluation_due(trainer: Trainer) -> bool:
    return trainer.finished or trainer.progress.step % trainer.run.settings.training.eval_interval == 0


class Evaluate(Callback):
    """Evaluates before a step is saved, because a resumed run starts after that step and would not evaluate it.

    A run that is leaving saves first, since its time may be short.
    """

    def on_step_end(self, trainer: Trainer) -> None:
        if _evaluation_due(trainer) and not trainer.leaving:
            trainer.evaluate("valid")

    def on_train_end(self, trainer: Trainer) -> None:
        if _evaluation_due(trainer):
            trainer.evaluate("valid")
        if trainer.finished:
            trainer.evaluate("test")


class KeepBest(Callback):
    """Saves the best step, protects it from pruning, and records it in `progress.best`. In a tie, the earlier wins."""

    def __init__(
        self, task: Task, progress: Progress, checkpointer: Checkpointer | None, host: Group, more_metrics: list[str]
    ) -> None:
        """`more_metrics` are those that callbacks add to the task's."""
        self.metric = _metric_name(task, more_metrics)
        self.notices: list[str] = []
        if checkpointer is None:
            return
        self.always_protected = set(checkpointer.protect)
        stored, progress.best = progress.best, None
        if stored and self.metric is None:
            checkpointer.protect.add(Path(stored["folder"]))  # An earlier --keep-best's checkpoint is never pruned.
        elif stored and stored["metric"] == self.metric:
            # The run's folder may have been moved, or this may be a branch of the run that holds the best step.
            places = (step_folder(checkpointer.folder.resolve(), stored["step"]), Path(stored["folder"]))
            if folder := on_rank_zero(host, lambda: next((str(place) for place in places if is_step(place)), None)):
                progress.best = stored | {"folder": folder}
                checkpointer.protect.add(Path(folder))
            else:
                self.notices.append(f"warning: the best save so far, of step {stored['step']}, is gone. Starting anew.")

    def on_step_end(self, trainer: Trainer) -> None:
        """Evaluates before the save even when the run is leaving, since the checkpoint records the best step."""
        progress, checkpointer = trainer.progress, trainer.checkpointer
        if not (self.metric and checkpointer and _evaluation_due(trainer)):
            return
        value, best = trainer.evaluate("valid").get(self.metric), progress.best
        sign = -1 if LOWER_IS_BETTER & set(self.metric.partition("/")[0].split("_")) else 1
        if value is None or not math.isfinite(value) or (best and sign * value <= sign * best["value"]):
            return
        checkpointer.wait()  # Only the new best's save may prune the old best, so the save in flight must end first.
        folder = step_folder(checkpointer.folder.resolve(), progress.step)
        progress.best = {"metric": self.metric, "value": value, "step": progress.step, "folder": str(folder)}
        checkpointer.protect = self.always_protected | {folder}
        trainer.save_requested = True


def _metric_name(task: Task, more_metrics: list[str]) -> str | None:
    """The name that --keep-best's metric has in an evaluation's record."""
    if task.keep_best is None:
        return None
    name = task.keep_best.removeprefix("eval_")
    known = (task.evaluation_metric_names() if task.evaluation_sets("valid") else []) + more_metrics
    if name not in known:
        raise UserError(f"--keep-best {task.keep_best} is no metric of this run. Use {', '.join(known)}.")
    return f"eval_{name}"
