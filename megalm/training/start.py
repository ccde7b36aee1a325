"""Where a run starts: its own newest checkpoint in --save outranks --load, which outranks --init-from."""

import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalm.checkpoint.load import open_model
from megalm.checkpoint.run_folder import is_step, peek
from megalm.checkpoint.source import ModelSource
from megalm.config.settings import Settings
from megalm.errors import UserError
from megalm.models.config import ModelConfig

Origin = dict[str, Any] | None  # What a run was started from; None is fresh weights.


@dataclass(frozen=True)
class Start:
    source: ModelSource | None  # Of the weights.
    architecture: ModelConfig | None  # What the model's flags are applied to.
    resume: str | None  # The folder to go on from: the newest whole save in it may be older than `source`.
    run: str
    origin: Origin
    notices: tuple[str, ...] = ()

    @property
    def state(self) -> dict[str, Any] | None:
        return self.source.state if self.source and self.resume else None


def find_start(settings: Settings) -> Start:
    """Reads metadata only, and changes nothing."""
    start, save, load = settings.start, settings.saving.save, settings.saving.load
    if save and (Path(save).is_file() or is_step(Path(save))):
        raise UserError(f"--save {save} must be a run's folder, not a file or one step's. Name another folder.")
    own = peek(Path(save)) if save else None
    in_place = bool(save and load and Path(save).resolve() == Path(load).resolve())
    name = load if load and not in_place else start.init_from
    architecture = open_model(start.model_config, weights=False).config if start.model_config else None
    if own and own.state:
        _check_same_run(own.state, name, in_place, save)
        outranked = load and not in_place and Path(load).resolve().parent == Path(save or "").resolve()
        note = f"note: --load {load} is outranked by step {own.step} in --save. To go back, give a new --save."
        notices = (note,) if outranked and Path(load or "").resolve() != own.folder.resolve() else ()
        return Start(own, architecture or own.config, save, own.state["run"], own.state["origin"], notices)
    if name is None:
        return Start(None, architecture, None, uuid.uuid4().hex, None)
    resume = name if name == load and not in_place else None
    source = peek(Path(name)) if resume else open_model(name)
    if source is None:
        raise UserError(
            f"--load {load} holds no megalm checkpoint. Check the path; for Hugging Face weights use --init-from; "
            "to start afresh when there is none yet, give the same folder as --save."
        )
    return Start(source, architecture or source.config, resume, uuid.uuid4().hex, _origin(name, source))


def _place(name: str) -> str:
    return os.path.realpath(name) if os.path.exists(name) or os.path.isabs(name) else name


def _origin(name: str, source: ModelSource) -> dict[str, Any]:
    parent = source.state["run"] if source.state else None
    return {
        "name": name,
        "place": _place(name),
        "identity": source.identity,
        "run": parent,
        "folder": str(source.folder.resolve()),
    }


def _check_same_run(state: dict[str, Any], name: str | None, in_place: bool, save: str | None) -> None:
    was: Origin = state["origin"]
    if name is None:
        same = was is None or in_place
    else:
        try:
            now = _origin(name, open_model(name))
        except UserError:
            if was and name == was["name"]:
                return  # The starting point has been deleted since, and is no longer needed.
            raise
        # A run's folder is still the same starting point when that run has gone on to later steps.
        same = now["run"] == state["run"] or bool(
            was
            and (
                now["identity"] == was["identity"]
                or (was["run"] and (now["run"], now["place"]) == (was["run"], was["place"]))
            )
        )
    if not same:
        raise UserError(
            f"--save {save} holds another run, which started from {was['name'] if was else 'fresh weights'} and not "
            f"from {name or 'fresh weights'}. Name another folder, or go on with that run: make --load equal to --save."
        )
