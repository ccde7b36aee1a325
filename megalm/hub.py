"""Finds the files of a model or tokenizer: in a local folder, or on the Hugging Face hub."""

import os
import re
from functools import partialmethod
from pathlib import Path

from megalm.errors import UserError

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
FILE_ENDINGS = (".json", ".yaml", ".txt", ".model", ".bin", ".pt", ".safetensors")
# The variables that name a cache of models, in order of preference. compat's --cache_dir sets the first.
CACHE_VARIABLE = "MEGALM_MODEL_CACHE"
CACHE_VARIABLES = (CACHE_VARIABLE, "TRANSFORMERS_CACHE")
# Without one of these files a tokenizer still opens, but is silently another one.
SETTINGS = ["tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja"]
# Older files of special tokens. A tokenizer.json also lists their tokens.
OLDER_SETTINGS = ["special_tokens_map.json", "added_tokens.json"]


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
    try:
        cache = _cache_for(name, patterns)
        # Settings come first, so that a download that fails never leaves a vocabulary in the cache without them.
        if settings := [pattern for pattern in patterns if pattern in SETTINGS + OLDER_SETTINGS]:
            _download(name, ["config.json", *settings], cache)
        return _download(name, patterns, cache)
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        raise UserError(
            f"{name} is not a local folder, and it could not be fetched from the Hugging Face hub or its cache "
            f"({first_line(error)}). Check the name, run `hf auth login` if the model is gated, set HF_HUB_OFFLINE=1 "
            "to use the cache alone, or give a folder."
        ) from None


def _cache_for(name: str, patterns: list[str]) -> str:
    """The first cache that has any of the files, or else the preferred one."""
    from huggingface_hub import constants, try_to_load_from_cache

    named = [os.path.expanduser(os.environ[variable]) for variable in CACHE_VARIABLES if os.environ.get(variable)]
    caches = [*named, constants.HF_HUB_CACHE]
    for cache in caches:
        if any(isinstance(try_to_load_from_cache(name, file, cache), str) for file in patterns):
            return cache
    return caches[0]


def _download(name: str, patterns: list[str], cache: str) -> Path:
    """Downloads the matching files. If the hub cannot be reached, its client falls back on the cache."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class DelayedBar(tqdm):
        """Appears only for a real download, not each time that a rank finds its files in the cache."""

        __init__ = partialmethod(tqdm.__init__, delay=2)

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, cache_dir=cache, tqdm_class=DelayedBar))
    except OSError as error:
        # Newer clients refuse a cached snapshot that lacks any of the files, though transformers fetches only some.
        if not (incomplete := getattr(error, "snapshot_path", None)):
            raise
    folder = Path(incomplete)
    has_json = (folder / "tokenizer.json").is_file()
    if has_json or (folder / "vocab.json").is_file() or any(folder.glob("*.model")):
        needed = [pattern for pattern in patterns if pattern in (SETTINGS if has_json else SETTINGS + OLDER_SETTINGS)]
        snapshot_download(name, allow_patterns=needed, cache_dir=cache, local_files_only=True)
    return folder


def first_line(error: Exception) -> str:
    """Shortens a library's error, which may run to many lines, for quoting in a message."""
    return str(error).strip().partition("\n")[0].strip() or type(error).__name__
