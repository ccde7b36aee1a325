"""What each rank does with a job: build, load, and run the loop."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from megalm.checkpoint.agreement import on_rank_zero
from megalm.config.flags import flag_values
from megalm.engine.best import Best, kept_metric
from megalm.engine.finish import check_export
from megalm.engine.job import Run
from megalm.engine.loop import Loop
from megalm.engine.model import Model
from megalm.engine.progress import progress_from
from megalm.engine.saving import changed_settings, find_source, open_store
from megalm.engine.stopping import GRACE, Stopper
from megalm.engine.summary import opening_lines
from megalm.engine.task import Task
from megalm.engine.update import Driving, GradientStep
from megalm.engine.weights import warm_start
from megalm.parallel.mesh import Mesh, build_mesh
from megalm.report.reporter import Reporter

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
