"""Opens a Hugging Face folder, config.json or hub name as a `Source`."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from megalm.checkpoint.hf.names import NAMINGS, their_tensors
from megalm.checkpoint.source import ModelSource, Moments, StoredShard, StoredTensor, TensorReader, mismatch, no_moments
from megalm.checkpoint.tensor_files import DTYPES, File, plain_name, read_header, read_json
from megalm.errors import UserError
from megalm.hub import resolve_folder
from megalm.models.config import ModelConfig
from megalm.models.families.hf_config import from_hf
from megalm.tokenizer.load import TOKENIZER_FILES

CONFIG = "config.json"
ATTACHMENTS = (*TOKENIZER_FILES, "generation_config.json")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # In order of preference; each may be sharded.
OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")
# Masks and rotary frequencies, which older releases saved although they are not learned.
BUFFERS = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")
WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def open_huggingface(name: str, weights: bool) -> ModelSource:
    path = Path(name).expanduser()
    if path.is_file():
        name = str(path.parent)
    else:
        path = resolve_folder(name, [CONFIG, *ATTACHMENTS]) / CONFIG
        if not path.is_file():
            raise UserError(f"{name} holds neither a megalm checkpoint nor a Hugging Face {CONFIG}.")
    entries, folder = read_json(path), path.parent
    try:
        config = from_hf(entries)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    wholes: dict[str, StoredTensor] = {}
    digest, dtype = hashlib.sha256(), "float32"
    if weights:
        stored = _by_their_names(_read_weights(name), config, name)
        wholes = _match(stored, config, f"the tensors in {name} do not fit its {CONFIG}")
        for key in sorted(stored):
            digest.update(key.encode() + _sample(stored[key]))
        dtype = Counter(tensor.dtype for tensor in stored.values() if len(tensor.shape) == 2).most_common(1)[0][0]
    else:
        digest.update(json.dumps(entries, sort_keys=True).encode())
    attached = [folder / file for file in ATTACHMENTS if (folder / file).is_file()]
    return ModelSource(
        config=config,
        folder=folder,
        identity=digest.hexdigest(),
        dtype=dtype,
        weights=wholes,
        find_moments=lambda: _find_moments(name, config),
        attachments=[File(file, file.stat().st_size) for file in attached],
    )


def _read_weights(name: str) -> dict[str, TensorReader]:
    for single in WEIGHT_FILES:
        index = f"{single}.index.json"
        folder = resolve_folder(name, [single, index])
        if (folder / single).is_file():
            return _read_file(folder / single)
        if (folder / index).is_file():
            places = read_json(folder / index).get("weight_map")
            if not isinstance(places, dict) or not all(map(plain_name, places.values())):
                raise UserError(f'{folder / index} needs a "weight_map" from tensor names to files beside it.')
            files = sorted(set(places.values()))
            folder = resolve_folder(name, files)
            shards = {file: _read_file(folder / file) for file in files}
            everything = {key: tensor for shard in shards.values() for key, tensor in shard.items()}
            return everything | {key: shards[file][key] for key, file in places.items() if key in shards[file]}
    raise UserError(
        f"{name} has no {' or '.join(WEIGHT_FILES)}, whole or sharded. Use --model-config for its architecture alone."
    )


def _read_file(path: Path) -> dict[str, TensorReader]:
    if path.suffix == ".safetensors":
        return dict(read_header(path))
    from megalm.checkpoint.hf.torch_files import read_weights

    return read_weights(path)


def _find_moments(name: str, config: ModelConfig) -> Moments:
    folder = resolve_folder(name, list(OPTIMIZER_FILES))
    path = next((folder / file for file in OPTIMIZER_FILES if (folder / file).is_file()), None)
    if path is None:
        raise no_moments(name, f"it has no {OPTIMIZER_FILES[0]}")
    from megalm.checkpoint.hf.torch_files import read_moments

    count, kinds = read_moments(path)
    try:
        named = {kind: _by_their_names(tensors, config, path.name) for kind, tensors in kinds.items()}
        return count, {
            kind: _match(tensors, config, "they do not match the weights") for kind, tensors in named.items()
        }
    except UserError as error:
        raise no_moments(path, str(error).rstrip(".")) from None


def _by_their_names(found: Mapping[str, TensorReader], config: ModelConfig, where: str) -> dict[str, TensorReader]:
    """Under the names of transformers' own model, without buffers, and with a tied tensor once."""
    naming, expected = NAMINGS[config.arch], their_tensors(config)
    head, embedding = f"{naming.head}.weight", next(iter(expected))
    tensors = {}
    for key, tensor in found.items():
        key = ".".join(word for word in key.split(".") if word not in WRAPPERS)
        key = head if key == "lm_head.weight" else f"{naming.body}.{key}" if f"{naming.body}.{key}" in expected else key
        if BUFFERS.fullmatch(f".{key}"):
            continue
        if tensor.dtype not in DTYPES:
            raise UserError(
                f"{key} in {where} is {tensor.dtype}. megalm reads {', '.join(DTYPES)}, not quantized models."
            )
        tensors[key] = tensor
    if config.tied and head in tensors:
        copy = tensors.pop(head)
        kept = tensors.setdefault(embedding, copy)
        if kept.shape != copy.shape or (kept.shape == expected[embedding].shape and _sample(kept) != _sample(copy)):
            raise UserError(
                f'{head} in {where} differs from its embedding. Set "tie_word_embeddings": false in its {CONFIG}.'
            )
    return tensors


def _match(stored: Mapping[str, TensorReader], config: ModelConfig, complaint: str) -> dict[str, StoredTensor]:
    expected = their_tensors(config)
    fault = mismatch(*({key: tensor.shape for key, tensor in side.items()} for side in (stored, expected)))
    if fault:
        raise UserError(f"{complaint} ({fault}).")
    wholes: dict[str, StoredTensor] = {}
    for key, fused in expected.items():
        for run in fused.runs:
            part = StoredShard(
                stored[key], run.global_offset, (run.size, *run.global_shape[1:]), run.at, fused.transposed
            )
            wholes.setdefault(run.name, StoredTensor(run.global_shape, [])).parts.append(part)
    return wholes


def _sample(tensor: TensorReader) -> bytes:
    """All of a vector, or a few rows of a matrix: training changes these as surely as the rest."""
    rows = tensor.shape[0]
    if len(tensor.shape) == 1:
        return bytes(tensor.raw(0, rows))
    return b"".join(tensor.raw(row, row + 1) for row in (0, rows // 3, 2 * rows // 3, rows - 1))
