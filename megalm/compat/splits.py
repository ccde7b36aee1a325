"""Finds the splits of a data set that is named as `datasets.load_dataset` would take it."""

import json
import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from megalm.compat.table import Call
from megalm.config.data import ReadFlags
from megalm.data.cache import Cache, open_cache
from megalm.data.readers.inputs import list_inputs
from megalm.errors import UserError

Splits = dict[str, tuple[str, ...]]  # For each split, its inputs in the form PATH[@SPLIT].
# Names from before the hub's data sets had owners.
OWNERS = {"openwebtext": "Skylion007", "wikitext": "Salesforce", "c4": "allenai"}
SHARD = re.compile(r"(?P<split>\w+)-\d{5}-of-\d{5}")
NAMED = re.compile(r"(?P<split>train|valid(ation(_[a-z]+)?)?|dev|test)([-_.\d]|$)")
SYNONYMS = {"valid": "validation", "dev": "validation"}


def splits_of(call: Call, name: str, config: str | None = None, usual: tuple[str, ...] = ()) -> Splits:
    """With `usual`, a data set on the hub is taken to have those splits, and is not asked."""
    local = Path(name).expanduser()
    if local.exists():
        return _local_splits(local)
    name = f"{OWNERS[name]}/{name}" if name in OWNERS else name
    try:
        if not all(source.on_hub for source in list_inputs([name], ReadFlags())):
            return {"train": (name,)}
        names = usual or _hub_splits(name, config, open_cache(call.native.get("data_cache_path")))
    except UserError:
        if not call.printing:
            raise
        names = usual or ("train",)
        call.notes.append(f"{name} cannot be read from here, so its splits are taken to be: {', '.join(names)}")
    return {split: (f"{name}@{split}",) for split in names}


def split_in(splits: Splits, split: str, name: str) -> tuple[str, ...]:
    if split not in splits:
        raise UserError(f"{name} has no split {split!r}, only {', '.join(splits)}. Add it, or name another data set.")
    return splits[split]


def _local_splits(folder: Path) -> Splits:
    if (folder / "dataset_dict.json").is_file():
        try:
            return {
                split: (str(folder / split),)
                for split in json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            }
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{folder} is a damaged Hugging Face data set ({error!r}). Save it again.") from None
    if folder.is_file() or (folder / "state.json").is_file():
        return {"train": (str(folder),)}
    files: dict[str | None, list[str]] = defaultdict(list)
    for source in list_inputs([str(folder)], ReadFlags()):
        parts = Path(os.path.relpath(source.name, folder)).parts
        match = next(filter(None, map(NAMED.match, parts)), None) or SHARD.match(parts[-1])
        files[match and SYNONYMS.get(match["split"], match["split"])].append(source.name)
    if None in files and len(files) > 1:
        raise UserError(f"the name of {files[None][0]} does not say which split it is in, as the others' do. Move it.")
    return (
        {split or "train": tuple(paths) for split, paths in files.items()}
        if len(files) > 1
        else {"train": (str(folder),)}
    )


def _hub_splits(name: str, config: str | None, cache: Cache) -> tuple[str, ...]:
    """Remembered, like the rows themselves, so that a job that resumes needs no network."""
    path = cache.path("splits", (name, config or ""))
    with suppress(OSError, ValueError):
        return tuple(json.loads(path.read_bytes()))
    names = _ask_hub(name, config)
    with suppress(OSError):
        cache.store(path, [json.dumps(names).encode()])
    return names


def _ask_hub(name: str, config: str | None) -> tuple[str, ...]:
    try:
        import datasets
    except ImportError:
        raise UserError(f"{name} does not exist here, and a hub data set needs `pip install datasets`.") from None
    try:
        return tuple(map(str, datasets.get_dataset_split_names(name, config)))
    except Exception as error:  # It raises its own errors, its HTTP library's and pyarrow's.
        raise UserError(
            f"{name} does not exist here, and could not be read as a data set on the Hugging Face hub "
            f"({' '.join(str(error).split())[:500]}). Check the name, or give a local folder."
        ) from None
