"""Where a run starts: its own newest checkpoint in --save outranks --load, which outranks --init-from."""

import os
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megalm.checkpoint.load import open_model
from megalm.checkpoint.lora import with_base
from megalm.checkpoint.run_folder import STEP, is_step, peek, saves_in
from megalm.checkpoint.source import ModelSource
from megalm.config.settings import Settings
from megalm.errors import UserError
from megalm.models.config import ModelConfig

State = dict[str, Any]  # JSON, as a checkpoint stores it.
Origin = State | None  # The model that a run started from. None means randomly initialised weights.


@dataclass(frozen=True)
class Start:
    source: ModelSource | None  # Where the weights come from.
    architecture: ModelConfig | None  # The config that the model's flags are applied to.
    resume: str | None  # The folder to resume from. Its newest intact checkpoint may be older than `source`.
    run_id: str
    origin: Origin
    notices: tuple[str, ...] = ()

    @property
    def state(self) -> State | None:
        """The state of the checkpoint that the run resumes from."""
        return self.source.state if self.source and self.resume else None

    @property
    def step(self) -> int:
        return self.state["progress"]["step"] if self.state else 0

    @property
    def samples(self) -> int:
        return self.state["progress"]["samples"] if self.state else 0

    @property
    def seq_length(self) -> int | None:
        return self.state["settings"].get("seq_length") if self.state else None


def find_start(settings: Settings) -> Start:
    """Finds the model that the run starts or resumes from. Reads only metadata, and changes nothing."""
    flags, start = settings.start, _find_source(settings)
    if not (start.source and start.source.config.lora):
        if flags.lora_base and not start.resume:
            raise UserError("--lora-base is for a run that starts from stored adapters. Use --init-from for a base.")
        return start
    # A resumed run's --init-from may be the new place of its base.
    source = with_base(start.source, flags.lora_base, [flags.init_from if start.resume else None])
    return replace(start, source=source, architecture=start.architecture if flags.model_config else source.config)


def _find_source(settings: Settings) -> Start:
    start = settings.start
    save, load = settings.saving.save, settings.saving.load
    if save and (Path(save).is_file() or is_step(Path(save))):
        raise UserError(f"--save {save} must be a run's folder, not a file or one step's. Name another folder.")
    own = peek(Path(save)) if save else None
    in_place = bool(save and load and Path(save).resolve() == Path(load).resolve())
    name = load if load and not in_place else start.init_from
    architecture = open_model(start.model_config, weights=False).config if start.model_config else None
    architecture = architecture and replace(architecture, lora=None)  # Adapters are not part of an architecture.
    if own and own.state:
        _check_same_run(own.state, name, in_place, save)
        outranked = load and not in_place and Path(load).resolve().parent == Path(save or "").resolve()
        note = f"note: --load {load} is outranked by step {own.step} in --save. To go back, give a new --save."
        notices = (note,) if outranked and Path(load or "").resolve() != own.folder.resolve() else ()
        return Start(own, architecture or own.config, save, own.state["run"], own.state["origin"], notices)
    if name is None:
        return Start(None, architecture, None, uuid.uuid4().hex, None)
    resume = name if name == load and not in_place else None
    source = peek(Path(name)) if resume else open_model(name, lora_base=start.lora_base)
    if source is None and STEP.fullmatch(Path(name).name) and (saves := saves_in(Path(name).parent)):
        steps = ", ".join(str(step) for step, _ in saves[:20][::-1])
        raise UserError(f"there is no checkpoint {load}. The latest steps that the run has kept are {steps}.")
    if source is None:
        raise UserError(
            f"--load {load} holds no megalm checkpoint. Check the path; for Hugging Face weights use --init-from; "
            "to start afresh when there is none yet, give the same folder as --save."
        )
    return Start(source, architecture or source.config, resume, uuid.uuid4().hex, _origin(name, source))


def _origin(name: str, source: ModelSource) -> State:
    run = source.state["run"] if source.state else None
    place = os.path.realpath(name) if os.path.exists(name) or os.path.isabs(name) else name
    return dict(name=name, place=place, identity=source.identity, run=run, folder=str(source.folder.resolve()))


def _check_same_run(state: State, name: str | None, in_place: bool, save: str | None) -> None:
    stored: Origin = state["origin"]
    if name is None:
        same = stored is None or in_place
    else:
        try:
            now = _origin(name, open_model(name))
        except UserError:
            if stored and name == stored["name"]:
                return  # The starting point has been deleted since, and is no longer needed.
            raise
        same = now["run"] == state["run"]
        if stored:  # A run's folder is still the same starting point when that run has gone on to later steps.
            moved_on = stored["run"] is not None and (now["run"], now["place"]) == (stored["run"], stored["place"])
            same = same or moved_on or now["identity"] == stored["identity"]
    if not same:
        random = "randomly initialised weights"
        raise UserError(
            f"--save {save} holds another run, which started from {stored['name'] if stored else random} and not from "
            f"{name or random}. Name another folder, or go on with that run: make --load equal to --save."
        )
