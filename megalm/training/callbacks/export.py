"""What follows a run's last step. Each part may be done again, so a run that is killed here only needs a rerun."""

from collections.abc import Callable
from pathlib import Path

from megalm.checkpoint.format import amend
from megalm.checkpoint.hf.export import check_destination, export
from megalm.checkpoint.hf.publish import check_links, exported_from, link
from megalm.checkpoint.load import open_model
from megalm.checkpoint.recovery import verify_checksums
from megalm.checkpoint.run_folder import step_folder
from megalm.checkpoint.save import Checkpointer
from megalm.checkpoint.source import ModelSource
from megalm.config.settings import export_folder
from megalm.distributed.collectives import on_rank_zero
from megalm.errors import UserError
from megalm.training.finished import mark_finished
from megalm.training.model import Model
from megalm.training.progress import Progress
from megalm.training.run import Run
from megalm.training.task import Course, Finishing


def check_export(job: Run) -> None:
    """Before the first step, so that a run does not end on a folder that it cannot use."""
    out = export_folder(job.settings)
    if out is None:
        return
    try:
        for source in (job.settings.saving.save, *([job.origin["folder"]] if job.origin else [])):
            check_destination(out, Path(source), _may_replace(job, out))
    except UserError as error:
        raise _ours(error) from None
    if links := export_folder(job.settings, "export_links"):
        if job.origin and Path(job.origin["folder"]) == links.resolve():
            raise UserError(f"the model in {links} is this run's input, and would be replaced. Name another folder.")
        check_links(links, _may_replace(job, links))


def finish(
    job: Run, model: Model, task: Course, progress: Progress, store: Checkpointer | None, say: Callable[[str], None]
) -> None:
    """All ranks must call this together. `model` may be left with the best step's weights."""
    host, best = model.mesh.host, progress.best
    config = task.finish(model, say) if isinstance(task, Finishing) else None
    if store is None:
        return
    last = step_folder(store.folder, progress.step)
    result = Path(best["folder"]) if best else last
    if config:
        on_rank_zero(host, lambda: amend(last, config))
    if best:
        say(f"best: step {best['step']}, with {best['metric']} {best['value']:.4f}, in {result}")
    if best and best["step"] != progress.step:
        verify_checksums(source := open_model(str(result)), host)
        if isinstance(task, Finishing):
            model.load(source, moments=False)
            of_best = task.finish(model, say)
            on_rank_zero(host, lambda: amend(result, of_best))
    on_rank_zero(host, lambda: _publish(job, open_model(str(result)), progress.step, say))


def _publish(job: Run, source: ModelSource, last_step: int, say: Callable[[str], None]) -> None:
    out = export_folder(job.settings)
    if out and exported_from(out).get("identity") != source.identity:
        try:
            export(source, out, overwrite=_may_replace(job, out))
        except UserError as error:
            raise UserError(f"{_ours(error)} The model is safe in {source.folder}.") from None
        say(f"exported step {source.step} to {out}")
    if out and (links := export_folder(job.settings, "export_links")):
        check_links(links, _may_replace(job, links))
        link(out, links)
        say(f"the model is in {links}")
    mark_finished(job, last_step, source)


def _may_replace(job: Run, out: Path) -> bool:
    return job.settings.run.overwrite or exported_from(out).get("run") == job.run


def _ours(error: UserError) -> UserError:
    return UserError(str(error).replace("--to-hf", "--export-to"))
