"""The training loop: steps, with reports, evaluations and saves between them."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from megalm.checkpoint.run_folder import saves_in
from megalm.checkpoint.save import Checkpointer
from megalm.config.flags import flag_values
from megalm.distributed.collectives import on_rank_zero
from megalm.distributed.mesh import Mesh, build_mesh
from megalm.errors import UserError
from megalm.metrics.reporter import Reporter
from megalm.training.callbacks.best import Best, kept_metric
from megalm.training.callbacks.checkpoint import changed_settings, find_source, open_store, save
from megalm.training.callbacks.evaluate import evaluate
from megalm.training.callbacks.export import check_export, finish
from megalm.training.callbacks.log import Monitor, opening_lines
from megalm.training.callbacks.profile import profiling
from megalm.training.callbacks.stop import GRACE, Stopper
from megalm.training.loader import Loader
from megalm.training.model import Model, warm_start
from megalm.training.progress import Progress, batch_size, progress_from
from megalm.training.run import Run
from megalm.training.step import train_step
from megalm.training.task import Course, Driving, Measuring, StepOutput, Task, Update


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


MakeTask = Callable[[Run, dict[str, Any] | None], Task | Driving]  # It gets the checkpoint's state, on a resume.


def mesh_for(job: Run, device: torch.device) -> Mesh:
    timeout = timedelta(minutes=job.settings.layout.distributed_timeout_minutes) + GRACE
    return build_mesh(job.layout, device, job.config.num_query_groups, timeout)


def train(device: torch.device, job: Run, make_task: MakeTask) -> None:
    settings, stopper = job.settings, Stopper(job.settings.saving)
    with ExitStack() as stack:
        stack.enter_context(stopper.listening())
        mesh = mesh_for(job, device)
        on_rank_zero(mesh.host, lambda: check_export(job))
        store = open_store(job, mesh.host)
        if store:
            stack.enter_context(closing(store))
        source, notices = find_source(job, store, mesh.host)
        state = source.state if source and job.resume else None
        progress, task = progress_from(state and state["progress"], settings), make_task(job, state)
        metric = kept_metric(job, task)
        best = Best(metric, progress, store, mesh.host) if metric and store else None
        if best:
            notices += best.notices
        elif store and progress.best:
            store.protect.add(Path(progress.best["folder"]))  # It no longer counts, but is not ours to delete.
            progress.best = None

        model = Model(job.config, settings, mesh)
        if source:
            if state or settings.start.init_optimizer:
                model.load(source, moments=True)
            else:
                notices += warm_start(model, source, job.vocabulary.added)
            notices.append(f"resuming from {source.folder}" if state else f"weights from {settings.start.init_from}")
        else:
            model.initialise()
        if state and (changes := changed_settings(job, state)):
            notices.append(f"changed since then: {', '.join(changes)}")
        resumed = source if state else None
        update = task.update(model, resumed) if isinstance(task, Driving) else GradientStep(model, task)
        stack.enter_context(closing(update))
        if store:
            store.prepare(piece for held in (model, *update.others.values()) for piece in held.backend.shards())

        last_step, last_sample, _ = job.course(progress.step, progress.samples)
        reporter = None
        if mesh.world.rank == 0:
            reporter = Reporter(
                settings.reports, progress.step, last_step, job.replaces_reports, job.run, flag_values(settings)
            )
            stack.enter_context(closing(reporter))
            if progress.step >= last_step and not settings.run.skip_train:
                notices.append(f"the run is finished at step {progress.step}; to go on, make it longer")
            lines = opening_lines(job, model, last_step, task.packed)
            for line in (*job.notices, *lines, *task.describe(last_sample), *notices):
                reporter.say(line)
        Loop(job, model, task, update, progress, stopper, store, reporter, best).run()


class GradientStep:
    def __init__(self, model: Model, task: Task) -> None:
        self.model, self.task, self.loader = model, task, Loader(model, task, task.step)
        self.others: Mapping[str, Model] = {}

    def take(self, samples: range, following: range, step: int, lr: float, loss_scale: float) -> StepOutput:
        start = time.perf_counter()
        load = self.loader.load(samples, following)
        waited = time.perf_counter() - start
        outcome = train_step(self.model, self.task, load.batches, load.totals, step, lr, loss_scale)
        return StepOutput(outcome, load.tokens, load.flops, waited)

    def evaluate(self, split: str, step: int) -> dict[str, Any]:
        metrics = evaluate(self.model, self.task, split)
        if metrics and split == "valid" and isinstance(self.task, Measuring):
            metrics |= {f"eval_{name}": value for name, value in self.task.measure(self.model, step).items()}
        return metrics

    def close(self) -> None:
        self.loader.close()
