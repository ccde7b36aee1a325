"""Finds the splits of the data set that another trainer's command line names."""

import json
from contextlib import suppress
from pathlib import Path

from megalm.compat.table import Call
from megalm.config.data import ReadFlags
from megalm.data.cache import open_cache
from megalm.data.readers.inputs import inputs_of
from megalm.data.readers.split_choice import has_splits
from megalm.data.readers.splits import read_folder
from megalm.data.readers.tables import hub_errors
from megalm.errors import UserError

Splits = dict[str, tuple[str, ...]]  # Each split's inputs, in the form PATH[@SPLIT].
# The hub owners of data sets that older scripts name without one.
OWNERS = {"openwebtext": "Skylion007", "wikitext": "Salesforce", "c4": "allenai"}


def splits_of(call: Call, name: str, config: str | None = None, usual: tuple[str, ...] = ()) -> Splits:
    """The data set's splits. If `usual` names some, a hub data set is assumed to have them, without asking."""
    if (local := Path(name).expanduser()).exists():
        return local_splits(local, config)
    name = f"{OWNERS[name]}/{name}" if name in OWNERS else name
    try:
        if not all(source.on_hub for source in inputs_of(name, ReadFlags())):
            return {"train": (name,)}
        names = usual or _hub_split_names(call, name, config)
    except UserError:
        if not call.printing:
            raise
        names = usual or ("train",)
        call.notes.append(f"{name} cannot be read from here, so its splits are taken to be: {', '.join(names)}")
    return {split: (f"{name}@{split}",) for split in names}


def local_splits(path: Path, config: str | None = None) -> Splits:
    """The splits that a folder's metadata or names show. A file, or a folder without several splits, is `train`."""
    folder = read_folder(path, config) if path.is_dir() else None
    if config and not (folder and folder.config):
        raise UserError(f"{path} has no configurations, so {config!r} selects nothing. Leave it out.")
    if folder is None or (folder.strays and not has_splits(folder)):
        return {"train": (str(path),)}
    if folder.strays and not folder.config:
        raise UserError(f"the name of {folder.strays[0]} does not say which split it is in, as others do. Move it.")
    if len(folder.splits) <= 1 and not (folder.config or (path / "dataset_dict.json").is_file()):
        return {"train": (str(path),)}
    # The scripts look for `validation`, which shards may call `valid` or `dev`.
    names = {split: "validation" if split in ("valid", "dev") else split for split in folder.splits}
    return {names[split]: tuple(map(str, entries)) for split, entries in folder.splits.items() if entries}


def split_in(splits: Splits, split: str, name: str) -> tuple[str, ...]:
    """The inputs of one split of the data set `name`."""
    if split not in splits:
        raise UserError(f"{name} has no split {split!r}, only {', '.join(splits)}. Add it, or name another data set.")
    return splits[split]


def _hub_split_names(call: Call, name: str, config: str | None) -> tuple[str, ...]:
    """A hub data set's split names. They are cached, so that a job that resumes needs no network."""
    cache = open_cache(call.native.get("data_cache_path"))
    path = cache.path("splits", (name, config or ""))
    with suppress(OSError, ValueError):
        return tuple(json.loads(path.read_bytes()))
    names = _ask_hub(name, config)
    with suppress(OSError):
        cache.store(path, [json.dumps(names).encode()])
    return names


def _ask_hub(name: str, config: str | None) -> tuple[str, ...]:
    with hub_errors(name, "Check the name, or give a local folder"):
        import datasets

        return tuple(map(str, datasets.get_dataset_split_names(name, config)))
