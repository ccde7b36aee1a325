"""PEFT's adapter folders: their settings and tensor names, and opening one as a `ModelSource`."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from megalm.checkpoint.hf.load import ADAPTER_CONFIG, ATTACHMENTS, GENERATION, SOURCE_CONFIG, match_tensors, read_file
from megalm.checkpoint.hf.names import Fused, Rows, their_tensors
from megalm.checkpoint.hf.publish import MANIFEST
from megalm.checkpoint.source import ModelSource, OptimizerState, some_of
from megalm.checkpoint.tensor_files import DTYPES, File, TensorReader, read_json, read_json_or_empty
from megalm.config.lora import target_names
from megalm.distributed.sharding import LORA_A, LORA_B, TOKEN_ROWS, VOCAB_TABLES
from megalm.errors import UserError
from megalm.hub import resolve_folder
from megalm.models.config import LoRAConfig, ModelConfig
from megalm.models.families import families
from megalm.models.spec import lora_modules, stored_shapes
from megalm.tokenizer.files import VOCABULARY_FILES

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # In order of preference.
PREFIX = "base_model.model."
TOKEN_DELTA = "token_adapter.trainable_tokens_delta"  # In spite of its name, it replaces the rows.
# The settings that are read, that the tensors tell, or that do not change what an adapter computes.
UNDERSTOOD = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "trainable_token_indices", "base_model_name_or_path"),
    *("target_modules", "exclude_modules", "fan_in_fan_out", "layers_pattern", "ensure_weight_tying"),
    *("auto_mapping", "inference_mode", "peft_version", "megatron_core", "qalora_group_size", "eva_config"),
}
# The values that megalm computes. Any other setting must be off. PiSSA and the like also change the frozen weights.
COMPUTED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_CLS", None),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "orthogonal", "eva"),
    "revision": (None, "main"),
}
MERGE_ADVICE = "Merge the adapter with PEFT's merge_and_unload, and start from that model."
SCALAR_HEADS = ("score", "classifier", "pre_classifier")  # PEFT itself adds these to a classifier's `modules_to_save`.


def adapter_tensors(config: ModelConfig, tokens: list[int] | None = None) -> dict[str, Fused]:
    """A LoRA model's trained tensors under PEFT's names. `tokens` is the order of its trained rows, if not sorted."""
    assert config.lora
    shapes, rank = stored_shapes(config), config.lora.rank
    head = f"{families()[config.arch].tensors.head}.weight"
    tensors = {}

    def whole(name: str) -> Fused:
        return Fused(shapes[name], False, [Rows(name, shapes[name], (0, 0), shapes[name][0], 0)])

    for theirs, fused in their_tensors(replace(config, lora=None)).items():
        first = fused.runs[0].name
        module = PREFIX + ("lm_head" if theirs == head else theirs.removesuffix(".weight"))
        if first == "score.weight":
            tensors[PREFIX + theirs] = whole(first)
        elif first in VOCAB_TABLES and config.lora.tokens:
            name, rows = _beside(first, TOKEN_ROWS), {token: row for row, token in enumerate(config.lora.tokens)}
            runs = [Rows(name, shapes[name], (rows[token], 0), 1, at) for at, token in enumerate(tokens or rows)]
            tensors[f"{module}.{TOKEN_DELTA}"] = Fused(shapes[name], False, runs)
        elif first.endswith(".weight") and _beside(first, LORA_A) in shapes:
            names = [_beside(run.name, LORA_B) for run in fused.runs]
            runs = [run._replace(name=b, global_shape=shapes[b]) for run, b in zip(fused.runs, names, strict=True)]
            tensors[f"{module}.{LORA_A}.weight"] = whole(_beside(first, LORA_A))
            tensors[f"{module}.{LORA_B}.weight"] = Fused((sum(run.size for run in runs), rank), False, runs)
    return tensors


def _beside(weight: str, kind: str) -> str:
    return f"{weight.rpartition('.')[0]}.{kind}"


def adapter_settings(config: ModelConfig) -> dict[str, Any]:
    """The entries of adapter_config.json."""
    lora = config.lora
    assert lora and lora.base
    modules = [name.removeprefix(PREFIX) for name in adapter_tensors(config)]
    tables = [name.removesuffix(f".{TOKEN_DELTA}") for name in modules if name.endswith(TOKEN_DELTA)]
    adapted = [name.removesuffix(f".{LORA_A}.weight") for name in modules if LORA_A in name]
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if config.num_labels else "CAUSAL_LM",
        "base_model_name_or_path": lora.base.name,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        # PEFT would take a dense layer's short names for the experts' too.
        "target_modules": adapted if config.num_experts and config.moe_dense_layers else target_names(config),
        "fan_in_fan_out": families()[config.arch].tensors.transposed,
        "bias": "none",
        "modules_to_save": ["score"] if config.num_labels else None,
        "inference_mode": True,
    }
    return settings | ({"trainable_token_indices": dict.fromkeys(tables, lora.tokens)} if tables else {})


def open_adapter(name: str, folder: Path, open_base: Callable[[str], ModelSource], given: str | None) -> ModelSource:
    """Opens the adapters in `folder`, which `name` resolved to. `given` outranks the base that they name."""
    path = folder / ADAPTER_CONFIG
    entries = read_json(path)
    _check_settings(entries | ({"revision": None} if given else {}), path)
    base_name = given or entries.get("base_model_name_or_path")
    if not (base_name and isinstance(base_name, str)):
        raise UserError(f"{path} does not name its base model. Give that as --lora-base.")
    try:
        base = open_base(base_name)
    except UserError as error:
        raise UserError(f"{name} holds adapters for {base_name}. {error} --lora-base names another place.") from None
    notes = read_json_or_empty(folder / MANIFEST).get("adapter", {})
    if base.weights and notes.get("identity", base.identity) != base.identity:
        raise UserError(
            f"{base_name} has other weights than those that the adapters in {name} were trained on. Give their base "
            f"as --lora-base, or remove {MANIFEST} there to use them on this model all the same."
        )

    stored = _read_adapters(name)
    config = base.config
    if score := stored.get(f"{PREFIX}score.weight"):
        same = config.num_labels == score.shape[0]
        labels = tuple(notes.get("label_names", config.label_names if same else ()))
        offset = notes.get("score_offset", 0.0)
        config = replace(config, num_labels=score.shape[0], label_names=labels, score_bias=False, score_offset=offset)
    elif config.num_labels:
        raise UserError(f"{name} has no score.weight for its base {base_name}, which is a reward model or rater.")
    tokens = _trained_tokens(entries, config, path)
    config = replace(config, vocab_size=max([config.vocab_size - 1, *tokens]) + 1)
    recorded = replace(base.as_base(base_name), checksum=notes.get("checksum"), stamp=notes.get("stamp"))
    lora = replace(_lora_config(entries, stored, config, path), tokens=tuple(sorted(tokens)), base=recorded)
    config = replace(config, lora=lora)
    complaint = (
        f"megalm computes adapters that are alike in all layers, and not on embeddings, heads or experts. The tensors "
        f"in {name} are not those"
    )
    try:
        weights = match_tensors(stored, adapter_tensors(config, tokens), complaint)
    except UserError as error:
        raise UserError(f"{error} {MERGE_ADVICE}") from None

    digest = hashlib.sha256(json.dumps([base.identity, lora.scale, tokens]).encode())
    for key in sorted(stored):
        digest.update(key.encode() + bytes(stored[key].raw(0, stored[key].shape[0])))
    own = [File(folder / file, (folder / file).stat().st_size) for file in ATTACHMENTS if (folder / file).is_file()]
    has_tokenizer = any(file.path.name in VOCABULARY_FILES for file in own)
    inherited = [file for file in base.attachments if file.path.name in (GENERATION, SOURCE_CONFIG)]
    return ModelSource(
        config=config,
        folder=folder,
        identity=digest.hexdigest(),
        dtype=base.dtype,
        weights=weights,
        open_optimizer_state=_no_optimizer_state,
        attachments=[*inherited, *own] if has_tokenizer else base.attachments,
        base_folder=base.folder,
    )


def _no_optimizer_state() -> OptimizerState:
    raise UserError("of PEFT's adapters, only the weights are read")


def _check_settings(entries: Mapping[str, Any], path: Path) -> None:
    for key, value in {"peft_type": None, **entries}.items():
        if key == "modules_to_save" and isinstance(value, list):
            value = [module for module in value if module not in SCALAR_HEADS]
        off = value is None or value is False or value in ([], {})
        if key not in UNDERSTOOD and (value not in COMPUTED[key] if key in COMPUTED else not off):
            raise UserError(
                f'{path} has "{key}": {json.dumps(value):.100}, which megalm does not compute. {MERGE_ADVICE}'
            )


def _read_adapters(name: str) -> dict[str, TensorReader]:
    for file in ADAPTER_FILES:
        if (path := resolve_folder(name, [file]) / file).is_file():
            stored = read_file(path)
            if unread := [key for key, tensor in stored.items() if tensor.dtype not in DTYPES or not tensor.shape]:
                raise UserError(f"{some_of(unread)} in {path} is no matrix of {', '.join(DTYPES)}.")
            return {key.replace(".default.", ".").replace(".embed_out.", ".lm_head."): stored[key] for key in stored}
    raise UserError(f"{name} has an {ADAPTER_CONFIG}, but no {' or '.join(ADAPTER_FILES)}.")


def _lora_config(
    entries: Mapping[str, Any], stored: Mapping[str, TensorReader], config: ModelConfig, path: Path
) -> LoRAConfig:
    """The targets are the modules that have tensors, since `target_modules` may be a pattern."""
    rank, alpha, dropout = entries.get("r", 8), entries.get("lora_alpha", 8), entries.get("lora_dropout") or 0.0
    valid = {
        "r": type(rank) is int and rank > 0,
        "lora_alpha": type(alpha) in (int, float) and 0 < alpha < math.inf,
        "lora_dropout": type(dropout) in (int, float) and 0 <= dropout < 1,
    }
    if key := next((key for key, usable in valid.items() if not usable), None):
        raise UserError(f'{path} has "{key}": {json.dumps(entries[key]):.100}, which is not a usable number.')
    targets = tuple(
        module
        for theirs, ours in lora_modules(config).items()
        if any(key.endswith(f".{theirs}.{LORA_A}.weight") for key in stored)
        for module in ours
    )
    if not targets:
        raise UserError(f"{path.parent} has no adapter on a linear layer of its {config.arch} base model's blocks.")
    # rsLoRA divides by the root of the rank, which is the same as a larger alpha.
    return LoRAConfig(rank, alpha * math.sqrt(rank) if entries.get("use_rslora") else alpha, targets, dropout)


def _trained_tokens(entries: Mapping[str, Any], config: ModelConfig, path: Path) -> list[int]:
    """The tokens of `trainable_token_indices`, in the order of their stored rows."""
    indices = entries.get("trainable_token_indices") or []
    tokens, *others = indices.values() if isinstance(indices, dict) else [indices]
    valid = isinstance(tokens, list) and all(type(token) is int and token >= 0 for token in tokens)
    added = sorted(token for token in tokens if token >= config.vocab_size) if valid else []
    covers_tables = not tokens or others or config.tied or config.num_labels
    if not (
        valid
        and len(set(tokens)) == len(tokens)
        and added == list(range(config.vocab_size, config.vocab_size + len(added)))
        and covers_tables
        and all(other == tokens for other in others)
    ):
        raise UserError(
            f'{path} has "trainable_token_indices": {json.dumps(indices):.100}. megalm computes only the same tokens '
            "in the embedding and the head, among them every token that the base model lacks."
        )
    return list(tokens)
