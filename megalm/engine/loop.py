"""The training loop: steps, with reports, evaluations and saves between them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalm.checkpoint.agreement import on_rank_zero
from megalm.checkpoint.steps import saves_in
from megalm.checkpoint.store import Checkpointer
from megalm.config.schedules import batch_size
from megalm.engine.best import Best
from megalm.engine.finish import finish
from megalm.engine.job import Run
from megalm.engine.model import Model
from megalm.engine.monitor import Monitor
from megalm.engine.profiling import profiling
from megalm.engine.progress import Progress
from megalm.engine.saving import save
from megalm.engine.stopping import Stopper
from megalm.engine.task import Course
from megalm.engine.update import Update
from megalm.errors import UserError
from megalm.report.reporter import Reporter


@dataclass
class Loop:
    job: Run
    model: Model
    task: Course
    update: Update
    progress: Progress
    stopper: Stopper
    store: Checkpointer | None
    reporter: Reporter | None  # On the first rank.
    best: Best | None = None

    def __post_init__(self) -> None:
        self.settings, self.mesh = self.job.settings, self.model.mesh
        self.last_step, _, self.rates = self.job.course(self.progress.step, self.progress.samples)

    def run(self) -> None:
        first_step = self.progress.step
        reason = self._train() if first_step < self.last_step else None
        if reason is None:
            if not (self.best and self.progress.step > first_step):  # Otherwise it came before the last save.
                self._evaluate("valid")
            self._evaluate("test")
        if self.store and self.progress.step == first_step and self._from_elsewhere():
            self._save(self.store)
            self.store.wait()
        if self.store and self.progress.step > first_step:
            self.store.wait()
            self.say(f"saved step {self.progress.step} in {self.store.folder}")
        if reason:
            self.say(f"stopped at step {self.progress.step} of {self.last_step} by {reason}")
            self.stopper.announce(reason, self.progress.step, self.mesh.host)
        elif not self.settings.run.skip_train:
            finish(self.job, self.model, self.task, self.progress, self.store, self.say)

    def _from_elsewhere(self) -> bool:
        """Whether --save has no checkpoint yet, as when --load names another folder's finished run."""
        return bool(on_rank_zero(self.mesh.host, lambda: not saves_in(Path(self.settings.saving.save))))

    def say(self, line: str) -> None:
        if self.reporter:
            self.reporter.say(line)

    def _train(self) -> str | None:
        """Why it stopped, if before the end."""
        settings, progress = self.settings, self.progress
        monitor = Monitor(self.model, self.task, progress)
        with profiling(settings.speed, self.mesh, progress.step, self.say) as profiled:
            while True:
                last = progress.step + 1 == self.last_step
                logged = last or (progress.step + 1) % settings.reports.log_interval == 0
                if self._step(monitor, logged) and logged:
                    self._report(monitor)
                profiled()
                reason = self.stopper.reason(progress.step, bool(self.store and self.store.poll()), self.mesh.host)
                if self.reporter:
                    self.reporter.tick(progress.step)
                self._between_steps(monitor, last, leaving=last or reason is not None)
                if last or reason:
                    return None if last else reason

    def _step(self, monitor: Monitor, timed: bool) -> bool:
        """False if the step's data is passed over."""
        run, progress, stopwatch = self.settings.run, self.progress, self.mesh.stopwatch
        size = batch_size(run, progress.samples)
        progress.step, progress.samples = progress.step + 1, progress.samples + size
        if progress.step in run.iterations_to_skip:
            self.say(f"passing over step {progress.step}")
            return False
        following = batch_size(run, progress.samples) if progress.step < self.last_step else 0
        lr = self.rates.at(progress.scheduled_steps, progress.scheduled_samples)
        stopwatch.running = timed
        with stopwatch.timing("step"):
            end, scale = progress.samples, progress.scale.value if progress.scale else 1.0
            taken = self.update.take(range(end - size, end), range(end, end + following), progress.step, lr, scale)
        stopwatch.running = False
        progress.tokens += taken.tokens
        monitor.add(taken, lr, size)
        if progress.scale:
            monitor.check()  # The next step's scale and rate depend on this one's gradients.
        if not (progress.scale and monitor.overflowed):
            progress.scheduled_steps += 1
            progress.scheduled_samples += size
        return True

    def _report(self, monitor: Monitor) -> None:
        record = monitor.record()
        if self.reporter:
            self.reporter.step(record)

    def _between_steps(self, monitor: Monitor, last: bool, leaving: bool) -> None:
        step, interval = self.progress.step, self.settings.saving.save_interval
        evaluating, saving = (
            step % self.settings.run.eval_interval == 0 and not last,
            bool(interval and step % interval == 0),
        )
        if not (evaluating or saving or leaving):
            return
        monitor.check()  # A run that has gone wrong ends here, before it can save over good state.
        if last and self.progress.skipped == step:
            raise UserError(
                f"all {step} steps were skipped, since no gradient was finite. Lower --initial-loss-scale or --lr."
            )
        if self.best and (evaluating or last):  # The save must know whether it is the best.
            saving, evaluating = self.best.consider(self._evaluate("valid")) or saving, False
        if evaluating and not leaving:  # First, since a resume starts after this step and would not make up for it.
            self._evaluate("valid")
        if self.store and (saving or leaving):
            self._save(self.store)
        if evaluating and leaving:  # The save comes first here: time may be short.
            self._evaluate("valid")
        monitor.start_clock()

    def _save(self, store: Checkpointer) -> None:
        save(store, self.job, self.model, self.task, self.progress, self.update.others)

    def _evaluate(self, split: str) -> dict[str, Any]:
        metrics = self.update.evaluate(split, self.progress.step)
        if metrics and self.reporter:
            self.reporter.evaluation({"step": self.progress.step, **metrics})
        return metrics
