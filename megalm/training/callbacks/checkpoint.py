"""When a run saves, what its checkpoints hold, and how it finds the one to start from."""

from dataclasses import asdict
from pathlib import Path

from megalm.checkpoint.format import optimizer_step_key
from megalm.checkpoint.load import open_model
from megalm.checkpoint.recovery import newest_intact, verify_checksums
from megalm.checkpoint.run_folder import saves_in
from megalm.checkpoint.save import Checkpointer
from megalm.checkpoint.source import ModelSource
from megalm.config.data import MaskFlags
from megalm.config.flags import flag_name, flag_values, shown_value
from megalm.config.settings import NextTokenFlags
from megalm.distributed.host import on_rank_zero
from megalm.distributed.mesh import Group
from megalm.errors import UserError
from megalm.training.loop import Callback, Trainer
from megalm.training.run import Run
from megalm.training.start import State


class Checkpoint(Callback):
    """Saves every --save-interval steps, when another callback requests it, and when the run leaves."""

    def __init__(self) -> None:
        self.saved_step = 0  # The last step that this start of the run has begun to save.

    def on_step_end(self, trainer: Trainer) -> None:
        interval = trainer.run.settings.saving.save_interval
        due = trainer.leaving or trainer.save_requested or (interval and trainer.progress.step % interval == 0)
        if due and trainer.checkpointer:
            _save(trainer, trainer.checkpointer)
            self.saved_step = trainer.progress.step

    def on_failure(self, trainer: Trainer) -> str | None:
        checkpointer, step = trainer.checkpointer, trainer.progress.step
        if checkpointer is None or step == trainer.first_step:
            return None
        if step > self.saved_step:
            _save(trainer, checkpointer)
        checkpointer.wait()
        return f"Step {step} is saved in {checkpointer.folder}, and the same command goes on from it."

    def on_train_end(self, trainer: Trainer) -> None:
        checkpointer, step = trainer.checkpointer, trainer.progress.step
        if checkpointer is None:
            return
        if step > trainer.first_step:
            checkpointer.wait()
            trainer.say(f"saved step {step} in {checkpointer.folder}")
        elif on_rank_zero(trainer.mesh.host, lambda: not saves_in(checkpointer.folder)):
            _save(trainer, checkpointer)  # --load named a finished run in another folder.
            checkpointer.wait()


def _save(trainer: Trainer, checkpointer: Checkpointer) -> None:
    run, task, progress = trainer.run, trainer.task, trainer.progress
    with trainer.paused():
        state = {
            "run": run.id,
            "task": run.task,
            "origin": run.origin,
            "reference": asdict(run.reference) if run.reference else None,
            "progress": asdict(progress),
            "optimizer_step": task.model.backend.optimizer_step(),
            "data": task.position(progress.samples),
            "dtype": str(task.model.dtype).removeprefix("torch."),
            "vocabulary": {name: vars(run.vocabulary)[name] for name in ("size", "eod", "fingerprint", "bos")},
            "settings": flag_values(run.settings),
            "automatic": run.automatic,
            "monitor": trainer.monitor.stored(),
        }
        state |= {optimizer_step_key(name): model.backend.optimizer_step() for name, model in task.other_models.items()}
        others = {name: (model.stored_shards(), model.config) for name, model in task.other_models.items()}
        checkpointer.save(progress.step, task.model.stored_shards(), run.config, state, run.vocabulary.files, others)


def open_checkpointer(run: Run, host: Group) -> Checkpointer | None:
    flags = run.settings.saving
    if not flags.save or run.settings.training.skip_train:
        return None
    folder, protect = Path(flags.save), [Path(run.origin["folder"])] if run.origin else []
    return Checkpointer(folder, host, keep_last=flags.keep_last, keep_every=flags.keep_every, protect=protect)


def find_source(run: Run, checkpointer: Checkpointer | None, host: Group) -> tuple[ModelSource | None, list[str]]:
    """The weights to start from, with their checksums verified, and notices about damaged checkpoints."""
    notices = []
    if checkpointer:
        own, repairs = newest_intact(checkpointer.folder, host, repair=True)
        notices = [*checkpointer.notices, *repairs]
        if own and own.state:
            if own.state["run"] != run.id:
                raise UserError(f"another run saved in {checkpointer.folder} as this one started. Use another --save.")
            return own, notices
    if run.resume:
        source, damage = newest_intact(Path(run.resume), host, repair=False)
        if source is None:
            raise UserError(f"the checkpoint in {run.resume} disappeared while the run was starting.")
        return source, notices + damage
    if run.settings.start.init_from:
        source = open_model(run.settings.start.init_from, lora_base=run.settings.start.lora_base)
        verify_checksums(source, host)
        return source, notices + source.notices
    return None, notices


def changed_settings(run: Run, state: State) -> list[str]:
    """The flags that differ from the checkpoint's. The model cannot change, and the task reports changed data."""
    settings = run.settings
    groups = (settings.training, settings.optimizer, settings.balancing, settings.scaling, settings.layout)
    watched = {name for group in (*groups, MaskFlags(), NextTokenFlags()) for name in flag_values(group)} - {
        "overwrite"
    }
    now = {name: value for name, value in flag_values(settings).items() if name in watched}
    stored = now | state["settings"]
    pairs = {name: (shown_value(name, stored[name]), shown_value(name, now[name])) for name in now}
    return [f"{flag_name(name)} {old} -> {new}" for name, (old, new) in pairs.items() if old != new]
