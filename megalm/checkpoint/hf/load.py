"""Opens a Hugging Face folder, config.json or hub name as a `ModelSource`."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from megalm.checkpoint.hf.names import Fused, their_tensors
from megalm.checkpoint.hf.stacked import unstacked
from megalm.checkpoint.source import ModelSource, OptimizerState, StoredShard, StoredTensor, mismatch
from megalm.checkpoint.tensor_files import DTYPES, File, TensorReader, open_safetensors, plain_name, read_json
from megalm.errors import UserError
from megalm.hub import resolve_folder
from megalm.models.config import ModelConfig
from megalm.models.families import Multimodal, families
from megalm.models.hf_config import CLASSIFIER, from_hf, head_from_hf, head_to_hf, is_multimodal
from megalm.tokenizer.files import TOKENIZER_FILES
from megalm.tokenizer.load import HUB_FILES

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION = "generation_config.json"
SOURCE_CONFIG = "source_config.json"  # A checkpoint's copy of the config.json that its weights first came with.
ATTACHMENTS = (*TOKENIZER_FILES, GENERATION)
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # In order of preference; each may be sharded.
OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")
# Attention masks and rotary frequencies, which older versions of transformers saved although they are not learned.
BUFFERS = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")
# What DDP, torch.compile, FSDP and activation checkpointing insert into parameter names.
WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def find_config(name: str) -> tuple[str, Path]:
    """The name of a model's folder, and its config.json or, if it holds PEFT's adapters, its adapter_config.json."""
    path = Path(name).expanduser()
    if path.is_file():
        return str(path.parent), path
    folder = resolve_folder(name, [*HUB_FILES, GENERATION, ADAPTER_CONFIG])
    for file in (ADAPTER_CONFIG, CONFIG):
        if (folder / file).is_file():
            return name, folder / file
    raise UserError(f"{name} holds neither a megalm checkpoint nor a Hugging Face {CONFIG}.")


def open_huggingface(name: str, path: Path, weights: bool) -> ModelSource:
    """`name` and `path` are from `find_config`."""
    entries = read_json(path)
    try:
        config = from_hf(entries)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    tensors: dict[str, StoredTensor] = {}
    digest = hashlib.sha256()
    dtype = "float32"
    if weights:
        stored = _with_hf_names(_read_weights(name), config, name)
        config = _with_stored_head(config, entries, stored, name)
        tensors = match_tensors(stored, their_tensors(config), f"the tensors in {name} do not fit its {CONFIG}")
        for key in sorted(stored):
            digest.update(key.encode() + _sample(stored[key]))
        dtype = Counter(tensor.dtype for tensor in stored.values() if len(tensor.shape) == 2).most_common(1)[0][0]
    else:
        digest.update(json.dumps(entries, sort_keys=True).encode())
    attached = [path.parent / file for file in ATTACHMENTS if (path.parent / file).is_file()]
    text_only = f"note: only the language model of {name} is used. Checkpoints and exports have no vision tower."
    return ModelSource(
        config=config,
        folder=path.parent,
        identity=digest.hexdigest(),
        dtype=dtype,
        weights=tensors,
        open_optimizer_state=lambda: _open_adam_state(name, config),
        attachments=[File(file, file.stat().st_size) for file in attached],
        notices=[text_only] if is_multimodal(entries) else [],
    )


def model_files(source: ModelSource) -> dict[str, bytes]:
    """The model's own settings files, which checkpoints pass on from the starting point to the export."""
    files = {name: content for name, content in source.files().items() if name in (GENERATION, SOURCE_CONFIG)}
    if source.state is None and (path := (source.base_folder or source.folder) / CONFIG).is_file():
        files[SOURCE_CONFIG] = path.read_bytes()
    return files


def _with_stored_head(
    config: ModelConfig, entries: dict[str, Any], stored: Mapping[str, TensorReader], name: str
) -> ModelConfig:
    """Many reward models' config.json is their base model's. The weights then tell that there is a scalar head."""
    head = f"{families()[config.arch].tensors.head}.weight"
    if "score.weight" not in stored or head in stored or len(stored["score.weight"].shape) != 2:
        return config
    # Such a model may also be a language model.
    if config.tied and entries.get("architectures") and not config.num_labels:
        classifier = head_to_hf(config, families()[config.arch])["architectures"]
        raise UserError(
            f"the tensors in {name} do not fit its {CONFIG} (unused: score.weight). If it is a reward model, set "
            f'"architectures": {json.dumps(classifier)} there.'
        )
    outputs = stored["score.weight"].shape[0]
    stated = {"num_labels": outputs} if not (entries.get("num_labels") or entries.get("id2label")) else {}
    config = replace(config, **head_from_hf(entries | stated | {"architectures": [CLASSIFIER]}))
    if config.num_labels != outputs:
        raise UserError(
            f"score.weight in {name} has {outputs} outputs, but its {CONFIG} describes {config.num_labels}. Set "
            f'"num_labels": {outputs} there, and remove "id2label" and "label2id".'
        )
    return replace(config, score_bias="score.bias" in stored)


def _read_weights(name: str) -> dict[str, TensorReader]:
    for single in WEIGHT_FILES:
        index = f"{single}.index.json"
        folder = resolve_folder(name, [single, index])
        if (folder / single).is_file():
            return read_file(folder / single)
        if (folder / index).is_file():
            weight_map = read_json(folder / index).get("weight_map")
            if not isinstance(weight_map, dict) or not all(map(plain_name, weight_map.values())):
                raise UserError(f'{folder / index} needs a "weight_map" from tensor names to files beside it.')
            files = sorted(set(weight_map.values()))
            folder = resolve_folder(name, files)
            shards = {file: read_file(folder / file) for file in files}
            everything = {key: tensor for shard in shards.values() for key, tensor in shard.items()}
            return everything | {key: shards[file][key] for key, file in weight_map.items() if key in shards[file]}
    names = " or ".join(WEIGHT_FILES)
    raise UserError(f"{name} has no {names}, sharded or not. Use --model-config for its architecture alone.")


def read_file(path: Path) -> dict[str, TensorReader]:
    if path.suffix == ".safetensors":
        return dict(open_safetensors(path))
    from megalm.checkpoint.hf.torch_files import read_weights

    return read_weights(path)


def _open_adam_state(name: str, config: ModelConfig) -> OptimizerState:
    folder = resolve_folder(name, list(OPTIMIZER_FILES))
    path = next((folder / file for file in OPTIMIZER_FILES if (folder / file).is_file()), None)
    if path is None:
        raise UserError(f"it has no {OPTIMIZER_FILES[0]}")
    from megalm.checkpoint.hf.torch_files import read_adam_state

    step, kinds = read_adam_state(path)
    named = {kind: _with_hf_names(tensors, config, path.name) for kind, tensors in kinds.items()}
    complaint = f"{path.name} does not match the weights"
    expected = their_tensors(config)
    return OptimizerState(step, {kind: match_tensors(tensors, expected, complaint) for kind, tensors in named.items()})


def _with_hf_names(found: Mapping[str, TensorReader], config: ModelConfig, origin: str) -> dict[str, TensorReader]:
    """Renames tensors as transformers' model names them. Drops buffers, and the second copy of a tied embedding."""
    naming = families()[config.arch].tensors
    expected = their_tensors(config)
    head = f"{naming.head}.weight"
    embedding = next(iter(expected))
    tensors = {}
    bare = {".".join(word for word in key.split(".") if word not in WRAPPERS): found[key] for key in found}
    if multimodal := families()[config.arch].multimodal:
        bare = _language_model(bare, multimodal)
    for key, tensor in unstacked(bare, naming):
        key = head if key == "lm_head.weight" else f"{naming.body}.{key}" if f"{naming.body}.{key}" in expected else key
        if BUFFERS.fullmatch(f".{key}"):
            continue
        if tensor.dtype not in DTYPES:
            known = ", ".join(DTYPES)
            raise UserError(f"{key} in {origin} is {tensor.dtype}. megalm reads {known}, not quantized models.")
        tensors[key] = tensor
    if config.tied and head in tensors:
        copy = tensors.pop(head)
        kept = tensors.setdefault(embedding, copy)
        if kept.shape != copy.shape or (kept.shape == expected[embedding].shape and _sample(kept) != _sample(copy)):
            remedy = f'Set "tie_word_embeddings": false in its {CONFIG}'
            raise UserError(f"{head} in {origin} differs from its embedding. {remedy}.")
    return tensors


def _language_model(found: Mapping[str, TensorReader], multimodal: Multimodal) -> dict[str, TensorReader]:
    """The tensors of a multimodal model's language model, as it names them alone. A text model's stay as they are."""
    tensors = {}
    for key, tensor in found.items():
        prefix = next((prefix for prefix in multimodal.prefixes if key.startswith(prefix)), "")
        if not key.startswith(multimodal.skipped):
            tensors[multimodal.prefixes.get(prefix, "") + key.removeprefix(prefix)] = tensor
    return tensors


def match_tensors(
    stored: Mapping[str, TensorReader], expected: Mapping[str, Fused], complaint: str
) -> dict[str, StoredTensor]:
    """Maps transformers' fused tensors to megalm's. `complaint` starts the error if they are not those expected."""
    if fault := mismatch(*({key: tensor.shape for key, tensor in side.items()} for side in (stored, expected))):
        raise UserError(f"{complaint} ({fault}).")
    tensors: dict[str, StoredTensor] = {}
    for key, fused in expected.items():
        for run in fused.runs:
            shape = (run.size, *run.global_shape[1:])
            shard = StoredShard(stored[key], run.global_offset, shape, run.at, fused.transposed)
            tensors.setdefault(run.name, StoredTensor(run.global_shape, [])).shards.append(shard)
    return tensors


def _sample(tensor: TensorReader) -> bytes:
    """The bytes that stand for a tensor in a model's identity: all of a vector, or four rows of a matrix."""
    rows = tensor.shape[0]
    if len(tensor.shape) == 1:
        return bytes(tensor.raw(0, rows))
    return b"".join(tensor.raw(row, row + 1) for row in (0, rows // 3, 2 * rows // 3, rows - 1))
