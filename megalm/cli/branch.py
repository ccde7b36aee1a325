"""What a command takes from an earlier run, through --config RUN or by resuming, and what it is warned of."""

import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from megalm.checkpoint.run_folder import is_step, peek
from megalm.config.flags import Flag, build_settings, flag_name, flag_values, flags_of, shown_value
from megalm.config.model import ModelFlags
from megalm.config.settings import OptimizerFlags, RunFlags, StartFlags, TokenizerFlags
from megalm.errors import UserError
from megalm.launch.environment import launcher_ranks
from megalm.optim.lr_schedule import build_lr_schedule
from megalm.training.progress import run_end
from megalm.training.run import Run
from megalm.training.stored_config import Values, checkpoint_settings

# The flags that say where one run writes. Another run must not write there too.
OUTPUT_PATHS = (
    "metrics_file",
    "tensorboard_dir",
    "samples_dir",
    "export_to",
    "export_links",
    "profile_dir",
    "stop_file",
)
OUTPUT_NAMES = ("wandb_exp_name", "push_to_hub", "hub_public")
DATA_FLAGS = ("data_path", "train_data_path", "split", "train_data", "eval_share", "seed", "seq_length")
# Flags that apply to one start of a run, and are not missed in the next.
FOR_ONE_START = ("overwrite", "allow_data_change", "exit_interval", "exit_duration_in_mins", "save", "load")
NEED_SAVE = ("save_interval", "keep_last", "keep_every", "keep_best")
NEED_TRAINING = ("export_to", "export_links", "push_to_hub", "hub_public")
LR_JUMP = 0.1  # A change of more than this share of the larger learning rate gets a warning.


def inherited_flags(folder: Path, stored: Values, typed: Mapping[str, Any], names: Mapping[str, Flag]) -> Values:
    """The flags that --config RUN gives. Without another --save, the command goes on with that run."""
    for name, value in stored.items():
        if names[name].code and name not in typed and not re.fullmatch(r"[\w* -]*", shown_value(name, value)):
            raise UserError(
                f"{folder} was trained with {flag_name(name)} {shown_value(name, value)}, and a run's folder never "
                f"makes megalm run code. Repeat that flag, or add --unset {flag_name(name)[2:]}."
            )
    home = folder.parent if is_step(folder) else folder
    old_save, save = stored.get("save", str(home)), typed.get("save", str(home))
    branches = save is None or Path(save).expanduser().resolve() != home.resolve()
    values = {name: value for name, value in stored.items() if name not in ("overwrite", "save")}
    if typed.get("init_from") or typed.get("model_config"):
        values.pop("load", None)
    elif "load" in values and os.path.abspath(values["load"]) == os.path.abspath(old_save):
        values["load"] = None if branches else save  # The run was last resumed in place.
    if any(name in typed for name in DATA_FLAGS):
        # A branch means to change its data. A run that goes on must say so again, whatever it once allowed.
        values["allow_data_change"] = branches and bool({**values, **typed}.get("load"))

    if typed.get("skip_train"):
        values = {name: value for name, value in values.items() if name not in NEED_TRAINING}
    left_out = []
    for name in (*OUTPUT_PATHS, *OUTPUT_NAMES):
        if name not in values or name in typed:
            continue
        inside = name in OUTPUT_PATHS and Path(os.path.abspath(values[name])).is_relative_to(os.path.abspath(old_save))
        if save and inside:
            values[name] = os.path.normpath(os.path.join(save, os.path.relpath(values[name], old_save)))
        elif branches:
            left_out.append(f"{flag_name(name)} {values.pop(name)}")
    if left_out and not ((ranks := launcher_ranks()) and ranks.rank):
        print(f"note: these belong to {folder}, and are left out: {', '.join(left_out)}.", file=sys.stderr)
    if save is None:
        return {name: value for name, value in values.items() if name not in NEED_SAVE}
    return values | {"save": save}


def with_kept_split(given: Values) -> Values:
    """Adds the split of the checkpoint that the command resumes from, so that its validation data stays held out."""
    folders = (Path(given[name]) for name in ("save", "load") if given.get(name))
    source = next(filter(None, map(peek, folders)), None)
    stored = source.state["settings"] if source and source.state else {}
    if given.get("skip_train") and tuple(stored.get("data_path", ())) != given.get("data_path"):
        return given  # It evaluates the model on other data, of which it has seen nothing.
    divides = {"split": given.get("data_path"), "eval_share": given.get("train_data")}
    return {name: stored[name] for name in divides if divides[name] and stored.get(name) is not None} | given


def resume_warnings(run: Run, given: Collection[str]) -> list[str]:
    """The settings that a resumed run has lost, and a jump in its learning rate."""
    source = peek(Path(run.resume)) if run.resume and not run.settings.training.skip_train else None
    if source is None or source.state is None:
        return []
    warnings = [
        f"warning: {flag_name(name)} was {old} in the checkpoint, and falls back to its default, {new}."
        for name, old, new in _lost_flags(run, checkpoint_settings(source), given)
    ]
    if warnings:
        warnings.append(f"To keep a run's settings, give --config {source.folder}.")
    return warnings + _lr_warnings(run, source.state)


def _lost_flags(run: Run, stored: Values, given: Collection[str]) -> Iterator[tuple[str, str, str]]:
    """The model and the tokenizer come from the checkpoint, so their flags need not be repeated."""
    exempt = {flag.name for group in (ModelFlags, StartFlags, TokenizerFlags) for flag in flags_of(group)}
    exempt |= {*FOR_ONE_START, *given}
    if run.resume != run.settings.saving.save:
        exempt |= {*OUTPUT_PATHS, *OUTPUT_NAMES}
    now = flag_values(run.settings)
    for flag in flags_of(type(run.settings)):
        old = stored.get(flag.name, flag.default)
        replaced = any(rival in given for rival in flag.rivals)
        if flag.name not in exempt and not replaced and old not in (flag.default, now[flag.name]):
            yield flag.name, shown_value(flag.name, old), shown_value(flag.name, now[flag.name])


def _lr_warnings(run: Run, state: Values) -> list[str]:
    progress = state["progress"]
    place, done = (progress["step"], progress["samples"]), (progress["scheduled_steps"], progress["scheduled_samples"])
    last_step, _, schedule = run.schedule(*place)
    optimizer = build_settings(OptimizerFlags, state["settings"])
    training = build_settings(RunFlags, state["settings"])
    old = build_lr_schedule(optimizer, training, *run_end(training, *place)).at(*done)
    new = schedule.at(*done)
    if last_step == progress["step"] or abs(new - old) <= LR_JUMP * max(old, new):
        return []
    return [
        f"warning: the learning rate jumps from {old:.3g} to {new:.3g} at step {progress['step'] + 1}, since this "
        "run's schedule is not the checkpoint's."
    ]
