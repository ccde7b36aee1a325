"""Keeps a run's --save folder and its records (metrics, TensorBoard events, samples) from other runs. No torch."""

import json
import os
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

from megalm.checkpoint.lock import is_held
from megalm.checkpoint.lora import with_checksum
from megalm.checkpoint.run_folder import is_step
from megalm.checkpoint.tensor_files import read_json_or_empty
from megalm.config.flags import flag_name, flag_values
from megalm.config.settings import Settings
from megalm.errors import UserError
from megalm.files import atomic_write
from megalm.metrics.marks import UNMARKED, Entry, Mark, mark_in
from megalm.metrics.reporter import check_outputs, entries_in
from megalm.metrics.samples import MARK_FILE
from megalm.training import lora
from megalm.training.finished import has_ended
from megalm.training.run import DataT, Run, SettingsT
from megalm.training.start import Start, State

START_NOTE = "run.json"
METRICS_FILE = "metrics.jsonl"
RECORD_FLAGS = ("metrics_file", "tensorboard_dir", "samples_dir")
# The first release's checkpoints do not name their task. Each of these flags belonged to one task only.
TASK_BY_FLAG = dict(data_path="pretrain", loss_on="sft", accuracy_by="reward", label_field="rater", ppo_epochs="ppo")


class Use(Enum):
    """What a run does with records that already exist."""

    APPEND = auto()
    REPLACE = auto()
    LEAVE = auto()  # --skip-train was given the records of the training run that it evaluates.


def check_task(settings: Settings, start: Start, task: str) -> None:
    """Refuses to train in the --save folder of another task's run."""
    save, state = settings.saving.save, start.state
    if state is None or start.resume != save or settings.training.skip_train:
        return
    if (stored := task_of(Path(save or ""), state) or task) != task:
        raise UserError(
            f"--save {save} holds a run of `megalm {stored}`, which `megalm {task}` cannot continue. To start from "
            f"its weights, give --init-from {save} and a new --save."
        )


def claim_outputs(run: Run[SettingsT, DataT], start: Start, task: str) -> Run[SettingsT, DataT]:
    """Names the run's task, and refuses another run's folder or records. Changes nothing on the disk."""
    check_task(run.settings, start, task)
    notes = lora.check_training(run.settings, run.config)
    run = replace(run, task=task, config=with_checksum(run.config), notices=(*run.notices, *notes))
    run = _with_default_metrics_file(run, start.state)
    check_outputs(run.settings.reports, flag_values(run.settings).get("samples_dir"))
    # A finished run writes no records, so its command can be repeated after a later run has continued them.
    uses = {} if has_ended(run) else record_uses(run, start.state)
    for flag, use in uses.items():
        if use is Use.LEAVE:
            note = f"note: {flag_name(flag)} belongs to the training run, so --skip-train does not write there."
            run = run.with_flags(**{flag: None}).with_notices(f"{note} To keep these results, name another.")
    return run


def _with_default_metrics_file(run: Run[SettingsT, DataT], state: State | None) -> Run[SettingsT, DataT]:
    """A run that saves keeps its metrics in its folder. That default never stops a run, nor replaces another file."""
    settings = run.settings
    if settings.reports.metrics_file or not settings.saving.save or settings.training.skip_train:
        return run
    path = os.path.join(settings.saving.save, METRICS_FILE)
    trial = run.with_flags(metrics_file=path, overwrite=False, tensorboard_dir=None, samples_dir=None)
    try:
        check_outputs(trial.settings.reports)
        record_uses(trial, state)
    except UserError:
        return run.with_notices(f"note: this run cannot keep its metrics in {path}. Give --metrics-file to keep them.")
    return run.with_flags(metrics_file=path)


def metrics_file_of(folder: Path) -> Path:
    """The metrics file that a run's folder holds, or else the one that the run last wrote."""
    noted, *_ = read_json_or_empty(folder / START_NOTE).get("reports", [None])
    own = folder / METRICS_FILE
    # The noted path is stale if the folder has been moved or copied.
    return own if not noted or (own.exists() and Path(noted).name == METRICS_FILE) else Path(noted)


def task_of(folder: Path, state: State | None) -> str | None:
    """The training command of a run's folder, or of the checkpoint with this state."""
    if state is None:
        return read_json_or_empty(folder / START_NOTE).get("task")
    return state.get("task") or next((name for flag, name in TASK_BY_FLAG.items() if flag in state["settings"]), None)


def mark_of(run: Run, state: State | None) -> Mark:
    """Evaluations of one run's checkpoints share a mark, so that they can collect in one file."""
    if run.settings.training.skip_train:
        return Mark(state["run"] if state else run.id, f"{run.task} --skip-train")
    return Mark(run.id, run.task)


def record_uses(run: Run, state: State | None) -> dict[str, Use]:
    """What the run may do with each flag's existing records. `state` is the resumed checkpoint's."""
    flags = flag_values(run.settings)
    save = run.settings.saving.save
    note = read_json_or_empty(Path(save, START_NOTE)) if save else {}
    uses = {}
    for flag in filter(flags.get, RECORD_FLAGS):
        path = Path(flags[flag])
        entries = entries_in(flag, path)
        if flag == "samples_dir" and not entries:
            entries = _reservation(path, flags["skip_train"])
        if entries:
            uses[flag] = _use(run, state, note, flag, entries)
        elif flags["skip_train"] and _is_noted(note, path):  # The training run may be about to write its first record.
            uses[flag] = Use.LEAVE
    return uses


def _reservation(folder: Path, evaluating: bool) -> list[Entry]:
    """A samples folder without tables is kept from other runs while its own is running, and from --skip-train."""
    marker = read_json_or_empty(folder / MARK_FILE)
    save = marker.get("save")
    exists = save and marker.get("run") in read_json_or_empty(Path(save, START_NOTE)).get("runs", ())
    return [Entry(0, "eval", mark_in(marker))] if save and exists and (evaluating or is_held(Path(save))) else []


def _use(run: Run, state: State | None, note: State, flag: str, entries: list[Entry]) -> Use:
    save, training = run.settings.saving.save, run.settings.training
    path = Path(flag_values(run.settings)[flag])
    in_place = state is not None and run.resume == save
    owner = next((entry.mark for entry in reversed(entries) if entry.mark != UNMARKED), UNMARKED)
    if owner == mark_of(run, state):
        return Use.APPEND

    both_evaluate = state is not None and training.skip_train and owner.task == mark_of(run, state).task
    if both_evaluate and not training.overwrite and all(entry.step != run.step for entry in entries):
        return Use.APPEND

    named = state is not None and _is_named_by(state, flag, path, run.resume)
    if owner == UNMARKED:
        of_checkpoint = named
        of_save_folder = _is_noted(note, path) or (in_place and named)
        evaluations_only = flag != "samples_dir" and all(entry.kind != "train" for entry in entries)
        if training.skip_train and state and evaluations_only and not of_save_folder:
            return Use.APPEND
        if in_place and of_save_folder and not training.skip_train:
            return Use.APPEND
    else:
        # A run that took over its parent's metrics file leaves the parent's mark last until it logs a step.
        inherited = named and state is not None and owner.run == (state["origin"] or {}).get("run")
        of_checkpoint = inherited or (state is not None and owner.run == state["run"])
        same_folder = owner.run in (run.id, *note.get("runs", ()))
        of_save_folder = same_folder and (training.skip_train or owner.task == run.task)
    # True also where another run has since continued the checkpoint's records.
    has_history = of_checkpoint or (state is not None and any(entry.mark.run == state["run"] for entry in entries))

    if training.skip_train and (of_save_folder or has_history):
        return Use.LEAVE
    cuts_nothing = all(entry.step <= run.step for entry in entries)
    if of_checkpoint and cuts_nothing and (in_place or not _parent_is_running(run)):
        return Use.APPEND
    # Records of this --save folder that no checkpoint matches are from a start that was killed before its first save.
    if of_save_folder and not in_place:
        return Use.APPEND if has_history or named else Use.REPLACE
    if training.overwrite:
        return Use.APPEND if has_history else Use.REPLACE
    whose = f" (`megalm {owner.task}`, run {owner.run[:8]})" if owner != UNMARKED else ""
    running = ", which is still running" if of_checkpoint and cuts_nothing else ""
    kind = "file" if flag == "metrics_file" else "folder"
    replaced = f"what follows step {run.step}" if has_history else "it"
    raise UserError(
        f"{flag_name(flag)} {path} holds an earlier run{whose}{running}. Name another {kind}, or add --overwrite to "
        f"replace {replaced}."
    )


def _parent_is_running(run: Run) -> bool:
    folder = Path(run.resume or "")
    return is_held(folder.parent if is_step(folder) else folder)


def _is_noted(note: State, path: Path) -> bool:
    return str(path.resolve()) in note.get("reports", ())


def _is_named_by(state: State, flag: str, path: Path, run_folder: str | None) -> bool:
    """Whether `path` is where the checkpoint's run kept these records, though they may have been moved since."""
    stored = state["settings"].get(flag)
    if not stored:
        return False
    in_run_folder = run_folder is not None and path.resolve().is_relative_to(Path(run_folder).resolve())
    return in_run_folder or not Path(stored).exists() or path.samefile(stored)


def write_start_note(run: Run, folder: Path) -> None:
    """Records each start in the --save folder, so that its records are recognised after a kill before any save."""
    earlier = read_json_or_empty(folder / START_NOTE).get("runs", [])
    paths = (run.settings.reports.metrics_file, run.settings.reports.tensorboard_dir)
    reports = [path and str(Path(path).resolve()) for path in paths]
    note = {"version": 1, "reports": reports, "task": run.task, "runs": list(dict.fromkeys([*earlier, run.id]))}
    with atomic_write(folder / START_NOTE) as temporary:
        temporary.write_text(json.dumps(note, indent=2) + "\n")
