"""Expands the files, folders, globs and hub names that a user gives into a sorted list of inputs."""

import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from megalm.config.data import ReadFlags
from megalm.data.pretraining.record import SUFFIX
from megalm.data.readers.formats import EXTENSIONS, extension_of
from megalm.data.readers.split_choice import abridged, choose_split
from megalm.data.readers.splits import read_folder
from megalm.errors import UserError

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Input:
    """A file, a pipe, or one split of a data set on the hub."""

    name: str
    on_hub: bool = False
    split: str | None = None  # None unless the input is part of a data set that has splits.
    config: str | None = None  # The data set's configuration, if one was chosen.
    notes: tuple[str, ...] = field(default=(), compare=False)  # Log lines about how the input was chosen.

    @property
    def key(self) -> tuple[str, ...]:
        """Identifies the input, and gives the order in which inputs are read."""
        return (self.name, self.split or "") if self.on_hub else Path(os.path.abspath(self.name)).parts

    def size(self) -> int | None:
        """The size on disk in bytes, or None for a pipe or a data set on the hub."""
        return None if self.on_hub or not os.path.isfile(self.name) else os.path.getsize(self.name)


def list_inputs(names: Sequence[str], flags: ReadFlags) -> list[Input]:
    """Each input once, in sorted order. The splits and files that are left out are listed on stderr."""
    found = [source for name in names for source in inputs_of(name, flags)]
    check_dataset_flags(found, flags)
    for note in notes_of(found):
        print(note, file=sys.stderr)
    return sorted({source.key: source for source in reversed(found)}.values(), key=lambda source: source.key)


def inputs_of(word: str, flags: ReadFlags, evaluating: bool = False) -> list[Input]:
    """The inputs of one PATH[@SPLIT], sorted. With `evaluating`, a training split that is not named gets a warning."""
    name, split = split_of(word)
    flags = replace(flags, dataset_split=split or flags.dataset_split)
    local = os.path.expanduser(name)
    matches = [local] if os.path.exists(local) else glob.glob(local, recursive=True)
    if not matches and _may_be_on_hub(name):
        return [_hub_input(name, flags, evaluating)]
    if not matches:
        raise UserError(f"no file matches {name!r}." if glob.has_magic(name) else f"{name!r} does not exist.")
    paths = {Path(match) for match in matches if match == local or not match.endswith(SUFFIX)}
    paths -= {path.parent for path in paths if path != path.parent}  # `**` matches a folder and its files too.
    inputs = [source for path in paths for source in _inputs_at(path, flags, evaluating)]
    if not inputs:
        raise UserError(f"{name} holds no JSON, text, CSV, Parquet or Arrow files. For other names, give a glob.")
    if split not in (None, "train") and not any(source.split for source in inputs):
        raise UserError(f"{name} is not a data set with splits. Leave out @{split}.")
    return sorted(inputs, key=lambda source: source.key)


def split_of(word: str) -> tuple[str, str | None]:
    """Parses PATH[@SPLIT]. An @ in the name of an existing file, or in a glob that matches one, is left alone."""
    path, _, split = word.rpartition("@")
    if not (path and split) or "/" in split or os.path.exists(whole := os.path.expanduser(word)) or glob.glob(whole):
        return word, None
    return (word, None) if "." in split and not os.path.isdir(os.path.expanduser(path)) else (path, split)


def check_dataset_flags(inputs: Sequence[Input], flags: ReadFlags) -> None:
    """Refuses a --dataset-config or --dataset-split that applies to none of `inputs`."""
    if flags.dataset_config and not any(source.config for source in inputs):
        raise UserError("--dataset-config is for a Hugging Face data set with configurations, and no input is one.")
    if flags.dataset_split and not any(source.split for source in inputs):
        raise UserError("--dataset-split is for a Hugging Face data set with splits, and no input is one.")


def notes_of(inputs: Iterable[Input]) -> list[str]:
    return list(dict.fromkeys(note for source in inputs for note in source.notes))


def _inputs_at(path: Path, flags: ReadFlags, evaluating: bool) -> Iterator[Input]:
    if not path.exists():
        raise UserError(f"{path} is missing, or is a link to a file that is.")
    if not path.is_dir():
        yield Input(str(path))
        return
    folder = read_folder(path, flags.dataset_config)
    split, entries, notes = choose_split(folder, flags.dataset_split, evaluating)
    if folder.not_data:
        notes.append(f"left out, as not data by their names: {abridged(folder.not_data)}. To read them, give a glob.")
    inner_flags = replace(flags, dataset_split=None) if split else flags
    for entry in entries:
        for source in _inputs_at(entry, inner_flags, evaluating and not split):
            config = source.config or folder.config
            yield replace(source, split=split or source.split, config=config, notes=(*notes, *source.notes))


def _hub_input(name: str, flags: ReadFlags, evaluating: bool) -> Input:
    split = flags.dataset_split or "train"
    note = f"{name}: reading the split {split} from the hub, and leaving out any others"
    if evaluating and not flags.dataset_split:
        note = f"warning: {name} is evaluated on its training split. Give {name}@SPLIT for another."
    return Input(name, True, split, flags.dataset_config, (note,))


def _may_be_on_hub(name: str) -> bool:
    """Whether `name` can be `owner/dataset`. A name that looks like a mistyped path is never sent to the hub."""
    named_like_a_file = extension_of(name) in EXTENSIONS or extension_of(name) != Path(name.lower()).suffix
    return bool(HUB_NAME.fullmatch(name)) and not named_like_a_file and not os.path.exists(name.partition("/")[0])
