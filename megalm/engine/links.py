"""--export-links: an export's files, also in a folder that holds other things, such as logs and the run itself."""

import os
import shutil
from pathlib import Path

from megalm.checkpoint.files import Damaged, plain_name, read_json
from megalm.checkpoint.hf_import import ATTACHMENTS, CONFIG
from megalm.checkpoint.slices import some_of
from megalm.engine.finished import MANIFEST
from megalm.errors import UserError
from megalm.outputs import atomic_write, fsync

MODEL_FILES = (CONFIG, *ATTACHMENTS, "model*.safetensors", "model.safetensors.index.json")


def linked_files(folder: Path) -> list[Path]:
    """What the folder's manifest lists. config.json is first and the manifest last: the order to take them away in."""
    try:
        names = read_json(folder / MANIFEST).get("files", [])
    except Damaged:
        return []
    return [folder / name for name in sorted(filter(plain_name, names), key=lambda n: (n != CONFIG, n == MANIFEST))]


def check_links(folder: Path, may_replace: bool) -> None:
    if folder.is_file():
        raise UserError(f"--export-links {folder} is a file. Name a folder.")
    linked = linked_files(folder)
    others = sorted(path.name for pattern in MODEL_FILES for path in folder.glob(pattern) if path not in linked)
    if others:
        raise UserError(
            f"{folder} holds {some_of(others)}, which no export wrote and even --overwrite does not discard. "
            "Move them, or name another output folder."
        )
    if linked and not may_replace:
        raise UserError(f"{folder} holds another run's model. Name another output folder, or add --overwrite.")


def link(export: Path, folder: Path) -> None:
    """Nothing loads a folder without config.json, so that goes first and comes back last."""
    try:
        for path in linked_files(folder):
            path.unlink(missing_ok=True)
        if folder.exists():
            fsync(folder)
        for path in reversed(linked_files(export)):
            with atomic_write(folder / path.name) as aside:
                try:
                    os.link(path, aside)
                except OSError:  # Another file system, or one without hard links.
                    shutil.copyfile(path, aside)
    except OSError as error:
        raise UserError(f"cannot write the model in {folder}: {error.strerror}. It is whole in {export}.") from None
