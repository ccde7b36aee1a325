"""Finds the splits of a local data set, as `datasets.load_dataset` would."""

import os
import re
from collections import defaultdict
from pathlib import Path

from megalm.config.data import ReadFlags
from megalm.data.readers.inputs import list_inputs, saved_list
from megalm.errors import UserError

Splits = dict[str, tuple[str, ...]]  # Each split's inputs, in the form PATH[@SPLIT].
SHARD_NAME = re.compile(r"(?P<split>\w+)-\d{5}-of-\d{5}")
SPLIT_NAME = re.compile(r"(?P<split>train|valid(ation(_[a-z]+)?)?|dev|test)([-_.\d]|$)")
SYNONYMS = {"valid": "validation", "dev": "validation"}


def local_splits(path: Path) -> Splits:
    """The splits that `save_to_disk` recorded or that file and folder names show. A lone split is called `train`."""
    if (path / "dataset_dict.json").is_file():
        return {split: (str(path / split),) for split in saved_list(path / "dataset_dict.json")}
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
