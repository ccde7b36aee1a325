"""The training loop, and the assembly of a run on each rank. Everything between the steps is a callback."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta

import torch

from megalm.checkpoint.save import Checkpointer
from megalm.checkpoint.source import ModelSource
from megalm.distributed.mesh import Mesh, build_mesh
from megalm.errors import UserError
from megalm.training.callbacks import Callback
from megalm.training.callbacks.best import KeepBest
from megalm.training.callbacks.checkpoint import Checkpoint, changed_settings, find_source, open_checkpointer
from megalm.training.callbacks.evaluate import Evaluate
from megalm.training.callbacks.export import Export
from megalm.training.callbacks.log import Log
from megalm.training.callbacks.profile import Profile
from megalm.training.callbacks.stop import GRACE, Stop
from megalm.training.model import Model, warm_start
from megalm.training.monitor import Monitor
from megalm.training.objective import Metrics
from megalm.training.progress import Progress, batch_size, progress_from
from megalm.training.run import Run
from megalm.training.task import Split, Task

METRIC_PREFIXES = {"valid": "eval", "test": "test"}


class Trainer:
    """Every rank has one, and all ranks call its methods together."""

    def __init__(
        self, task: Task, progress: Progress, checkpointer: Checkpointer | None, callbacks: Sequence[Callback]
    ) -> None:
        self.task = task
        self.run = task.run
        self.mesh = task.model.mesh
        self.progress = progress
        self.checkpointer = checkpointer
        self.callbacks = callbacks
        self.first_step = progress.step  # Earlier starts of the run took so many steps.
        self.schedule = self.run.schedule(progress.step, progress.samples)
        self.monitor = Monitor(task, progress)
        self.stop_reason: str | None = None  # Why the run leaves before its last step.
        self.save_requested = False  # A callback sets this to have the current step saved.
        self._evaluations: dict[Split, Metrics] = {}  # Of the current step.

    @property
    def finished(self) -> bool:
        return self.progress.step >= self.schedule.last_step

    @property
    def leaving(self) -> bool:
        """Whether no further step will be taken."""
        return self.finished or self.stop_reason is not None

    def fit(self) -> None:
        for callback in self.callbacks:
            callback.on_train_start(self)
        if not self.finished:
            self.monitor.start()
        while not self.leaving:
            self._step()
            self._decide_to_stop()
            for callback in self.callbacks:
                callback.on_step_end(self)
        self._check()
        for callback in self.callbacks:
            callback.on_train_end(self)

    def evaluate(self, split: Split) -> Metrics:
        """Evaluates and reports the current step, once however often it is called."""
        if split not in self._evaluations:
            with self.paused():
                results = self.task.evaluate(split, self.progress.step)
                self._evaluations[split] = {f"{METRIC_PREFIXES[split]}_{name}": results[name] for name in results}
                for callback in self.callbacks if results else ():
                    callback.on_evaluate(self, {"step": self.progress.step, **self._evaluations[split]})
        return self._evaluations[split]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Wraps work between steps. A diverged run ends before that work, and the work is not timed as a step."""
        self._check()
        yield
        self.monitor.restart_clock()

    def say(self, line: str) -> None:
        for callback in self.callbacks:
            callback.on_message(line)

    def _step(self) -> None:
        """The host waits for the device only on a logged step, or under fp16."""
        settings, progress, stopwatch = self.run.settings, self.progress, self.mesh.stopwatch
        self.save_requested = False
        self._evaluations.clear()
        samples = range(progress.samples, progress.samples + batch_size(settings.training, progress.samples))
        progress.step += 1
        progress.samples = samples.stop
        if progress.step in settings.training.iterations_to_skip:
            self.say(f"passing over step {progress.step}")
            return

        next_size = 0 if self.finished else batch_size(settings.training, samples.stop)
        lr = self.schedule.lr.at(progress.scheduled_steps, progress.scheduled_samples)
        loss_scale = progress.scale.value if progress.scale else 1.0
        logged = self.finished or progress.step % settings.reports.log_interval == 0
        stopwatch.running = logged
        with stopwatch.timing("step"):
            next_samples = range(samples.stop, samples.stop + next_size)
            output = self.task.train_step(samples, next_samples, progress.step, lr, loss_scale)
        stopwatch.running = False

        progress.tokens += output.tokens
        self.monitor.add(output, lr, len(samples))
        if progress.scale:
            self.monitor.check()  # The next step's loss scale and learning rate depend on whether this overflowed.
        if not (progress.scale and self.monitor.overflowed):
            progress.scheduled_steps += 1
            progress.scheduled_samples += len(samples)
        if logged:
            metrics = self.monitor.interval_metrics()
            for callback in self.callbacks:
                callback.on_log(self, metrics)

    def _decide_to_stop(self) -> None:
        reasons = [callback.stop_reason(self) for callback in self.callbacks]
        self.stop_reason = None if self.finished else next(filter(None, reasons), None)

    def _check(self) -> None:
        self.monitor.check()
        step = self.progress.step
        if self.finished and self.first_step < step == self.progress.skipped:
            raise UserError(
                f"all {step} steps were skipped, since no gradient was finite. Lower --initial-loss-scale or --lr."
            )


def mesh_for(run: Run, device: torch.device) -> Mesh:
    timeout = timedelta(minutes=run.settings.layout.distributed_timeout_minutes) + GRACE
    return build_mesh(run.layout, device, run.config.num_query_groups, timeout)


def train(device: torch.device, run: Run, task_class: type[Task], callbacks: Sequence[Callback] = ()) -> None:
    """One rank's whole run. The given callbacks come after a step's evaluation and before its save."""
    with ExitStack() as stack:
        stop = stack.enter_context(closing(Stop(run.settings.saving)))  # First: a signal may come during start-up.
        mesh = mesh_for(run, device)
        export = Export(run, mesh.host)
        checkpointer = open_checkpointer(run, mesh.host)
        if checkpointer:
            stack.enter_context(closing(checkpointer))
        source, notices = find_source(run, checkpointer, mesh.host)
        state = source.state if source and run.resume else None
        progress = progress_from(state["progress"] if state else None, run.settings)
        task = task_class(run, state)
        keep_best = KeepBest(task, progress, checkpointer, mesh.host)

        model = Model(run.config, run.settings, mesh)
        notices += keep_best.notices + _load_start(model, run, source)
        task.setup(model, source if state else None)
        stack.enter_context(closing(task))
        if checkpointer:
            trained = (model, *task.other_models.values())
            checkpointer.prepare(shard for each in trained for shard in each.backend.shards())

        ordered = [Log(notices), Profile(), Evaluate(), keep_best, *callbacks, Checkpoint()]
        for callback in ordered:
            stack.enter_context(closing(callback))
        Trainer(task, progress, checkpointer, [*ordered, stop, export]).fit()


def _load_start(model: Model, run: Run, source: ModelSource | None) -> list[str]:
    """Gives the model its first weights and optimizer state, and returns lines for the log."""
    if source is None:
        model.initialise()
        return []
    if run.resume and source.state:
        model.load(source, moments=True)
        changes = changed_settings(run, source.state)
        return [f"resuming from {source.folder}", *([f"changed since then: {', '.join(changes)}"] if changes else [])]
    notices = []
    if run.settings.start.init_optimizer:
        model.load(source, moments=True)
    else:
        notices = warm_start(model, source, run.vocabulary.added)
    return [*notices, f"weights from {run.settings.start.init_from}"]
