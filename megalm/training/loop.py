"""The training loop. Everything between the steps is a callback."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from megalm.checkpoint.save import Checkpointer
from megalm.errors import ResumableError, UserError
from megalm.training.monitor import Monitor
from megalm.training.objective import Metrics
from megalm.training.progress import Progress, batch_size
from megalm.training.start import State
from megalm.training.task import Split, Task

METRIC_PREFIXES = {"valid": "eval", "test": "test"}


class Callback:
    """Hooks between steps. Every rank has its own instance, and the trainer calls each hook on all ranks, in order."""

    evaluation_metric_names: Sequence[str] = ()  # Those of `evaluation_metrics` that --keep-best may choose.

    def on_train_start(self, trainer: "Trainer") -> None:
        """The model has its weights. This is called even if no step is left to take."""

    def on_step_start(self, trainer: "Trainer") -> None:
        """`trainer.progress` already counts the step. This is not called for a step in --iterations-to-skip."""

    def step_metrics(self, trainer: "Trainer", so_far: Metrics) -> Metrics:
        """More metrics for a logged step."""
        return {}

    def evaluation_metrics(self, trainer: "Trainer", so_far: Metrics) -> Metrics:
        """More metrics for an evaluation on the validation split, without `eval_` in their names."""
        return {}

    def on_log(self, trainer: "Trainer", metrics: Metrics) -> None:
        """A step's metrics, every --log-interval steps and at the last step."""

    def stop_reason(self, trainer: "Trainer") -> str | None:
        """Asked after each step. A reason makes the run save and leave. All ranks must give the same answer."""
        return None

    def on_step_end(self, trainer: "Trainer") -> None:
        """The device may still be busy with the step. Wrap slow work in `trainer.paused()`, which waits for it."""

    def on_evaluate(self, trainer: "Trainer", metrics: Metrics) -> None:
        """An evaluation's metrics, whose names start with `eval_` or `test_`."""

    def on_message(self, line: str) -> None:
        """A line for the log, from `trainer.say`. Some lines come on rank 0 only."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """The run has finished or, if `trainer.stop_reason` is set, stopped early."""

    def on_failure(self, trainer: "Trainer") -> str | None:
        """A ResumableError is ending the run. A sentence that this returns is added to the error's message."""
        return None

    def close(self) -> None:
        """Releases resources. This is called after an error too."""


class Trainer:
    """The training loop. Every rank has a trainer, and all ranks call its methods together."""

    def __init__(
        self,
        task: Task,
        progress: Progress,
        checkpointer: Checkpointer | None,
        callbacks: Sequence[Callback],
        state: State | None = None,
    ) -> None:
        """`state` is that of the checkpoint that the run resumes from."""
        self.task = task
        self.run = task.run
        self.mesh = task.model.mesh
        self.progress = progress
        self.checkpointer = checkpointer
        self.callbacks = callbacks
        self.first_step = progress.step  # The number of steps that earlier starts of the run took.
        self.schedule = self.run.schedule(progress.step, progress.samples)
        self.monitor = Monitor(task, progress, state.get("monitor") if state else None, self.say)
        self.stop_reason: str | None = None  # Why the run leaves before its last step.
        self.save_requested = False  # A callback sets this to have the current step saved.
        self._evaluations: dict[Split, Metrics] = {}  # The current step's evaluations, by split.

    @property
    def finished(self) -> bool:
        return self.progress.step >= self.schedule.last_step

    @property
    def leaving(self) -> bool:
        """Whether no further step will be taken."""
        return self.finished or self.stop_reason is not None

    @property
    def logged(self) -> bool:
        """Whether the current step's metrics are logged, for which all ranks wait for each other."""
        return self.finished or self.progress.step % self.run.settings.reports.log_interval == 0

    def fit(self) -> None:
        try:
            self._fit()
        except ResumableError as error:
            sentences = [callback.on_failure(self) for callback in self.callbacks]
            raise UserError(" ".join([str(error), *filter(None, sentences)])) from None

    def _fit(self) -> None:
        if not self.finished:
            self.monitor.start()
            self.task.prefetch(self._next_samples())
        for callback in self.callbacks:
            callback.on_train_start(self)
        self.monitor.restart_clock()
        while not self.leaving:
            self._step()
            reasons = [callback.stop_reason(self) for callback in self.callbacks]
            self.stop_reason = None if self.finished else next(filter(None, reasons), None)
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
                for callback in self.callbacks if split == "valid" else ():
                    results |= callback.evaluation_metrics(self, results)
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
        """Takes one step. The host waits for the device only on a logged step, or under fp16."""
        settings, progress, stopwatch = self.run.settings, self.progress, self.mesh.stopwatch
        self.save_requested = False
        self._evaluations.clear()
        samples = range(progress.samples, progress.samples + batch_size(settings.training, progress.samples))
        progress.step += 1
        progress.samples = samples.stop
        if progress.step in settings.training.iterations_to_skip:
            self.say(f"passing over step {progress.step}")
            return

        lr = self.schedule.lr.at(progress.scheduled_steps, progress.scheduled_samples)
        loss_scale = progress.scale.value if progress.scale else 1.0
        for callback in self.callbacks:
            callback.on_step_start(self)
        stopwatch.running = self.logged
        try:
            with stopwatch.timing("step"):
                output = self.task.train_step(samples, self._next_samples(), progress.step, lr, loss_scale)
        except ResumableError:
            progress.step -= 1
            progress.samples = samples.start
            raise
        finally:
            stopwatch.running = False

        progress.tokens += output.tokens
        self.monitor.add(output, lr, len(samples))
        if progress.scale:
            self.monitor.check()  # The next step's loss scale and learning rate depend on whether this overflowed.
        if not (progress.scale and self.monitor.overflowed):
            progress.scheduled_steps += 1
            progress.scheduled_samples += len(samples)
        if self.logged:
            metrics = self.monitor.interval_metrics()
            for callback in self.callbacks:
                metrics |= callback.step_metrics(self, metrics)
            for callback in self.callbacks:
                callback.on_log(self, metrics)

    def _next_samples(self) -> range:
        """The samples of the next step that is not passed over. Empty if there is none."""
        flags, start = self.run.settings.training, self.progress.samples
        for step in range(self.progress.step + 1, self.schedule.last_step + 1):
            stop = start + batch_size(flags, start)
            if step not in flags.iterations_to_skip:
                return range(start, stop)
            start = stop
        return range(0)

    def _check(self) -> None:
        self.monitor.check()
        step = self.progress.step
        if self.finished and self.first_step < step == self.progress.skipped:
            raise UserError(
                f"all {step} steps were skipped, since no gradient was finite. Lower --initial-loss-scale or --lr."
            )
