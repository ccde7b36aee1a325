"""Finds a folder's data files, and sorts them into splits as `datasets.load_dataset` does."""

import glob
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path

from megalm.data.pretraining.record import SUFFIX, TOKENIZER_FOLDER
from megalm.data.readers.card import Configuration, read_configurations
from megalm.data.readers.formats import EXTENSIONS, extension_of
from megalm.errors import UserError
from megalm.tokenizer.files import TOKENIZER_FILES

NOT_DATA = re.compile(r"(readme|licen[cs]e|(md5|sha\d*)sums?)(\.\w+)?|_success|dataset_infos?\.json", re.IGNORECASE)
KEYWORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
SEPARATORS = re.compile(r"[-._ 0-9]|(?<=[a-z])(?=[A-Z])")  # The second form is the word break in trainData.
SHARD_NAME = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}")
EXTRA_VALIDATION = re.compile(r"validation_[a-z]+(?=[-._0-9]|$)")  # Such as TL;DR's validation_cnndm.


class Evidence(IntEnum):
    """What shows a file's split, from the strongest evidence to the weakest."""

    HUB_LAYOUT = 0  # data/SPLIT-00000-of-00001.parquet
    FOLDER_NAME = 1
    FILE_NAME = 2


@dataclass(frozen=True)
class Folder:
    """A folder's entries. An entry is a data file, or a subfolder that is a data set of its own."""

    path: Path
    splits: dict[str, list[Path]] = field(default_factory=dict)
    strays: list[Path] = field(default_factory=list)  # The entries that are in no split.
    not_data: list[Path] = field(default_factory=list)
    declared: bool = False  # Whether metadata or the hub's layout gives the splits, and not just words in names.
    config: str | None = None  # The README's configuration that the splits belong to.
    other_configs: tuple[str, ...] = ()

    @property
    def entries(self) -> list[Path]:
        return sorted({*self.strays, *(entry for entries in self.splits.values() for entry in entries)})


def read_folder(path: Path, config: str | None) -> Folder:
    """`config` chooses among the README's configurations, and is unused in a folder that has none."""
    if _is_saved_dataset(path):  # Arrow files that state.json does not list are caches of different rows.
        return Folder(path, strays=[path / name for name in _saved_list(path / "state.json")])
    if (path / "dataset_dict.json").is_file():
        return Folder(path, {split: [path / split] for split in _saved_list(path / "dataset_dict.json")}, declared=True)
    if not (configurations := read_configurations(path)):
        return _by_names(path)
    chosen = _choose_configuration(path, configurations, config)
    others = tuple(other.name for other in configurations if other is not chosen)
    folder = _by_patterns(path, chosen, alone=not others) if chosen.patterns else _by_names(path / chosen.data_dir)
    return replace(folder, path=path, config=chosen.name, other_configs=others)


def standard_split(name: str) -> str | None:
    """`train`, `validation` or `test`, if a word of `name` stands for one. The last such word counts."""
    words = map(str.lower, reversed(SEPARATORS.split(name)))
    return next((KEYWORDS[word] for word in words if word in KEYWORDS), None)


def _choose_configuration(path: Path, configurations: list[Configuration], wanted: str | None) -> Configuration:
    if wanted:
        matching = [one for one in configurations if one.name == wanted]
    else:
        matching = [one for one in configurations if one.is_default or len(configurations) == 1]
    if len(matching) != 1:
        cause = f"has no configuration {wanted!r}" if wanted else "has several configurations and no single default"
        names = ", ".join(one.name for one in configurations)
        raise UserError(f"{path} {cause}. Give --dataset-config with one of: {names}.")
    return matching[0]


def _by_patterns(path: Path, configuration: Configuration, alone: bool) -> Folder:
    base = path / configuration.data_dir
    splits = {}
    for split, patterns in configuration.patterns.items():
        matches = {base / name for pattern in patterns for name in glob.glob(pattern, root_dir=base, recursive=True)}
        splits[split] = sorted(file for file in matches if not file.is_dir() and _looks_like_data(file.name))
    # Where there are other configurations, the remaining files are theirs.
    unlisted = set(_walk(path, ()) if alone else ()).difference(*splits.values())
    strays = sorted(file for file in unlisted if not file.is_dir() and _looks_like_data(file.name))
    return Folder(path, splits, strays, declared=True)


def _by_names(path: Path) -> Folder:
    strays = []
    not_data = []
    named = []
    for entry in _walk(path, ()):
        if not (_looks_like_data(entry.name) or entry.is_dir()):
            not_data.append(entry)
        elif found := _split_of_entry(entry.relative_to(path).parts):
            named.append((*found, entry))
        else:
            strays.append(entry)
    if inside := _splits_inside(path, entries := [entry for *_, entry in named]):
        strays += sorted(set(entries).difference(entry for *_, entry in inside))
        named = inside
    splits: dict[str, list[Path]] = {}
    strongest: dict[str, Evidence] = {}
    for evidence, split, entry in sorted(named):
        # Beside data/train-*, a file such as raw/train.jsonl is most likely a second copy of the same rows.
        if strongest.setdefault(standard_split(split) or split, evidence) == evidence:
            splits.setdefault(split, []).append(entry)
        else:
            strays.append(entry)
    return Folder(path, splits, strays, not_data, declared=Evidence.HUB_LAYOUT in strongest.values())


def _splits_inside(path: Path, entries: list[Path]) -> list[tuple[Evidence, str, Path]]:
    """The splits of `entries` if they share a folder such as training_data/, whose own name is then not a split."""
    common = Path(os.path.commonpath([entry.parent for entry in entries] or [path]))
    if not any(map(standard_split, common.relative_to(path).parts)):
        return []
    named = [(*found, entry) for entry in entries if (found := _split_of_entry(entry.relative_to(common).parts))]
    kinds = {standard_split(split) for _, split, _ in named} - {None}
    return named if "train" in kinds and len(kinds) > 1 and 2 * len(named) > len(entries) else []


def _split_of_entry(parts: tuple[str, ...]) -> tuple[Evidence, str] | None:
    *folders, name = parts
    if split := next(filter(None, map(_split_in_name, folders)), None):
        return Evidence.FOLDER_NAME, split
    if shard := SHARD_NAME.match(name):
        return Evidence.HUB_LAYOUT if folders == ["data"] else Evidence.FILE_NAME, shard[1]
    return (Evidence.FILE_NAME, split) if (split := _split_in_name(name)) else None


def _split_in_name(name: str) -> str | None:
    return extra[0] if (extra := EXTRA_VALIDATION.match(name)) else standard_split(name)


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Yields every file that is not hidden. A subfolder that is a data set is yielded in place of its files."""
    ancestors = (*ancestors, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__MACOSX")) or TOKENIZER_FOLDER.fullmatch(path.name):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in ancestors:
            yield from [path] if _is_data_set(path) else _walk(path, ancestors)


def _is_data_set(folder: Path) -> bool:
    hub_layout = any(SHARD_NAME.match(file.name) and standard_split(file.name) for file in folder.glob("data/*"))
    saved = _is_saved_dataset(folder) or (folder / "dataset_dict.json").is_file()
    return hub_layout or saved or bool(read_configurations(folder))


def _is_saved_dataset(folder: Path) -> bool:
    if (folder.parent / "dataset_dict.json").is_file() and any(folder.glob("*.arrow")):
        return True
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _saved_list(path: Path) -> list[str]:
    """What `save_to_disk` listed: the splits in dataset_dict.json, or the Arrow files in state.json."""
    try:
        saved = json.loads(path.read_bytes())
        files = path.name == "state.json"
        return [Path(entry["filename"]).name for entry in saved["_data_files"]] if files else list(saved["splits"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path.parent} is a damaged Hugging Face data set ({error!r}). Save it again.") from None


def _looks_like_data(name: str) -> bool:
    if name in TOKENIZER_FILES or name.endswith(SUFFIX) or NOT_DATA.fullmatch(name):
        return False
    extension = extension_of(name)
    return extension in EXTENSIONS or not extension.strip(".0123456789")  # Shards: part-00000, corpus.017.gz
