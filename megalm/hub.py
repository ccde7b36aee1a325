"""Finds the files of a model or tokenizer: in a local folder, or on the Hugging Face hub."""

import re
from pathlib import Path
from typing import Any

from megalm.errors import UserError

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
FILE_ENDINGS = (".json", ".yaml", ".txt", ".model", ".bin", ".pt", ".safetensors")


def resolve_folder(name_or_path: str, patterns: list[str]) -> Path:
    """A local folder as it is; else the hub's snapshot of that name, with the files that match `patterns` fetched.

    A snapshot may hold none of them, or others from earlier calls: the caller looks for what it needs.
    """
    path = Path(name_or_path).expanduser()
    if name_or_path and path.is_dir():
        return path
    if path.is_file():
        raise UserError(f"{name_or_path} is a file. Give a folder, or a name on the Hugging Face hub.")
    if _looks_like_a_path(name_or_path):
        raise UserError(f"the folder {name_or_path!r} does not exist.")
    return _snapshot(name_or_path, patterns)


def _looks_like_a_path(name: str) -> bool:
    """A mistyped path must not leave the machine, nor turn into a stranger's model of the same name."""
    owner, slash, _ = name.partition("/")
    return not HUB_NAME.fullmatch(name) or name.endswith(FILE_ENDINGS) or bool(slash and Path(owner).is_dir())


def _snapshot(name: str, patterns: list[str]) -> Path:
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm
    except ImportError:
        raise UserError(f"{name} is not a folder, and hub names need `pip install huggingface_hub`.") from None

    class Patient(tqdm):
        """Appears only for a real download, not each time that a rank finds its files in the cache."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2})

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=Patient))
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        try:
            return Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
        except Exception:
            cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
            raise UserError(
                f"{name} is not a local folder, and it could not be fetched from the Hugging Face hub or its cache "
                f"({cause.strip()}). Check the name, run `hf auth login` if the model is gated, or give a folder."
            ) from None
