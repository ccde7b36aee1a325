"""A checkpoint's index.json: its tensors, the file and offset of each shard, and checksums. See docs/checkpoints.md."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megalm.checkpoint.source import ModelSource, OptimizerState, StoredShard, StoredTensor, mismatch
from megalm.checkpoint.tensor_files import Damaged, File, FileTensor, plain_name, read_json
from megalm.distributed.sharding import WEIGHT
from megalm.errors import UserError
from megalm.files import atomic_write
from megalm.models.config import LongRope, ModelConfig
from megalm.models.spec import stored_shapes

INDEX, FORMAT, VERSION = "index.json", "megalm-checkpoint", 2
# Version 2 adds Muon's state and several fields of ModelConfig. A checkpoint that uses none of those is written as
# version 1, for older readers. They know only these kinds of tensor, and fail on these fields of ModelConfig.
VERSION_1_KINDS = {WEIGHT, "exp_avg", "exp_avg_sq"}
VERSION_1_ARCHS = {"gpt2", "neox", "llama", "mistral", "qwen2", "qwen3"}
VERSION_2_DEFAULTS = {
    field.name: field.default
    for field in dataclasses.fields(ModelConfig)
    if field.name in ("full_attention_layers", "qk_norm_across_heads", "num_experts", "final_logit_softcapping")
    or field.name.startswith("moe_")
    or field.name in ("norm_placement", "zero_centered_norms", "scale_embeddings", "query_pre_attn_scalar")
    or field.name in ("local_rotary_base", "local_rotary_scaling", "no_rope_layers", "lora")
}
MODEL = "model"  # The name of a run's main model. A checkpoint may hold others, such as PPO's value model.
Json = dict[str, Any]


def optimizer_step_key(model: str) -> str:
    """The key under which the trainer's state holds a model's optimizer step count."""
    return "optimizer_step" if model == MODEL else f"optimizer_step/{model}"


def build_index(
    step: int, configs: Mapping[str, ModelConfig], state: Json, rank_files: Iterable[Json], attachments: Json
) -> bytes:
    """Builds index.json. Each of `rank_files` has a file's `name`, its size and checksums, and its `shards`."""
    files: Json = {}
    tensors: Json = {}
    for entry in rank_files:
        files[entry["name"]] = entry["file"]
        for key, global_shape, *location in entry["shards"]:
            tensors.setdefault(key, {"shape": global_shape, "pieces": []})["pieces"].append([entry["name"], *location])
    if fault := _incomplete(tensors, configs):
        raise UserError(f"the ranks' shards do not make up the model ({fault}).")
    models = {model: _stored_fields(config) for model, config in configs.items()}
    new_kinds = {key.split("/")[1] for key in tensors} - VERSION_1_KINDS
    version = 2 if new_kinds or any(VERSION_2_DEFAULTS.keys() & fields for fields in models.values()) else 1
    header = {"format": FORMAT, "version": version, "step": step, "run": state.get("run"), "state": state}
    return _serialise(header | {"models": models, "attachments": attachments, "shards": files, "tensors": tensors})


def _serialise(index: Json) -> bytes:
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (index | {"checksum": _digest(index)}).items()]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def open_step(folder: Path, model: str = MODEL) -> ModelSource:
    """Checks the index, the attachments and the sizes of the shard files. Tensors are checked when they are read."""
    index = _read_index(folder / INDEX)
    if model not in index["models"]:
        raise UserError(f"{folder} has no model called {model!r}, only {', '.join(index['models'])}.")
    shard_files = _files(folder, index["shards"])
    attachments = _files(folder, index["attachments"])
    for file in attachments.values():
        file.read(0, file.size)
    tensors: dict[str, dict[str, StoredTensor]] = {}
    for key, entry in index["tensors"].items():
        owner, kind, name = key.split("/")
        if owner == model:
            shards = [
                StoredShard(FileTensor(shard_files[file], byte, dtype, tuple(shape)), tuple(offset), tuple(shape))
                for file, byte, dtype, offset, shape in entry["pieces"]
            ]
            tensors.setdefault(kind, {})[name] = StoredTensor(tuple(entry["shape"]), shards)
    weights = tensors.pop(WEIGHT, {})
    config = ModelConfig.from_json(index["models"][model])
    if fault := mismatch({name: tensor.shape for name, tensor in weights.items()}, stored_shapes(config)):
        raise UserError(f"the tensors in {folder} are not those of its model ({fault}).")

    def open_optimizer_state() -> OptimizerState:
        step = index["state"].get(optimizer_step_key(model))
        if step is None or not tensors:
            raise UserError("the checkpoint holds only weights")
        return OptimizerState(step, tensors)

    return ModelSource(
        config=config,
        folder=folder,
        identity=index["checksum"],
        dtype=index["state"].get("dtype", "float32"),
        weights=weights,
        open_optimizer_state=open_optimizer_state,
        attachments=list(attachments.values()),
        shard_files=list(shard_files.values()),
        state=index["state"],
        step=index["step"],
    )


def _stored_fields(config: ModelConfig) -> Json:
    """Leaves out the fields of version 2 if a reader of version 1 can build the model without them."""
    fields = dataclasses.asdict(config)
    if config.arch not in VERSION_1_ARCHS or isinstance(config.rotary_scaling, LongRope):
        return fields
    if any(fields[name] != default for name, default in VERSION_2_DEFAULTS.items()):
        return fields
    return {name: value for name, value in fields.items() if name not in VERSION_2_DEFAULTS}


def _digest(index: Json) -> str:
    covered = {key: value for key, value in index.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(covered, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _read_index(path: Path) -> Json:
    index = read_json(path)
    version = index.get("version")
    # The version is checked first, because a later version may compute the checksum differently.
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
        stored = sum(math.prod(shape) for *_, shape in entry["pieces"])
        if stored != math.prod(entry["shape"]):
            return f"{stored} elements for the {math.prod(entry['shape'])} of {name}"
    for model, config in configs.items():
        prefix = f"{model}/{WEIGHT}/"
        found = {key.removeprefix(prefix): tuple(of["shape"]) for key, of in tensors.items() if key.startswith(prefix)}
        if fault := mismatch(found, stored_shapes(config)):
            return fault
    return None


def amend(step: Path, config: ModelConfig) -> None:
    """Atomically replaces the model config in a checkpoint's index. `config` must describe the same tensors."""
    index = _read_index(step / INDEX)
    index["models"][MODEL] = _stored_fields(config)
    try:
        with atomic_write(step / INDEX) as temporary:
            temporary.write_bytes(_serialise(index))
    except OSError as error:
        raise UserError(f"cannot update {step / INDEX}: {error.strerror}. Run the command again.") from None
