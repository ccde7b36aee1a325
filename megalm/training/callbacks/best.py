"""--keep-best: remembers the best evaluated step, and keeps its save from being pruned."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from megalm.checkpoint.run_folder import is_step, step_folder
from megalm.checkpoint.save import Checkpointer
from megalm.distributed.collectives import on_rank_zero
from megalm.distributed.mesh import Group
from megalm.errors import UserError
from megalm.training.callbacks.evaluate import pooled_metrics
from megalm.training.progress import Progress
from megalm.training.run import Run
from megalm.training.task import Driving, Measuring, Task

LOWER_IS_BETTER = ("loss", "perplexity", "kl")


def kept_metric(job: Run, task: Task | Driving) -> str | None:
    """Its name in an evaluation's record."""
    name = getattr(job.settings.run, "keep_best", None)
    if name is None:
        return None
    name = "eval_" + name.removeprefix("eval_")
    known = list(task.measures) if isinstance(task, Driving | Measuring) else []
    if not isinstance(task, Driving):
        sets, ones = task.evaluation("valid"), {key: np.ones(length) for key, length in task.sums.items()}
        sample = pooled_metrics(task, [(part.name, 1.0, ones) for part in sets])
        known[:0] = [key for key, value in sample.items() if isinstance(value, int | float)]
    if name.removeprefix("eval_") not in known:
        raise UserError(f"--keep-best {job.settings.run.keep_best} is no metric of this run. Use {', '.join(known)}.")
    return name


class Best:
    """All ranks hold one, and come to the same verdicts. The record is in `progress`, and so in each checkpoint."""

    def __init__(self, metric: str, progress: Progress, store: Checkpointer, host: Group) -> None:
        self.metric, self.progress, self.store = metric, progress, store
        self.protected, self.notices = set(store.protect), []
        was = progress.best
        if was and was["metric"] == metric:
            # The run's folder may have been moved, or this may be a branch of the run that holds the best step.
            places = (step_folder(store.folder.resolve(), was["step"]), Path(was["folder"]))
            folder = on_rank_zero(host, lambda: next((str(place) for place in places if is_step(place)), None))
            progress.best = was | {"folder": folder} if folder else None
            if not folder:
                self.notices.append(f"warning: the best save so far, of step {was['step']}, is gone. Starting anew.")
        else:
            progress.best = None
        self._protect()

    def consider(self, metrics: dict[str, Any]) -> bool:
        """Whether this step is the new best, and so must be saved. A tie goes to the earlier step."""
        value, was, step = metrics.get(self.metric), self.progress.best, self.progress.step
        sign = -1 if set(self.metric.partition("/")[0].split("_")) & set(LOWER_IS_BETTER) else 1
        if value is None or not math.isfinite(value) or (was and sign * value <= sign * was["value"]):
            return False
        self.store.wait()  # A save in flight must not prune the old best: only the new one's may, once it is durable.
        folder = str(step_folder(self.store.folder.resolve(), step))
        self.progress.best = {"metric": self.metric, "value": value, "step": step, "folder": folder}
        self._protect()
        return True

    def _protect(self) -> None:
        self.store.protect = self.protected | ({Path(self.progress.best["folder"])} if self.progress.best else set())
