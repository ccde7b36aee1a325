"""Assembles a run on each rank: its mesh, model, task and callbacks, and the loop that drives them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path
from pkgutil import resolve_name

import torch

from megalm.checkpoint.run_folder import DISK_FULL, how_to_go_on
from megalm.checkpoint.source import ModelSource
from megalm.distributed.host import on_all_ranks
from megalm.distributed.mesh import Mesh, build_mesh, host_group
from megalm.distributed.warm_up import warm_up
from megalm.errors import UserError
from megalm.metrics.streams import survive_lost_output
from megalm.training.callbacks.checkpoint import Checkpoint, changed_settings, find_source, open_checkpointer
from megalm.training.callbacks.evaluate import Evaluate, KeepBest
from megalm.training.callbacks.export import Export
from megalm.training.callbacks.garbage import CollectGarbage
from megalm.training.callbacks.layer_norms import LogLayerNorms
from megalm.training.callbacks.log import Log
from megalm.training.callbacks.profile import Profile
from megalm.training.callbacks.stop import GRACE, Stop
from megalm.training.finished import finished_message, result_is_intact
from megalm.training.loop import Callback, Trainer
from megalm.training.model import Model, warm_start
from megalm.training.ownership import write_start_note
from megalm.training.progress import progress_from
from megalm.training.run import Run
from megalm.training.stored_config import write_config
from megalm.training.task import Task


def mesh_for(run: Run, device: torch.device) -> Mesh:
    mesh = build_mesh(run.layout, device, run.config.num_query_groups, _timeout(run))
    if device.type == "cuda" and run.layout.world > 1:
        warm_up_for(run, mesh)
    return mesh


def warm_up_for(run: Run, mesh: Mesh) -> None:
    circular = len(run.settings.layout.pipeline_layers) > run.layout.pp
    muon = run.settings.optimizer.optimizer == "muon"
    counts_load = bool(run.config.num_experts) and run.settings.balancing.balances_global_batch
    moves_rollouts = run.task == "grpo"
    warm_up(
        mesh, tied=run.config.tied, circular=circular, muon=muon, counts_load=counts_load, moves_rollouts=moves_rollouts
    )


def _timeout(run: Run) -> timedelta:
    return timedelta(minutes=run.settings.layout.distributed_timeout_minutes) + GRACE


def train(device: torch.device, run: Run, task_class: type[Task], callbacks: Sequence[Callback] = ()) -> None:
    """One rank's whole run. The given callbacks come after a step's evaluation and before its save."""
    survive_lost_output()
    with _advice_on_a_full_disk(run), ExitStack() as stack:
        # Created first, because a signal may come during start-up.
        stop = stack.enter_context(closing(Stop(run.settings.saving)))
        mesh = mesh_for(run, device)
        export = Export(run, mesh.host)
        checkpointer = open_checkpointer(run, mesh.host)
        if checkpointer:
            stack.enter_context(closing(checkpointer))
            if mesh.world.rank == 0:
                write_start_note(run, checkpointer.folder)
        source, notices = find_source(run, checkpointer, mesh.host)
        added = [resolve_name(name)(run, mesh, *arguments) for name, arguments in run.callbacks]
        state = source.state if source and run.resume else None
        progress = progress_from(state["progress"] if state else None, run.settings)
        task = task_class(run, state)
        more_metrics = [name for callback in added for name in callback.evaluation_metric_names]
        keep_best = KeepBest(task, progress, checkpointer, mesh.host, more_metrics)

        model = Model(run.config, run.settings, mesh)
        notices += keep_best.notices + _load_start(model, run, source)
        task.setup(model, source if state else None)
        stack.enter_context(closing(task))
        if checkpointer:
            trained = (model, *task.other_models.values())
            checkpointer.prepare(shard for each in trained for shard in each.stored_shards())

        if checkpointer and mesh.world.rank == 0:
            notices += write_config(run, checkpointer.folder)
        log = Log(task, progress, state, notices) if mesh.world.rank == 0 else Callback()
        layer_norms = [LogLayerNorms()] if run.settings.reports.log_layer_norms else []
        ordered = [
            log,
            CollectGarbage(),
            Profile(),
            *layer_norms,
            Evaluate(),
            keep_best,
            *added,
            *callbacks,
            Checkpoint(),
        ]
        for callback in ordered:
            stack.enter_context(closing(callback))
        Trainer(task, progress, checkpointer, [*ordered, stop, export], state).fit()


def train_unless_intact(device: torch.device, run: Run, task_class: type[Task]) -> None:
    """Trains again unless the finished run's last checkpoint is intact. A launcher's ranks verify it together."""
    host = host_group(run.layout.world, _timeout(run))
    if not all(on_all_ranks(host, lambda: result_is_intact(run, host.rank, host.size))):
        train(device, run, task_class)
    elif host.rank == 0:
        print(finished_message(run.step))


@contextmanager
def _advice_on_a_full_disk(run: Run) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL or not run.settings.saving.save:
            raise
        advice = how_to_go_on(Path(run.settings.saving.save), error)
        raise UserError(f"cannot write {error.filename or 'a file of the run'}: {error.strerror}. {advice}") from None


def _load_start(model: Model, run: Run, source: ModelSource | None) -> list[str]:
    """Gives the model its first weights and optimizer state, and returns lines for the log."""
    if source is None:
        model.initialise()
        return []
    if run.resume and source.state:
        model.load(source, moments=True)
        changes = changed_settings(run, source.state)
        return [f"resuming from {source.folder}", *([f"changed since then: {', '.join(changes)}"] if changes else [])]
    origin = f"weights from {run.settings.start.init_from}"
    if run.settings.start.init_optimizer:
        model.load(source, moments=True)
        return [origin]
    return [*warm_start(model, source, run.vocabulary.added), origin]
