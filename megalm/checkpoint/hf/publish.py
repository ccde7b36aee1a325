"""Publishes a finished export: as hard links in the folder of --export-links, or on the hub with --push-to-hub."""

import os
import shlex
import shutil
from pathlib import Path
from typing import Any

from megalm.checkpoint.hf.load import ATTACHMENTS, CONFIG
from megalm.checkpoint.source import some_of
from megalm.checkpoint.tensor_files import plain_name, read_json_or_empty
from megalm.config.settings import ReportFlags
from megalm.errors import UserError
from megalm.files import atomic_write, fsync
from megalm.hub import first_line
from megalm.tokenizer.files import TEMPLATE_FOLDER

MANIFEST = "megalm_export.json"  # Lists an export's files, and names the checkpoint that it was made from.
SHARD_FILES = ["model*.safetensors", "model.safetensors.index.json"]
MODEL_FILES = (CONFIG, *ATTACHMENTS, f"{TEMPLATE_FOLDER}/*.jinja", *SHARD_FILES)


def exported_from(folder: Path) -> dict[str, Any]:
    """The `run`, `step` and `identity` of the checkpoint that an export was made from; empty for any other folder."""
    return dict(read_json_or_empty(folder / MANIFEST).get("source", {}))


def linked_files(folder: Path) -> list[Path]:
    """The files that the folder's manifest lists, in a safe order for deletion: config.json first, manifest last."""
    names = read_json_or_empty(folder / MANIFEST).get("files", [])
    names = [name for name in names if plain_name(str(name).removeprefix(f"{TEMPLATE_FOLDER}/"))]
    return [folder / str(name) for name in sorted(names, key=lambda name: (name != CONFIG, name == MANIFEST))]


def entries_of(folder: Path) -> list[str]:
    """The names in a folder as a manifest lists them, with the files of the one subfolder that an export may have."""
    paths = [path for path in folder.iterdir() if not (path.name == TEMPLATE_FOLDER and path.is_dir())]
    return [path.relative_to(folder).as_posix() for path in (*paths, *folder.glob(f"{TEMPLATE_FOLDER}/*"))]


def check_links(folder: Path, may_replace: bool) -> None:
    if folder.is_file():
        raise UserError(f"--export-links {folder} is a file. Name a folder.")
    linked = linked_files(folder)
    if others := sorted(path.name for pattern in MODEL_FILES for path in folder.glob(pattern) if path not in linked):
        raise UserError(
            f"{folder} holds {some_of(others)}, which no export wrote and even --overwrite does not discard. "
            "Move them, or name another output folder."
        )
    if linked and not may_replace:
        raise UserError(f"{folder} holds another run's model. Name another output folder, or add --overwrite.")


def link(export: Path, folder: Path) -> None:
    """Links an export's files into `folder`. config.json comes last, so that no tool loads a half-linked model."""
    try:
        for path in linked_files(folder):
            path.unlink(missing_ok=True)
        if folder.exists():
            fsync(folder)
        for path in reversed(linked_files(export)):
            with atomic_write(folder / path.relative_to(export)) as temporary:
                try:
                    os.link(path, temporary)
                except OSError:  # The folder is on another file system, or on one without hard links.
                    shutil.copyfile(path, temporary)
    except OSError as error:
        raise UserError(f"cannot write the model in {folder}: {error.strerror}. It is intact in {export}.") from None


def check_publishing(flags: ReportFlags, exports: bool) -> None:
    """Refuses, before training, upload flags that cannot work. Uses no network, since compute nodes may have none."""
    if flags.push_to_hub is None:
        if flags.hub_public:
            raise UserError("--hub-public needs --push-to-hub REPO.")
        return
    if not exports:
        raise UserError("--push-to-hub uploads the folder of --export-to. Add --export-to DIR.")
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(flags.push_to_hub)
    except ValueError:
        remedy = "Use OWNER/NAME, of letters, digits, '-', '_' and '.'"
        raise UserError(f"--push-to-hub {flags.push_to_hub!r} is not a repository's name. {remedy}.") from None


def upload(folder: Path, repo: str, public: bool) -> str:
    """Returns the repository's URL."""
    from huggingface_hub import HfApi

    api = HfApi()
    repo_id = api.create_repo(repo, private=not public, exist_ok=True).repo_id
    message = "Upload the model that megalm trained"
    # An earlier upload's shards are deleted, since they would be loaded in place of these.
    api.upload_folder(repo_id=repo_id, folder_path=folder, commit_message=message, delete_patterns=SHARD_FILES)
    return f"{api.endpoint}/{repo_id}"


def warning_for(error: Exception, folder: Path, repo: str) -> str:
    return (
        f"warning: could not upload to {repo} ({first_line(error)}). The model is safe in {folder}. Run the same "
        f"command to try again, or `{shlex.join(['hf', 'upload', repo, str(folder)])}` where there is a network."
    )
