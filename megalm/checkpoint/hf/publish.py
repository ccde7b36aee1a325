"""Puts a finished export where users asked for it: --export-links and --push-to-hub."""

import importlib.util
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

from megalm.checkpoint.hf.load import ATTACHMENTS, CONFIG
from megalm.checkpoint.source import some_of
from megalm.checkpoint.tensor_files import Damaged, plain_name, read_json
from megalm.config.settings import ReportFlags
from megalm.errors import UserError
from megalm.files import atomic_write, fsync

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


def check_publishing(flags: ReportFlags, exports: bool) -> None:
    """Refuses before training what is sure to fail after it. Needs no network, which a login node alone may have."""
    if flags.push_to_hub is None:
        if flags.hub_public:
            raise UserError("--hub-public needs --push-to-hub REPO.")
        return
    if not exports:
        raise UserError("--push-to-hub uploads the folder of --export-to. Add --export-to DIR.")
    if importlib.util.find_spec("huggingface_hub") is None:
        raise UserError("--push-to-hub needs the hub's client. Run `pip install huggingface_hub`, or drop the flag.")
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(flags.push_to_hub)
    except ValueError:
        raise UserError(
            f"--push-to-hub {flags.push_to_hub!r} is not a repository's name. Use OWNER/NAME, of letters, digits, "
            "'-', '_' and '.'."
        ) from None


def upload(folder: Path, repo: str, public: bool) -> str:
    """Returns the repository's address."""
    from huggingface_hub import HfApi

    api = HfApi()
    repo_id = api.create_repo(repo, private=not public, exist_ok=True).repo_id
    api.upload_folder(
        repo_id=repo_id,
        folder_path=folder,
        commit_message="Upload the model that megalm trained",
        # An earlier upload's shards would be loaded in place of these.
        delete_patterns=["model*.safetensors", "model.safetensors.index.json"],
    )
    return f"{api.endpoint}/{repo_id}"


def warning_for(error: Exception, folder: Path, repo: str) -> str:
    cause = next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
    return (
        f"warning: could not upload to {repo} ({cause}). The model is safe in {folder}. Run the same command to try "
        f"again, or `{shlex.join(['hf', 'upload', repo, str(folder)])}` where there is a network."
    )


MANIFEST = "megalm_export.json"


def exported_from(folder: Path) -> dict[str, Any]:
    """The `run`, `step` and `identity` of the save that an export was made from; empty for any other folder."""
    return dict(read_json_or_empty(folder / MANIFEST).get("source", {}))


def read_json_or_empty(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except Damaged:
        return {}
