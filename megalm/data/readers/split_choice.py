"""Chooses which split of a folder to read, and words the log lines that say so."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from megalm.data.readers.formats import EXTENSIONS, extension_of
from megalm.data.readers.splits import KEYWORDS, Folder, standard_split
from megalm.errors import UserError

GLOB = "A glob reads whichever files it matches"


class Choice(NamedTuple):
    split: str | None  # None if the folder is read whole.
    entries: list[Path]
    notes: list[str]  # Lines for the log.


def choose_split(folder: Folder, wanted: str | None, evaluating: bool) -> Choice:
    """The split `wanted`, or by default the training split. A folder without splits is read whole."""
    path = folder.path
    if wanted and (named := _named_split(folder, wanted)):
        split, entries = named
    elif not has_splits(folder):
        return Choice(None, folder.entries, _whole_folder_notes(folder))
    elif wanted:
        raise UserError(f"{path} has no split {wanted!r}. {_choices(folder)}.")
    else:
        split = _default_split(folder)
        entries = folder.splits[split]
    if not entries:
        raise UserError(
            f"{path} has no files of the split {split!r}, which its README.md lists. Download them, or choose another "
            f"split{' or --dataset-config' if folder.other_configs else ''}. {_choices(folder)}."
        )

    taken = set(entries)
    others = [name for name, theirs in folder.splits.items() if name != split and taken.isdisjoint(theirs)]
    line = f"{path}: reading the split {split} ({_relative(entries, path)})"
    if folder.other_configs:
        line += f" of the configuration {folder.config}, and not {abridged(folder.other_configs, 8)}"
    notes = [f"{line}; leaving out {', '.join(others) or 'no other split'}"]
    if strays := [entry for entry in folder.strays if entry not in taken]:
        notes.append(f"warning: {path} has files in no split, which are left out: {_relative(strays, path)}. {GLOB}.")
    if not folder.declared and len(subsets := {_subset_of(entry.relative_to(path)) for entry in entries}) > 1:
        names = abridged(sorted(subsets), 8)
        notes.append(f"warning: {path} has the split {split} in several folders, and all are read: {names}.")
    if not wanted and evaluating and others:
        notes.append(f"warning: {path} is evaluated on its training split. Give {path}@{' or @'.join(others)}.")
    if not wanted and not evaluating and standard_split(split) in ("validation", "test"):
        notes.append(f"warning: {path} has no training split, so its only split, {split}, is read.")
    return Choice(split, entries, notes)


def has_splits(folder: Folder) -> bool:
    """False also where a few names merely contain a split's word, as a `test` folder in a tree of source code does."""
    kinds = set(map(standard_split, folder.splits))
    if (folder.config and folder.declared) or (folder.path / "dataset_dict.json").is_file():
        return True
    if folder.strays and not folder.declared:
        return "train" in kinds and len(kinds) > 1 and not _are_titles(folder)
    return any(kinds)


def _are_titles(folder: Folder) -> bool:
    """Whether the split words only occur in a few documents' titles, such as training.md and evaluation.md."""
    named = [entry.relative_to(folder.path) for entries in folder.splits.values() for entry in entries]
    documents = all(EXTENSIONS.get(extension_of(entry.name), "text") == "text" for entry in named)
    plain_train = any("train" in re.split(r"[./]", str(entry).lower()) for entry in named)
    return documents and not plain_train and len(folder.strays) > len(named)


def abridged(names: Iterable[object], limit: int = 3) -> str:
    listed = list(map(str, names))
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit:,} more" if len(listed) > limit else "")


def _named_split(folder: Folder, wanted: str) -> tuple[str, list[Path]] | None:
    """The split of that name, or else the only one of that kind, or else the entries that are named after it."""
    if wanted in folder.splits:
        return wanted, folder.splits[wanted]
    if wanted in KEYWORDS:
        similar = [split for split in folder.splits if standard_split(split) == KEYWORDS[wanted]]
        return (similar[0], folder.splits[similar[0]]) if len(similar) == 1 else None
    named = re.compile(rf"(^|/){re.escape(wanted)}([-./]|$)")  # Such as train_sft.jsonl, which is a part of `train`.
    entries = [entry for entry in folder.entries if named.search(str(entry.relative_to(folder.path)))]
    return (wanted, entries) if entries else None


def _default_split(folder: Folder) -> str:
    if not folder.declared and len(folder.strays) > sum(map(len, folder.splits.values())):
        raise UserError(
            f"{folder.path} seems to have splits, but most of its files are in none: "
            f"{_relative(folder.strays, folder.path)}. {_choices(folder)}. {GLOB}."
        )
    if training := _named_split(folder, "train"):
        return training[0]
    if len(folder.splits) != 1:
        raise UserError(f"{folder.path} has no split 'train'. {_choices(folder)}. {GLOB}.")
    return next(iter(folder.splits))


def _whole_folder_notes(folder: Folder) -> list[str]:
    standard = any(map(standard_split, folder.splits))
    if not (standard or (folder.declared and len(folder.splits) > 1)):
        return []
    named = _relative([entries[0] for entries in folder.splits.values()], folder.path)
    return [f"warning: all of {folder.path} is read, though some names suggest splits: {named}. {_choices(folder)}."]


def _subset_of(entry: Path) -> str:
    """The folders above the part of the path that names the split."""
    depth = next((depth for depth, part in enumerate(entry.parts) if standard_split(part)), -1)
    return str(Path(*entry.parts[:depth]))


def _choices(folder: Folder) -> str:
    return f"To choose a split, give {folder.path}@SPLIT or --dataset-split {' or '.join(folder.splits)}"


def _relative(entries: Iterable[Path], folder: Path) -> str:
    return abridged(entry.relative_to(folder) for entry in entries)
