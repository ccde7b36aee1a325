"""Finds the splits of a local or hub data set, as `datasets.load_dataset` would."""

import json
import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from megalm.config.data import ReadFlags
from megalm.data.cache import Cache
from megalm.data.readers.inputs import list_inputs, saved_split_names
from megalm.data.readers.tables import hub_errors
from megalm.errors import UserError

Splits = dict[str, tuple[str, ...]]  # Each split's inputs, in the form PATH[@SPLIT].
SHARD_NAME = re.compile(r"(?P<split>\w+)-\d{5}-of-\d{5}")
SPLIT_NAME = re.compile(r"(?P<split>train|valid(ation(_[a-z]+)?)?|dev|test)([-_.\d]|$)")
SYNONYMS = {"valid": "validation", "dev": "validation"}


def local_splits(path: Path) -> Splits:
    """The splits that `save_to_disk` recorded or that file and folder names show. A lone split is called `train`."""
    if (path / "dataset_dict.json").is_file():
        return {split: (str(path / split),) for split in saved_split_names(path)}
    files: dict[str, list[str]] = defaultdict(list)
    if not (path.is_file() or (path / "state.json").is_file()):
        for source in list_inputs([str(path)], ReadFlags()):
            parts = Path(os.path.relpath(source.name, path)).parts
            match = next(filter(None, map(SPLIT_NAME.match, parts)), None) or SHARD_NAME.match(parts[-1])
            files[SYNONYMS.get(match["split"], match["split"]) if match else ""].append(source.name)
    if len(files) <= 1:
        return {"train": (str(path),)}
    if "" in files:
        raise UserError(f"the name of {files[''][0]} does not say which split it is in, as the others' do. Move it.")
    return {split: tuple(names) for split, names in files.items()}


def hub_split_names(name: str, config: str | None, cache: Cache) -> tuple[str, ...]:
    """The splits of a data set on the hub. They are cached, so that a job that resumes needs no network."""
    path = cache.path("splits", (name, config or ""))
    with suppress(OSError, ValueError):
        return tuple(json.loads(path.read_bytes()))
    names = _ask_hub(name, config)
    with suppress(OSError):
        cache.store(path, [json.dumps(names).encode()])
    return names


def split_in(splits: Splits, split: str, name: str) -> tuple[str, ...]:
    """The inputs of one split of the data set `name`."""
    if split not in splits:
        raise UserError(f"{name} has no split {split!r}, only {', '.join(splits)}. Add it, or name another data set.")
    return splits[split]


def _ask_hub(name: str, config: str | None) -> tuple[str, ...]:
    with hub_errors(name, "Check the name, or give a local folder"):
        import datasets

        return tuple(map(str, datasets.get_dataset_split_names(name, config)))
