"""A run's folder: how its saves are named, found, set aside and deleted."""

import itertools
import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from megalm.checkpoint.format import FORMAT, INDEX, open_step
from megalm.checkpoint.source import ModelSource
from megalm.checkpoint.tensor_files import Damaged, read_json
from megalm.errors import UserError
from megalm.files import fsync

STEP = re.compile(r"step-([0-9]+)")
LEFTOVER = re.compile(r"\.step-([0-9]+)\.[0-9a-f]+\.(partial|deleted)")


def step_folder(run: Path, step: int) -> Path:
    return run / f"step-{step:08d}"


def partial_folder(run: Path, step: int, token: str) -> Path:
    return run / f".{step_folder(run, step).name}.{token}.partial"


def is_step(folder: Path) -> bool:
    """Whether this is one step's folder, under any name."""
    if not (folder / INDEX).is_file():
        return bool(STEP.fullmatch(folder.name)) and any(folder.glob("rank-*.safetensors"))
    try:
        return any(folder.glob("rank-*.safetensors")) or read_json(folder / INDEX).get("format") == FORMAT
    except Damaged:
        return False


def saves_in(run: Path) -> list[tuple[int, Path]]:
    """Steps and their folders, newest first. Another trainer's folder of the same name is not a save."""
    if not run.exists():
        return []
    try:
        named = [(int(match[1]), path) for path in run.iterdir() if (match := STEP.fullmatch(path.name))]
    except OSError as error:
        raise UserError(f"cannot list the checkpoints in {run}: {error.strerror}.") from None
    ours = [(step, path) for step, path in named if path == step_folder(run, step) or is_step(path)]
    return sorted((save for save in ours if save[1].is_dir()), reverse=True)


def candidates(folder: Path) -> list[Path]:
    """The saves that a run's folder, or one step's, offers, newest first."""
    return [folder] if is_step(folder) else [path for _, path in saves_in(folder)]


def peek(folder: Path) -> ModelSource | None:
    """The newest save whose index and file sizes are right. Reads no tensors and changes nothing."""
    faults: list[str] = []
    for path in candidates(folder):
        try:
            source = open_step(path)
        except Damaged as error:
            faults.append(str(error))
        else:
            source.notices += [f"{fault} Using step {source.step} instead." for fault in faults]
            return source
    if faults:
        raise none_whole(folder, faults)
    return None


def none_whole(folder: Path, faults: list[str]) -> UserError:
    return UserError(
        f"{folder} holds no whole checkpoint: {' '.join(faults[:3])} Restore a copy, or use another folder."
    )


def set_aside(path: Path) -> Path:
    """Renames a damaged save, so that it no longer counts and its step can be saved again."""
    names = (path.with_name(f"{path.name}.damaged{f'-{count}' if count else ''}") for count in itertools.count())
    aside = path.rename(next(name for name in names if not os.path.lexists(name)))
    fsync(path.parent)
    return aside


def remove_leftovers(run: Path) -> list[str]:
    """Removes what a killed writer left, and says which saves it had not finished."""
    notices = []
    for path in sorted(run.iterdir()):
        if match := LEFTOVER.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)
            if match[2] == "partial":
                notices.append(f"The save of step {int(match[1])} in {run} was interrupted, and has been discarded.")
    return notices


def prune(run: Path, newest: int, keep_last: int | None, keep_every: int | None, protect: Collection[Path]) -> None:
    """Called once step `newest` is durable. It and any later step always stay."""
    if keep_last is None and keep_every is None:
        return
    wanted = (keep_last or 1) - 1
    for step, path in saves_in(run):
        if step >= newest or not is_step(path):
            continue
        if wanted:
            wanted -= _looks_whole(path)
        elif not (keep_every and step % keep_every == 0) and path.resolve() not in protect and not path.is_symlink():
            # Renamed first, so that a kill cannot leave half a save under a save's name.
            doomed = path.rename(run / f".{path.name}.{os.urandom(4).hex()}.deleted")
            shutil.rmtree(doomed, ignore_errors=True)


def _looks_whole(path: Path) -> bool:
    try:
        open_step(path)
    except UserError:
        return False
    return True
