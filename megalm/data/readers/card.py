"""Reads the `configs:` of a data set card, which is the YAML header of a Hugging Face data set's README.md."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from megalm.errors import UserError

HEADER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Configuration:
    name: str
    is_default: bool
    data_dir: str
    patterns: dict[str, list[str]]  # Each split's globs, inside `data_dir`. If empty, file names show the splits.


def read_configurations(folder: Path) -> list[Configuration]:
    """The configurations that the folder's README.md declares, if any."""
    readme = folder / "README.md"
    header = None
    with suppress(OSError):
        header = HEADER.match(readme.read_text("utf-8-sig", "replace"))
    if not (header and re.search("^configs:", header[1], re.MULTILINE)):
        return []
    import yaml

    try:
        # BaseLoader keeps every value a string, such as the configuration names `no` and `2019`.
        entries = yaml.load(header[1], yaml.BaseLoader)["configs"]
        return [_configuration(entry) for entry in entries if not isinstance(entry, str)]  # Old cards list only names.
    except (yaml.YAMLError, RecursionError, AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise UserError(
            f"cannot read `configs:` in the header of {readme}: {cause}. Correct it, or give a glob of the files."
        ) from None


def _configuration(entry: dict[str, Any]) -> Configuration:
    patterns: dict[str, list[str]] = {}
    for item in _as_list(entry.get("data_files") or []):
        split, paths = ("train", item) if isinstance(item, str) else (item["split"], item["path"])
        patterns.setdefault(split, []).extend(map(_inside_folder, _as_list(paths)))
    name = entry["config_name"].strip()
    is_default = name == "default" or entry.get("default", "").lower() in ("true", "yes")
    return Configuration(name, is_default, _inside_folder(entry.get("data_dir", "")), patterns)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _inside_folder(path: str) -> str:
    if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
        raise ValueError(f"{path!r} is outside the folder")
    return path
