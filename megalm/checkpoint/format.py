"""A step's index.json: what was saved, where each piece lies, and the checksums. docs/checkpoints.md has the format."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megalm.checkpoint.source import (
    MOMENTS,
    WEIGHT,
    ModelSource,
    Moments,
    StoredShard,
    StoredTensor,
    mismatch,
    no_moments,
)
from megalm.checkpoint.tensor_files import Damaged, File, FileTensor, plain_name, read_json
from megalm.errors import UserError
from megalm.files import atomic_write
from megalm.models.config import ModelConfig
from megalm.models.spec import global_shapes

INDEX, FORMAT, VERSION = "index.json", "megalm-checkpoint", 1
MODEL = "model"  # The prefix of a run's own model. PPO saves its value model beside it.
Json = dict[str, Any]


def optimizer_step_key(model: str) -> str:
    """Where the state has Adam's count for a model."""
    return "optimizer_step" if model == MODEL else f"optimizer_step/{model}"


def build_index(
    step: int, configs: Mapping[str, ModelConfig], state: Json, shards: Iterable[Json], attachments: Json
) -> bytes:
    """Each of `shards` has a rank's file `name`, its `file` entry, and its `pieces` with their tensors' names."""
    files: Json = {}
    tensors: Json = {}
    for shard in shards:
        files[shard["name"]] = shard["file"]
        for name, whole, *piece in shard["pieces"]:
            tensors.setdefault(name, {"shape": whole, "pieces": []})["pieces"].append([shard["name"], *piece])
    fault = _incomplete(tensors, configs)
    if fault:
        raise UserError(f"the ranks' pieces do not make up the model ({fault}).")
    index = {
        "format": FORMAT,
        "version": VERSION,
        "step": step,
        "run": state.get("run"),
        "state": state,
        "models": {model: dataclasses.asdict(config) for model, config in configs.items()},
        "attachments": attachments,
        "shards": files,
        "tensors": tensors,
    }
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (index | {"checksum": _digest(index)}).items()]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def open_step(folder: Path, model: str = MODEL) -> ModelSource:
    """Checks the index, the attachments and the sizes of the shards. Tensors are checked when they are read."""
    index = _read_index(folder / INDEX)
    if model not in index["models"]:
        raise UserError(f"{folder} has no model called {model!r}, only {', '.join(index['models'])}.")
    shards, attachments = (_files(folder, index[group]) for group in ("shards", "attachments"))
    for file in attachments.values():
        file.read(0, file.size)
    tensors: dict[str, dict[str, StoredTensor]] = {kind: {} for kind in (WEIGHT, *MOMENTS)}
    for key, entry in index["tensors"].items():
        owner, kind, name = key.split("/")
        if owner == model:
            parts = [
                StoredShard(FileTensor(shards[file], offset, dtype, tuple(shape)), tuple(corner), tuple(shape))
                for file, offset, dtype, corner, shape in entry["pieces"]
            ]
            tensors[kind][name] = StoredTensor(tuple(entry["shape"]), parts)
    config, state = ModelConfig.from_json(index["models"][model]), index["state"]
    faults = {
        kind: mismatch({name: whole.shape for name, whole in wholes.items()}, global_shapes(config))
        for kind, wholes in tensors.items()
    }
    if faults[WEIGHT]:
        raise UserError(f"the tensors in {folder} are not those of its model ({faults[WEIGHT]}).")

    def find_moments() -> Moments:
        if any(faults.values()) or state.get(optimizer_step_key(model)) is None:
            raise no_moments(folder, "it was saved without them")
        return state[optimizer_step_key(model)], tensors

    return ModelSource(
        config=config,
        folder=folder,
        identity=index["checksum"],
        dtype=state.get("dtype", "float32"),
        weights=tensors[WEIGHT],
        find_moments=find_moments,
        attachments=list(attachments.values()),
        shards=list(shards.values()),
        state=state,
        step=index["step"],
    )


def _digest(index: Json) -> str:
    covered = {key: value for key, value in index.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(covered, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _read_index(path: Path) -> Json:
    index = read_json(path)
    version = index.get("version")
    # Before the checksum, which a later version may compute in another way.
    if index.get("format") == FORMAT and isinstance(version, int) and version > VERSION:
        raise UserError(
            f"{path.parent} has checkpoint format version {version}, and this megalm reads up to {VERSION}. "
            "Upgrade megalm."
        )
    if index.get("checksum") != _digest(index):
        raise Damaged(f"{path} is damaged: its checksum is wrong.")
    return index


def _files(folder: Path, entries: Json) -> dict[str, File]:
    if not all(map(plain_name, entries)):
        raise Damaged(f"{folder / INDEX} is damaged: it names a file outside its folder.")
    files = {name: File(folder / name, entry["size"], entry["checksums"]) for name, entry in entries.items()}
    for file in files.values():
        file.check_size()
    return files


def _incomplete(tensors: Json, configs: Mapping[str, ModelConfig]) -> str | None:
    for name, entry in tensors.items():
        held, needed = sum(math.prod(shape) for *_, shape in entry["pieces"]), math.prod(entry["shape"])
        if held != needed:
            return f"{held} elements for the {needed} of {name}"
    for model, config in configs.items():
        prefix = f"{model}/{WEIGHT}/"
        found = {key.removeprefix(prefix): tuple(of["shape"]) for key, of in tensors.items() if key.startswith(prefix)}
        if fault := mismatch(found, global_shapes(config)):
            return fault
    return None


def amend(step: Path, config: ModelConfig) -> None:
    """`config` must have the same tensors. The index is replaced atomically, so the save stays whole."""
    index = _read_index(step / INDEX)
    index["models"][MODEL] = dataclasses.asdict(config)
    index["checksum"] = _digest(index)
    try:
        with atomic_write(step / INDEX) as aside:
            aside.write_text(json.dumps(index) + "\n")
    except OSError as error:
        raise UserError(f"cannot update {step / INDEX}: {error.strerror}. Run the command again.") from None
