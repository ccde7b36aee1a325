"""Finds the files of a model or tokenizer: in a local folder, or on the Hugging Face hub."""

import re
from functools import partialmethod
from pathlib import Path

from megalm.errors import UserError

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
FILE_ENDINGS = (".json", ".yaml", ".txt", ".model", ".bin", ".pt", ".safetensors")


def resolve_folder(name_or_path: str, patterns: list[str]) -> Path:
    """A local folder, or else the hub's snapshot of that name, with the files that match `patterns` downloaded.

    The snapshot may lack those files, or hold others from earlier downloads, so the caller must look for its own.
    """
    path = Path(name_or_path).expanduser()
    if name_or_path and path.is_dir():
        return path
    if path.is_file():
        raise UserError(f"{name_or_path} is a file. Give a folder, or a name on the Hugging Face hub.")
    # A mistyped path must not leave the machine, nor turn into a stranger's model of the same name.
    owner, slash, _ = name_or_path.partition("/")
    if not HUB_NAME.fullmatch(name_or_path) or name_or_path.endswith(FILE_ENDINGS) or (slash and Path(owner).is_dir()):
        raise UserError(f"the folder {name_or_path!r} does not exist.")
    return _snapshot(name_or_path, patterns)


def _snapshot(name: str, patterns: list[str]) -> Path:
    """If the hub cannot be reached, its client falls back on the local cache."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class DelayedBar(tqdm):
        """Appears only for a real download, not each time that a rank finds its files in the cache."""

        __init__ = partialmethod(tqdm.__init__, delay=2)

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=DelayedBar))
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        raise UserError(
            f"{name} is not a local folder, and it could not be fetched from the Hugging Face hub or its cache "
            f"({first_line(error)}). Check the name, run `hf auth login` if the model is gated, set HF_HUB_OFFLINE=1 "
            "to use the cache alone, or give a folder."
        ) from None


def first_line(error: Exception) -> str:
    """Shortens a library's error, which may run to many lines, for quoting in a message."""
    return str(error).strip().partition("\n")[0].strip() or type(error).__name__
