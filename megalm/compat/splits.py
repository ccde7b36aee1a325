"""Finds the splits of the data set that another trainer's command line names."""

from pathlib import Path

from megalm.compat.table import Call
from megalm.config.data import ReadFlags
from megalm.data.cache import open_cache
from megalm.data.readers.inputs import list_inputs
from megalm.data.readers.splits import Splits, hub_split_names, local_splits, split_in
from megalm.errors import UserError

__all__ = ["Splits", "split_in", "splits_of"]

# The hub owners of data sets that older scripts name without one.
OWNERS = {"openwebtext": "Skylion007", "wikitext": "Salesforce", "c4": "allenai"}


def splits_of(call: Call, name: str, config: str | None = None, usual: tuple[str, ...] = ()) -> Splits:
    """If `usual` names splits, a hub data set is assumed to have them, and the hub is not contacted."""
    if (local := Path(name).expanduser()).exists():
        return local_splits(local)
    name = f"{OWNERS[name]}/{name}" if name in OWNERS else name
    try:
        if not all(source.on_hub for source in list_inputs([name], ReadFlags())):
            return {"train": (name,)}
        names = usual or hub_split_names(name, config, open_cache(call.native.get("data_cache_path")))
    except UserError:
        if not call.printing:
            raise
        names = usual or ("train",)
        call.notes.append(f"{name} cannot be read from here, so its splits are taken to be: {', '.join(names)}")
    return {split: (f"{name}@{split}",) for split in names}
