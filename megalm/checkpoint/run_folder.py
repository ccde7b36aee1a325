"""A run's --save folder: how its checkpoints are named, found and deleted."""

import errno
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from megalm.checkpoint.format import FORMAT, INDEX, open_step
from megalm.checkpoint.source import ModelSource
from megalm.checkpoint.tensor_files import Damaged, read_json_or_empty
from megalm.errors import UserError

STEP = re.compile(r"step-([0-9]+)")
LEFTOVER = re.compile(r"\.step-([0-9]+)\.[0-9a-f]+\.(partial|deleted)")
FINISHED = "finished.json"
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def step_folder(run: Path, step: int) -> Path:
    return run / f"step-{step:08d}"


def partial_folder(run: Path, step: int, token: str) -> Path:
    return run / f".{step_folder(run, step).name}.{token}.partial"


def is_step(folder: Path) -> bool:
    """Whether `folder` is a megalm checkpoint, even a renamed or damaged one."""
    if not (folder / INDEX).is_file():
        return bool(STEP.fullmatch(folder.name)) and any(folder.glob("rank-*.safetensors"))
    return any(folder.glob("rank-*.safetensors")) or read_json_or_empty(folder / INDEX).get("format") == FORMAT


def saves_in(run: Path) -> list[tuple[int, Path]]:
    """The step and folder of each checkpoint, newest first. Other trainers' step-N folders are left out."""
    if not run.exists():
        return []
    try:
        named = [(int(match[1]), path) for path in run.iterdir() if (match := STEP.fullmatch(path.name))]
    except OSError as error:
        raise UserError(f"cannot list the checkpoints in {run}: {error.strerror}.") from None
    ours = [(step, path) for step, path in named if path == step_folder(run, step) or is_step(path)]
    return sorted(((step, path) for step, path in ours if path.is_dir()), reverse=True)


def candidates(folder: Path) -> list[Path]:
    """The checkpoints in a run's folder, newest first, or `folder` alone if it is itself a checkpoint."""
    return [folder] if is_step(folder) else [path for _, path in saves_in(folder)]


def first_intact(
    folder: Path, paths: Iterable[Path], opener: Callable[[Path], ModelSource]
) -> tuple[ModelSource | None, dict[Path, str]]:
    """The first of `paths` that `opener` does not find damaged, and the damage in each one before it."""
    faults: dict[Path, str] = {}
    for path in paths:
        try:
            return opener(path), faults
        except Damaged as error:
            faults[path] = str(error)
    if faults:
        reasons = " ".join(list(faults.values())[:3])
        raise UserError(f"{folder} holds no intact checkpoint: {reasons} Restore a copy, or use another folder.")
    return None, faults


def peek(folder: Path) -> ModelSource | None:
    """The newest checkpoint whose index and file sizes are right. Reads no tensors and changes nothing."""
    source, faults = first_intact(folder, candidates(folder), open_step)
    if source:
        source.notices += [f"{fault} Using step {source.step} instead." for fault in faults.values()]
    return source


def check_not_superseded(folder: Path, source: ModelSource) -> None:
    """Refuses `source`, the newest intact checkpoint in `folder`, if the run there had finished at a later step."""
    note = read_json_or_empty(folder / FINISHED)
    if source.state and note.get("run") == source.state.get("run") and note.get("step", 0) > source.step:
        raise UserError(
            f"the run in {folder} finished at step {note['step']}, but that checkpoint is damaged or missing. Run its "
            f"training command again to repeat the steps after {source.step}, or name {source.folder} to use that step."
        )


def how_to_go_on(run: Path, error: OSError) -> str:
    """After a failed write: what is safe in a run's folder, and how to continue the same run."""
    saves = saves_in(run) if os.path.isdir(run) and os.access(run, os.R_OK) else []
    full = error.errno in DISK_FULL
    if not saves:
        return "Free some space, and run the same command again." if full else "Use another --save."
    return (
        f"The run is safe up to step {saves[0][0]}. {'Free some space' if full else f'Make {run} writable'}, or move "
        f"that folder to another disk and give its new place as --save; the same command then resumes from that step."
    )


def remove_leftovers(run: Path) -> list[str]:
    """Removes the checkpoints that a killed job was writing or deleting. Returns notices about the former."""
    notices = []
    for path in sorted(run.iterdir()):
        if match := LEFTOVER.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)
            if match[2] == "partial":
                notices.append(f"The unfinished checkpoint of step {int(match[1])} in {run} has been discarded.")
    return notices


def prune(run: Path, newest: int, keep_last: int | None, keep_every: int | None, protect: Collection[Path]) -> None:
    """Applies --keep-last and --keep-every to the checkpoints before step `newest`, which must be durable."""
    if keep_last is None and keep_every is None:
        return
    protect = {path.resolve() for path in protect}
    to_keep = (keep_last or 1) - 1
    for step, path in saves_in(run):
        if step >= newest or not is_step(path):
            continue
        if to_keep:
            with suppress(UserError):  # A damaged checkpoint does not count towards --keep-last.
                open_step(path)
                to_keep -= 1
        elif not (keep_every and step % keep_every == 0) and path.resolve() not in protect and not path.is_symlink():
            # Renamed first, so that a kill cannot leave a half-deleted folder under a checkpoint's name.
            renamed = path.rename(run / f".{path.name}.{os.urandom(4).hex()}.deleted")
            shutil.rmtree(renamed, ignore_errors=True)
