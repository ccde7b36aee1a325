"""Expands the files, folders, globs and hub names that a user gives into a sorted list of inputs."""

import glob
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from megalm.config.data import ReadFlags
from megalm.data.pretraining.record import SUFFIX, TOKENIZER_FOLDER
from megalm.data.readers.formats import EXTENSIONS, extension_of
from megalm.errors import UserError
from megalm.tokenizer.load import TOKENIZER_FILES

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
NOT_DATA = re.compile(r"(readme|licen[cs]e|(md5|sha\d*)sums?)(\.\w+)?|_success|dataset_infos?\.json", re.IGNORECASE)


@dataclass(frozen=True)
class Input:
    name: str
    on_hub: bool = False

    def size(self) -> int | None:
        """The size on disk in bytes, or None for a pipe or a data set on the hub."""
        return None if self.on_hub or not os.path.isfile(self.name) else os.path.getsize(self.name)


def list_inputs(names: Sequence[str], flags: ReadFlags) -> list[Input]:
    """Each file once, in sorted order. A folder's files that do not look like data are listed on stderr."""
    listing = _Listing(flags)
    for name in names:
        listing.add(name)
    inputs = [listing.found[key] for key in sorted(listing.found)]
    if flags.dataset_config and not any(source.on_hub for source in inputs):
        raise UserError("--dataset-config is for a data set on the hub, and no input is one.")
    if flags.dataset_split and not (listing.has_splits or any(source.on_hub for source in inputs)):
        raise UserError("--dataset-split is for a Hugging Face data set with splits, and no input is one.")
    if left_out := [path for path in listing.left_out if _sort_key(path) not in listing.found]:
        shown = ", ".join(map(str, left_out[:3])) + (f" and {len(left_out) - 3:,} more" if len(left_out) > 3 else "")
        print(f"left out, as not data by their names: {shown}. To read such files, give a glob.", file=sys.stderr)
    return inputs


def saved_list(path: Path) -> list[str]:
    """What `save_to_disk` listed: the splits in dataset_dict.json, or the Arrow files in state.json."""
    try:
        saved = json.loads(path.read_bytes())
        files = path.name == "state.json"
        return [Path(entry["filename"]).name for entry in saved["_data_files"]] if files else list(saved["splits"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path.parent} is a damaged Hugging Face data set ({error!r}). Save it again.") from None


def _sort_key(path: Path) -> tuple[str, ...]:
    return Path(os.path.abspath(path)).parts


class _Listing:
    def __init__(self, flags: ReadFlags) -> None:
        self.split = flags.dataset_split
        self.found: dict[tuple[str, ...], Input] = {}
        self.left_out: list[Path] = []
        self.has_splits = False

    def add(self, name: str) -> None:
        local = os.path.expanduser(name)
        matches = [local] if os.path.exists(local) else glob.glob(local, recursive=True)
        if not matches and _may_be_on_hub(name):
            self.found[name,] = Input(name, on_hub=True)
            return
        if not matches:
            raise UserError(f"no file matches {name!r}." if glob.has_magic(name) else f"{name!r} does not exist.")
        paths = [Path(match) for match in matches if match == local or not match.endswith(SUFFIX)]
        files = [file for path in paths for file in (self._walk(path, ()) if path.is_dir() else [path])]
        if not files:
            raise UserError(f"{name} holds no JSON, text, CSV, Parquet or Arrow files. For other names, give a glob.")
        for file in files:
            if not file.exists():
                raise UserError(f"{file} is missing, or is a link to a file that is.")
            self.found.setdefault(_sort_key(file), Input(str(file)))

    def _walk(self, folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
        saved = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
        if saved or (folder / "dataset_dict.json").is_file():
            folder = folder if saved else folder / self._saved_split(folder)
            # Arrow files that state.json does not list are caches of different rows.
            yield from (folder / name for name in saved_list(folder / "state.json"))
            return
        ancestors = (*ancestors, folder.resolve())
        for path in sorted(folder.iterdir()):
            if path.name.startswith((".", "__MACOSX")) or TOKENIZER_FOLDER.fullmatch(path.name):
                continue
            if path.is_dir():
                yield from () if path.resolve() in ancestors else self._walk(path, ancestors)
            elif _looks_like_data(path.name):
                yield path
            else:
                self.left_out.append(path)

    def _saved_split(self, folder: Path) -> str:
        splits = saved_list(folder / "dataset_dict.json")
        split = self.split or (splits[0] if len(splits) == 1 else "train")
        if split not in splits:
            raise UserError(f"{folder} has no split {split!r}. Give --dataset-split {' or '.join(splits)}.")
        self.has_splits = True
        return split


def _looks_like_data(name: str) -> bool:
    if name in TOKENIZER_FILES or name.endswith(SUFFIX) or NOT_DATA.fullmatch(name):
        return False
    extension = extension_of(name)
    return extension in EXTENSIONS or not extension.strip(".0123456789")  # Shards: part-00000, corpus.017.gz


def _may_be_on_hub(name: str) -> bool:
    """Whether `name` can be `owner/dataset`. A name that looks like a mistyped path is never sent to the hub."""
    named_like_a_file = extension_of(name) in EXTENSIONS or extension_of(name) != Path(name.lower()).suffix
    return bool(HUB_NAME.fullmatch(name)) and not named_like_a_file and not os.path.exists(name.partition("/")[0])
