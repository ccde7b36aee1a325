"""What a run puts in a checkpoint, and how it finds and reads one again."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megalm.checkpoint.format import optimizer_step_key
from megalm.checkpoint.load import open_model
from megalm.checkpoint.recovery import newest_intact, verify_checksums
from megalm.checkpoint.save import Checkpointer
from megalm.checkpoint.source import ModelSource
from megalm.config.flags import flag_name, flag_values
from megalm.distributed.mesh import Group
from megalm.errors import UserError
from megalm.training.model import Model
from megalm.training.progress import Progress
from megalm.training.run import Run, leave_note
from megalm.training.task import Course

# The settings whose change on a resume is worth a line. The model cannot change, and the data reports its own.
WATCHED = ("run", "optimizer", "scaling", "layout", "masks")


def open_store(job: Run, host: Group) -> Checkpointer | None:
    saving = job.settings.saving
    if not saving.save or job.settings.run.skip_train:
        return None
    protect = [Path(job.origin["folder"])] if job.origin else []
    store = Checkpointer(
        Path(saving.save), host, keep_last=saving.keep_last, keep_every=saving.keep_every, protect=protect
    )
    if host.rank == 0:
        leave_note(job.settings)
    return store


def find_source(job: Run, store: Checkpointer | None, host: Group) -> tuple[ModelSource | None, list[str]]:
    """The weights to start from, with their checksums verified, and what was found on the way."""
    own, notices = newest_intact(store.folder, host, repair=True) if store else (None, [])
    notices = [*(store.notices if store else []), *notices]
    if own and own.state:
        if own.state["run"] != job.run:
            raise UserError(
                f"another run saved in {own.folder.parent} while this one was starting. Use another --save."
            )
        return own, notices
    if job.resume:
        source, more = newest_intact(Path(job.resume), host, repair=False)
        if source is None:
            raise UserError(f"the checkpoint in {job.resume} disappeared while the run was starting.")
        return source, notices + more
    if job.settings.start.init_from:
        source = open_model(job.settings.start.init_from)
        verify_checksums(source, host)
        return source, notices + source.notices
    return None, notices


def save(
    store: Checkpointer, job: Run, model: Model, task: Course, progress: Progress, others: Mapping[str, Model]
) -> None:
    state = {
        "run": job.run,
        "origin": job.origin,
        "progress": asdict(progress),
        "optimizer_step": model.backend.optimizer_step(),
        "data": task.position(progress.samples),
        "dtype": str(model.dtype).removeprefix("torch."),
        "vocabulary": {name: getattr(job.vocabulary, name) for name in ("size", "eod", "fingerprint", "bos")},
        "settings": flag_values(job.settings),
    }
    state |= {optimizer_step_key(name): other.backend.optimizer_step() for name, other in others.items()}
    beside = {name: (other.backend.shards(), other.config) for name, other in others.items()}
    store.save(progress.step, model.backend.shards(), job.config, state, job.vocabulary.files, beside)


def changed_settings(job: Run, state: dict[str, Any]) -> list[str]:
    groups = (getattr(job.settings, group) for group in WATCHED if hasattr(job.settings, group))
    now = {name: value for group in groups for name, value in flag_values(group).items() if name != "overwrite"}
    pairs = {name: (_shown(state["settings"].get(name, value)), _shown(value)) for name, value in now.items()}
    return [f"{flag_name(name)} {old} -> {new}" for name, (old, new) in pairs.items() if old != new]


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(str, value)) or "unset"
    return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
