"""What follows a run's last step: the task's final work, and --export-to. A rerun repeats any part that a kill cut."""

from pathlib import Path

from megalm.checkpoint.format import amend
from megalm.checkpoint.hf.export import check_destination, check_keeps_base, export
from megalm.checkpoint.hf.publish import check_links, exported_from, link
from megalm.checkpoint.load import open_model
from megalm.checkpoint.recovery import verify_checksums
from megalm.checkpoint.run_folder import step_folder
from megalm.checkpoint.source import ModelSource
from megalm.distributed.host import on_rank_zero
from megalm.distributed.mesh import Group
from megalm.errors import UserError
from megalm.training.finished import mark_finished
from megalm.training.loop import Callback, Trainer
from megalm.training.run import Run


class Export(Callback):
    def __init__(self, run: Run, host: Group) -> None:
        """Refuses, before the first step, folders that the export could not be written to."""
        self.run = run
        self.folder = run.settings.export.folder
        self.links = run.settings.export.links
        on_rank_zero(host, self._check_folders)

    def on_train_end(self, trainer: Trainer) -> None:
        """Exports the run's result. Under --keep-best that is the best step, whose weights the model may keep."""
        if not trainer.finished or self.run.settings.training.skip_train:
            return
        task, host, best = trainer.task, trainer.mesh.host, trainer.progress.best
        config = task.on_train_end(trainer.say)
        if trainer.checkpointer is None:
            return
        last = step_folder(trainer.checkpointer.folder, trainer.progress.step)
        result = Path(best["folder"]) if best else last
        if config:
            on_rank_zero(host, lambda: amend(last, config))
        if best:
            trainer.say(f"best: step {best['step']}, with {best['metric']} {best['value']:.4f}, in {result}")
        if best and best["step"] != trainer.progress.step:
            verify_checksums(source := open_model(str(result)), host)
            if config:
                task.model.load(source, moments=False)
                best_config = task.on_train_end(trainer.say) or config
                on_rank_zero(host, lambda: amend(result, best_config))
        on_rank_zero(host, lambda: self._publish(trainer, open_model(str(result))))

    def _check_folders(self) -> None:
        origin = self.run.origin["folder"] if self.run.origin else None
        if self.folder:
            check_keeps_base(self.folder, self.run.config, "--export-to")
            for source in filter(None, (self.run.settings.saving.save, origin)):
                check_destination(self.folder, Path(source), self._may_replace(self.folder), flag="--export-to")
        if self.links:
            if origin and Path(origin) == self.links.resolve():
                raise UserError(f"{self.links} is this run's input, and would be replaced. Name another folder.")
            check_links(self.links, self._may_replace(self.links))

    def _publish(self, trainer: Trainer, source: ModelSource) -> None:
        if self.folder and exported_from(self.folder).get("identity") != source.identity:
            try:
                export(source, self.folder, overwrite=self._may_replace(self.folder), flag="--export-to")
            except UserError as error:
                advice = f"The model is safe in {source.folder}, and the same command will repeat only the export."
                raise UserError(f"{error} {advice}") from None
            trainer.say(f"exported step {source.step} to {self.folder}")
        if self.folder and self.links:
            check_links(self.links, self._may_replace(self.links))
            link(self.folder, self.links)
            trainer.say(f"the model is in {self.links}")
        mark_finished(self.run, trainer.progress.step, source)

    def _may_replace(self, folder: Path) -> bool:
        return self.run.settings.training.overwrite or exported_from(folder).get("run") == self.run.id
